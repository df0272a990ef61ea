"""Logistic regressions on counts of past successes and failures, each taken as log(1 + count)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kqn_dist.core.batch import Flags, Histories
from kqn_dist.model.questions import HashIndex
from kqn_dist.training.baselines.predictors import Predictor
from kqn_dist.training.baselines.sequences import Sequences
from kqn_dist.training.difficulty import shares_of

Term = tuple[NDArray[Any] | int, NDArray[Any] | float, int]
"""A family of weights: the one that each response uses, what multiplies it, and how many there are."""


def pfa(train: Histories, skills: int, tolerance: float | None = None) -> Predictor:
    """Performance Factors Analysis: per skill, a difficulty and slopes on past successes and failures."""
    return _fit(train, partial(_skill_terms, skills=skills), tolerance)


def best_lr(train: Histories, skills: int) -> Predictor:
    """Gervet et al. (2020): PFA, each question's difficulty, and counts overall and on the question."""
    hashes = np.union1d(np.zeros(1, np.uint64), _items(train))
    index = HashIndex(hashes)

    def terms(histories: Histories) -> list[Term]:
        items, attempts = _items(histories), histories["start"]
        questions = index.find(items)  # 0 for one that training lacks, which gets no difficulty
        overall = _log_counts(histories, np.zeros(histories.responses, np.int64), attempts)
        on_question = _log_counts(histories, np.unique(items, return_inverse=True)[1], attempts & (items > 0))
        return [
            *_skill_terms(histories, skills),
            (questions, questions > 0, len(hashes)),
            *((0, count, 1) for count in overall + on_question),
        ]

    return _fit(train, terms)


def _items(histories: Histories) -> NDArray[np.uint64]:
    return histories.columns.get("item", np.zeros(histories.responses, np.uint64))


def _skill_terms(histories: Histories, skills: int) -> list[Term]:
    skill = histories["skill"]
    counts = _log_counts(histories, skill, np.ones(histories.responses, np.bool_))
    return [(skill, 1.0, skills), *((skill, count, skills) for count in counts)]


def _log_counts(histories: Histories, codes: NDArray[Any], counted: Flags) -> list[NDArray[Any]]:
    """The student's successes and failures with the same code, before each response's block."""
    sequences, correct = Sequences.of(histories, codes), histories["correct"]
    return [np.log1p(sequences.count_before_block(counted & side)) for side in (correct, ~correct)]


def _design(terms: list[Term], responses: int) -> Any:
    """A sparse matrix with a row for each response."""
    from scipy.sparse import csr_array

    shape, width = (responses, len(terms)), 0
    columns, values = np.empty(shape, np.int32), np.empty(shape)
    for place, (weight, value, count) in enumerate(terms):
        columns[:, place], values[:, place] = width + weight, value
        width += count
    bounds = np.arange(responses + 1, dtype=np.int32) * len(terms)
    return csr_array((values.ravel(), columns.ravel(), bounds), (responses, width))


def _fit(
    train: Histories, terms: Callable[[Histories], list[Term]], tolerance: float | None = None
) -> Predictor:
    """Weights have a standard normal prior. An attempt is fitted as it is predicted: as its skills' mean."""
    from scipy.sparse import csr_array
    from sklearn.linear_model import LogisticRegression

    design, count = _design(terms(train), train.responses), train.responses
    if not train["start"].all():
        bounds = np.append(np.flatnonzero(train["start"]), count)
        design = csr_array((shares_of(train["start"]), np.arange(count), bounds)) @ design
    # The solver tests the mean gradient, in which a rare skill or question hardly shows.
    model = LogisticRegression(solver="newton-cg", tol=tolerance or min(1e-4, 0.5 / count))
    model.fit(design, train["correct"][train["start"]])
    return lambda histories: model.decision_function(_design(terms(histories), histories.responses))
