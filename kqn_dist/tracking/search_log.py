"""A search in MLflow: a parent run, with a child run for each trial.

The search's own folder is the record. This copies it to MLflow from a thread, in steps that are safe
to repeat, so an outage delays the copy and never the training.
"""

import logging
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from mlflow.entities import Metric
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID, MLFLOW_RUN_NAME, MLFLOW_RUN_NOTE
from mlflow.utils.requirements_utils import warn_dependency_requirement_mismatches

from kqn_dist.core.errors import KqnError
from kqn_dist.storage.locations import Location
from kqn_dist.tracking.datasets import DatasetRecord
from kqn_dist.tracking.store import MAX_RUN_NAME, Store, metrics_at
from kqn_dist.training.trials import Outcome, Trial

_log = logging.getLogger(__name__)
_COPY_SECONDS = 5.0
_STATUS = {"running": "RUNNING", "finished": "FINISHED", "stopped": "FINISHED", "failed": "FAILED"}
# MLflow sorts runs by a metric's last point, so `valid_auc` is no curve: it holds the best epoch's value.
_CURVES = {
    "epoch_valid_auc": "valid_auc",
    "epoch_valid_log_loss": "valid_log_loss",
    "train_loss": "train_loss",  # last, so that an epoch which has it in MLflow has them all
}


def list_packages() -> None:
    """MLflow lists every installed package for the first model that it saves. This does that sooner."""
    warn_dependency_requirement_mismatches(["mlflow"])


@dataclass(frozen=True)
class SearchRun:
    """What is known of a search when it begins."""

    key: str
    name: str
    started: int  # milliseconds since 1970
    params: Mapping[str, object]
    tags: Mapping[str, str]
    training: DatasetRecord
    test: DatasetRecord | None
    labels: Mapping[str, str]  # by trial of the grid, the settings that tell it from the others


@dataclass(frozen=True)
class Times:
    """When a trial ran, in milliseconds since 1970."""

    start: int
    epochs: list[int]  # the end of each
    end: int

    @classmethod
    def of(cls, outcome: Outcome, otherwise: int) -> Times:
        """Release 0.1.0 kept only durations, which are laid end to end from `otherwise`."""
        elapsed = [round(1000 * seconds) for seconds in accumulate(e.seconds for e in outcome.curve)]
        pairs = list(zip(outcome.curve, elapsed, strict=True))
        start = next((e.ended - since for e, since in pairs if e.ended), outcome.started or otherwise)
        epochs = [epoch.ended or start + since for epoch, since in pairs]
        return cls(start, epochs, max(start, *epochs, outcome.ended or 0))


class SearchLog:
    def __init__(self, store: Store, search: SearchRun) -> None:
        self._store, self.search = store, search
        self._parent: str | None = None
        self._runs: dict[str, str] = {}
        self._latest: dict[str, tuple[Trial, Outcome]] = {}
        self._copied: dict[str, Outcome] = {}
        self._epochs: dict[str, int] = {}  # how many MLflow has of a trial, where that is certain
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._copy_until_closed, daemon=True)
        self._thread.start()

    def note(self, trial: Trial, outcome: Outcome) -> None:
        self._latest[trial.name] = (trial, outcome)

    def stop(self) -> None:
        """Stop copying in the background."""
        self._closing.set()
        self._thread.join()

    def flush(self) -> str:
        """Stop the thread and copy what is left. Gives the parent run's id."""
        self.stop()
        return self._store.with_retries(self._copy)

    def attach(self, trial: Trial | None, write: Callable[[Location], None]) -> None:
        """After `flush`: log the files that `write` puts in a folder, to a trial's run or the parent."""
        run = self._parent if trial is None else self._runs[trial.name]
        with tempfile.TemporaryDirectory() as scratch:
            write(Location.of(scratch))
            self._store.with_retries(lambda: self._store.client.log_artifacts(str(run), scratch))

    def rank(self, name: str, rank: int, mean_auc: float | None) -> None:
        """After `flush`: give a trial its place on the leaderboard, which its repeats share."""
        trial, outcome = self._latest[name]
        metrics = metrics_at(self._times(outcome).end, {"rank": rank, "mean_valid_auc": mean_auc})
        winner = {"kqn.winner": "true", MLFLOW_RUN_NAME: f"winner: {self._label(trial)}"[:MAX_RUN_NAME]}
        tags = winner if rank == 1 else {}
        self._store.with_retries(lambda: self._store.log(self._runs[name], metrics=metrics, tags=tags))

    def finish(
        self, params: Mapping[str, object], metrics: Mapping[str, Any], model_id: str, description: str
    ) -> None:
        """End the parent run when its last trial ended, however much later MLflow hears of it."""
        store, run = self._store, str(self._parent)
        ended = max(self.search.started, *(self._times(outcome).end for outcome in self._copied.values()))
        points = [self._of_model(point, model_id) for point in metrics_at(ended, metrics)]
        store.with_retries(lambda: store.log(run, params, points, {MLFLOW_RUN_NOTE: description}))
        store.with_retries(lambda: store.client.set_terminated(run, end_time=ended))

    def abandon(self, status: str) -> None:
        """Leave no run looking alive, as far as MLflow answers at once."""
        self.stop()
        with suppress(KqnError, MlflowException, OSError):
            parent = self._store.with_retries(self._copy, 0)
            alive = [run for name, run in self._runs.items() if self._copied[name].status == "running"]
            for run in (*alive, parent):
                self._store.client.set_terminated(run, status)

    def _of_model(self, point: Metric, model_id: str) -> Metric:
        """The model's own page shows its main measures, each with the data that it was taken on."""
        part, _, measure = point.key.partition("_")
        data = {"valid": self.search.training, "test": self.search.test}.get(part)
        if data is None or measure not in ("auc", "log_loss", "accuracy", "calibration_error"):
            return point
        return Metric(point.key, point.value, point.timestamp, point.step, model_id, data.name, data.digest)

    def _times(self, outcome: Outcome) -> Times:
        return Times.of(outcome, self.search.started)

    def _label(self, trial: Trial) -> str:
        label = trial.network_name if trial.dkt else self.search.labels[trial.name.removesuffix("-refit")]
        return label if trial.valid else f"refit: {label}"

    def _copy_until_closed(self) -> None:
        while True:
            try:
                self._copy()
            except Exception as error:  # `flush` tries again, and reports what is still wrong
                _log.warning("MLflow is behind: %s", error)
            if self._closing.wait(_COPY_SECONDS):
                return

    def _copy(self) -> str:
        store, search = self._store, self.search
        if self._parent is None:
            parent = store.run(search.key, search.name, {"kqn.kind": "search"}, search.started)
            store.log(parent, search.params, tags=search.tags)
            store.log_inputs(parent, [data for data in (search.training, search.test) if data])
            store.client.update_run(parent, "RUNNING")
            self._parent = parent
        for name, (trial, outcome) in list(self._latest.items()):
            if self._copied.get(name) != outcome:
                if name not in self._runs:
                    self._runs[name] = self._open_trial(self._parent, trial, outcome)
                self._copy_trial(name, outcome)
                self._copied[name] = outcome
        return self._parent

    def _open_trial(self, parent: str, trial: Trial, outcome: Outcome) -> str:
        store, label = self._store, self._label(trial)[:MAX_RUN_NAME]
        tags = {MLFLOW_PARENT_RUN_ID: parent, "kqn.kind": "trial" if trial.valid else "refit"}
        run = store.run(f"{self.search.key}-{trial.name}", label, tags, self._times(outcome).start)
        params = trial.settings.suited_to(trial.train.students).as_dict()
        params |= {"network": trial.network_name, "fingerprint": trial.fingerprint}
        store.log(run, params, tags={"kqn.trial": trial.name, MLFLOW_RUN_NAME: label})
        store.log_inputs(run, [self.search.training])
        if outcome.status == "running":  # an interruption may have ended it
            store.client.update_run(run, "RUNNING")
        return run

    def _copy_trial(self, name: str, outcome: Outcome) -> None:
        store, run, times = self._store, self._runs[name], self._times(outcome)
        # A resumed trial repeats the epochs since its checkpoint, at other times. The first points stand.
        logged = self._epochs.pop(name, None)
        if logged is None:
            logged = max((p.step for p in store.client.get_metric_history(run, "train_loss")), default=0)
        points = []
        for epoch, at in zip(outcome.curve[logged:], times.epochs[logged:], strict=True):
            points += metrics_at(at, {key: getattr(epoch, of) for key, of in _CURVES.items()}, epoch.epoch)
        if outcome.status in ("finished", "stopped"):
            best = outcome.best
            summary = {"valid_auc": best.valid_auc, "valid_log_loss": best.valid_log_loss}
            summary |= {"best_epoch": best.epoch, "seconds": outcome.seconds}
            # A run that 0.1.0 began has a curve under these names, which only a later point outranks.
            points += metrics_at(times.end, summary, 0 if outcome.curve[0].ended else len(outcome.curve))
        tags = {} if outcome.status == "running" else {"kqn.outcome": outcome.error or outcome.status}
        store.log(
            run, metrics=points, tags=tags | ({MLFLOW_RUN_NOTE: outcome.error} if outcome.error else {})
        )
        self._epochs[name] = max(logged, len(outcome.curve))
        if outcome.status != "running":
            store.client.set_terminated(run, _STATUS[outcome.status], times.end)
