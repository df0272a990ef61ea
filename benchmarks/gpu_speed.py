"""Speed on a GPU: the suites of `benchmarks.gpu` that time things."""

import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_sequence

import kqn_dist
from benchmarks import rivals
from benchmarks.default_model import simulated, trial_on
from benchmarks.measuring import Bench, best_times, show
from kqn_dist.core.batch import Histories
from kqn_dist.core.devices import exact_arithmetic
from kqn_dist.model.network import one_hot_responses
from kqn_dist.ops import cuda, reference
from kqn_dist.ops.operands import Weights
from kqn_dist.training.workers import WorkerGroup

SHARING_SECONDS = 4


def times_on(device: torch.device, *functions: Callable[[], object], repeats: int = 3) -> list[float]:
    def to_the_end(function: Callable[[], object]) -> None:
        function()
        torch.get_device_module(device).synchronize()

    return best_times(*(partial(to_the_end, function) for function in functions), repeats=repeats)


def _fused_pass(batches: list[Histories], skills: int, layer: nn.RNNBase) -> Callable[[], None]:
    recurrent, (gates, hidden) = layer.weight_hh_l0, layer.weight_hh_l0.shape
    table = torch.randn(2 * skills, gates, device=recurrent.device, requires_grad=True)
    weights = Weights(table, recurrent, recurrent.new_zeros(hidden), None, None)
    if recurrent.is_cuda:
        from kqn_dist.ops.cuda.fused import states_of
    else:
        states_of = reference.states_of

    def run() -> None:
        with exact_arithmetic(table.device):
            for batch in batches:
                start = table.new_zeros(len(batch), weights.state_size)
                states, _ = states_of(weights, one_hot_responses(batch), start)
                torch.autograd.grad(states, (table, recurrent), states.detach())

    return run


def _cudnn_pass(batches: list[Histories], skills: int, layer: nn.RNNBase, packed: bool) -> Callable[[], None]:
    device, join = (
        layer.weight_hh_l0.device,
        partial(pack_sequence, enforce_sorted=False) if packed else pad_sequence,
    )
    embedding = nn.Embedding(2 * skills, layer.input_size, device=device)
    tokens = [join(rivals.sequences_of(batch)).to(device) for batch in batches]

    def run() -> None:
        for some in tokens:
            if packed:
                states = layer(PackedSequence(embedding(some.data), some.batch_sizes))[0].data
            else:
                states = layer(embedding(some))[0]
            torch.autograd.grad(states, (embedding.weight, *layer.parameters()), states.detach())

    return run


def recurrence(bench: Bench, device: torch.device) -> None:
    """cuDNN has a 32-wide embedding, inputs that are already on the card, and its default, TF32."""
    rows = []
    for name, size, ordered in (
        ("ASSIST2009", 128, False),
        ("ASSIST2009", 128, True),
        ("ASSIST2015", 256, False),
        ("Statics2011", 4, False),
        ("Synthetic-5", 128, False),
    ):
        trial = trial_on(bench.paper(name), recipe="paper")
        students = trial.train.head(10**9)
        order = np.random.default_rng(0).permutation(len(students))[: 8 * size]
        order = order[np.argsort(students.lengths[order])] if ordered else order
        batches, ratios = [students.take(some) for some in np.split(order, 8)], []
        for cell, hidden in itertools.product((nn.GRU, nn.LSTM), (32, 64, 128)):
            operands = batches, trial.skills, cell(32, hidden, device=device)
            passes = _fused_pass(*operands), _cudnn_pass(*operands, False), _cudnn_pass(*operands, True)
            ours, *theirs = times_on(device, *passes)
            ratios.append(min(theirs) / ours)
        rows.append([name + ", by length" * ordered, size, *ratios])
    header = [f"{cell} {hidden}" for cell in ("GRU", "LSTM") for hidden in (32, 64, 128)]
    title = "The recurrence, forward and backward, as a multiple of the faster of padded and packed cuDNN"
    show(title, ["data", "students a batch", *header], rows)
    print(f"Geometric mean: {statistics.geometric_mean(r for row in rows for r in row[2:]):.1f}\n")


def epochs(bench: Bench, device: torch.device) -> None:
    def on_cudnn(epoch: Callable[[], object]) -> None:
        with patch.object(cuda, "MAX_HIDDEN", 0):
            epoch()

    large = {"recipe": "paper", "rnn": "lstm", "rnn_hidden": 128, "mlp_hidden": 128, "dim": 128}
    rows, threads = [], torch.get_num_threads()
    torch.set_num_threads(2)
    for name, data, values in (
        ("assist2009, default", bench.questions("assist2009"), {}),
        ("ASSIST2009, the paper's LSTM 128", bench.paper("ASSIST2009"), large),
        ("16,000 × 200 answers, default", simulated(16_000, mean_length=200), {}),
    ):
        trial = replace(trial_on(data, **values), valid=None)
        fused, library, cpu = (trial.trainer(WorkerGroup(on)).run_epoch for on in (device, device, "cpu"))
        times = times_on(device, fused, cpu)
        times += times_on(device, partial(on_cudnn, library), repeats=2) if values is large else [None]
        speeds = [seconds and sum(trial.train.sizes) / seconds / 1000 for seconds in times]
        rows.append([name, trial.settings.batch_size, *speeds])
    torch.set_num_threads(threads)
    header = ["data and model", "students a step", "GPU", "2 cores", "GPU without Triton"]
    show("Training, in thousands of responses a second", header, rows)


def scoring(bench: Bench, device: torch.device) -> None:
    model, log = kqn_dist.fit(simulated(3000), "cpu", epochs=1), simulated(100_000, first_student=20_000)
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        moved = kqn_dist.load(folder, device)
    rows, threads = [], torch.get_num_threads()
    torch.set_num_threads(2)
    for method in ("predict", "evaluate"):
        times = times_on(device, *(partial(getattr(on, method), log) for on in (moved, model)), repeats=2)
        rows.append([f"`{method}`", *times])
    torch.set_num_threads(threads)
    show("Seconds for 100,000 students in a Polars frame", ["method", "GPU", "2 cores"], rows)


def _train_in_turns(file: Path, device: torch.device, place: int, counts: list[int], shared: Any) -> None:
    barrier, speeds = shared
    torch.set_num_threads(1)
    trial = replace(trial_on(file, seed=place), valid=None)
    epoch = trial.trainer(WorkerGroup(device)).run_epoch
    epoch()
    for turn, count in enumerate(counts):
        barrier.wait()
        started, done = time.perf_counter(), 0
        while place < count and time.perf_counter() - started < SHARING_SECONDS:
            epoch()
            done += sum(trial.train.sizes)
        with speeds.get_lock():
            speeds[turn] += done / (time.perf_counter() - started)


def sharing(bench: Bench, device: torch.device) -> None:
    """Each trial is a process with a core of its own, as under `tune`."""
    context = multiprocessing.get_context("spawn")
    counts = [count for count in (1, 2, 3, 4, 6, 8) if count <= multiprocessing.cpu_count()]
    _, speeds = shared = context.Barrier(counts[-1], timeout=300), context.Array("d", len(counts))
    trials = [
        context.Process(
            target=_train_in_turns, args=(bench.questions("assist2009"), device, i, counts, shared)
        )
        for i in range(counts[-1])
    ]
    for trial in trials:
        trial.start()
    for trial in trials:
        trial.join()
    if any(trial.exitcode for trial in trials):
        raise SystemExit("A trial failed.")
    rows = [[count, speed / 1000, speed / speeds[0]] for count, speed in zip(counts, speeds, strict=True)]
    show("Default trials on assist2009 that share a card", ["trials", "k/s in all", "× one trial"], rows)
