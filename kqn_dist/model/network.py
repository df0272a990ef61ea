"""The Knowledge Query Network of Lee and Yeung (LAK 2019), and the DKT it is compared with.

    h_t  = RNN(x_t)                                       x_t: the one-hot response
    KS_t = W h_t + b                                      knowledge encoder
    s_k  = L2normalize(ReLU(W1 ReLU(W0 e_k + b0) + b1))   skill encoder; e_k: the one-hot skill
    P(correct on skill k after t) = sigmoid(KS_t · s_k)   query

A one-hot vector times a matrix is one of its rows, so the matrices that meet one are stored a row a
skill. Methods take the skills that are needed, or None for all.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, normalize, relu

from kqn_dist.model.batch import Weights

GATES = {"lstm": 4, "gru": 3}


def rows(table: Tensor, skills: Tensor | None) -> Tensor:
    """Rows of a table. Their gradient is sparse, so unused skills cost nothing."""
    return table if skills is None else embedding(skills, table, sparse=True)


def uniform(*shape: int, fan: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan**-0.5), fan**-0.5))


class Network(nn.Module):
    """An LSTM or GRU over one-hot responses, with a logit per skill that is linear in `h`."""

    def __init__(self, skills: int, rnn: str, rnn_hidden: int) -> None:
        super().__init__()
        gates = GATES[rnn] * rnn_hidden
        self.response_rows = uniform(skills, 2 * gates, fan=rnn_hidden)  # wrong, then correct
        self.gate_bias = uniform(gates, fan=rnn_hidden)
        self.recurrent = uniform(gates, rnn_hidden, fan=rnn_hidden)
        self.candidate_bias = nn.Parameter(torch.zeros(rnn_hidden))

    def readout(self, skills: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weights and bias that turn `h` into each skill's logit."""
        raise NotImplementedError

    def weights(self, skills: Tensor | None = None, shared: Tensor | float = 0.0) -> Weights:
        """`shared` is added to the response rows."""
        inputs = rows(self.response_rows, skills) + (self.gate_bias.repeat(2) + shared)
        inputs = inputs.view(-1, len(self.gate_bias))
        return Weights(inputs, self.recurrent, self.candidate_bias, *self.readout(skills))


class KQN(Network):
    def __init__(self, skills: int, rnn: str, rnn_hidden: int, mlp_hidden: int, dim: int) -> None:
        super().__init__(skills, rnn, rnn_hidden)
        self.knowledge = nn.Linear(rnn_hidden, dim)  # W, b
        self.skill_rows = uniform(skills, mlp_hidden, fan=skills)  # W0
        self.skill_bias = uniform(mlp_hidden, fan=skills)  # b0
        self.skill_output = nn.Linear(mlp_hidden, dim)  # W1, b1

    def skill_vectors(self, skills: Tensor | None = None) -> Tensor:
        hidden = relu(rows(self.skill_rows, skills) + self.skill_bias)
        return normalize(relu(self.skill_output(hidden)))

    def readout(self, skills: Tensor | None) -> tuple[Tensor, Tensor]:
        """KS · s = h · (Wᵀs) + b · s, so the projection runs once a skill, not once a response."""
        vectors = self.skill_vectors(skills)
        return vectors @ self.knowledge.weight, vectors @ self.knowledge.bias


class DKT(Network):
    """Deep Knowledge Tracing (Piech et al., 2015): a free output row per skill."""

    def __init__(self, skills: int, rnn: str, rnn_hidden: int) -> None:
        super().__init__(skills, rnn, rnn_hidden)
        self.output_rows = uniform(skills, rnn_hidden + 1, fan=rnn_hidden)

    def readout(self, skills: Tensor | None) -> tuple[Tensor, Tensor]:
        output = rows(self.output_rows, skills)
        return output[:, :-1], output[:, -1]
