"""The layers through which questions, a student's record and breaks reach the network."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from kqn_dist.core.batch import Codes, Floats, Ints
from kqn_dist.core.jit import compiled
from kqn_dist.model.features import (
    BREAK_FEATURES,
    INPUT_FEATURES,
    OPTIONAL_FEATURES,
    QUERY_FEATURES,
    STUDENT_FEATURES,
)
from kqn_dist.model.network import glorot
from kqn_dist.ops.dense import dense

UNITS = 64
TRUSTED_RESPONSES = 40
"""A skill with this many training answers is trusted by half. With far fewer, it stays near its prior."""

QUESTION_GAIN = 0.3  # a question's rows have few answers to learn from, so they move slowly


@dataclass(frozen=True)
class Head:
    """What a query needs beside the recurrence."""

    features: Tensor  # [QUERY_FEATURES, UNITS]
    skill_rows: Tensor  # [skills, UNITS]
    question_rows: Tensor  # [slots, UNITS]
    to_vector: Tensor  # [UNITS, H]
    to_logit: Tensor  # [UNITS]
    student: Tensor  # [STUDENT_FEATURES]
    trust: Tensor  # [skills]

    def units(self, features: Tensor, skills: Codes, slots: Codes | None) -> tuple[Tensor, Tensor]:
        """z and a · z, for queries that are not plain. Without `slots`, each question is a typical one."""
        question = (self.question_rows[0], None) if slots is None else (self.question_rows, slots)
        return dense(features, self.features, [(self.skill_rows, skills), question], "relu", self.to_logit)

    def shift(self, features: Tensor, skills: Codes, slots: Codes | None) -> tuple[Tensor, Tensor]:
        """Aᵀz and a · z: what such queries add to their skill's read-out row, and to its bias."""
        z, shifts = self.units(features, skills, slots)
        return dense(z, self.to_vector)[0], shifts


class Context(nn.Module):
    """What a log lacks starts at zero and gets no gradient, so it has no effect if a later log has it."""

    ROW_TABLES: ClassVar = {
        **dict.fromkeys(("priors", "priors_on_host", "trust", "skill_rows"), "skill"),
        **dict.fromkeys(("question_inputs", "question_rows"), "slot"),
    }

    priors: Tensor
    trust: Tensor

    def __init__(self, priors: Floats, trust: Floats, slots: int, hidden: int, width: int) -> None:
        super().__init__()
        self.priors_on_host = torch.tensor(priors)  # not a buffer, so it stays behind
        self.register_buffer("priors", torch.tensor(priors))
        self.register_buffer("trust", torch.tensor(trust))
        self.feature_inputs = nn.Parameter(torch.zeros(INPUT_FEATURES, width))
        self.question_inputs = nn.Parameter(torch.zeros(slots, 2 * width))  # wrong, then correct
        self.features = glorot(QUERY_FEATURES, UNITS)
        self.features.data[OPTIONAL_FEATURES] = 0
        self.skill_rows = nn.Parameter(torch.zeros(len(priors), UNITS))
        self.question_rows = nn.Parameter(torch.zeros(slots, UNITS))
        self.to_vector = nn.Parameter(torch.zeros(UNITS, hidden))
        self.to_logit = nn.Parameter(0.1 * torch.randn(UNITS))
        self.student = nn.Parameter(torch.zeros(STUDENT_FEATURES))

    @property
    def knows_breaks(self) -> bool:
        return bool(self.features[BREAK_FEATURES].any())

    @property
    def host_priors(self) -> Floats:
        return self.priors_on_host.numpy()

    def head(self) -> Head:
        skill_rows, shared = (
            self.skill_rows * self.trust[:, None],
            (self.to_vector, self.to_logit, self.student),
        )
        return Head(self.features, skill_rows, self.question_rows, *shared, self.trust)

    def input_rows(self) -> list[Tensor]:
        """The rows that follow the responses' own: one a feature, then two a question."""
        questions = QUESTION_GAIN * self.question_inputs
        return [self.feature_inputs, questions.view(-1, self.feature_inputs.shape[1])]


def trust_of(responses: Ints) -> Floats:
    squares = np.square(responses, dtype=np.float32)
    return np.asarray(squares / (squares + TRUSTED_RESPONSES**2), np.float32)


@compiled()
def input_rows_of(tokens: Codes, slots: Codes, features: Floats, skills: int) -> tuple[Codes, Floats]:
    """As in `Inputs`: each response's own row, its question's row, and a row for each of its features."""
    chosen: Codes = np.empty((len(tokens), 2 + INPUT_FEATURES), np.int32)
    coefficients: Floats = np.empty(chosen.shape, np.float32)
    for r, token in enumerate(tokens):
        chosen[r, 0], coefficients[r, 0] = token, 1
        chosen[r, 1], coefficients[r, 1] = (
            2 * skills + INPUT_FEATURES + 2 * slots[r] + (token & 1),
            slots[r] > 0,
        )
        for feature in range(INPUT_FEATURES):
            chosen[r, 2 + feature], coefficients[r, 2 + feature] = 2 * skills + feature, features[r, feature]
    return chosen, coefficients
