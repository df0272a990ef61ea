"""For a small log, the driver measures trials and fits baselines itself, while a worker refits the winner.

A Ray task for that would start a process, whose imports take longer than the work.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, wait

from kqn_dist.data.dataset import Dataset
from kqn_dist.training.trials import Trial
from kqn_dist.workflows import search_logging
from kqn_dist.workflows.training_data import TrainingData
from kqn_dist.workflows.trial_results import Aucs, TrialResult, baselines, conclude

SMALL_RESPONSES = 2**20
"""With more, Ray tasks are worth their start, and Ctrl-C would wait too long for the side thread."""


class HeadStart:
    def __init__(self, side: Executor, data: TrainingData, test: Dataset | None) -> None:
        self._side, self._data, self._test = side, data, test
        self._begun: dict[str, Future[TrialResult]] = {}
        self._baselines: Future[Aucs] | None = None

    def begin(self, ended: Sequence[Trial] = ()) -> None:
        """Start on what needs no trial, unless that has begun, and on measuring these trials."""
        if self._baselines is None:
            self._baselines = self._side.submit(baselines, self._data, self._test)
            self._side.submit(search_logging.warm_up)
        for trial in ended:
            self._begun[trial.name] = self._side.submit(conclude, self._data, self._test, trial)

    def conclude(self, trials: Sequence[Trial], threads: int) -> Iterator[TrialResult]:
        """Each trial's result. One that has not run is trained here."""
        wait(self._begun.values())  # two threads must not make networks, which seeds PyTorch's one generator
        for trial in trials:
            begun = self._begun.get(trial.name)
            yield begun.result() if begun else conclude(self._data, self._test, trial, threads)

    def baselines(self) -> Aucs:
        return self._baselines.result() if self._baselines else baselines(self._data, self._test)
