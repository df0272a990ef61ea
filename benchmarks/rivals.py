"""What kqn-dist is timed against."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits, normalize
from torch.nn.utils.rnn import pad_sequence

from kqn_dist.core.batch import Histories

BATCH = 128
Padded = tuple[Tensor, Tensor]  # tokens, and which of the steps after the first are targets


def padded(sequences: Sequence[Tensor], width: int = 2) -> Padded:
    tokens = pad_sequence([*sequences, torch.zeros(width, dtype=torch.long)], batch_first=True)[:-1]
    return tokens, torch.arange(1, tokens.shape[1]) < torch.tensor([len(s) for s in sequences])[:, None]


def sequences_of(histories: Histories) -> list[Tensor]:
    return list(torch.tensor(histories.tokens).long().split(histories.lengths.tolist()))


def buckets(histories: Histories) -> list[Padded]:
    """Students sorted by length, so that there is little padding."""
    ordered = sorted(sequences_of(histories), key=len)
    return [padded(ordered[first : first + BATCH]) for first in range(0, len(ordered), BATCH)]


class Stock(nn.Module):
    """The fastest plain PyTorch that we found: a 32-wide embedding into nn.LSTM or nn.GRU, padded
    length buckets, the skill encoder once a step, and fused Adam."""

    def __init__(self, skills: int, rnn: str, size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2 * skills, 32)
        self.rnn = {"lstm": nn.LSTM, "gru": nn.GRU}[rnn](32, size, batch_first=True)
        self.knowledge = nn.Sequential(nn.Dropout(0.4), nn.Linear(size, size))
        self.skill_rows = nn.Parameter(torch.randn(skills, size))
        self.skill_output = nn.Sequential(nn.ReLU(), nn.Linear(size, size), nn.ReLU())
        self.optimiser = torch.optim.Adam(self.parameters(), fused=True)

    def vectors(self) -> Tensor:
        return normalize(self.skill_output(self.skill_rows))

    def forward(self, tokens: Tensor, vectors: Tensor) -> Tensor:
        states = self.knowledge(self.rnn(self.embedding(tokens[:, :-1]))[0])
        return (states * nn.functional.embedding(tokens[:, 1:] >> 1, vectors)).sum(2)

    def train_epoch(self, batches: Sequence[Padded]) -> None:
        self.train()
        for tokens, scored in batches:
            self.optimiser.zero_grad()
            losses = binary_cross_entropy_with_logits(
                self(tokens, self.vectors()), (tokens[:, 1:] & 1).float(), scored.float(), reduction="sum"
            )
            (losses / scored.sum().clamp(min=1)).backward()
            self.optimiser.step()

    @torch.inference_mode()
    def score(self, batches: Sequence[Padded]) -> list[Tensor]:
        vectors = self.eval().vectors()
        return [self(tokens, vectors).sigmoid() for tokens, _ in batches]


class Pykt:
    """pyKT's own KQN class, on shuffled 200-step windows as pyKT feeds it."""

    def __init__(self, clone: Path | None, histories: Histories, skills: int, rnn: str, size: int) -> None:
        self.model = pykt_module("kqn", clone).KQN(skills, size, size, size, 0.4, rnn_type=rnn)
        self.optimiser = torch.optim.Adam(self.model.parameters())
        windows = [window for sequence in sequences_of(histories) for window in sequence.split(200)]
        windows = [windows[i] for i in np.random.default_rng(0).permutation(len(windows))]
        self.batches = [
            padded(windows[first : first + BATCH], 200) for first in range(0, len(windows), BATCH)
        ]

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens[:, :-1] >> 1, tokens[:, :-1] & 1, tokens[:, 1:] >> 1)

    def train_epoch(self, batches: Sequence[Padded]) -> None:
        self.model.train()
        for tokens, scored in batches:
            self.optimiser.zero_grad()
            binary_cross_entropy(self.forward(tokens)[scored], (tokens[:, 1:] & 1).float()[scored]).backward()
            self.optimiser.step()

    @torch.no_grad()
    def score(self, batches: Sequence[Padded]) -> list[Tensor]:
        self.model.eval()
        return [self.forward(tokens) for tokens, _ in batches]


def pykt_module(name: str, clone: Path | None) -> ModuleType:
    """One file of pyKT's models, from a clone: its release has no simpleKT.

    Importing the package itself would need all of pyKT's dependencies.
    """
    if clone is None:
        raise SystemExit("This suite needs --pykt, a clone of github.com/pykt-team/pykt-toolkit.")
    models = sys.modules.setdefault("pykt_models", ModuleType("pykt_models"))
    models.__path__ = [str(clone / "pykt/models")]
    return importlib.import_module(f"pykt_models.{name}")
