"""Typed records to and from JSON values. A field that a stored record lacks takes its default."""

from typing import Any

import msgspec

from kqn_dist.core.errors import InputError


def from_json[R](kind: type[R], value: object, what: str) -> R:
    """`value` as the dataclass `kind`. `what` names it in the error if it does not fit."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{what} is damaged: {error}.") from None


def to_json(record: object) -> dict[str, Any]:
    return dict(msgspec.to_builtins(record))
