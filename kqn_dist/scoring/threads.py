"""Running a network on several shards at once, in this process."""

from collections.abc import Callable, Iterator, Sequence

import torch

from kqn_dist.data.threads import in_threads


def a_shard_a_core[Result](work: Callable[[int], Result], shards: Sequence[int]) -> Iterator[Result]:
    """An ordered `map`. With a shard for each core, threads within a shard would only spin."""

    def on_one_core(shard: int) -> Result:
        torch.set_num_threads(1)
        return work(shard)

    threads = torch.get_num_threads()
    try:
        yield from map(work, shards) if len(shards) <= 1 else in_threads(on_one_core, shards)
    finally:
        torch.set_num_threads(threads)  # which threads that start later inherit
