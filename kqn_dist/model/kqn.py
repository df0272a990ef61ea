"""The Knowledge Query Network of Lee and Yeung (LAK 2019).

    x_t  = the one-hot response                           `one_hot_responses`
    h_t  = RNN(x_t)                                       `recurrence`
    KS_t = W h_t + b                                      knowledge encoder: `knowledge`
    s_k  = L2normalize(ReLU(W1 ReLU(W0 e_k + b0) + b1))   skill encoder: `skill_vectors`; e_k is one-hot
    P(correct on skill k after t) = sigmoid(KS_t · s_k)   knowledge query: `tables`, then `forward`

With a `context`, x_t also has the response's features, and the logit for question q of skill k is

    prior_k - difficulty_q + trust_k (KS_t · s_k + w · g_t) + (A h_t + a) · z

where g_t are the student's features, and z = ReLU(F f + E_k + Q_q) comes from the query's features f.
For a typical question of a skill that the student has not tried, z is 0.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from kqn_dist.core.batch import Floats, Histories
from kqn_dist.core.devices import to_device
from kqn_dist.model.context import Context, input_rows_of
from kqn_dist.model.network import Network, State, Tables, glorot, glorot_linear, one_hot_responses
from kqn_dist.model.records import compute_features
from kqn_dist.model.targets import Queries
from kqn_dist.ops.dense import dense
from kqn_dist.ops.operands import Cell, Dropout, Inputs, Reads
from kqn_dist.ops.recurrence import recurrence


class KQN(Network):
    def __init__(
        self,
        skills: int,
        rnn: str,
        rnn_hidden: int,
        mlp_hidden: int,
        dim: int,
        shared_inputs: bool = False,
        embedding: int = 0,
    ) -> None:
        super().__init__(skills, rnn, rnn_hidden, embedding)
        self.knowledge = glorot_linear(rnn_hidden, dim)  # W, b
        self.skill_rows = glorot(skills, mlp_hidden)  # W0
        self.skill_bias = nn.Parameter(torch.zeros(mlp_hidden))  # b0
        self.skill_output = glorot_linear(mlp_hidden, dim)  # W1, b1
        self.share_inputs(shared_inputs, dim * shared_inputs)
        self.context: Context | None = None
        self.row_tables["skill_rows"] = "skill"

    def add_context(self, priors: Floats, trust: Floats, slots: int) -> None:
        self.context = Context(priors, trust, slots, self.recurrent.shape[1], self.input_size)
        self.row_tables |= {f"context.{name}": column for name, column in Context.ROW_TABLES.items()}

    def _encode_skills(self) -> tuple[Tensor, Tensor]:
        """Each s_k, and b · s_k."""
        hidden, layer = (self.skill_rows + self.skill_bias).relu_(), self.skill_output
        return dense(hidden, layer.weight.T, [(layer.bias, None)], "unit", dot=self.knowledge.bias)

    def skill_vectors(self) -> Tensor:
        return self._encode_skills()[0]

    input_vectors = skill_vectors

    def tables(self) -> Tables:
        # KS · s = h · (Wᵀs) + b · s, so the knowledge encoder runs once a skill, not once a response.
        s, bias = self._encode_skills()
        readout, _ = dense(s, self.knowledge.weight)
        if (context := self.context) is None:
            return Tables(self.operands(s, readout, bias), None)
        readout, bias = context.trust[:, None] * readout, context.priors.addcmul(context.trust, bias)
        return Tables(self.operands(s, readout, bias, context.input_rows()), context.head())

    def forward(
        self,
        batch: Histories,
        queries: Queries,
        state: State | None = None,
        dropout: Dropout | None = None,
        final: bool = False,
    ) -> tuple[Tensor, State]:
        weights, head = self._frozen or self.tables()
        x, reads = one_hot_responses(batch), Reads(queries.states, queries.skills, dropout)
        h, records = state or (None, None)
        if self.context is None or head is None:
            logits, h = recurrence(weights, x, reads, h, final)
            return logits, State(h, None)

        f = compute_features(batch, queries, self.context.host_priors, records, final)
        slots = batch["slot"] if "slot" in batch.columns else np.zeros(batch.responses, np.int32)
        x = Inputs(x.offsets, *input_rows_of(x.rows[:, 0], slots, f.inputs, len(weights.readout)))
        questions = np.append(slots, np.int32(0)).take(queries.responses.take(f.described))  # -1 is typical
        placed = partial(to_device, device=self.device)
        vectors, shifts = head.shift(placed(f.queries), queries.skills.take(f.described), questions)
        logits, h = recurrence(weights, x, reads.with_vectors(f.described, vectors), h, final)
        trust = head.trust.index_select(0, placed(queries.skills))
        logits = (logits - placed(f.difficulties)).addcmul_(trust, placed(f.students) @ head.student)
        return logits.index_add_(0, placed(f.described), shifts), State(h, f.records)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> KQN:
        recurrent, (skills, mlp_hidden) = tensors["recurrent"], tensors["skill_rows"].shape
        with torch.random.fork_rng(devices=[]):
            rnn, dim = Cell.of(recurrent).name, len(tensors["knowledge.bias"])
            network = cls(
                skills, rnn, recurrent.shape[1], mlp_hidden, dim, False, len(tensors.get("input_matrix", ()))
            )
            if "context.priors" in tensors:
                priors, trust = (tensors[f"context.{name}"].cpu().numpy() for name in ("priors", "trust"))
                network.add_context(priors, trust, len(tensors["context.question_rows"]))
        network.load_state_dict(tensors)
        return network
