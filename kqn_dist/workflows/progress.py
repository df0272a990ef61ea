"""What a workflow says while it runs. This one says it to nobody."""

from collections.abc import Sequence
from typing import Any


class Progress:
    def stage(self, text: str, total: int | None = None) -> None:
        """A stage of `total` steps begins."""

    def advance(self, steps: int = 1) -> None:
        """Steps of the stage are done."""

    def task(self, name: str, text: str | None) -> None:
        """How far one of the stage's running tasks is. None when it has ended."""

    def note(self, text: str) -> None:
        """Something to keep on the screen."""

    def read(self, inputs: Sequence[str], summary: dict[str, Any]) -> None:
        """A log has been read."""
