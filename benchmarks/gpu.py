"""Check the CUDA path against the CPU, train on ASSIST2009, and time it against plain cuDNN.

    python -m benchmarks.gpu DKVMN/data

It needs only the packages that kqn_dist.model and kqn_dist.training import. `--device cpu` tries
the script itself on a machine without a GPU.
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.nn.functional import one_hot

from benchmarks import rivals
from kqn_dist.core.batch import Histories
from kqn_dist.core.devices import choose_device
from kqn_dist.core.loader import HistoryLoader
from kqn_dist.core.settings import Settings
from kqn_dist.model.targets import Queries
from kqn_dist.ops import recurrence, reference
from kqn_dist.training import evaluation
from kqn_dist.training.loop import Trainer
from kqn_dist.training.trials import new_network
from kqn_dist.training.workers import WorkerGroup

SKILLS = 110


def read(file: Path) -> Histories:
    """Without kqn_dist.data, which needs Polars."""
    lines = [np.array(line.strip(",").split(","), np.int32) for line in file.read_text().split()]
    lengths, skills, answers = (np.concatenate(lines[first::3]) for first in range(3))
    return Histories.of(lengths, skills - 1, answers)


def largest_error(batch: Histories, settings: Settings, device: str) -> float:
    """Of logits and gradients, relative to each one's largest value."""
    results = []
    for place, backend_for in (("cpu", recurrence.backend_for), (device, lambda _: reference)):
        network = new_network(settings, SKILLS).to(place)
        with patch.object(recurrence, "backend_for", backend_for):
            logits, _ = network(batch, Queries.own(batch))
            logits.sin().sum().backward()
        gradients = [p.grad for p in network.parameters() if p.grad is not None]
        results.append([tensor.detach().cpu() for tensor in (logits, *gradients) if tensor.any()])
    return max(float((a - b).abs().max() / a.abs().max()) for a, b in zip(*results, strict=True))


def trainer(settings: Settings, train: Histories, device: str, valid: Histories | None = None) -> Trainer:
    loaders = HistoryLoader.of(train), valid and HistoryLoader.of(valid)
    return Trainer(settings, new_network(settings, SKILLS), *loaders, WorkerGroup(device))


def check(train: Histories, device: str) -> None:
    """Nothing here sets a flag of PyTorch's arithmetic: these are the settings that ship."""
    batch = train.take(np.arange(40))
    for recipe, rnn in itertools.product(("default", "paper"), ("lstm", "gru")):
        error = largest_error(batch, Settings.of({"recipe": recipe, "rnn": rnn}), device)
        print(f"{recipe} recipe, {rnn}: {device} differs from the fused CPU back end by {error:.1e}")
        if not error < 1e-4:
            raise SystemExit("That is too much: TF32 would give about 1e-3.")
    losses = [trainer(Settings(), batch, device).run_epoch().train_loss for _ in range(2)]
    if losses[0] != losses[1]:
        raise SystemExit(f"The same seed gave the losses {losses}.")
    if device != "cpu":
        ten_steps = trainer(Settings(batch_size=4), batch, device)
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True, action="always") as caught:
            ten_steps.run_epoch()
        torch.cuda.set_sync_debug_mode("default")
        waits = sum("synchroniz" in str(warning.message) for warning in caught)
        print(f"an epoch of 10 steps waited for the device {waits} times; 11 is the aim")


class OneHot(rivals.Stock):
    """The paper's input: padded one-hot responses into cuDNN."""

    def __init__(self, device: str) -> None:
        super().__init__(SKILLS, "lstm", 128)
        self.embedding.forward = lambda tokens: one_hot(tokens, 2 * SKILLS).float()
        self.rnn = torch.nn.LSTM(2 * SKILLS, 128, batch_first=True)
        self.optimiser = torch.optim.Adam(self.to(device).parameters(), fused=True)


def seconds(epoch: Callable[[], object], device: str) -> float:
    for _ in range(2):  # the first warms up
        started = time.perf_counter()
        epoch()
        if device != "cpu":
            torch.cuda.synchronize()
    return time.perf_counter() - started


def main(data: Path, device: str, epochs: int) -> None:
    train, test = (
        read(data / f"assist2009_updated/assist2009_updated_{part}.csv") for part in ("train", "test")
    )
    choose_device(device)
    check(train, device)

    order, fifth = np.random.default_rng(0).permutation(len(train)), len(train) // 5
    network = trainer(
        Settings(epochs=epochs), train.take(order[fifth:]), device, train.take(order[:fifth])
    ).run()
    print(f"test AUC {evaluation.measure(network.to(device), [test])['auc']:.4f}")

    settings = Settings.of(
        {"recipe": "paper", "rnn": "lstm", "rnn_hidden": 128, "mlp_hidden": 128, "dim": 128}
    )
    ours = seconds(trainer(settings, train, device).run_epoch, device)
    with patch.object(reference, "ONE_HOT_ROWS", 0):
        stepped = seconds(trainer(settings, train, device).run_epoch, device)
    sequences, plain = rivals.sequences_of(train.take(order)), OneHot(device)
    batches = [
        [t.to(device) for t in rivals.padded(sequences[i : i + rivals.BATCH])]
        for i in range(0, len(sequences), rivals.BATCH)
    ]
    theirs = seconds(lambda: plain.train_epoch(batches), device)
    print(f"an epoch: ours {ours:.2f} s, padded one-hot {theirs:.2f} s, ratio {theirs / ours:.2f}")
    print(f"stepping the cell, as for many skills: {stepped:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--epochs", type=int, default=50)
    main(**vars(parser.parse_args()))
