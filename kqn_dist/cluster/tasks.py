"""Running a function over items on the cluster."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayTaskError

from kqn_dist.cluster.placement import require_cpu
from kqn_dist.core.errors import KqnError

RETRIES = 5  # of a task whose worker is lost


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise a worker's own error where it says what is wrong, not Ray's wrapping of it."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, KqnError | OSError):
            raise error.cause from error
        raise


@ray.remote(max_retries=RETRIES)
def _call(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)


def spread[A, B](function: Callable[[A], B], items: Iterable[A], cpus: int = 1) -> Iterator[B]:
    """An ordered `map`, as Ray tasks."""
    require_cpu()
    shared = ray.put(function)
    pending = [_call.options(num_cpus=cpus).remote(shared, item) for item in items]
    with plain_errors():
        for result in pending:
            yield ray.get(result)


def over_shards[B](function: Callable[[int], B], shards: list[int]) -> Iterator[B]:
    """An ordered `map` over shards, as a Ray Data job.

    Workers read and write the shards themselves, so only shard numbers and results pass through Ray.
    """
    import ray.data

    require_cpu()
    shared = ray.put(function)

    def work(row: dict[str, Any]) -> dict[str, bytes]:
        outcome: object
        try:
            outcome = ray.get(shared)(int(row["shard"]))
        except (KqnError, OSError) as error:  # which Ray Data would wrap, and log with its traceback
            outcome = error if isinstance(error, KqnError) else KqnError(str(error))
        return {"outcome": pickle.dumps(outcome)}

    job = ray.data.from_items([{"shard": shard} for shard in shards], override_num_blocks=len(shards))
    job.context.execution_options.preserve_order = True
    for row in job.map(work).iter_rows():
        if isinstance(outcome := pickle.loads(row["outcome"]), KqnError):
            raise outcome
        yield outcome
