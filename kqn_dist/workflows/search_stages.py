"""The training that a search does on the cluster: the grid, the winner's refit, and the comparisons."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kqn_dist.cluster import asha
from kqn_dist.cluster.placement import Capacity, Placement, live_nodes
from kqn_dist.cluster.search import Sequel, run_trials
from kqn_dist.cluster.tasks import spread
from kqn_dist.core.errors import InputError
from kqn_dist.core.settings import ARCHITECTURE
from kqn_dist.model.saved import SavedModel
from kqn_dist.tracking.runs import KEPT_TRIALS
from kqn_dist.training.trials import Outcome, Trial
from kqn_dist.workflows.head_start import HeadStart
from kqn_dist.workflows.progress import Progress
from kqn_dist.workflows.search_results import Findings, PointResult, mean_and_deviation
from kqn_dist.workflows.searches import Search, Subject
from kqn_dist.workflows.training_data import TrainingData
from kqn_dist.workflows.trial_results import Aucs, TrialResult, baselines, conclude

Ranked = list[tuple[PointResult, list[Trial]]]  # the points of the grid, best first

_REFITTING = "Refitting the winner on all students"


@dataclass(frozen=True)
class Trained:
    findings: Findings
    model: SavedModel  # the winner, refitted on all students
    kept: list[tuple[Trial, TrialResult]]


def _cost(trial: Trial) -> int:
    return trial.settings.rnn_hidden**2 * (4 if trial.settings.rnn == "lstm" else 3)


def _kept(ranked: Ranked) -> list[Trial]:
    return [point[0] for row, point in ranked[:KEPT_TRIALS] if row.valid_auc is not None]


def _outcome(trial: Trial) -> Outcome:
    outcome = trial.outcome()
    assert outcome is not None
    return outcome


@dataclass(frozen=True)
class Stages:
    search: Search
    subject: Subject
    data: TrainingData
    capacity: Capacity
    checkpoint_seconds: float
    progress: Progress
    note: Callable[[Trial, Outcome], None]  # hears of every trial's progress
    head_start: HeadStart | None  # without one, Ray tasks do what follows the trials

    def run(self) -> Trained:
        points = self._points()
        trials = [trial for point in points for trial in point]
        queue = sorted(trials, key=_cost, reverse=True)  # long trials go first, to finish together
        queue = asha.competing(queue) if self.subject.spec.asha else queue
        self._train("Searching", queue, partial(self._first_refit, points) if self.head_start else None)
        ranked = self._ranked(points)
        best, winner = ranked[0]
        if best.valid_auc is None:
            raise InputError(f"Every trial failed. {best.error}")

        kept, refits = _kept(ranked), [trial.refit(self.data.everyone) for trial in winner]
        finals, own, compared = self._conclude(_REFITTING, refits, kept, True)
        if self.subject.dkt:
            compared |= self._dkt(winner[0], own[0], finals[0])
        tested = [final.measures["auc"] for final in finals if final.measures]
        test_auc, test_auc_std = mean_and_deviation(tested) if tested else (None, None)
        findings = Findings(
            name=self.search.folder.name,
            trials=len(trials),
            best=winner[0].settings.as_dict(),
            best_epoch=refits[0].settings.epochs,
            valid_auc=best.valid_auc,
            valid_auc_std=best.valid_auc_std,
            valid=own[0].measures,
            baselines=compared,
            leaderboard=[row for row, _ in ranked],
            test_auc=test_auc,
            test_auc_std=test_auc_std,
            test=finals[0].measures,
        )
        assert finals[0].model is not None
        return Trained(findings, finals[0].model, list(zip(kept, own, strict=True)))

    def _points(self) -> list[list[Trial]]:
        # Checkpoints and MLflow's runs know the data by the fingerprint that the search began with.
        fingerprint = self.search.record.identity.dataset
        return [
            [
                replace(
                    self.data.trial(folder, settings),
                    fingerprint=fingerprint,
                    checkpoint_seconds=self.checkpoint_seconds,
                )
                for folder, settings in point
            ]
            for point in self.search.trials()
        ]

    def _varied(self, trial: Trial) -> dict[str, Any]:
        return {
            key: getattr(trial.settings, key)
            for key, values in self.subject.spec.grid().items()
            if len(values) > 1 or key in ARCHITECTURE
        }

    def _ranked(self, points: list[list[Trial]]) -> Ranked:
        return sorted(((self._row(p), p) for p in points), key=lambda pair: -(pair[0].valid_auc or -1))

    def _first_refit(self, points: list[list[Trial]]) -> tuple[Trial, int] | None:
        """Once all trials have ended, the refit that can follow them. Meanwhile the driver measures them."""
        assert self.head_start is not None
        if not (kept := _kept(self._ranked(points))):
            return None
        self.progress.stage(_REFITTING)
        self.head_start.begin(kept)
        refit = kept[0].refit(self.data.everyone)
        return refit, self._placement([refit]).cpus

    def _row(self, point: list[Trial]) -> PointResult:
        return PointResult.of(point[0].name, self._varied(point[0]), [_outcome(trial) for trial in point])

    def _placement(self, trials: Sequence[Trial]) -> Placement:
        return self.capacity.place(len(trials), live_nodes())

    def _train(self, stage: str, trials: list[Trial], then: Sequel | None = None) -> None:
        def listen(trial: Trial, outcome: Outcome) -> None:
            self.note(trial, outcome)
            if outcome.status == "running":
                shape = " ".join(f"{key}={value}" for key, value in self._varied(trial).items())
                auc = f", best validation AUC {outcome.best.valid_auc:.4f}" if trial.valid else ""
                self.progress.task(trial.name, f"{shape}: epoch {len(outcome.curve)}{auc}")
            else:
                self.progress.task(trial.name, None)
                self.progress.advance()
                if self.head_start:  # sooner, it would take a core from a trial
                    self.head_start.begin()

        self.progress.stage(stage, len(trials))
        if unfinished := [trial for trial in trials if trial.outcome() is None]:
            queue = trials if trials[0].rungs else unfinished  # ASHA learns the bar from finished trials
            if len(queue) < len(trials):
                self.progress.advance(len(trials) - len(queue))
            run_trials(queue, self._placement(queue), listen, then)
        for trial in trials:
            self.note(trial, _outcome(trial))

    def _conclude(
        self, stage: str, refits: list[Trial], others: list[Trial], with_baselines: bool = False
    ) -> tuple[list[TrialResult], list[TrialResult], Aucs]:
        placement = self._placement(refits)
        if placement.workers > 1 or placement.gpus:
            self._train(stage, refits)
        # Otherwise the task that measures a refit also trains it, which saves starting a process.
        self.progress.stage(stage, len(refits) + len(others) + with_baselines)
        results = []
        for result in self._results([*refits, *others], with_baselines, placement.cpus):
            results.append(result)
            self.progress.advance()
        for refit in refits:
            self.note(refit, _outcome(refit))
        compared = results.pop() if with_baselines else {}
        return results[: len(refits)], results[len(refits) :], compared

    def _results(self, trials: list[Trial], with_baselines: bool, cpus: int) -> Iterator[Any]:
        """Each trial's result, and then the baselines' AUCs."""
        if self.head_start is None:
            tasks: list[Any] = [partial(conclude, self.data, self.subject.test, t, cpus) for t in trials]
            tasks += [partial(baselines, self.data, self.subject.test)] * with_baselines
            yield from spread(operator.call, tasks, cpus)
        else:
            yield from self.head_start.conclude(trials, cpus)
            if with_baselines:
                yield self.head_start.baselines()

    def _dkt(self, winner: Trial, own: TrialResult, final: TrialResult) -> Aucs:
        """The paper's comparisons, with the winner's settings and an LSTM."""
        plain = replace(
            winner,
            folder=winner.folder.parent / "dkt",
            settings=replace(winner.settings, rnn="lstm"),
            dkt=True,
            start=None,
        )
        # Validation gets vectors from a KQN that has not seen the validation students.
        fed = replace(plain, folder=winner.folder.parent / "dkt-kqn", input_vectors=own.skill_vectors)
        self._train("Training DKT", [plain, fed])
        trials = [trial for trial in (plain, fed) if _outcome(trial).status != "failed"]
        compared = {trial.network_name: {"valid_auc": _outcome(trial).best.valid_auc} for trial in trials}
        if self.subject.test is not None and trials:
            vectors = final.skill_vectors
            refits = [
                replace(t.refit(self.data.everyone), input_vectors=vectors if t is fed else None)
                for t in trials
            ]
            for refit, result in zip(refits, self._conclude("Refitting DKT", refits, [])[0], strict=True):
                compared[refit.network_name]["test_auc"] = (result.measures or {})["auc"]
        return compared
