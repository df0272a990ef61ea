"""pyKT's simpleKT and AKT on a log with questions, with our split of its students.

    python -m benchmarks.peers QUESTIONS assist2009 statics --pykt pykt-toolkit

QUESTIONS holds NAME_train.csv.gz and NAME_test.csv.gz. `--pykt` is a clone of pyKT's repository: its
release has no simpleKT. Each point's result is kept under `--out`, so an interrupted run carries on.

Training follows pyKT: windows of 200 answers, Adam, and the epoch with the best validation AUC. Windows of
like length share a batch, which saves the padding. To predict, windows overlap by half, so every answer
but a student's first is a target and has at least 100 answers, or all that there are, before it.
"""

import copy
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import polars as pl
import torch
import typer
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import binary_cross_entropy
from torch.nn.utils.rnn import pad_sequence

import kqn_dist
from benchmarks.measuring import Bench, show
from benchmarks.rivals import pykt_module
from kqn_dist.data.preparing import read_log
from kqn_dist.data.reading.options import ReadOptions

WINDOW, BATCH, EPOCHS, PATIENCE = 200, 32, 40, 3
POINTS = {  # on assist2009, validation chooses the second of each
    "simpleKT": [
        {"d_model": 64, "n_blocks": 1, "dropout": 0.1, "rate": 0.002},
        {"d_model": 128, "n_blocks": 2, "dropout": 0.1, "rate": 0.001},
        {"d_model": 64, "n_blocks": 2, "dropout": 0.3, "rate": 0.002},
    ],
    "AKT": [
        {"d_model": 64, "n_blocks": 1, "dropout": 0.1, "rate": 0.002},
        {"d_model": 128, "n_blocks": 1, "dropout": 0.1, "rate": 0.001},
        {"d_model": 64, "n_blocks": 1, "dropout": 0.2, "rate": 0.005},
    ],
}
PUBLISHED = {("assist2009", "simpleKT"): 77.4, ("assist2009", "AKT"): 78.5, ("statics", "AKT"): 83.1}


class Log:
    """Each student as rows of question, skill and answer."""

    def __init__(self, folder: Path, name: str) -> None:
        train, test = (folder / f"{name}_{part}.csv.gz" for part in ("train", "test"))
        validation = [
            s.students["student_id"].filter(s.is_validation()) for s in read_log(train, ReadOptions())
        ]
        held_out = pl.col("user_id").cast(pl.String).is_in(pl.concat(validation).implode())
        parts = pl.when(held_out).then(pl.lit("valid")).otherwise(pl.lit("train"))
        log = pl.concat(
            [pl.read_csv(train).with_columns(part=parts), pl.read_csv(test).with_columns(part=pl.lit("test"))]
        )
        log = log.with_columns(pl.col("item_id", "skill_id").rank("dense").cast(pl.Int64))  # 0 is the padding
        self.questions, self.skills = log["item_id"].max() + 1, log["skill_id"].max() + 1
        self.students: dict[str, list[Tensor]] = {"train": [], "valid": [], "test": []}
        for (part, _), rows in log.group_by("part", "user_id", maintain_order=True):
            self.students[part].append(torch.tensor(rows.select("item_id", "skill_id", "correct").to_numpy()))

    def batches(self, part: str, rng: np.random.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """Padded windows, and which of their answers are targets."""
        stride, windows = WINDOW if part == "train" else WINDOW // 2, []
        for student in self.students[part]:
            for first in range(0, len(student), stride):
                window, context = student[first : first + WINDOW], max(1, (WINDOW - stride) * (first > 0))
                if len(window) > context:
                    windows.append((window, torch.arange(len(window)) >= context))
        windows.sort(key=lambda pair: len(pair[0]) * rng.uniform(0.8, 1.25))
        for first in rng.permutation(range(0, len(windows), BATCH)):
            rows, targets = zip(*windows[first : first + BATCH], strict=True)
            yield pad_sequence(rows, batch_first=True), pad_sequence(targets, batch_first=True)


def predict(model: Any, rows: Tensor) -> tuple[Tensor, Tensor | float]:
    """The probabilities, and the model's own penalty."""
    questions, skills, answers = rows.unbind(2)
    if type(model).__name__ == "AKT":
        return model(skills, answers, questions)
    columns = {"qseqs": questions, "cseqs": skills, "rseqs": answers}
    return model(
        {k: v[:, :-1] for k, v in columns.items()} | {f"shft_{k}": v[:, 1:] for k, v in columns.items()}
    ), 0.0


@torch.no_grad()
def auc(model: Any, log: Log, part: str) -> float:
    batches = log.batches(part, np.random.default_rng(0))
    pairs = [(rows[..., 2][targets], predict(model.eval(), rows)[0][targets]) for rows, targets in batches]
    return 100 * roc_auc_score(*map(torch.cat, zip(*pairs, strict=True)))


def train(
    kind: Any, log: Log, rate: float, clock: Callable[[], float] = time.process_time, **shape: Any
) -> dict[str, float]:
    """`seconds` are those on `clock` until the best epoch has been validated."""
    torch.manual_seed(0)
    model = kind(log.skills, log.questions, num_attn_heads=4, final_fc_dim=256, **shape)
    optimiser, rng = torch.optim.Adam(model.parameters(), rate, fused=True), np.random.default_rng(0)
    started, best, kept = clock(), {"valid_auc": 0.0, "epoch": 0}, model
    for epoch in range(1, EPOCHS + 1):
        for rows, targets in log.batches("train", rng):
            chances, penalty = predict(model.train(), rows)
            optimiser.zero_grad()
            # Weighted by its size, so that a batch of short windows counts for no more than it holds.
            loss = binary_cross_entropy(chances[targets], rows[..., 2][targets].float()) + penalty
            (loss * targets.sum() / (BATCH * WINDOW)).backward()
            optimiser.step()
        if (valid := auc(model, log, "valid")) > best["valid_auc"]:
            best, kept = (
                {"valid_auc": valid, "epoch": epoch, "seconds": clock() - started},
                copy.deepcopy(model),
            )
        if epoch - best["epoch"] >= PATIENCE:
            break
    return best | {"test_auc": auc(kept, log, "test")}


def race(bench: Bench) -> None:
    """All have all cores. `fit` starts from the raw file, and a peer from tensors, at its best point."""
    file, fits, rows = bench.questions("assist2009"), [], []
    kqn_dist.fit(bench.questions("algebra2005"), epochs=1)  # the imports, and numba's
    for epochs in (1, 2, 3):
        started = time.perf_counter()
        valid = 100 * kqn_dist.fit(file, epochs=epochs).valid_auc
        fits.append((time.perf_counter() - started, epochs, valid))
    log = Log(file.parent, "assist2009")
    torch.set_flush_denormal(True)
    for model, points in POINTS.items():
        best = train(
            getattr(pykt_module(model.lower(), bench.pykt), model), log, clock=time.perf_counter, **points[1]
        )
        seconds, epochs, valid = next(fit for fit in fits if fit[2] >= best["valid_auc"])
        theirs, ours = f"{best['valid_auc']:.2f}", f"{valid:.2f}"
        rows.append([model, theirs, best["seconds"], ours, epochs, seconds, best["seconds"] / seconds])
    torch.set_flush_denormal(False)
    header = ["peer", "its best validation AUC", "seconds", "`fit`'s", "epochs", "seconds", "ratio"]
    show("Time to accuracy on assist2009", header, rows)


def main(
    questions: Path,
    names: list[str],
    pykt: Annotated[Path, typer.Option(help="A clone of pyKT's repository.")],
    out: Path = Path("benchmark-runs/peers"),
) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments for rare questions would slow every step
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in names:
        log = Log(questions, name)
        for model, points in POINTS.items():
            kind, results = getattr(pykt_module(model.lower(), pykt), model), []
            for point in points:
                file = out / f"{name}-{model}-{'-'.join(map(str, point.values()))}.json"
                if not file.exists():
                    file.write_text(json.dumps(train(kind, log, **point)))
                results.append(json.loads(file.read_text()) | {"point": point})
            best = max(results, key=lambda result: result["valid_auc"])
            point = ", ".join(f"{key} {value}" for key, value in best["point"].items())
            aucs = (f"{best[key]:.2f}" for key in ("valid_auc", "test_auc"))
            rows.append([name, model, point, best["seconds"], *aucs, PUBLISHED.get((name, model))])
    header = [
        "data",
        "model",
        "chosen point",
        "seconds to its best epoch",
        "validation AUC",
        "test AUC",
        "published",
    ]
    show("pyKT's models, on one core", header, rows)


if __name__ == "__main__":
    typer.run(main)
