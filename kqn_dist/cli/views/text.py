"""Lines and tables for the terminal. Users' text is never taken for markup or control codes."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kqn_dist.core import wording

Result = dict[str, Any]


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def _cell(value: object) -> Text:
    if isinstance(value, float):
        return Text(f"{value:.4f}")
    return Text("" if value is None else f"{value:,}" if type(value) is int else printable(str(value)))


def counted(result: Result, plural: str) -> str:
    return wording.counted(result[plural], plural.removesuffix("s"))


def say(text: str = "", style: str = "") -> None:
    Console(highlight=False).print(Text(printable(text), style), soft_wrap=True)


def table(header: Sequence[str] | None, rows: Iterable[Sequence[object]], left: int = 1) -> None:
    table = Table(box=None, show_header=header is not None, pad_edge=False)
    for place, name in enumerate(header or ("", "")):
        table.add_column(name, justify="left" if place < left or header is None else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    Console(highlight=False).print(table)
    say()


def suggest(*words: str) -> None:
    say(f"Next: kqn-dist {shlex.join(words)}", "bold")
