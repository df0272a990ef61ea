"""What the optimiser sees: a network, and input weights that all of its skills share."""

import copy

import torch
from torch import Tensor, nn

from kqn_dist.model.batch import Weights
from kqn_dist.model.network import DKT, KQN, Network, rows, uniform
from kqn_dist.settings import Settings


class Learner(nn.Module):
    """With `shared_inputs`, a response's input row is its own row, plus one for its answer.

    What one skill teaches about a correct answer then serves all of them. The sum is still one row
    per response, so `export` gives a plain network.

    `input_vectors` adds a projection of a fixed vector per skill: the paper's DKT+KQN.
    """

    def __init__(self, network: Network, shared_inputs: bool, input_vectors: Tensor | None = None) -> None:
        super().__init__()
        self.network = network
        self.skills, width = network.response_rows.shape
        gates, hidden = network.recurrent.shape
        self.answer_rows = nn.Parameter(torch.zeros(width)) if shared_inputs else None
        self.input_vectors: Tensor | None
        self.register_buffer("input_vectors", input_vectors)
        if input_vectors is not None:
            self.vector_inputs = uniform(input_vectors.shape[1], gates, fan=hidden)

    @classmethod
    def new(
        cls, settings: Settings, skills: int, dkt: bool = False, input_vectors: Tensor | None = None
    ) -> "Learner":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            shape = (skills, settings.rnn, settings.rnn_hidden)
            network = DKT(*shape) if dkt else KQN(*shape, settings.mlp_hidden, settings.dim)
            return cls(network, settings.shared_inputs, input_vectors)

    def weights(self, skills: Tensor | None = None) -> Weights:
        return self.network.weights(skills, self._shared(skills))

    @torch.no_grad()
    def export(self) -> Network:
        network = copy.deepcopy(self.network)
        for parameter in network.parameters():
            parameter.data, parameter.grad = parameter.data.clone(), None
        network.response_rows += self._shared(None)
        return network.cpu()

    def _shared(self, skills: Tensor | None) -> Tensor | float:
        shared: Tensor | float = 0.0 if self.answer_rows is None else self.answer_rows
        if self.input_vectors is not None:
            shared = shared + (rows(self.input_vectors, skills) @ self.vector_inputs).repeat(1, 2)
        return shared


def flatten(module: nn.Module) -> Tensor:
    """Move a module's parameters into one vector, so that each update of them is one operation."""
    flat = nn.utils.parameters_to_vector(module.parameters()).detach()
    nn.utils.vector_to_parameters(flat, module.parameters())
    return flat
