"""One time that a user gives, as in `--as-of` or `Student.update`."""

import math
from datetime import UTC, date, datetime

import numpy as np

from kqn_dist.core.errors import InputError
from kqn_dist.data.reading import units

Moment = datetime | date | np.datetime64 | str | int | float


def to_seconds(moment: Moment, what: str) -> int:
    """Whole seconds since 1970. As in a log, no offset means UTC, and a number shows its unit by its size."""
    value = moment.astype("datetime64[us]").item() if isinstance(moment, np.datetime64) else moment
    try:
        if isinstance(value, str):
            text = value.strip()
            is_number = text.replace(".", "", 1).isdigit() and len(text) != len("20240131")
            value = float(text) if is_number else datetime.fromisoformat(text)
        if isinstance(value, datetime):
            return math.floor(value.replace(tzinfo=value.tzinfo or UTC).timestamp())
        if isinstance(value, date):
            return (value - date(1970, 1, 1)).days * 86400
        seconds = math.floor(value) * units.NANOSECONDS[units.epoch_unit(value) or "s"] // units.BILLION
        if abs(seconds) < 2**38:
            return seconds
    except ValueError, TypeError, OverflowError:
        pass
    raise InputError(
        f"{what} takes a time such as 2024-01-31 14:05:09, or seconds since 1970, not {moment!r}."
    )


def to_text(seconds: int) -> str:
    return str(np.datetime64(seconds, "s")).replace("T", " ")
