"""From rows as they were found to responses, with every other row counted under a reason."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kqn_dist.core.errors import InputError
from kqn_dist.data import arrays
from kqn_dist.data.reading import cells, skills, times
from kqn_dist.data.reading.choices import ITEM_AND_STEP
from kqn_dist.data.reading.forms import NEEDED
from kqn_dist.data.reading.items import ItemSkills
from kqn_dist.data.reading.layouts import Match
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.data.reading.reader import Chunk
from kqn_dist.data.sorting import changes

NO_ANSWER = "no answer"
ABOVE_ONE = "score above 1"
ORDINARY_DROPS = frozenset(
    [
        "empty row",
        "repeated header",
        "lecture",
        "not a first attempt",
        NO_ANSWER,
        "no skill",
        "partial credit",
    ]
)
"""A night may well hold only such rows. Other reasons point to a fault in the export or the options."""
_ANSWER_FAULTS = {
    cells.PARTIAL: "partial credit",
    cells.ABOVE_ONE: ABOVE_ONE,
    cells.UNREADABLE: "unreadable answer",
}
_MAY_BE_LIST = re.compile(rf"[\[({{{cells.LIST_SEPARATOR}]")
_ANSWER_LIST = re.compile(rf"\[.*\]|[01](,[01]){{2,}}|.*{cells.LIST_SEPARATOR}.*")
_TEXT_ROLES = ("student", "item", "attempt", "bundle", "row_key")


@dataclass(frozen=True)
class Drop:
    rows: int
    example: tuple[int, int]  # the source and line of the first

    @classmethod
    def of(cls, sources: NDArray[Any], lines: NDArray[Any]) -> Drop:
        source = sources.min()
        return cls(len(lines), (int(source), int(lines[sources == source].min())))

    def where(self, sources: Sequence[str]) -> str:
        return f"{sources[self.example[0]]}, line {self.example[1]}"


def add_drops(tallies: Iterable[Mapping[str, Drop]]) -> dict[str, Drop]:
    total: dict[str, Drop] = {}
    for tally in tallies:
        for reason, drop in tally.items():
            before = total.get(reason, Drop(0, drop.example))
            total[reason] = Drop(before.rows + drop.rows, min(before.example, drop.example))
    return total


@dataclass(frozen=True)
class Findings:
    """What one chunk showed. The skill codes of its responses index `skills`."""

    match: Match
    origin: str
    rows: int = 0  # responses that were kept
    skills: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    drops: dict[str, Drop] = field(default_factory=dict)
    clock: times.Clock = times.Clock()  # noqa: RUF009
    has_lists: bool = False  # by the column's type, or with the layout's separator
    all_written_lists: bool = True  # every cell is a list such as `[4, 6]`
    notices: list[str] = field(default_factory=list)


def clean(chunk: Chunk, options: ReadOptions, items: ItemSkills | None) -> tuple[Any, Findings]:
    """An Arrow table with a row a response, in file order.

    It has `student`, `skill`, `correct`, `source` and `line`, and where known the columns of `times.parse`,
    `counter`, `item`, `attempt`, `bundle`, `row_key` and `start` (false for a further skill of a cell).
    """
    try:
        return _Cleaner(chunk, options, items).run()
    except UnicodeDecodeError as error:
        raise _undecodable(chunk, error.object) from None


def _undecodable(chunk: Chunk, value: bytes) -> InputError:
    binary = [column for column in chunk.table.columns if pa.types.is_binary(column.type)]
    row = max(pc.index(column, pa.scalar(value, pa.binary())).as_py() for column in binary)
    return InputError(
        f"{chunk.where(row)}: '{value.decode(errors='replace')}' is not UTF-8. "
        "Name the file's encoding with --encoding, such as cp1252."
    )


class _Cleaner:
    def __init__(self, chunk: Chunk, options: ReadOptions, items: ItemSkills | None) -> None:
        self.chunk, self.options, self.items = chunk, options, items
        self.table, self.layout = chunk.table, chunk.match.layout
        self.roles = set(self.table.column_names)
        self.origin = next(iter(chunk.names.values()))
        self.keep = np.ones(len(self.table), np.bool_)
        self.drops: dict[str, Drop] = {}
        self.notices = list(chunk.match.notices)
        self.has_lists, self.all_written_lists = "repeat" in self.roles, False

    def run(self) -> tuple[Any, Findings]:
        table, named = self.table, self.chunk.match.names
        columns = {"source": table["source"], "line": table["line"].cast(pa.uint32())}
        columns |= {role: cells.text(table[role]) for role in _TEXT_ROLES if role in self.roles}
        nameless = cells.is_blank(columns["student"])
        codes, values, lists = self._skill_cells(columns.get("item"))
        counts = np.array([-1 if found is None else len(found) for found in lists], np.int32)
        answers = self._answers(codes, values)

        self._drop("empty row", nameless & (answers == cells.BLANK))
        if "student" in named:
            echoes = pc.equal(columns["student"], named["student"]).to_numpy(zero_copy_only=False)
            self._drop("repeated header", echoes)
        if "lecture" in self.roles:
            self._drop("lecture", self._flag("lecture"))
        if "try" in self.roles:
            self._drop("not a first attempt", ~self._flag("try"))
        self._drop("no student", nameless)
        if (counts < 0).any():
            self._drop("item not in --item-skills", arrays.lookup(counts < 0, codes))
        self._drop(NO_ANSWER, answers == cells.BLANK)
        if (counts == 0).any():
            self._drop("no skill", arrays.lookup(counts == 0, codes))
        for fault, reason in _ANSWER_FAULTS.items():
            self._drop(reason, answers == fault)

        if "step" in self.roles:
            columns["item"] = pc.binary_join_element_wise(
                columns["item"], cells.text(table["step"]), ITEM_AND_STEP
            )
        columns |= {"skill": codes, "correct": answers == cells.RIGHT}
        if "repeat" in self.roles:
            columns["start"] = ~self._flag("repeat")
        rows, clock = self._kept(pa.table(columns)), times.Clock()
        if "order" in self.roles:
            rows, clock = self._with_order(rows)
        names = self._names(rows, lists) if "name" in self.roles else {}
        rows, found = _one_skill_a_row(rows, lists, counts)
        return rows, Findings(
            self.chunk.match,
            self.origin,
            len(rows),
            found,
            names,
            self.drops,
            clock,
            self.has_lists,
            self.all_written_lists,
            self.notices,
        )

    def _kept(self, rows: Any) -> Any:
        return rows if self.keep.all() else rows.filter(self.keep)

    def _drop(self, reason: str, rows: NDArray[np.bool_]) -> None:
        if (rows := rows & self.keep).any():
            self.drops[reason] = Drop.of(
                self.table["source"].to_numpy()[rows], self.table["line"].to_numpy()[rows]
            )
            self.keep &= ~rows

    def _flag(self, role: str) -> NDArray[np.bool_]:
        codes, values = cells.distinct(self.table[role])
        return arrays.lookup(cells.answers(values, None) == cells.RIGHT, codes)

    def _skill_cells(self, item: Any) -> tuple[NDArray[np.int32], list[str], Sequence[list[str] | None]]:
        """Each row's code, and for each code its cell or item and its skills. An unknown item has None."""
        if self.items is not None:
            if "skill" in self.roles:
                raise InputError(
                    f"{self.origin} has skills of its own. To use --item-skills, add --skill-col none."
                )
            if item is None:
                raise InputError(f"{self.origin} has no items to look up in --item-skills.")
            codes, found = cells.distinct(item)
            values = list(map(self.items.spelling, found.to_pylist()))
            return codes, values, [self.items.skills.get(value) for value in values]
        if "skill" not in self.roles:
            raise InputError(
                f"{self.origin} is a {self.layout.name} log, without skills. "
                "Give its questions.csv as --item-skills."
            )
        column = self.table["skill"]
        if further := [
            cells.text(self.table[role]) for role in sorted(self.roles) if role.startswith("skill+")
        ]:
            column = pc.binary_join_element_wise(cells.text(column), *further, self._separator or "")
        self.has_lists |= cells.is_list(column)
        codes, found = cells.distinct(column)
        values = found.to_pylist()
        if not self.layout.one_attempt_a_row:
            names = (value for value in values if value and value != self.chunk.match.names.get("skill"))
            self.all_written_lists = all(skills.written_list(name) is not None for name in names)
        if self._separator or _MAY_BE_LIST.search("".join(values)) or self.layout.missing:
            return codes, values, [self._skills(value) for value in values]
        return codes, values, [[value] if value else [] for value in values]

    @property
    def _separator(self) -> str | None:
        return self.options.skill_separator or self.layout.separator

    def _skills(self, cell: str) -> list[str]:
        layout, separator = self.layout, self._separator
        if layout.separable and not self.options.skill_separator and not re.search(layout.separable, cell):
            separator = None
        if layout.one_attempt_a_row and separator and cells.LIST_SEPARATOR not in cell:
            found: list[str] | None = skills.distinct(cell.split(separator))  # names may have brackets
        else:
            found = skills.listed(cell, separator, self.all_written_lists)
        if found is None:
            return [cell] if cell and cell not in layout.missing else []
        self.has_lists |= bool(separator)
        return [skill for skill in found if skill not in layout.missing]

    def _answers(self, item_codes: NDArray[np.int32], items: list[str]) -> NDArray[np.int8]:
        if "correct" in self.roles:
            codes, values = cells.distinct(self.table["correct"])
            if len(values) and _ANSWER_LIST.fullmatch(values[0].as_py()):
                name = self.chunk.match.names["correct"]
                raise InputError(
                    f"{self.origin} has a list of answers in each cell of '{name}', as if a row were a "
                    f"student. {NEEDED} Explode the lists first."
                )
            return arrays.lookup(cells.answers(values, self.options.correct_threshold), codes)
        if self.items is None or self.items.keys is None:
            raise InputError(f"{self.options.item_skills} (--item-skills) needs a correct_answer column.")
        chosen = pl.Series(cells.text(self.table["choice"])).str.to_lowercase()
        key = pl.Series([self.items.keys.get(item, "").lower() for item in items]).gather(item_codes)
        right = (chosen == key).to_numpy()
        return np.where(((chosen == "") | (key == "")).to_numpy(), cells.BLANK, right).astype(np.int8)

    def _with_order(self, rows: Any) -> tuple[Any, times.Clock]:
        def where(row: int) -> str:
            return self.chunk.where(int(np.flatnonzero(self.keep)[row]) if self.drops else row)

        order, clock = times.parse(self._kept(self.table["order"]), self.options, self.chunk.delimiter, where)
        if "clock" in self.roles and len(rows):
            order, clock = times.with_time_of_day(order, clock, self._kept(self.table["clock"]), where)
        if "counter" in self.roles:
            order = order.with_columns(counter=times.counter(self._kept(self.table["counter"])))
        for series in order:
            rows = rows.append_column(series.name, series.to_arrow())
        return rows, clock

    def _names(self, rows: Any, lists: Sequence[list[str] | None]) -> dict[str, str]:
        """Names are only shown, so those that do not decode are left out and the log is still read."""
        column = arrays.whole(self._kept(self.table["name"]))
        encoded = (column if pa.types.is_binary(column.type) else cells.text(column)).dictionary_encode()
        pairs = pl.DataFrame({"cell": rows["skill"], "name": encoded.indices}).drop_nulls()
        names, values = {}, encoded.dictionary.cast(pa.binary()).to_pylist()
        for cell, code in pairs.unique(maintain_order=True).reverse().iter_rows():
            try:
                if len(found := lists[cell] or []) == 1 and (name := values[code].decode().strip()):
                    names[found[0]] = name
            except UnicodeDecodeError:
                self.notices = [
                    *self.chunk.match.notices,
                    f"Some names in '{self.chunk.match.names['name']}' are not UTF-8, and are left out. "
                    "To keep them, name the file's encoding with --encoding, such as latin-1.",
                ]
        return names


def _one_skill_a_row(
    rows: Any, lists: Sequence[list[str] | None], sizes: NDArray[np.int32]
) -> tuple[Any, list[str]]:
    """Replace cell codes by skill codes, repeating the rows whose cell lists several."""
    codes = rows["skill"].to_numpy()
    used = arrays.count(codes, len(lists)) > 0
    counts = sizes * used
    flat = list(chain.from_iterable(lists[code] or () for code in np.flatnonzero(used).tolist()))
    found = pa.array(flat, pa.string()).dictionary_encode()
    numbers, firsts = found.indices.to_numpy(), (np.cumsum(counts) - counts).astype(np.int32)
    places = arrays.lookup(firsts, codes)
    if counts.max(initial=0) > 1:
        origin = np.repeat(np.arange(len(codes), dtype=np.int32), arrays.lookup(counts, codes))
        start = changes(origin)
        index = np.arange(len(origin), dtype=np.int32)
        rows, places = rows.take(origin), index + arrays.lookup(places - index[start], origin)
        if "start" in rows.column_names:
            rows, start = rows.drop_columns(["start"]), start & rows["start"].to_numpy()
        rows = rows.append_column("start", pa.array(start))
    column = pa.array(arrays.lookup(numbers, places))
    return rows.set_column(rows.column_names.index("skill"), "skill", column), found.dictionary.to_pylist()
