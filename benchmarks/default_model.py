"""The default model, with questions, the student's record and breaks, in one process."""

import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
import torch

import kqn_dist
from benchmarks import plain
from benchmarks.measuring import Bench, best_time, best_times, in_process, kqn, show
from kqn_dist.core.settings import Settings
from kqn_dist.data import model_input, simulation
from kqn_dist.data.preparing import read_log
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.model.questions import annotated
from kqn_dist.storage.locations import Location
from kqn_dist.training.difficulty import estimate
from kqn_dist.training.trials import Trial
from kqn_dist.training.workers import WorkerGroup
from kqn_dist.workflows.training_data import TrainingData

QUESTION_SETS = ("assist2009", "statics", "algebra2005", "assist2017_first", "assist2017")


def simulated(students: int, skills: int = 110, questions: int = 5000, **shape: Any) -> pl.DataFrame:
    return pl.concat(simulation.simulate(students, skills, 13, questions=questions, forgetting=1, **shape))


def trial_on(data: object, **values: Any) -> Trial:
    return TrainingData.of(read_log(data, ReadOptions())).trial(Location.of("unused"), Settings.of(values))


def training(bench: Bench) -> None:
    sets: dict[str, object] = {name: bench.questions(name) for name in QUESTION_SETS}
    sets |= {
        "300 simulated students": simulated(300, questions=500),
        "20,000 with 8 answers each": simulated(20_000, mean_length=8),
        "10,000 with 50 answers each": simulated(10_000),
    }
    rows = []
    for name, data in sets.items():
        trial = replace(trial_on(data), valid=None)
        settings = replace(trial.settings, embedding=plain.EMBEDDING)
        network = replace(trial, settings=settings).new_network()
        for parameter in network.parameters():  # so that none is zero, and the comparison covers them all
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        students = annotated(trial.train.head(10**9), trial.questions, out_of_fold=True)
        batches = plain.buckets(students, network, settings)
        rival, (*_, batch, terms) = plain.Plain(network, settings, len(batches)), batches[-1]
        ours = terms.loss(network(batch, terms.targets.queries, None, terms.dropout)[0])
        torch.testing.assert_close(rival(batches[-1]), ours, msg="The plain model is not the same model.")
        mine, theirs = best_times(trial.trainer().run_epoch, partial(rival.train_epoch, batches))
        rows.append([name, settings.batch_size, students.responses / mine / 1000, theirs / mine])
    rows.append(["geometric mean", None, None, statistics.geometric_mean(row[-1] for row in rows)])
    show("Training the default model", ["data", "students a step", "k/s", "× plain PyTorch"], rows)


class Counting(WorkerGroup):
    """One worker, who counts what several would exchange."""

    steps = floats = 0

    def sums(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        self.steps, self.floats = self.steps + 1, self.floats + sum(tensor.numel() for tensor in tensors)
        return tensors


def vocabulary(bench: Bench) -> None:
    rows = []
    for students, shapes in (
        (4000, [(100, 0), (20_000, 0)]),
        (20_000, [(100, 0), (20_000, 0), (200_000, 0)]),
        (60_000, [(100, 100), (100, 20_000), (100, 200_000)]),
    ):
        trials = [trial_on(simulated(students, *shape)) for shape in shapes]
        groups = [Counting() for _ in trials]
        times = best_times(
            *(trial.trainer(group).run_epoch for trial, group in zip(trials, groups, strict=True))
        )
        for trial, group, seconds in zip(trials, groups, times, strict=True):
            weights = sum(parameter.numel() for parameter in trial.new_network().parameters())
            known = len(trial.questions.hashes) - 1, trial.questions.vectors - 1
            speed = sum(trial.train.sizes) / seconds / 1000, times[0] / seconds
            rows.append(
                [students, trial.skills, *known, *speed, f"{group.floats / group.steps / weights:.0%}"]
            )
    header = ["students", "skills", "questions", "with vectors", "k/s", "of its speed with 100", "exchanged"]
    show("An epoch of the default model with a large vocabulary, validation included", header, rows)


def python(bench: Bench) -> None:
    model, rows = kqn_dist.fit(simulated(10_000), epochs=1), []
    for students in (30, 20_000):
        log = simulated(students, first_student=20_000)
        times = (best_time(partial(f, log), 5) for f in (model.predict, model.mastery, model.evaluate))
        rows.append([students, len(log), *(1000 * seconds for seconds in times)])
    header = ["students", "responses", "`predict`", "`mastery`", "`evaluate`"]
    show("Milliseconds for the default model on a Polars frame, conversion included", header, rows)


def estimated(folder: str) -> list[float]:
    dataset, started = read_log(folder, ReadOptions()), time.process_time()
    found = estimate(model_input.loader(dataset, dataset.skills.ids, context=True), len(dataset.skills.ids))
    return [dataset.summary.responses, len(found.hashes) - 1, time.process_time() - started]


def difficulties(bench: Bench) -> None:
    def prepare(folder: Path) -> None:
        shape = ["--students=200000", "--mean-length=100", "--skills=110", "--questions=1000000"]
        kqn("prepare", bench.simulated("questions.parquet", *shape), "--out", folder)

    usage = in_process(estimated, bench.made("questions", prepare))
    show(
        "Estimating difficulties",
        ["answers", "questions", "seconds of one core", "GB"],
        [[*usage.result, usage.largest_gb]],
    )
