"""`evaluate` and a trial's validation: their time and memory beside 0.1.0, and the error of their AUC."""

import numpy as np

from kqn_dist.training.histograms import Histogram
from kqn_dist.training.metrics import Answers, Logits

HARD_CASES = {
    "ordinary": lambda z, coin: z,
    "99% correct": lambda z, coin: z,
    "a dozen values": lambda z, coin: z.round(),
    "half in a dozen values": lambda z, coin: np.where(coin, z.round(), z),
    "within 0.01 of 1": lambda z, coin: 1 + z / 1000,
    "within 1e-20 of 0": lambda z, coin: z / 1e21,
    "half within 0.001 of 1": lambda z, coin: np.where(coin, 1 + z / 10_000, z),
    "up to 1e30": lambda z, coin: np.sinh(8 * z),
    "nearly sorted": lambda z, coin: z,
}
"""Logits, from the true ones and a coin's tosses."""


def hard_case(name: str, size: int) -> tuple[Logits, Answers]:
    rng = np.random.default_rng(0)
    truth = rng.normal(5.5 if name == "99% correct" else 1, 1.5, size)
    if name == "nearly sorted":
        truth = np.sort(truth) + rng.normal(0, 0.1, size)
    return HARD_CASES[name](truth, rng.random(size) < 0.5).astype(np.float32), rng.logistic(size=size) < truth


def in_parts(logits: Logits, correct: Answers, parts: int) -> Histogram:
    whole = Histogram()
    for some in zip(np.array_split(logits, parts), np.array_split(correct, parts), strict=True):
        part = Histogram()
        part.add(*some)
        whole.merge(part)
    return whole
