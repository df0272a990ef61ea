"""Where `score` and `evaluate` work on their shards: in this process, on Ray, or on a pool of GPUs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch

from kqn_dist.core.devices import Movable, choose_device
from kqn_dist.data.threads import in_threads
from kqn_dist.workflows.context import Context

Job = TypeVar("Job", bound=Movable)
Result = TypeVar("Result")

RAY_EFFORT = 10_000_000
"""Fewer responses through the network than this are done in this process sooner than Ray could start."""


def require_gpus(context: Context, gpus: float) -> None:
    """Refuse a `--gpus-per-worker` that can never be met, before any work is done."""
    if gpus and context.address is None:
        choose_device("cuda")


def map_shards(
    work: Callable[[Job, int], Result],
    job: Job,
    shards: list[int],
    effort: float,
    gpus: float,
    context: Context,
) -> Iterator[Result]:
    """`work(job, shard)` for each shard, in order. `effort` is that of them all, as in `RAY_EFFORT`."""
    if shards and (gpus or context.address is not None or effort >= RAY_EFFORT):
        context.connect()
        from kqn_dist.cluster.tasks import over_shards

        return over_shards(partial(work, job), shards)  # type: ignore[return-value]
    if len(shards) <= 1:
        return map(partial(work, job), shards)
    return in_threads(partial(_on_one_core, work, job), shards)


def _on_one_core(work: Callable[[Job, int], Result], job: Job, shard: int) -> Result:
    """With a shard for each core, threads within a shard would only spin."""
    torch.set_num_threads(1)
    return work(job, shard)
