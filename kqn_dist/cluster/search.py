"""Trials under Ray Tune: in a reused actor with one worker, under Ray Train with more."""

import json
import os
import pickle
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import ray
import torch
from ray import cloudpickle, tune

from kqn_dist.cluster import asha
from kqn_dist.cluster.autoscaler import node_seconds
from kqn_dist.cluster.placement import Placement, live_nodes
from kqn_dist.core.devices import choose_device
from kqn_dist.core.errors import KqnError
from kqn_dist.storage.locations import Location
from kqn_dist.training.loop import Epoch, best_epoch
from kqn_dist.training.trials import Outcome, Trial
from kqn_dist.training.workers import WorkerGroup

RESTARTS = 5
DRIVER_BYTES = 2**30
"""The memory of the four processes that coordinate a Ray Train trial, two of which import PyTorch."""

Listener = Callable[[Trial, Outcome], None]
Sequel = Callable[[], tuple[Trial, int] | None]


def run_trials(
    trials: Sequence[Trial], placement: Placement, listen: Listener, then: Sequel | None = None
) -> None:
    """Run every trial to its end. Those with `rungs` compete under ASHA.

    On a cluster of one machine, `then` may give one more trial, and its threads, when all these have ended.
    It runs in an actor of theirs, which has loaded everything. Trials of several workers skip it.
    """
    # Trials keep their own checkpoints, so Ray's storage need be neither shared nor lasting.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        _run_under_tune(trials, placement, scratch, listen, then if placement.workers == 1 else None)


def _run_under_tune(
    trials: Sequence[Trial], placement: Placement, scratch: str, listen: Listener, then: Sequel | None
) -> None:
    references, wait_seconds = [ray.put(trial) for trial in trials], node_seconds()
    sequel = Location.of(scratch) / "sequel"

    def train(config: dict[str, Any]) -> None:
        is_sequel = config["trial"] == len(references)
        given = _wait_for(sequel) if is_sequel else (ray.get(references[config["trial"]]), placement.cpus)
        if given is None:
            return
        trial, threads = given
        if placement.workers > 1:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as own_scratch:
                _run_under_train(trial, placement, own_scratch, wait_seconds)
        else:
            torch.set_num_threads(threads)
            trial.run(
                WorkerGroup(choose_device("cuda" if placement.gpus else "cpu")),
                lambda curve: None if is_sequel else tune.report(_message(curve)),
            )

    # A function that only waits for Ray Train must not hold a CPU that its workers need.
    memory = min(DRIVER_BYTES, max(node.get("memory", 0) for node in live_nodes()))
    needs = placement.worker if placement.workers == 1 else {"memory": memory}

    def hand_over() -> None:
        if then is not None:
            sequel.write(cloudpickle.dumps(then() if all(trial.outcome() for trial in trials) else None))

    relay = _Relay(trials, listen, hand_over)
    tuner = tune.Tuner(
        tune.with_resources(train, needs),
        param_space={"trial": tune.grid_search(list(range(len(trials) + (then is not None))))},
        tune_config=tune.TuneConfig(
            scheduler=asha.Scheduler(trials) if trials[0].rungs else None,
            max_concurrent_trials=placement.at_once,
            reuse_actors=placement.workers == 1,
        ),
        run_config=tune.RunConfig(
            name=uuid.uuid4().hex,
            storage_path=scratch,
            failure_config=tune.FailureConfig(max_failures=RESTARTS),
            callbacks=[relay],
            verbose=0,
        ),
    )
    try:
        results = tuner.fit()
    except tune.TuneError:
        if relay.error is not None:  # Tune keeps only its text
            raise relay.error from None
        raise
    for trial in trials:
        if trial.outcome() is None:
            error = next(iter(results.errors), None)
            raise KqnError(
                f"Trial {trial.name} kept failing: {str(error).strip().splitlines()[-1]}"
            ) from error


def _wait_for(sequel: Location) -> Any:
    while not sequel.exists():
        time.sleep(0.02)
    return pickle.loads(sequel.read())


def _message(curve: list[Epoch]) -> dict[str, Any]:
    return {
        "epoch": len(curve),
        "auc": best_epoch(curve).valid_auc,
        "curve": json.dumps([astuple(e) for e in curve]),
    }


class _Relay(tune.Callback):
    def __init__(self, trials: Sequence[Trial], listen: Listener, after_all: Callable[[], None]) -> None:
        self._trials, self._listen, self._after_all = trials, listen, after_all
        self._left = set(range(len(trials)))
        self.error: Exception | None = None  # with which the listener ended the search

    def __reduce__(self) -> Any:  # Tune pickles its settings, but only the driver listens
        return tune.Callback, ()

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any
    ) -> None:
        if "curve" in result:
            curve = [Epoch(*epoch) for epoch in json.loads(result["curve"])]
            self._call(self._listen, self._trials[trial.config["trial"]], Outcome("running", curve))

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        if (number := trial.config["trial"]) in self._left:
            self._left.remove(number)
            if outcome := self._trials[number].outcome():
                self._call(self._listen, self._trials[number], outcome)
            if not self._left:
                self._call(self._after_all)

    on_trial_error = on_trial_complete  # of a trial that Tune will not restart again

    def _call(self, function: Callable[..., None], *arguments: object) -> None:
        try:
            function(*arguments)
        except Exception as error:
            self.error = error
            raise tune.TuneError(str(error)) from error


def _run_under_train(trial: Trial, placement: Placement, scratch: str, wait_seconds: float) -> None:
    # Imported here, so that trials of one worker do not wait for them.
    import ray.train
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer, get_device
    from ray.tune.integration.ray_train import TuneReportCallback

    from kqn_dist.cluster.process_group import BoundConfig

    def work() -> None:
        torch.set_num_threads(placement.cpus)
        trial.run(
            WorkerGroup(get_device(), distributed=True), lambda curve: ray.train.report(_message(curve))
        )

    if trial.outcome() is not None:
        trial.run(report=lambda curve: tune.report(_message(curve)))
        return
    # Ray Train's own minute is too short for an autoscaler to bring nodes.
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(wait_seconds)
    # The type checker takes Ray Train's public names for those of its first version.
    TorchTrainer(
        work,
        torch_config=BoundConfig(backend="nccl" if placement.gpus else "gloo", scratch=scratch),
        scaling_config=ScalingConfig(
            num_workers=placement.workers,
            use_gpu=bool(placement.gpus),
            resources_per_worker=placement.worker,
        ),
        run_config=RunConfig(
            name=uuid.uuid4().hex,  # a name that was used before would resume that run
            storage_path=scratch,
            failure_config=FailureConfig(max_failures=RESTARTS, controller_failure_limit=RESTARTS),  # type: ignore[call-arg]
            callbacks=[TuneReportCallback()],  # type: ignore[list-item]
        ),
    ).fit()
