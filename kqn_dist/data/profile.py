"""Settling how an input is read, once every chunk of it has been seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kqn_dist.core.errors import InputError
from kqn_dist.data.dataset import vocabulary_of
from kqn_dist.data.limits import check_skill_count
from kqn_dist.data.reading import cleaning, layouts
from kqn_dist.data.reading.cells import as_seen
from kqn_dist.data.reading.choices import Reading
from kqn_dist.data.reading.cleaning import Findings, add_drops
from kqn_dist.data.reading.options import NO_COLUMN, ReadOptions
from kqn_dist.data.reading.times import Clock
from kqn_dist.data.reading.units import NANOSECONDS
from kqn_dist.data.sorting import Trend

_SHAPING = ("order", "item", "attempt")  # roles that files, or nights, must all have or all lack
_ADVICE = {
    cleaning.NO_ANSWER: "",
    "partial credit": " Count it with --correct-threshold.",
    "unreadable answer": " Answers are 0/1, true/false, correct/incorrect or yes/no.",
}


@dataclass(frozen=True)
class InputProfile:
    findings: Findings  # of all chunks together
    recodings: list[NDArray[np.int32]]  # from each chunk's skill codes
    options: ReadOptions
    reading: Reading
    second_reading: bool  # of an order column that could be read in two ways: see `times`

    @classmethod
    def of(cls, chunks: Sequence[Findings], options: ReadOptions, where: Sequence[str]) -> InputProfile:
        """`where` names each source. Only a later night may have no rows."""
        if not chunks:
            if options.remembered is None:
                raise InputError(f"{where[0]} has no rows.")
            chunks = [Findings(layouts.Match(layouts.GENERIC), where[0])]
        findings = _added(chunks)
        _check_drops(findings, options, where)
        places = {as_seen(skill): place for place, skill in enumerate(findings.skills)}
        recodings = [np.array([places[as_seen(s)] for s in chunk.skills], np.int32) for chunk in chunks]
        if options.remembered is not None and not findings.rows:
            return cls(findings, recodings, options, options.remembered, False)
        second = findings.clock.uses_second_reading(findings.match.layout.date_order)
        reading = _reading(findings, options, second)
        if options.remembered is not None:
            reading = carried_on(options.remembered, reading)
        return cls(findings, recodings, options, reading, second)

    @property
    def mixes_units(self) -> bool:
        """Whether the times are epoch numbers of more than one size."""
        by_size = self.reading.time_unit is not None and not self.reading.unit_is_stated
        return by_size and len(self.findings.clock.epoch_units) > 1

    @property
    def may_restart(self) -> bool:
        """Whether the order is a number that neither the user, the layout nor an attempt id vouches for."""
        columns = self.reading.columns
        return (
            self.reading.order == "number"
            and self.reading.layout == layouts.GENERIC.name
            and not self.options.order_col
            and columns["order"] != columns.get("attempt")
        )

    def revised(self, trend: Trend) -> InputProfile:
        """This profile, with what students' rows show about the order column."""
        reading, before = self.reading, self.options.remembered
        name = reading.columns.get("order", "")
        if self.may_restart and trend.is_restarting:
            if before is not None:
                raise InputError(
                    f"'{name}' restarts within a student, but it orders the earlier scores. Score the whole "
                    "log without --from, or export a timestamp."
                )
            columns = {
                role: name for role, name in reading.columns.items() if role not in layouts.ORDER_ROLES
            }
            ignored = (*reading.ignored, "order")
            notice = f"'{name}' restarts within a student, so rows keep file order."
            return replace(
                self,
                reading=replace(reading, columns=columns, ignored=ignored, order=None, is_counter=False),
                findings=replace(self.findings, notices=[*self.findings.notices, notice]),
            )
        if before is not None and before.layout:
            return self
        steady = trend.falls <= trend.rises / 9 or (trend.falls >= 8 and trend.rises <= trend.falls / 9)
        if self.may_restart and before is None and layouts.plain(name) == "time" and not steady:
            raise InputError(
                f"'{name}' has small numbers that go up and down, like the seconds that each answer took. "
                f"If it is the order, add --order-col '{name}'; --order-col none keeps file order."
            )
        # Published logs come oldest first, so there a single fall is a late row.
        if trend.is_falling and (trend.falls > 1 or reading.layout == layouts.GENERIC.name):
            return replace(self, reading=replace(reading, newest_first=True))
        return self


def _added(chunks: Sequence[Findings]) -> Findings:
    first = chunks[0]
    for other in chunks:
        if _shape(other) != _shape(first):
            raise InputError(
                f"The inputs differ in layout: {first.origin} is {_describe(first)}, "
                f"but {other.origin} is {_describe(other)}."
            )
    skills = vocabulary_of(skill for chunk in chunks for skill in chunk.skills)
    check_skill_count(len(skills), first.match.names)
    return replace(
        first,
        rows=sum(chunk.rows for chunk in chunks),
        skills=skills,
        names={skill: name for chunk in reversed(chunks) for skill, name in chunk.names.items()},
        drops=add_drops(chunk.drops for chunk in chunks),
        clock=sum((chunk.clock for chunk in chunks), Clock()),
        has_lists=any(chunk.has_lists for chunk in chunks),
        all_written_lists=all(chunk.all_written_lists for chunk in chunks),
        notices=next((chunk.notices for chunk in chunks if chunk.notices), []),
    )


def _shape(findings: Findings) -> tuple[str, set[str]]:
    return findings.match.layout.name, findings.match.names.keys() & _SHAPING


def _describe(findings: Findings) -> str:
    names = ", ".join(filter(None, findings.match.names.values()))
    return f"{findings.match.layout.name} ({names or 'no header'})"


def _reading(findings: Findings, options: ReadOptions, second: bool) -> Reading:
    clock, match, layout, before = findings.clock, findings.match, findings.match.layout, options.remembered
    stated = options.time_unit or layout.time_unit
    # A column of zeros gives no order, unless it is known to be one: Riiid's times begin at 0.
    ordered = clock.has_values and (
        not clock.is_zero or bool(layout.time_unit) or (before is not None and before.is_ordered)
    )
    unit = None
    if ordered and clock.number:
        sizes = [size for size in NANOSECONDS if size in clock.epoch_units]
        is_epoch = sizes and None not in clock.epoch_units and not layouts.is_counter(match.names["order"])
        if is_epoch and stated and NANOSECONDS[sizes[0]] < NANOSECONDS[stated]:
            stated = None  # in which these numbers would be thousands of years
        unit = stated or (sizes[-1] if is_epoch else None)
    is_time = bool(ordered and (clock.time or unit))
    spelling = (("mdy", "dmy") if clock.time else ("point", "comma"))[second] if clock.is_spelled else None
    return Reading(
        layout=layout.name,
        columns={
            role: name for role, name in match.names.items() if ordered or role not in layouts.ORDER_ROLES
        },
        ignored=tuple(role for role, name in options.columns.items() if name == NO_COLUMN),
        order="time" if is_time else "number" if ordered else None,
        is_counter=ordered and not is_time and not layouts.tells_time(match.names["order"]),
        time_unit=unit,
        unit_is_stated=bool(unit and stated),
        fractions=ordered and clock.fractions,
        newest_first=before is not None and before.newest_first,
        date_order=options.date_order or (spelling if clock.time else None),
        decimal=options.decimal or (spelling if clock.number else None),
        row_is_answer=layout.one_attempt_a_row
        or findings.has_lists
        or findings.all_written_lists
        or bool(options.item_skills or options.skill_separator or options.separate_answers),
        correct_threshold=options.correct_threshold,
        skill_separator=options.skill_separator,
        v1_ids=options.keeps_v1_ids,
    )


def carried_on(before: Reading, now: Reading) -> Reading:
    """A later night's reading, unless its rows cannot be set beside the earlier ones."""
    for role in _SHAPING:
        was, is_now = (
            "absent"
            if role not in reading.columns
            else f"a {reading.order}"
            if role == "order"
            else "present"
            for reading in (before, now)
        )
        # Format 1 knew no units, so its numbers take the one that is stated now.
        if was != is_now and not (was == "a number" and not before.layout and now.unit_is_stated):
            raise InputError(
                f"The {role} column was {was} in the earlier scores (--from) and is {is_now} now, so old "
                f"and new rows cannot be compared. Export the same columns, or set --{role}-col."
            )
    return replace(
        now,
        is_counter=before.is_counter if before.order == now.order else now.is_counter,
        row_is_answer=before.row_is_answer or now.row_is_answer,
    )


def _check_drops(findings: Findings, options: ReadOptions, where: Sequence[str]) -> None:
    drops, names = findings.drops, findings.match.names
    column = names.get("correct", names.get("choice", "answers"))
    # On a scale such as 0 to 5, keeping only the 0s and 1s would be a misreading.
    if (above := drops.get(cleaning.ABOVE_ONE)) and above.rows > findings.rows / 100:
        raise InputError(
            f"Column '{column}' holds scores above 1 ({above.where(where)}). "
            "Give the lowest score that counts as correct with --correct-threshold."
        )
    if findings.rows or (options.remembered is not None and drops.keys() <= cleaning.ORDINARY_DROPS):
        return
    if not drops:
        raise InputError(f"{where[0]} has no rows.")
    main = max(drops, key=lambda reason: drops[reason].rows)
    reasons = ", ".join(f"{reason}: {drop.rows:,}" for reason, drop in drops.items())
    about = f" in column '{column}'" if main in _ADVICE else ""
    raise InputError(
        f"No usable row ({reasons}). See {drops[main].where(where)}: {main}{about}.{_ADVICE.get(main, '')}"
    )
