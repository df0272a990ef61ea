"""What a search tries: a grid of settings, from a TOML file and the command line."""

import itertools
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kqn_dist.core import settings
from kqn_dist.core.errors import InputError
from kqn_dist.core.settings import ARCHITECTURE, Settings
from kqn_dist.storage.locations import Location

Grid = dict[str, list[Any]]

# The learning rate moves validation AUC more than the cell or the size, and its best value differs between
# logs. Without `min_delta`, half of a trial's epochs would go to the last 0.001 or so of AUC.
DEFAULT_GRID: Grid = {
    "rnn": ["gru"],
    "rnn_hidden": [64],
    "learning_rate": [0.007, 0.014],
    "min_delta": [0.002],
}
SIZE_GRID: Grid = {"rnn": ["gru"], "rnn_hidden": [64, 128]}  # for a recipe that has a rate of its own
FORMER_GRID = SIZE_GRID | {"rnn": ["gru", "lstm"]}  # a search that 0.1.0 began with it still resumes
MAX_TRIALS = 10_000


@dataclass(frozen=True)
class Spec:
    axes: Grid = field(default_factory=dict)
    repeats: int = 1
    asha: bool = False

    @classmethod
    def of(cls, table: Mapping[str, Any], where: str) -> Spec:
        """From a TOML table with the keys `repeats`, `asha` and `set`."""
        kinds = {"repeats": int, "asha": bool, "set": dict}
        for key, value in table.items():
            if key not in kinds:
                raise InputError(f"{where}: unknown key '{key}'. A spec has repeats, asha and a [set] table.")
            if type(value) is not kinds[key]:
                raise InputError(f"{where}: '{key}' must be of type {kinds[key].__name__}.")
        axes = {key: _axis(key, v if isinstance(v, list) else [v]) for key, v in table.get("set", {}).items()}
        return cls(axes, table.get("repeats", 1), table.get("asha", False))

    @classmethod
    def read(cls, name: str) -> Spec:
        return cls.of(read_toml(name), name)

    def overridden(
        self, assignments: Sequence[str], repeats: int | None = None, asha: bool | None = None
    ) -> Spec:
        """With `--set KEY=V1,V2`, `--repeats` and `--asha` on top."""
        axes = dict(self.axes)
        for assignment in assignments:
            key, found, values = assignment.partition("=")
            if not found:
                raise InputError(f"--set takes KEY=VALUE or KEY=V1,V2, not '{assignment}'.")
            axes[key.strip()] = _axis(key.strip(), values.split(","))
        return Spec(axes, self.repeats if repeats is None else repeats, self.asha if asha is None else asha)

    def grid(self, default: Grid | None = None) -> Grid:
        """The axes. Unless they name a cell or a size, they lie on top of a default grid."""
        if default is None:
            default = DEFAULT_GRID if self.axes.get("recipe", ["default"]) == ["default"] else SIZE_GRID
        return self.axes if self.axes.keys() & set(ARCHITECTURE) else default | self.axes

    def points(self) -> list[list[Settings]]:
        """For each point of the grid, its settings with each seed."""
        grid, count = self.grid(), self.repeats
        for values in grid.values():
            count *= len(values)
        if not 1 <= count <= MAX_TRIALS:
            raise InputError(f"The search would have {count:,} trials. It can have from 1 to {MAX_TRIALS:,}.")
        if self.asha and self.repeats > 1:
            raise InputError("--repeats compares finished trials, so it needs --no-asha.")
        points = (
            Settings.of(dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())
        )
        return [[replace(point, seed=point.seed + i) for i in range(self.repeats)] for point in points]


def read_toml(name: str) -> dict[str, Any]:
    file = Location.of(name)
    if not file.is_file():
        raise InputError(f"No such file: {name}")
    try:
        return tomllib.loads(file.read().decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{name} is not valid TOML: {error}") from None


def _axis(key: str, values: Sequence[object]) -> list[Any]:
    if not values:
        raise InputError(f"Setting '{key}' has no value.")
    return list(dict.fromkeys(settings.parse(key, value) for value in values))
