"""Deep Knowledge Tracing (Piech et al., 2015): the same RNN, with a free output row and bias per skill."""

from torch import Tensor

from kqn_dist.core.batch import Histories
from kqn_dist.model.network import Network, State, Tables, glorot, one_hot_responses
from kqn_dist.model.targets import Queries
from kqn_dist.ops.operands import Dropout, Reads
from kqn_dist.ops.recurrence import recurrence


class DKT(Network):
    """`vectors` are a KQN's skill vectors, as extra input: the paper's DKT+KQN."""

    vectors: Tensor | None

    def __init__(
        self,
        skills: int,
        rnn: str,
        rnn_hidden: int,
        shared_inputs: bool = False,
        vectors: Tensor | None = None,
    ) -> None:
        super().__init__(skills, rnn, rnn_hidden)
        self.output_rows = glorot(skills, rnn_hidden + 1)
        self.register_buffer("vectors", vectors, persistent=False)
        self.share_inputs(shared_inputs, 0 if vectors is None else vectors.shape[1])
        self.row_tables |= {"output_rows": "skill"} | ({} if vectors is None else {"vectors": "skill"})

    def input_vectors(self) -> Tensor | None:
        return self.vectors

    def tables(self) -> Tables:
        return Tables(self.operands(self.vectors, self.output_rows[:, :-1], self.output_rows[:, -1]), None)

    def forward(
        self,
        batch: Histories,
        queries: Queries,
        state: State | None = None,
        dropout: Dropout | None = None,
        final: bool = False,
    ) -> tuple[Tensor, State]:
        weights, _ = self._frozen or self.tables()
        x, reads = one_hot_responses(batch), Reads(queries.states, queries.skills, dropout)
        logits, h = recurrence(weights, x, reads, state and state.recurrent, final)
        return logits, State(h, None)
