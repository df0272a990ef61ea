"""Running a function over shards on a pool of GPU actors.

Ray itself retries a call on the actor that lost it, and waits for ever if no GPU is free for that actor.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kqn_dist.cluster.placement import gpu_workers
from kqn_dist.cluster.tasks import RETRIES, plain_errors
from kqn_dist.core.errors import KqnError


def over_shards[Result](
    start: Callable[[], Callable[[int], Result]], shards: list[int], gpus: float
) -> Iterator[Result]:
    """An ordered `map` on actors with `gpus` each. An actor gets its function from `start`, once."""
    return _Pool(start, shards, gpus).results()


class _Worker:
    def start(self, start: Callable[[], Callable[[int], Any]]) -> None:
        self._function = start()

    def run(self, shard: int) -> Any:
        return self._function(shard)


class _Pool:
    """Only an actor that has started gets a shard. Those that wait for a node make the autoscaler add one."""

    def __init__(self, start: object, shards: list[int], gpus: float) -> None:
        self._start, self._shards = ray.put(start), shards
        self._kind: Any = ray.remote(num_cpus=1, num_gpus=gpus)(_Worker)
        self._todo = list(range(len(shards)))  # a heap of places in `shards`
        self._done: dict[int, Any] = {}
        self._idle: list[Any] = []
        # By call: its actor, and the place of its shard, or None while the actor starts.
        self._busy: dict[Any, tuple[Any, int | None]] = {}
        self._losses: Counter[int | None] = Counter()
        for _ in range(gpu_workers(gpus, len(shards))):
            self._add_actor()

    def results(self) -> Iterator[Any]:
        try:
            for place in range(len(self._shards)):
                while place not in self._done:
                    self._hand_out(place)
                    self._collect()
                yield self._done.pop(place)
        finally:
            for actor in (*self._idle, *(actor for actor, _ in self._busy.values())):
                ray.kill(actor)

    def _add_actor(self) -> None:
        actor = self._kind.remote()
        self._busy[actor.start.remote(self._start)] = actor, None

    def _hand_out(self, awaited: int) -> None:
        """Not far beyond the `awaited` place, as later results are held until it is done."""
        started = len(self._idle) + sum(place is not None for _, place in self._busy.values())
        while self._idle and self._todo and self._todo[0] < awaited + 2 * started:
            actor, place = self._idle.pop(), heappop(self._todo)
            self._busy[actor.run.remote(self._shards[place])] = actor, place

    def _collect(self) -> None:
        [call], _ = ray.wait(list(self._busy))
        actor, place = self._busy.pop(call)
        try:
            with plain_errors():
                result = ray.get(call)
        except RayTaskError:
            raise
        except RayError as error:
            self._replace(actor, place, error)
            return
        self._idle.append(actor)
        del self._losses[place]
        if place is not None:
            self._done[place] = result

    def _replace(self, lost: Any, place: int | None, error: RayError) -> None:
        """Ask for another actor, and give the shard to whichever is free first."""
        ray.kill(lost)
        self._losses[place] += 1
        if self._losses[place] > RETRIES:
            what = "as they started" if place is None else f"on shard {self._shards[place]}"
            raise KqnError(
                f"{RETRIES + 1} GPU workers were lost {what}. Do they have enough memory?"
            ) from error
        if place is not None:
            heappush(self._todo, place)
        self._add_actor()
