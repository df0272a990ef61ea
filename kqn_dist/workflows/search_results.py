"""What a search found. The fields are the keys of `tune --json`."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kqn_dist.storage.manifests import to_json
from kqn_dist.tracking.models import Registration
from kqn_dist.training.trials import Outcome, Status
from kqn_dist.workflows.comparing import Comparison


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float | None]:
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


@dataclass(frozen=True)
class PointResult:
    """A row of the leaderboard: one point of the grid, over its seeds."""

    trial: str
    settings: dict[str, Any]
    valid_auc: float | None
    valid_auc_std: float | None
    best_epoch: int | None
    epochs: int
    seconds: float
    status: Status
    error: str | None

    @classmethod
    def of(cls, trial: str, settings: dict[str, Any], outcomes: Sequence[Outcome]) -> PointResult:
        first, seconds = outcomes[0], sum(outcome.seconds for outcome in outcomes)
        if failed := next((outcome for outcome in outcomes if outcome.status == "failed"), None):
            return cls(trial, settings, None, None, None, len(first.curve), seconds, "failed", failed.error)
        mean, deviation = mean_and_deviation([outcome.best.valid_auc or 0.0 for outcome in outcomes])
        epochs = len(first.curve)
        return cls(trial, settings, mean, deviation, first.best.epoch, epochs, seconds, first.status, None)


@dataclass(frozen=True, kw_only=True)
class Findings:
    name: str
    trials: int
    best: dict[str, Any]  # the winner's settings
    best_epoch: int
    valid_auc: float | None
    valid_auc_std: float | None
    valid: dict[str, Any] | None
    baselines: dict[str, dict[str, float | None]]
    leaderboard: list[PointResult]
    test_auc: float | None = None
    test_auc_std: float | None = None
    test: dict[str, Any] | None = None
    test_overlap: int | None = None  # the test answers that also stand in the training data

    def as_dict(self) -> dict[str, Any]:
        values = to_json(self)
        if self.test is None:
            return {key: value for key, value in values.items() if not key.startswith("test")}
        return values | {"test_held_out": not self.test_overlap}


@dataclass(frozen=True, kw_only=True)
class SearchResult(Findings):
    """The findings, and where MLflow has them."""

    model: str
    run_id: str
    registered: Registration
    against: Comparison | None = None  # the champion at the time
    not_compared: str | None = None  # or why not
