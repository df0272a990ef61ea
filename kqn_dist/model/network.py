"""What KQN and DKT share: an LSTM or GRU over one-hot responses, and its table of inputs.

A one-hot vector times a matrix is one of its rows, so the matrices that meet one are stored a row a
skill.

Weights start as in TensorFlow, which the paper used: Glorot-uniform, with gates biased to remember.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import pad

from kqn_dist.core.batch import Histories
from kqn_dist.model.records import Records
from kqn_dist.model.targets import Queries
from kqn_dist.ops.dense import dense
from kqn_dist.ops.operands import Cell, Dropout, Inputs, Weights

if TYPE_CHECKING:
    from kqn_dist.model.context import Head

VECTOR_GAIN = 3.0  # a unit vector's entries are small beside a one-hot's, so they would learn slowly


def glorot(*shape: int, fans: int | None = None) -> nn.Parameter:
    limit = (6 / (fans or sum(shape))) ** 0.5
    return nn.Parameter(torch.empty(shape).uniform_(-limit, limit))


def glorot_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    layer.weight, layer.bias = glorot(outputs, inputs), nn.Parameter(torch.zeros(outputs))
    return layer


def one_hot_responses(batch: Histories) -> Inputs:
    """Each response as one of 2N rows: its skill's row for a wrong answer, or the next for a correct one."""
    return Inputs(batch.offsets, batch.tokens[:, None])


class State(NamedTuple):
    """Where some students stand."""

    recurrent: Tensor | None  # [students, state size]
    records: Records | None


class Tables(NamedTuple):
    """A network's parameters, in the form that a batch meets them."""

    weights: Weights
    head: Head | None


class Network(nn.Module):
    answer_rows: nn.Parameter | None
    projection: nn.Parameter | None

    def __init__(self, skills: int, rnn: str, rnn_hidden: int, embedding: int = 0) -> None:
        super().__init__()
        self.skills = skills
        self.row_tables = {"response_rows": "skill"}
        """Each tensor that has a row for every code of a batch's column, and that column."""
        self.register_parameter("answer_rows", None)
        self.register_parameter("projection", None)
        self.gate_bias = nn.Parameter(torch.tensor(Cell[rnn.upper()].value).repeat_interleave(rnn_hidden))
        gates = len(self.gate_bias)
        self.input_size, fans = embedding or gates, 2 * skills + rnn_hidden + gates
        self.response_rows = glorot(skills, 2 * self.input_size, fans=fans)  # wrong, then correct
        self.recurrent = glorot(gates, rnn_hidden, fans=fans)
        self.candidate_bias = nn.Parameter(torch.zeros(rnn_hidden))
        self.input_matrix = glorot(embedding, gates, fans=embedding // 2 + 1) if embedding else None
        self._frozen: Tables | None = None

    @property
    def device(self) -> torch.device:
        return self.recurrent.device

    def forward(
        self,
        batch: Histories,
        queries: Queries,
        state: State | None = None,
        dropout: Dropout | None = None,
        final: bool = False,
    ) -> tuple[Tensor, State]:
        """The logit of each query and, if `final`, each student's final state. They start from `state`."""
        raise NotImplementedError

    def with_tables(self, tables: dict[str, Tensor], *arguments: Any) -> tuple[Tensor, State]:
        """`forward`, with `tables` in the place of those `row_tables`. The batch is numbered over them."""
        if not tables:
            return self.forward(*arguments)
        return functional_call(self, tables, arguments, tie_weights=False)  # type: ignore[no-any-return]

    def tables(self) -> Tables:
        raise NotImplementedError

    def input_vectors(self) -> Tensor | None:
        """The vectors that `projection` takes."""
        raise NotImplementedError

    def share_inputs(self, answers: bool, dim: int) -> None:
        """Add to each response's row one for its answer, and a projection of its skill's `dim`-vector.

        What one skill teaches then serves its neighbours, and a skill's vector learns from the answers
        that follow it as well as from those before. `export` folds the sum into one row again.
        """
        self.answer_rows = nn.Parameter(torch.zeros(2, self.input_size)) if answers else None
        self.projection = nn.Parameter(0.05 * torch.randn(dim, 2 * self.input_size)) if dim else None

    def input_rows(self, vectors: Tensor | None, bias: Tensor | None = None) -> Tensor:
        """Each skill's input for a wrong and a correct answer, plus `bias`: [2 * skills, input size]."""
        table: Tensor = self.response_rows
        if self.answer_rows is not None:
            bias = self.answer_rows if bias is None else self.answer_rows + bias
        if self.projection is not None and vectors is not None:
            shared = [] if bias is None else [(bias.expand(2, -1).flatten(), None)]
            table = dense(vectors, VECTOR_GAIN * self.projection, shared)[0].add_(table)
        elif bias is not None:
            table = table.view(len(table), 2, -1) + bias
        return table.view(-1, self.input_size)

    def operands(
        self, vectors: Tensor | None, readout: Tensor, bias: Tensor, more: Sequence[Tensor] = ()
    ) -> Weights:
        """The recurrence's weights. `more` input rows follow the responses', which carry the gates' bias."""
        if self.input_matrix is None:
            inputs, matrix = self.input_rows(vectors, self.gate_bias), None
        else:
            inputs, more = (
                pad(self.input_rows(vectors), (0, 1), value=1),
                [pad(rows, (0, 1)) for rows in more],
            )
            matrix = torch.cat([self.input_matrix, self.gate_bias[None]])
        inputs = torch.cat([inputs, *more]) if more else inputs
        return Weights(inputs, self.recurrent, self.candidate_bias, readout, bias, matrix)

    @torch.no_grad()
    def freeze(self) -> Tables:
        """Build the tables once and for all. The network must not be trained or moved afterwards."""
        if self._frozen is None:
            weights, head = self.requires_grad_(False).tables()
            self._frozen = Tables(weights.projected() if self.recurrent.is_cpu else weights, head)
        return self._frozen

    @contextmanager
    def frozen(self) -> Iterator[Self]:
        """`freeze`, for a network that is not trained, but whose weights may change afterwards."""
        self.freeze()
        try:
            yield self
        finally:
            self._frozen = None

    @torch.no_grad()
    def export(self) -> Self:
        """An equal network on the CPU, with its shared inputs folded in."""
        network = copy.deepcopy(self)
        for parameter in network.parameters():
            parameter.data = parameter.data.clone()
        network.response_rows.copy_(self.input_rows(self.input_vectors()).view_as(self.response_rows))
        network.share_inputs(False, 0)
        return network.cpu()

    @torch.no_grad()
    def start_from(self, tensors: dict[str, Tensor]) -> None:
        """Become an exported network, whose skills are our first. The others start near its average."""
        for name, parameter in self.named_parameters():
            if name in ("answer_rows", "projection"):
                parameter.zero_()
            elif name in tensors:
                known = len(tensors[name])
                parameter[:known] = tensors[name]
                if not name.startswith("context."):  # whose rows are zero for a skill or question that is new
                    parameter[known:].add_(tensors[name].mean(0))
