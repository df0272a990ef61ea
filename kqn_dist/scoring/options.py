"""What a user can ask of `score`."""

from dataclasses import dataclass, field

import polars as pl

from kqn_dist.scoring.continuation import Restarts
from kqn_dist.scoring.practice import Thresholds


@dataclass(frozen=True)
class ScoreOptions:
    """Each field is the command-line option of that name: see docs/scoring.md."""

    predictions: bool = False
    skills: list[str] | None = None
    recommend: int = 0
    target: float | None = None
    candidates: list[str] | None = None
    changed_only: bool = False
    delta: bool = False  # which implies `changed_only`
    file_format: str = "parquet"
    restarts: Restarts | None = None
    as_of: int | None = None  # seconds since 1970
    recommend_items: int = 0
    thresholds: Thresholds = Thresholds()  # noqa: RUF009
    groups: pl.DataFrame | None = field(default=None, repr=False)

    @property
    def text(self) -> str:
        """The same for options that ask for the same tables."""
        return repr(self) + ("" if self.groups is None else self.groups.sort(pl.all()).write_csv())
