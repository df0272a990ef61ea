"""Keeping libraries from loading optional modules that a command has no use for."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_modules(*names: str) -> Iterator[None]:
    """Act as if those of `names` that are not loaded yet were not installed."""

    class Refusal:
        def find_spec(self, fullname: str, path: object, target: object = None) -> None:
            if fullname in names:
                raise ModuleNotFoundError(f"No module named '{fullname}'", name=fullname)

    sys.meta_path.insert(0, refusal := Refusal())
    try:
        yield
    finally:
        sys.meta_path.remove(refusal)
