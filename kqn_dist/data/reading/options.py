"""What a user can say about their files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from kqn_dist.core.errors import InputError
from kqn_dist.data.reading.choices import Reading
from kqn_dist.data.reading.units import NANOSECONDS
from kqn_dist.storage.locations import Location

NO_COLUMN = "none"


@dataclass(frozen=True)
class ReadOptions:
    """Each field but `remembered` is the command-line option of the same name: see docs/inputs.md."""

    layout: str | None = None
    student_col: str | None = None
    skill_col: str | None = None
    correct_col: str | None = None
    order_col: str | None = None
    item_col: str | None = None
    attempt_col: str | None = None
    bundle_col: str | None = None
    separate_answers: bool = False
    encoding: str | None = None
    time_unit: str | None = None
    date_order: str | None = None
    decimal: str | None = None
    correct_threshold: float | None = None
    skill_separator: str | None = None
    sheet: str | None = None
    item_skills: str | None = None
    skill_names: str | None = None
    remembered: Reading | None = None  # how the earlier nights of this log were read

    def __post_init__(self) -> None:
        if self.date_order not in (None, "mdy", "dmy"):
            raise InputError(f"--date-order must be dmy or mdy, not '{self.date_order}'.")
        if self.decimal not in (None, "point", "comma"):
            raise InputError(f"--decimal must be point or comma, not '{self.decimal}'.")
        if self.time_unit not in (None, *NANOSECONDS):
            raise InputError(f"--time-unit must be one of {', '.join(NANOSECONDS)}, not '{self.time_unit}'.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding '{self.encoding}' is not an encoding.") from None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> ReadOptions:
        known = [field.name for field in fields(cls) if field.name != "remembered"]
        for key in values.keys() - known:
            raise InputError(f"Unknown reading option '{key}'. The options are {', '.join(known)}.")
        return cls(**{key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in values.items()})

    def following(self, reading: Reading) -> ReadOptions:
        """These options, for a later night of a log that was read as `reading` says."""
        remembered: dict[str, Any] = {f"{role}_col": NO_COLUMN for role in reading.ignored}
        remembered |= {
            name: getattr(reading, name)
            for name in ("date_order", "decimal", "correct_threshold", "skill_separator")
        }
        remembered["time_unit"] = reading.time_unit if reading.unit_is_stated else None
        unset = {name: value for name, value in remembered.items() if getattr(self, name) is None}
        return replace(self, remembered=reading, **unset)

    @property
    def keeps_v1_ids(self) -> bool:
        return self.remembered is not None and self.remembered.v1_ids

    @property
    def lookup_files(self) -> list[Location]:
        return [Location.of(name) for name in (self.item_skills, self.skill_names) if name]

    @property
    def columns(self) -> dict[str, str]:
        """The column that the user named for each role."""
        roles = ("student", "skill", "correct", "order", "item", "attempt", "bundle")
        return {role: name for role in roles if (name := getattr(self, f"{role}_col"))}
