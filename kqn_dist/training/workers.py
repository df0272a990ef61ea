"""The workers of one trial. Outside a process group, that is this process alone."""

import os
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from kqn_dist.core.batch import Histories, Ints
from kqn_dist.ops.cpu.planning import deal

_AWAKE_SECONDS = 0.05


def _wait_awake(work: Any) -> None:
    """Poll before sleeping. In a virtual machine, a core that sleeps at every step comes back slower."""
    deadline = time.monotonic() + _AWAKE_SECONDS
    while not work.is_completed() and time.monotonic() < deadline:
        os.sched_yield()
    work.wait()


class WorkerGroup:
    def __init__(self, device: torch.device | str = "cpu", distributed: bool = False) -> None:
        self.device = torch.device(device)
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)

    def share(self, batch: Histories) -> tuple[Histories, Ints]:
        """This worker's students, who may be none, and their places in `batch`."""
        if self.size == 1:
            return batch, np.arange(len(batch))
        students, bounds, _ = deal(batch.lengths, self.size)
        mine = students[bounds[self.rank] : bounds[self.rank + 1]]
        return batch.take(mine), mine

    def add_up(self, tensor: Tensor) -> None:
        if self.size == 1:
            return
        if not tensor.is_cpu:
            dist.all_reduce(tensor)
        elif self.size == 2:  # one swap and no copy, where Gloo's ring takes two rounds
            theirs, sizes = torch.empty_like(tensor), [len(tensor) * (rank != self.rank) for rank in (0, 1)]
            _wait_awake(dist.all_to_all_single(theirs, tensor, sizes, sizes, async_op=True))
            tensor.add_(theirs)
        else:
            _wait_awake(dist.all_reduce(tensor, async_op=True))

    def sums(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each of `tensors`, added up over the workers in one exchange."""
        if self.size == 1:
            return tensors
        self.add_up(message := torch.cat([tensor.ravel() for tensor in tensors]))
        pieces = message.split([tensor.numel() for tensor in tensors])
        return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]

    def any(self, flag: bool) -> bool:
        votes = torch.tensor([float(flag)], device=self.device)
        self.add_up(votes)
        return bool(votes.item())
