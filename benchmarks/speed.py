"""Training and scoring in process, against stock PyTorch, pyKT and the machine's limit."""

import itertools
import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl
import torch

from benchmarks import rivals
from benchmarks.measuring import PAPER_SETS, Bench, best_time, best_times, in_process, show
from kqn_dist.core.batch import Histories
from kqn_dist.core.loader import HistoryLoader
from kqn_dist.core.settings import Settings
from kqn_dist.data import simulation
from kqn_dist.data.preparing import read_log
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.model.network import Network
from kqn_dist.model.saved import SavedModel
from kqn_dist.scoring.scorer import Scorer
from kqn_dist.training.loop import Trainer
from kqn_dist.training.metrics import probabilities
from kqn_dist.training.trials import new_network

SIMULATED = {
    "10 skills": {"students": 2000, "skills": 10},
    "20,000 skills": {"students": 1280, "skills": 20_000},
    "short (5)": {"students": 12_000, "mean_length": 5},
    "long (1,000)": {"students": 128, "mean_length": 1000, "skew": 0.1},
    "skewed": {"students": 2000, "skew": 1.6},
}


def untrained(skills: int, rnn: str, size: int) -> tuple[Settings, Network, SavedModel]:
    settings = Settings.of(
        {"recipe": "paper", "rnn": rnn, "rnn_hidden": size, "mlp_hidden": size, "dim": size}
    )
    network, ids = new_network(settings, skills), [f"k{k + 1}" for k in range(skills)]
    saved = SavedModel(
        network.export(),
        settings.as_dict(),
        ids,
        [""] * skills,
        [1] * skills,
        torch.zeros(size),
        torch.eye(size),
    )
    return settings, network, saved


class Case:
    """Ours and stock PyTorch on the same students, with the paper's loss and batch size."""

    def __init__(self, data: object, rnn: str, size: int) -> None:
        dataset = read_log(data, ReadOptions())
        self._shard = dataset.shard(0)
        self.histories: Histories = self._shard.histories
        self.skills, self.responses = int(self.histories.tokens.max()) // 2 + 1, len(self.histories.tokens)
        if dataset.skills.ids[-1].startswith("k"):  # the model has every simulated skill, answered or not
            self.skills = int(dataset.skills.ids[-1][1:])
        settings, network, self.saved = untrained(self.skills, rnn, size)
        self.train = Trainer(settings, network, HistoryLoader.of(self.histories), None).run_epoch
        self._scorer = Scorer(self.saved, self.saved.skill_ids)
        self.rnn, self.size = rnn, size

    def score(self) -> None:
        probabilities(self._scorer.logits(self._shard))

    def stock(self) -> tuple[Callable[[], object], Callable[[], object]]:
        model, batches = rivals.Stock(self.skills, self.rnn, self.size), rivals.buckets(self.histories)
        return partial(model.train_epoch, batches), partial(model.score, batches)

    def rate(self, function: Callable[[], object], repeats: int = 3) -> float:
        """Thousands of responses a second."""
        return self.responses / best_time(function, repeats) / 1000

    def rates(self, *functions: Callable[[], object], repeats: int = 3) -> list[float]:
        return [self.responses / seconds / 1000 for seconds in best_times(*functions, repeats=repeats)]


def machine_flops() -> float:
    matrix = np.ones((2048, 2048), np.float32)
    return 2 * 2048**3 / best_time(lambda: matrix @ matrix, 5)


def kernels(bench: Bench) -> None:
    flops, rows, ratios = machine_flops(), [], []
    sets = {name: bench.paper(name) for name in PAPER_SETS}
    sets |= {name: pl.concat(simulation.simulate(seed=11, **shape)) for name, shape in SIMULATED.items()}
    for (name, data), rnn, size in itertools.product(sets.items(), ("lstm", "gru"), (32, 64, 128)):
        case = Case(data, rnn, size)
        # No product is needed for a student's first response, which meets a zero state, or their last.
        products = np.maximum(case.histories.lengths - 2, 0).sum() / case.responses
        limit = flops / (2 * size * size * (4 if rnn == "lstm" else 3) * products) / 1000
        train, score, stock_train, stock_score = case.rates(case.train, case.score, *case.stock())
        ratios.append((name, train / stock_train, score / stock_score))
        rows.append(
            [
                name,
                f"{rnn.upper()} {size}",
                train,
                ratios[-1][1],
                f"{3 * train / limit:.0%}",
                score,
                ratios[-1][2],
                f"{score / limit:.0%}",
            ]
        )
    header = ["data", "model", "training, k/s", "× stock", "of limit", "scoring, k/s", "× stock", "of limit"]
    show(f"Training and scoring (the machine multiplies matrices at {flops / 1e9:.0f} GFLOP/s)", header, rows)
    groups = {"all": ratios} | {name: [row for row in ratios if row[0] == name] for name in sets}
    show(
        "Against stock PyTorch: geometric mean (lowest) over both cells and three sizes",
        ["data", "training", "scoring"],
        (
            [name, *(_mean_and_lowest([row[i] for row in some]) for i in (1, 2))]
            for name, some in groups.items()
        ),
    )


def _mean_and_lowest(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.1f} ({min(ratios):.1f})"


def pykt(bench: Bench) -> None:
    rows = []
    for name in list(PAPER_SETS)[:3]:
        case = Case(bench.paper(name), "lstm", 128)
        rival = rivals.Pykt(bench.pykt, case.histories, case.skills, "lstm", 128)
        some = rival.batches[:5]  # all batches have one shape, and so one cost
        theirs = [
            case.rate(partial(f, some), 2) * len(some) / len(rival.batches)
            for f in (rival.train_epoch, rival.score)
        ]
        ours = case.rate(case.train), case.rate(case.score)
        rows.append([name, theirs[0], ours[0] / theirs[0], theirs[1], ours[1] / theirs[1]])
    show(
        "Against pyKT's KQN (LSTM 128)",
        ["data", "pyKT training, k/s", "ours, ×", "pyKT scoring, k/s", "ours, ×"],
        rows,
    )


def threads(bench: Bench) -> None:
    rows, cores = [], torch.get_num_threads()
    for rnn, size in (("lstm", 128), ("gru", 128), ("lstm", 64), ("lstm", 32)):
        case, rates = Case(bench.paper("ASSIST2009"), rnn, size), np.zeros((2, 2))
        for count in (1, 2) * 8:
            torch.set_num_threads(count)
            rates[count - 1] = np.maximum(rates[count - 1], case.rates(case.train, case.score, repeats=1))
        rows.append([f"{rnn.upper()} {size}", *(rates[1] / rates[0])])
    torch.set_num_threads(cores)
    show("Two threads over one (ASSIST2009)", ["model", "training", "scoring"], rows)


def against_stock(file: str) -> list[float]:
    case = Case(file, "lstm", 128)
    train, score, stock_train, stock_score = case.rates(case.train, case.score, *case.stock())
    return [train / stock_train, score / stock_score]


def train_only(file: str) -> None:
    Case(file, "lstm", 128).train()


def portability(bench: Bench) -> None:
    held = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    }
    file = bench.paper("ASSIST2009")
    rows = [["both held to AVX2", *in_process(against_stock, file, env=held).result]]
    show("Without AVX-512 (ASSIST2009, LSTM 128)", ["", "training, × stock", "scoring, × stock"], rows)
    show(
        "Memory", ["", "GB"], [["a process that trains that model", in_process(train_only, file).largest_gb]]
    )
