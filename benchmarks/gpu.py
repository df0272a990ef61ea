"""Check the CUDA path against the CPU, and time it.

    python -m benchmarks.gpu DATA [SUITE ...]

It needs neither Ray nor MLflow. `--device cpu` tries the script itself on a machine without a GPU.
"""

import argparse
import itertools
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import kqn_dist
from benchmarks import gpu_speed
from benchmarks.default_model import trial_on
from benchmarks.measuring import Bench, show
from kqn_dist.core.devices import choose_device, exact_arithmetic
from kqn_dist.model.questions import annotated
from kqn_dist.model.targets import Queries
from kqn_dist.ops import cuda, recurrence
from kqn_dist.training.trials import Trial
from kqn_dist.training.workers import WorkerGroup

TOLERANCE = 1e-4
"""TF32 would give about 1e-3."""


def logits_and_gradients(trial: Trial, device: torch.device) -> list[torch.Tensor]:
    batch = annotated(trial.train.head(10**9).span(0, 60), trial.questions, out_of_fold=True)
    network, noise = trial.new_network(), torch.Generator().manual_seed(0)
    for parameter in network.parameters():  # so that none is zero, and the comparison covers them all
        parameter.data.add_(torch.randn(parameter.shape, generator=noise), alpha=0.03)
    with exact_arithmetic(device):
        logits, _ = network.to(device)(batch, Queries.own(batch))
        gradients = torch.autograd.grad(logits.sin().sum(), [*network.parameters()], materialize_grads=True)
    return [tensor.detach().cpu() for tensor in (logits, *gradients)]


def arithmetic(bench: Bench, device: torch.device) -> None:
    """Nothing here sets a flag of PyTorch's arithmetic that training does not."""
    if device.type == "cuda" and not cuda.available(device):
        raise SystemExit("Triton cannot run here.")
    shapes = [{"rnn_hidden": size} for size in (13, 64, 100, 128)] + [{"embedding": 32}, {"recipe": "paper"}]
    limits = {
        "Triton": (cuda, "MAX_HIDDEN", cuda.MAX_HIDDEN),
        "in spans": (recurrence, "MAX_STEPS", 100),
        "cuDNN": (cuda, "MAX_HIDDEN", 0),
    }
    rows = []
    for rnn, values in itertools.product(("gru", "lstm"), shapes):
        trial = trial_on(bench.questions("assist2009"), rnn=rnn, **values)
        expected, errors = logits_and_gradients(trial, torch.device("cpu")), []
        for limit in limits.values():
            with patch.object(*limit):
                pairs = zip(expected, logits_and_gradients(trial, device), strict=True)
            errors.append(np.max([(a - b).abs().max() / a.abs().max().clamp(min=1e-6) for a, b in pairs]))
        rows.append([rnn, *(f"{key}={value}" for key, value in values.items()), *errors])
    title = (
        "The largest difference from the CPU in logits and gradients, relative to each one's largest value"
    )
    show(title, ["cell", "setting", *limits], [[*row[:2], *(f"{e:.0e}" for e in row[2:])] for row in rows])
    if not np.max([row[2:] for row in rows]) < TOLERANCE:
        raise SystemExit(f"A difference is over {TOLERANCE}.")


def repeatability(bench: Bench, device: torch.device) -> None:
    trial = replace(trial_on(bench.questions("assist2009")), valid=None)
    first, second = (trial.trainer(WorkerGroup(device)) for _ in range(2))
    first.run_epoch()
    second.restore(first.checkpoint(""), "")
    if (losses := [trainer.run_epoch().train_loss for trainer in (first, second)])[0] != losses[1]:
        raise SystemExit(f"A run and its resumed copy gave the losses {losses}.")
    print("A resumed run repeats the uninterrupted one exactly.")
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True, action="always") as caught:
            first.run_epoch()
        torch.cuda.set_sync_debug_mode("default")
        waits = sum("synchroniz" in str(warning.message) for warning in caught)
        steps = -(-trial.train.students // trial.settings.batch_size)
        print(f"An epoch of {steps} steps waits for the device {waits} times.\n")


def accuracy(bench: Bench, device: torch.device) -> None:
    train, test = (bench.questions("assist2009", part) for part in ("train", "test"))
    models = [kqn_dist.fit(train, place) for place in ("cpu", device)]
    rows = []
    for place, model in zip(("CPU", "GPU"), models, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            model.save(folder)
            moved = kqn_dist.load(folder, device)
        gaps = [
            (getattr(model, table)(test)["probability"] - getattr(moved, table)(test)["probability"])
            .abs()
            .max()
            for table in ("predict", "mastery")
        ]
        aucs = (f"{100 * scorer.evaluate(test)['auc']:.3f}" for scorer in (model, moved))
        rows.append([place, *aucs, f"{max(gaps):.0e}"])
        if not max(gaps) < TOLERANCE:
            raise SystemExit(f"The GPU's probabilities differ from the CPU's by {gaps}.")
    header = [
        "trained on",
        "test AUC, scored on the CPU",
        "on the GPU",
        "largest difference of a probability",
    ]
    show("The default model on assist2009", header, rows)


SUITES = {
    suite.__name__: suite
    for suite in (
        arithmetic,
        repeatability,
        accuracy,
        gpu_speed.recurrence,
        gpu_speed.epochs,
        gpu_speed.scoring,
        gpu_speed.sharing,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    chosen = choose_device(arguments.device)
    card = torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}\n")
    for name in arguments.suites or SUITES:
        SUITES[name](Bench(arguments.data, Path()), chosen)
