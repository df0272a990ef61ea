"""AdamW with a running average of the weights, for a whole network."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from kqn_dist.core.batch import Codes
from kqn_dist.core.settings import Settings
from kqn_dist.ops.adamw import adamw_for

_WIDTH = 1024


class Optimiser:
    """Keeps the parameters in *blocks*: each of the large `tables`, and before them all the rest as one.

    A step uses some rows of each large table, and all of the rest, which is then one operation.
    """

    def __init__(
        self, network: nn.Module, tables: Collection[str], settings: Settings, steps_per_epoch: int
    ) -> None:
        parameters = dict(network.named_parameters())
        self._tables = [name for name in parameters if name in tables]
        self._rest = {name: parameter for name, parameter in parameters.items() if name not in tables}
        self._sizes = [parameter.numel() for parameter in self._rest.values()]
        self._padding = next(network.parameters()).new_zeros(-sum(self._sizes) % _WIDTH)
        with torch.no_grad():
            weights = self._as_blocks([*self._rest.values(), *(parameters[n].clone() for n in self._tables)])
        decay, self._window = settings.weight_decay / steps_per_epoch, settings.averaging * steps_per_epoch
        self._blocks = [
            adamw_for(block, settings.learning_rate, decay, self._window > 0) for block in weights
        ]
        self.steps = 0
        self.lend(weights, network)

    def state(self, role: str) -> list[Tensor]:
        """The blocks of the `weights`, `means`, `squares` or `average`, with every row up to date."""
        for block in self._blocks:
            block.settle()
        return [getattr(block, role) for block in self._blocks]

    def named(self, blocks: Sequence[Tensor]) -> dict[str, Tensor]:
        """Views of such blocks, by parameter."""
        pieces = zip(
            self._rest.items(), blocks[0].view(-1)[: sum(self._sizes)].split(self._sizes), strict=True
        )
        rest = {name: piece.view(parameter.shape) for (name, parameter), piece in pieces}
        return rest | dict(zip(self._tables, blocks[1:], strict=True))

    def lend(self, blocks: Sequence[Tensor], network: nn.Module) -> None:
        """Make a network's parameters views of `blocks`."""
        for name, piece in self.named(blocks).items():
            network.get_parameter(name).data = piece

    def rows(self, rows: Mapping[str, Codes]) -> dict[str, Tensor]:
        """Those rows of each large table, for a step to use in its place."""
        return {
            name: block.rows(rows[name]).requires_grad_()
            for name, block in zip(self._tables, self._blocks[1:], strict=True)
        }

    def gradients(self, loss: Tensor, tables: Mapping[str, Tensor]) -> list[Tensor]:
        """In blocks, for the `tables` that `rows` gave. They are zero for a constant loss."""
        leaves = [*self._rest.values(), *tables.values()]
        if not loss.requires_grad:
            return self._as_blocks([torch.zeros_like(leaf) for leaf in leaves])
        return self._as_blocks(torch.autograd.grad(loss, leaves, materialize_grads=True))

    def step(self, rows: Mapping[str, Codes], gradients: Sequence[Tensor]) -> None:
        self.steps += 1
        # Early on the window is a share of the steps so far, so the random start fades quickly.
        share = 1 / max(min(self._window, self.steps / 3), 1)
        used = [None, *(rows[name] for name in self._tables)]
        for block, its_rows, gradient in zip(self._blocks, used, gradients, strict=True):
            block.step(self.steps, its_rows, gradient, share)

    def _as_blocks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        rest, tables = tensors[: len(self._rest)], tensors[len(self._rest) :]
        return [torch.cat([*(tensor.ravel() for tensor in rest), self._padding]).view(-1, _WIDTH), *tables]
