"""How many trials a cluster runs at once, and with what resources."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ray
import torch

from kqn_dist.cluster.autoscaler import Autoscaler, Resources, describe
from kqn_dist.core.devices import choose_device
from kqn_dist.core.errors import InputError

_MOST_THREADS = 8


def live_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _worker(cpus: int, gpus: float) -> dict[str, float]:
    return {"CPU": cpus} | ({"GPU": gpus} if gpus else {})


def _slots(nodes: Sequence[Resources], worker: Resources) -> int:
    return sum(
        math.floor(min(node.get(name, 0) / amount for name, amount in worker.items()) + 1e-9)
        for node in nodes
    )


@dataclass(frozen=True)
class Placement:
    """How trials are laid out."""

    workers: int
    cpus: int  # per worker
    gpus: float  # per worker
    at_once: int  # trials

    @property
    def worker(self) -> dict[str, float]:
        return _worker(self.cpus, self.gpus)


@dataclass(frozen=True)
class Capacity:
    """What each trial needs, on a cluster that has room for it."""

    workers: int
    cpus: int | None  # None: what the trials leave free
    gpus: float
    promised: int = 0  # the trials at once that the autoscaler makes room for

    @classmethod
    def obtain(cls, trials: int, workers: int, cpus: int | None, gpus: float | None) -> Capacity:
        """Wait until the cluster can run a trial. `gpus=None` is one each, if it has or can start any."""
        if gpus is not None and (gpus > 1 or (workers > 1 and 0 < gpus < 1)):
            raise InputError(
                "--gpus-per-worker is at most 1, and a fraction only with one worker a trial: "
                "NCCL needs a whole GPU each."
            )
        nodes, autoscaler = live_nodes(), Autoscaler()
        if gpus is None:
            gpus = float(_has_gpus(nodes, autoscaler))
        worker = _worker(cpus or 1, gpus)
        live, promised = _slots(nodes, worker) // workers, 0
        if live < trials and autoscaler.may_add_nodes:
            # Tune queues trials of one worker, and its queue makes the autoscaler add nodes.
            promised = trials if live and workers == 1 else autoscaler.request(worker, workers, trials)
        if not (live or promised):
            room = (
                f"cannot grow to hold {workers} worker{'s' * (workers > 1)} of {describe(worker)} each, "
                "which a trial needs"
                if autoscaler.may_add_nodes
                else f"can hold {_slots(nodes, worker)} workers of {describe(worker)} each, "
                f"and a trial needs {workers}"
            )
            raise InputError(f"The cluster {room}. Lower --workers, --cpus-per-worker or --gpus-per-worker.")
        return cls(workers, cpus, gpus, promised)

    def place(self, trials: int, nodes: Sequence[Resources]) -> Placement:
        """Lay out `trials` trials. Where `nodes` hold them all, their spare CPUs become threads."""

        def at_once(cpus: int) -> int:
            return _slots(nodes, _worker(cpus, self.gpus)) // self.workers

        threads = range(1 if self.gpus else _MOST_THREADS, 1, -1)
        cpus = self.cpus or next((n for n in threads if at_once(n) >= trials), 1)
        return Placement(self.workers, cpus, self.gpus, max(at_once(cpus), self.promised, 1))


def _has_gpus(nodes: Sequence[Resources], autoscaler: Autoscaler) -> bool:
    """Whether the cluster has or can start a GPU that this PyTorch can use."""
    if not torch.backends.cuda.is_built():
        return False
    if any(node.get("GPU") for node in nodes):
        return len(nodes) > 1 or choose_device(None).type == "cuda"  # the only node is this one
    return autoscaler.may_add_nodes and autoscaler.answers and autoscaler.request(_worker(1, 1), 1, 1) > 0


def require_cpu() -> None:
    """Wait until some node can run tasks. Ray would queue them for ever where none can."""
    worker = _worker(1, 0)
    if not _slots(live_nodes(), worker):
        autoscaler = Autoscaler()
        if not (autoscaler.may_add_nodes and autoscaler.request(worker, 1, 1)):
            raise InputError("The cluster has no node with a CPU, and cannot start one. Add a worker node.")


def gpu_workers(gpus: float, wanted: int) -> int:
    """How many of `wanted` workers are worth asking for. Waits until some node can hold one."""
    worker, autoscaler = _worker(1, gpus), Autoscaler()
    room = _slots(live_nodes(), worker)
    if autoscaler.may_add_nodes and (room or autoscaler.request(worker, 1, 1)):
        return wanted
    if not room:
        raise InputError(
            f"The cluster has no node with {describe(worker)}, and cannot start one. "
            "Add a GPU node, or leave out --gpus-per-worker."
        )
    return min(room, wanted)
