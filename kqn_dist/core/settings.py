"""Training settings. A recipe is a set of defaults for the others, never a second code path."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from kqn_dist.core.errors import InputError

ARCHITECTURE = ("rnn", "rnn_hidden", "mlp_hidden", "dim", "embedding")
MAX_SIZE = 2048


@dataclass(frozen=True)
class Settings:
    """The defaults are the default recipe. docs/training.md explains each setting."""

    recipe: str = "default"
    rnn: str = "gru"
    rnn_hidden: int = 64
    mlp_hidden: int = 64
    dim: int = 64
    embedding: int = 0  # the size of a response's input to the RNN; 0 is one-hot
    dropout: float = 0.2
    batch_size: int = 0  # students; 0 suits it to the data
    learning_rate: float = 0.007
    epochs: int = 50
    patience: int = 4
    min_delta: float = 0.0  # a gain in validation AUC so small that it need not be waited for
    seed: int = 0
    weight_decay: float = 0.1  # the rate at which weights shrink, per epoch
    averaging: float = 3.0  # epochs of recent weights that the model averages
    later_weight: float = 0.4
    direction_weight: float = 1.7
    first_attempts: bool = True
    shared_inputs: bool = True
    features: bool = True  # questions, the student's record and breaks, where the log has them
    question_dropout: float = 0.35  # the share of students whose questions a step treats as never seen

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        """The recipe that `values` names, with the other values on top."""
        given = {key: parse(key, value) for key, value in values.items()}
        return cls(**(RECIPES[given.get("recipe", "default")] | given))

    @classmethod
    def from_stored(cls, values: Mapping[str, object]) -> Self:
        """The settings of a stored run. One that is newer than the run gets the value that it ran with."""
        return cls.of(_BEFORE_THEY_EXISTED | dict(values))

    def suited_to(self, students: int) -> Self:
        """Settle an automatic batch size: about 64 steps an epoch, more for very large data."""
        if self.batch_size:
            return self
        return replace(self, batch_size=max(4, min(students // 64, 256)))

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "dropout": 0.4,
        "batch_size": 128,
        "learning_rate": 0.001,
        "epochs": 200,
        "patience": 10,
        "weight_decay": 0.0,
        "averaging": 0.0,
        "later_weight": 0.0,
        "direction_weight": 0.0,
        "first_attempts": False,
        "shared_inputs": False,
        "features": False,
        "question_dropout": 0.0,
    },
}

_BEFORE_THEY_EXISTED: dict[str, object] = {"features": False, "question_dropout": 0.0}

FORMER_DEFAULTS = {"direction_weight": 1.0}
"""Defaults of 0.1.0 that have changed. A search that began with one may be resumed without naming it."""

_KINDS = {field.name: field.type for field in fields(Settings)}
_CHOICES = {"recipe": tuple(RECIPES), "rnn": ("lstm", "gru")}
_RANGES = {
    "rnn_hidden": (1, MAX_SIZE),
    "mlp_hidden": (1, MAX_SIZE),
    "dim": (1, MAX_SIZE),
    "embedding": (0, MAX_SIZE),
    "dropout": (0, 0.99),
    "min_delta": (0, 1),
    "question_dropout": (0, 1),
    "learning_rate": (1e-12, math.inf),
    "epochs": (1, math.inf),
    "seed": (0, 2**32 - 1),
    "weight_decay": (0, 1),
}


def parse(key: str, value: object) -> Any:
    """One setting's value, from text or from Python, checked."""
    if key not in _KINDS:
        close = difflib.get_close_matches(key, _KINDS, 1)
        hint = f"Did you mean '{close[0]}'?" if close else f"The settings are {', '.join(_KINDS)}."
        raise InputError(f"Unknown setting '{key}'. {hint}")
    kind, text = _KINDS[key], str(value).strip().lower()
    if kind in (str, bool):
        choices = _CHOICES.get(key, ("true", "false"))
        if text not in choices:
            raise InputError(f"Setting '{key}' must be {' or '.join(choices)}, not '{value}'.")
        return text == "true" if kind is bool else text
    low, high = _RANGES.get(key, (0, math.inf))
    try:
        number = int(text) if kind is int else float(text)
    except ValueError:
        number = math.nan
    if not (low <= number <= high and math.isfinite(number)):
        noun = "a whole number" if kind is int else "a number"
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"Setting '{key}' must be {noun} {span}, not '{value}'.")
    return number
