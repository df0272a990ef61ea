"""The skills that one cell names, in a log or in an --item-skills table."""

import ast
import re

from kqn_dist.data.reading.cells import LIST_SEPARATOR, MISSING

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_WORD = r"""[^\s,;:'"\[\]{}]+"""
_LITERAL = rf"{_QUOTED}|-?\d[\d.]*|None|null|nan"
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_LITERAL})\)")
_BY_SPACES = re.compile(rf"(?:(?:{_LITERAL})(?:\s+|$))*")  # as NumPy prints an array
_ENTRY = re.compile(rf"{_QUOTED}|{_WORD}(?: {_WORD})*")
_BY_COMMAS = re.compile(rf"(?:(?:{_ENTRY.pattern})\s*(?:[,;]\s*|$))*")
_TUPLE = re.compile(rf"c?\(((?:(?:{_LITERAL}), ?)+(?:{_LITERAL})?)\)")
_NO_SKILL = frozenset([*MISSING, ""])


def written_list(cell: str) -> list[str] | None:
    """The entries of a list as JSON, Python, NumPy, R, Spark or PostgreSQL write it, or None.

    Other text in brackets, such as `[SkillRule: Combine terms]`, is one skill's name.
    """
    if found := _TUPLE.fullmatch(cell):
        cell = f"[{found[1]}]"
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return None
    inside = _NUMPY_SCALAR.sub(r"\1", cell[1:-1].strip())
    if _BY_SPACES.fullmatch(inside):
        entries = re.findall(_LITERAL, inside)
    elif _BY_COMMAS.fullmatch(inside):
        entries = _ENTRY.findall(inside)
    else:
        return None
    return [_unquoted(entry) for entry in entries if entry not in ("None", "null")]


def _unquoted(entry: str) -> str:
    if entry[0] not in "'\"":
        return entry.removesuffix(".0").removesuffix(".") if entry[0].isdecimal() else entry
    if "\\" not in entry:
        return entry[1:-1]
    try:  # JSON escapes a slash, and writes a character past U+FFFF as two
        text: str = ast.literal_eval(entry.replace("\\/", "/"))
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except SyntaxError, ValueError:
        return entry[1:-1]


def listed(cell: str, separator: str | None, among_lists: bool = True) -> list[str] | None:
    """The different skills of a cell that is a list or has `separator`. None for any other cell.

    A name in brackets, such as `[Review]`, is a list of one only `among_lists`.
    """
    if LIST_SEPARATOR in cell:
        entries = cell.split(LIST_SEPARATOR)
    elif (written := written_list(cell)) is not None and (among_lists or not _is_name(cell, written)):
        entries = written
    elif separator and separator in cell:
        entries = cell.split(separator)
    else:
        return None
    return distinct(entries)


def _is_name(cell: str, entries: list[str]) -> bool:
    return entries == [cell[1:-1]] and not entries[0].isdecimal()


def distinct(entries: list[str]) -> list[str]:
    return [skill for skill in dict.fromkeys(map(str.strip, entries)) if skill not in _NO_SKILL]
