"""Where `score` and `evaluate` work on their shards: in this process, on Ray, or on a pool of GPUs."""

from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa
import torch

from kqn_dist.cluster.session import is_private
from kqn_dist.core.devices import Movable, choose_device
from kqn_dist.core.errors import InputError
from kqn_dist.scoring.threads import a_shard_a_core
from kqn_dist.workflows.context import Context

RAY_EFFORT = 10_000_000
"""Fewer responses through the network than this are done in this process sooner than Ray could start."""

_THREADED_CORES = 4  # threads keep so many busy, and save the start of Ray and of each worker
_LEAST_GPUS = 0.01


def require_gpus(context: Context, gpus: float) -> None:
    """Refuse a `--gpus-per-worker` that can never be met, before any work is done."""
    if not gpus:
        return
    if not _LEAST_GPUS <= gpus <= 1:
        raise InputError(
            f"--gpus-per-worker is 1, a fraction from {_LEAST_GPUS} to share a GPU, or 0 for CPUs."
        )
    if is_private(context.address):  # then it is known without starting Ray
        _gpu("This machine")
        return
    context.connect()
    from kqn_dist.cluster.placement import gpu_workers

    context.progress.stage("Waiting for a GPU")
    gpu_workers(gpus, 1)


def map_shards[Job: Movable, Result](
    work: Callable[[Job, int], Result],
    job: Job,
    shards: list[int],
    count: int,
    effort: float,
    gpus: float,
    context: Context,
) -> Iterator[Result]:
    """`work(job, shard)` for some of `count` shards, in order. Their `effort` is as in `RAY_EFFORT`."""
    is_large = effort >= RAY_EFFORT and pa.cpu_count() > _THREADED_CORES
    if not shards or not (gpus or context.address is not None or is_large):
        return a_shard_a_core(partial(work, job), shards, count)
    context.connect()
    from kqn_dist.cluster import gpu_pool, tasks

    if gpus:
        return gpu_pool.over_shards(partial(_on_gpu, work, job), shards, gpus)
    return tasks.over_shards(partial(work, job), shards)


def _on_gpu[Job: Movable, Result](work: Callable[[Job, int], Result], job: Job) -> Callable[[int], Result]:
    """Called once in each actor, to which Ray shows one GPU."""
    return partial(work, job.to(_gpu("A GPU worker")))


def _gpu(where: str) -> torch.device:
    try:
        return choose_device("cuda")
    except InputError as error:
        raise InputError(f"{where} cannot meet --gpus-per-worker. {error}") from None
