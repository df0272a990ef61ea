"""`evaluate` and a trial's validation: their time and memory beside 0.1.0, and the error of their AUC."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

import kqn_dist
from benchmarks.measuring import ROOT, Bench, Usage, kqn, python, show
from benchmarks.population import default_model, prepared, released_model
from kqn_dist.core.batch import Codes
from kqn_dist.training.histograms import Histogram
from kqn_dist.training.metrics import Answers, Logits

POPULATIONS = (62_500, 500_000)  # in 4 and 32 shards of one size

_VALIDATING = """import json, sys, kqn_dist
from kqn_dist.data import model_input, preparing
from kqn_dist.training.validation import validate
from kqn_dist.training.workers import WorkerGroup
model, log = kqn_dist.load(sys.argv[2]).saved, preparing.open_prepared([sys.argv[1]])
students = model_input.loader(log, model.skill_ids, context=True).map(model.annotate)
with model.network.frozen() as network:
    print(json.dumps({"auc": validate(network, students, WorkerGroup())[0]}))"""

_VALIDATING_RELEASED = """import json, sys, kqn_dist, torch
from types import SimpleNamespace
from kqn_dist.data.dataset import Dataset
from kqn_dist.storage import Location
from kqn_dist.training.loop import Trainer
from kqn_dist.training.team import Team
model, log = kqn_dist.load(sys.argv[2]).saved, Dataset.open(Location.of(sys.argv[1]))
trainer = SimpleNamespace(_averaged=model.network, _team=Team(), _require_finite=lambda *_: None)
with torch.no_grad():
    print(json.dumps({"auc": Trainer._validate(trainer, log.corpus(model.skill_ids))[0]}))"""

HARD_CASES: dict[str, Callable[[NDArray[Any], Answers], NDArray[Any]]] = {
    "ordinary": lambda z, coin: z,
    "99% correct": lambda z, coin: z,
    "99.999% correct": lambda z, coin: z,
    "a dozen values": lambda z, coin: z.round(),
    "half in a dozen values": lambda z, coin: np.where(coin, z.round(), z),
    "within 0.01 of 1": lambda z, coin: 1 + z / 1000,
    "within 1e-20 of 0": lambda z, coin: z / 1e21,
    "half within 0.001 of 1": lambda z, coin: np.where(coin, 1 + z / 10_000, z),
    "up to 1e30": lambda z, coin: np.sinh(8 * z),
    "nearly sorted by logit": lambda z, coin: z,
    "sorted by answer": lambda z, coin: z,
}
"""Logits, from the true ones and a coin's tosses."""


def hard_case(name: str, size: int) -> tuple[Logits, Answers]:
    rng = np.random.default_rng(0)
    truth = rng.normal({"99% correct": 5.5, "99.999% correct": 12.6}.get(name, 1), 1.5, size)
    if name == "nearly sorted by logit":
        truth = np.sort(truth) + rng.normal(0, 0.1, size)
    logits, correct = HARD_CASES[name](truth, rng.random(size) < 0.5), rng.logistic(size=size) < truth
    order = np.argsort(correct, kind="stable") if name == "sorted by answer" else slice(None)
    return logits[order].astype(np.float32), correct[order]


def in_parts(logits: Logits, correct: Answers, parts: int, skills: Codes | None = None) -> Histogram:
    groups = 1 if skills is None else int(skills.max()) + 1
    whole = Histogram(groups)
    for rows in np.array_split(np.arange(len(logits)), parts):
        part = Histogram(groups)
        part.add(logits[rows], correct[rows], None if skills is None else skills[rows])
        whole.merge(part)
    return whole


def _growth(bench: Bench, title: str, run: Callable[[Path, Path, Path], Usage]) -> None:
    """`run(log, model, source)` at each population. An error is against 0.1.0's exact AUC."""
    released, old = released_model(bench, "gru", 64), bench.baseline
    cases = {
        "0.1.0, skill-only GRU 64": (released, old),
        "skill-only GRU 64": (released, ROOT),
        "default model": (default_model(bench), ROOT),
    }
    runs = [
        [run(prepared(bench, n, source), model, source) for n in POPULATIONS]
        for model, source in cases.values()
    ]
    gap = max(abs(old.result["auc"] - new.result["auc"]) for old, new in zip(*runs[:2], strict=True))
    rows = []
    for name, usages, error in zip(cases, runs, [None, f"{gap:.0e}", None], strict=True):
        costs = [cost for usage in usages for cost in (usage.seconds, f"{usage.total_gb:.2f}")]
        rows.append([name, *costs, usages[-1].total_gb / usages[0].total_gb, error])
    headings = [heading for students in POPULATIONS for heading in (f"{students:,} students: s", "GB")]
    show(title, ["", *headings, "growth in memory", "AUC's error"], rows)


def evaluate(bench: Bench) -> None:
    """The whole command. With over four cores the larger log starts Ray, whose memory then counts too."""

    def run(log: Path, model: Path, source: Path) -> Usage:
        return kqn("evaluate", log, "--model", model, source=source)

    _growth(bench, "`evaluate`, on 50 responses a student", run)


def validation(bench: Bench) -> None:
    """The function that a trial calls after each epoch, alone in a process."""
    _growth(
        bench,
        "Validation, on 50 responses a validation student",
        lambda log, model, source: python(
            "-c", _VALIDATING if source == ROOT else _VALIDATING_RELEASED, log, model, source=source
        ),
    )


def auc_error(bench: Bench) -> None:
    """Against scikit-learn: the worse of 4 and of 256 parts, which is the most shards that a log has."""

    def error(logits: Logits, correct: Answers, skills: Codes | None = None) -> str:
        groups = [slice(None)] if skills is None else [skills == k for k in range(skills.max() + 1)]
        exact = [
            roc_auc_score(correct[rows], logits[rows]) if np.ptp(correct[rows] * 1) else np.nan
            for rows in groups
        ]
        ours = np.array([in_parts(logits, correct, parts, skills).aucs() for parts in (4, 256)], float)
        return f"{np.nanmax(np.abs(ours - exact)):.0e}"

    rows = []
    logs = {
        "ASSIST2015": lambda part: bench.paper("ASSIST2015", part),
        "ASSIST2017": lambda part: bench.questions("assist2017", part),
    }
    for name, log in logs.items():  # trained on the smaller part, so that there are enough answers to pool
        table = kqn_dist.fit(log("test"), epochs=2).predict(log("train")).drop_nulls("probability")
        chances, correct = table["probability"].to_numpy(), table["correct"].cast(pl.Boolean).to_numpy()
        skills = table["skill_id"].rank("dense").to_numpy().astype(np.int32) - 1
        rows.append([name, len(table), error(chances, correct), error(chances, correct, skills)])
    rows += [[name, 2_000_000, error(*hard_case(name, 2_000_000)), None] for name in HARD_CASES]
    show("The error of the AUC from histograms", ["", "answers", "overall", "in the worst skill"], rows)
