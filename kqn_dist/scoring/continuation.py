"""How tonight's export follows on from the history: what starts again, and whether it overlaps.

One student's rows seldom show that, so it is settled once a night, from a sample of whole students.
`old` and `new` are as in `matching`.
"""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

import polars as pl

from kqn_dist.core.errors import InputError
from kqn_dist.data.reading.choices import Reading
from kqn_dist.scoring import matching
from kqn_dist.scoring.matching import HAS_ID, present

MINUTE, DAY = 60, 86_400
_CONFLICT_SHARE = 1 / 8  # of reused numbers. More conflicts than that are not regrades or late rows
_LASTING_CONFLICTS = 3  # so many settle it for later nights too
_NEARLY_ALL = 0.9
_BEYOND_CHANCE = 6  # so many rows do not repeat in order by chance
_CUMULATIVE_RESPONSES = 30  # nor so many of whole histories
_LOOKALIKE_SAMPLE = 20_000


@dataclass(frozen=True)
class Restarts:
    """Whether attempt ids, and the order column's numbers, start again in each export. None is unknown."""

    ids: bool | None = None
    positions: bool | None = None


@dataclass(frozen=True)
class Continuation:
    settled: Restarts = Restarts()  # for later nights too
    ids_restart: bool = False
    positions_restart: bool = False
    step: int | None = None  # as in `matching.moment`. None if the order tells nothing across exports
    overlaps: bool = True  # whether a row without an id that looks like a scored one is that row

    @classmethod
    def of(cls, old: pl.DataFrame, new: pl.DataFrame, reading: Reading, settled: Restarts) -> Continuation:
        found = cls(settled, bool(settled.ids), bool(settled.positions) and reading.order == "number")
        if reading.order == "number" and settled.positions is None:
            conflicts = _position_conflicts(old, new, reading)
            lasting = replace(settled, positions=conflicts >= _LASTING_CONFLICTS or None)
            found = replace(found, settled=lasting, positions_restart=conflicts > 0)
        if reading.is_ordered and not found.positions_restart:
            found = replace(found, step=_common_step(old, new) if reading.order == "time" else 0)
        if "attempt" in new:
            if settled.ids is None:
                conflicts = _id_conflicts(old, new, found.step, reading)
                lasting = replace(found.settled, ids=conflicts >= _LASTING_CONFLICTS or None)
                found = replace(found, settled=lasting, ids_restart=conflicts > 0)
            if not found.ids_restart:
                old, new = old.filter(~HAS_ID), new.filter(~HAS_ID)
        if found.step is not None:
            return replace(found, overlaps=_overlaps(old, new, found.step))
        _refuse_cumulative(old, new)
        return found

    def same_attempt(self) -> pl.Expr:
        """Which pairs of `matching.shared_ids` are one attempt."""
        if not self.ids_restart:
            return pl.col("same_item") if self.settled.ids is False else pl.col("compatible")
        if self.step is None or self.step >= MINUTE:
            return pl.lit(False)
        return pl.col("same_item") & pl.col("same_time") & (pl.col("same_skill") | pl.col("same_answer"))


def _step(rows: pl.DataFrame) -> int:
    """The largest of a day, a minute and a second that divides every time, or else 0."""
    if "nanos" in rows and rows["nanos"].max():
        return 0
    return next(step for step in (DAY, MINUTE, 1) if not (rows["order"] % step).max())


def _common_step(old: pl.DataFrame, new: pl.DataFrame) -> int:
    """How finely the two sides can be compared, where an export has lost or gained precision."""
    if old.is_empty() or new.is_empty():
        return 0
    step = min(_step(old), _step(new))
    for rows in (new, old.filter(pl.col("order") >= new["order"].min() // DAY * DAY)):  # type: ignore[operator]
        if len(rows) and (own := _step(rows)) > step:
            by_chance = own != DAY and rows["order"].n_unique() < 4  # a few times may just be round
            step = max(step, int("nanos" not in rows)) if by_chance else own
    return step


def _position_conflicts(old: pl.DataFrame, new: pl.DataFrame, reading: Reading) -> int:
    """How many rows show that the order column starts again. 0 if it goes on."""
    if old.is_empty() or new.is_empty():
        return 0
    begins_again = new["order"].min() <= old["order"].quantile(0.25)  # type: ignore[operator]
    if reading.is_counter and begins_again and (taken := _taken_from_others(old, new, "order")):
        return taken
    first = pl.col("order").min()
    firsts = new.group_by("student").agg(first).join(old.group_by("student").agg(before=first), "student")
    if 2 * (firsts["order"] <= firsts["before"]).sum() <= len(firsts):
        return 0
    old = old.join(firsts, "student", "semi")
    position, identity = ["student", "order"], present(new, "item", "attempt")
    places = [rows.select(position).n_unique() for rows in (old, new)]
    # Where a position never holds two rows, another skill cannot be a further one of the same answer.
    answer = [*position, *identity, "correct", *["skill"] * (places == [len(old), len(new)])]
    reused = new.join(old, position, "semi")
    conflicts = reused.join(old, answer, "anti")
    if "attempt" in new:  # those are regrades
        conflicts = conflicts.join(old.filter(HAS_ID), [*position, *identity, "skill"], "anti")
    if places != [rows.select(answer).n_unique() for rows in (old, new)] and (
        not reading.is_counter or len(conflicts) < _BEYOND_CHANCE
    ):
        return 0  # the numbers are as coarse as days or quizzes, and any of them may gain a late row
    return len(conflicts) if len(conflicts) > _CONFLICT_SHARE * len(reused) else 0


def _taken_from_others(old: pl.DataFrame, new: pl.DataFrame, column: str) -> int:
    """Where `column` numbers the rows of a whole export, how many of its values another student had."""
    new = new.select("student", column).unique()
    if new[column].is_duplicated().any():
        return 0
    reused = (
        old.select("student", column).join(new, column).filter(pl.col("student") != pl.col("student_right"))
    )
    if reused.is_empty():
        return 0
    old = old.select("student", column).unique()
    return (
        0 if old["student"].n_unique() < 2 or old[column].is_duplicated().any() else reused[column].n_unique()
    )


def _id_conflicts(old: pl.DataFrame, new: pl.DataFrame, step: int | None, reading: Reading) -> int:
    """How many attempts show that ids start again. 0 if they go on."""
    pairs = matching.shared_ids(old, new, step, reading.order == "time")
    plausible = pl.col("compatible")
    if step is None or step >= MINUTE:  # the time cannot vouch that another skill belongs to the attempt
        has_several_skills = not (old["start"].all() and new["start"].all())
        plausible &= pl.col("same_skill") | (
            pl.col("same_answer") & (has_several_skills | pl.col("is_last_old"))
        )
    conflicts = pairs.filter(~plausible.any().over("number"))
    count = conflicts["number"].n_unique()
    if count <= _CONFLICT_SHARE * pairs["number"].n_unique():
        taken = _taken_from_others(old.filter(HAS_ID), new.filter(HAS_ID), "attempt")
        return taken if taken >= _LASTING_CONFLICTS else 0
    moved = conflicts.filter("same_item", "same_skill", "same_answer").sort("number", "number_old")
    if reading.order == "time" and moved["number"].n_unique() >= _NEARLY_ALL * count:
        like_a_zone = step in (0, 1) and ((moved["gap"] % 900 == 0) & (moved["gap"].abs() < DAY * 0.6)).all()
        if like_a_zone or count >= 2 * _BEYOND_CHANCE:
            raise _moved(moved.row(0, named=True))
    return count


def _moved(pair: dict[str, int]) -> InputError:
    was, now = (
        f"{datetime.fromtimestamp(pair[name], UTC):%Y-%m-%d %H:%M:%S}" for name in ("order_old", "order")
    )
    return InputError(
        f"Attempts that were scored before come again with other times: attempt id '{pair['attempt']}' was "
        f"at {was} and is now at {now}. Has the export's time zone changed? If they are the same attempts, "
        "add --restarts neither. If they are new, because ids start again in each export, add "
        "--restarts attempt-ids."
    )


def _refuse_cumulative(old: pl.DataFrame, new: pl.DataFrame) -> None:
    """Without an order, an export that starts from the beginning again would be counted twice."""
    old = old.join(new, "student", "semi", maintain_order="left")
    step = pl.int_range(pl.len()).over("student").alias("step")
    repeated = old.with_columns(step).join(
        new.with_columns(step), ["student", "step", "skill", "correct"], "semi"
    )
    if len(repeated) == len(old) >= _CUMULATIVE_RESPONSES:
        raise InputError(
            "The input repeats the histories that were scored before, and has no order column that goes on "
            "from one export to the next, to tell old rows from new. Score it without --from, or export it "
            "with a timestamp."
        )


def _overlaps(old: pl.DataFrame, new: pl.DataFrame, step: int) -> bool:
    """Whether the export repeats scored rows, or only adds to a moment with rows that look like them.

    A student may well give the same answer to the same skill twice in a day, or twice in one quiz.
    """
    identity = ["student", "moment", "fraction", "skill", "correct", *present(new, "item")]
    moment = identity[:3]
    if old.is_empty() or new.is_empty():
        return True
    recent = old.filter(pl.col("order") >= new["order"].min() - max(step, 1))  # type: ignore[operator]
    sample, recent, new = (
        rows.with_columns(matching.moment(rows, step)).with_row_index("place")
        for rows in (old.head(_LOOKALIKE_SAMPLE), recent, new)
    )
    pairs = matching.twins(recent, new, identity)
    if pairs.is_empty():
        return True
    has_lookalikes = any(
        rows.head(_LOOKALIKE_SAMPLE).select(identity).is_duplicated().any() for rows in (sample, recent, new)
    )
    if step < MINUTE and not has_lookalikes:
        return True

    token = pl.struct(identity[3:]).hash()
    sides = [
        rows.group_by(moment).agg(
            token.alias(name), pl.col("place").is_in(places.implode()).sum().alias("twins")
        )
        for rows, name, places in ((new, "new", pairs["place"]), (recent, "old", pairs["place_old"]))
    ]
    moments = sides[0].join(sides[1], moment)
    before, now, twins = pl.col("old"), pl.col("new"), pl.col("twins")
    whole = twins == before.list.len()
    nested = whole | (twins == now.list.len())
    extra = now.list.len() - twins
    # As a repeated export has them: with further rows after them, or before, or with hardly any.
    orderly = (
        (now.list.head(twins) == before.list.tail(twins))
        | (now.list.tail(twins) == before)
        | (whole & (2 * extra <= twins))
    ) & nested
    share = moments.select(whole=whole.mean(), nested=nested.mean(), orderly=orderly.mean()).row(
        0, named=True
    )
    # As an export of all rows from some time on has them.
    since_first = len(recent.filter(pl.col("moment") >= moments["moment"].min()))
    covers = len(pairs) >= _NEARLY_ALL * since_first
    if step < MINUTE:
        all_repeated = len(pairs) >= max(_NEARLY_ALL * len(moments["new"].explode()), _BEYOND_CHANCE)
        if len(moments) >= _BEYOND_CHANCE:
            mostly_whole = share["whole"] >= 0.75  # the others may have gained late rows
        else:  # many new rows may hold a few old ones by chance
            mostly_whole = share["whole"] >= 0.5 and (covers or share["orderly"] >= 0.5)
        return bool(mostly_whole or share["orderly"] == 1 or all_repeated)
    if not has_lookalikes:
        return bool(share["nested"] >= 0.5)
    if share["nested"] < _NEARLY_ALL or share["orderly"] < 0.5:
        return False
    return bool(moments.filter(orderly)["twins"].sum() >= _BEYOND_CHANCE or covers)
