"""What all compared models have in common: a logit for each response, pooled as the network's are."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kqn_dist.core.batch import Histories, Ints
from kqn_dist.model.targets import Targets
from kqn_dist.training.metrics import Logits

Predictor = Callable[[Histories], NDArray[Any]]
"""Gives each response's logit, from the student's answers before its block."""


def scored_logits(predict: Predictor, histories: Histories) -> tuple[Logits, Ints]:
    """The logit of each attempt that `auc` counts, and the row of its first response."""
    targets, _ = Targets.scored(histories)
    rows = targets.queries.responses
    logits = targets.pool(torch.from_numpy(predict(histories).astype(np.float32)[rows]))
    return logits.numpy(), rows[histories["start"][rows]]


def skill_mean(train: Histories, skills: int) -> Predictor:
    skill, correct = train["skill"], train["correct"]
    right = np.bincount(skill, correct, skills) + correct.mean()  # one imagined average answer each
    means = right / (np.bincount(skill, minlength=skills) + 1)
    logits = np.log(means / (1 - means))
    return lambda histories: logits[histories["skill"]]
