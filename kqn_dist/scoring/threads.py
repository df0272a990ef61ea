"""Running a network on several shards at once, in this process."""

from collections.abc import Callable, Iterator, Sequence

import torch

from kqn_dist.data.threads import in_threads


def a_shard_a_core[Result](
    work: Callable[[int], Result], shards: Sequence[int], count: int
) -> Iterator[Result]:
    """An ordered `map` over some of a job's `count` shards. Only a job's sole shard gets all the threads.

    Beside other shards, threads would only spin. And they change the rounding, which must not depend on
    how many shards an interrupted run has left.
    """

    def on_one_core(shard: int) -> Result:
        torch.set_num_threads(1)
        return work(shard)

    threads = torch.get_num_threads()
    try:
        yield from map(work, shards) if count == 1 else in_threads(on_one_core, shards)
    finally:
        torch.set_num_threads(threads)  # which threads that start later inherit
