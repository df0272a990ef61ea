"""An input, and the earlier result that it adds to, if there is one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import polars as pl
import xxhash

from kqn_dist.core.batch import Flags, offsets_of, ranges
from kqn_dist.data import shards
from kqn_dist.data.dataset import Dataset, codes_in, vocabulary_of
from kqn_dist.data.reading import cells
from kqn_dist.data.shards import BUCKETS, LOG_COLUMNS, Shard
from kqn_dist.data.threads import in_threads
from kqn_dist.scoring.continuation import Continuation, Restarts
from kqn_dist.scoring.earlier import Earlier
from kqn_dist.scoring.matching import present
from kqn_dist.scoring.merging import line_up, merge, numbered
from kqn_dist.scoring.passes import Pass, Students
from kqn_dist.scoring.results import Counts
from kqn_dist.scoring.spelling import Spelling
from kqn_dist.scoring.states import States

_SPELLING_SAMPLE = 10_000  # ids
_ENOUGH_NEW_ROWS, _MOST_OLD_ROWS = 2_000, 2**22  # for the sample that settles the `Continuation`


def content_digest(dataset: Dataset) -> str:
    """The same for inputs with the same rows, under any file names. A fingerprint leaves out attempt ids."""
    digest = xxhash.xxh3_128(dataset.fingerprint.encode())

    def ids(index: int) -> bytes:
        column = dataset.shard(index, ["attempt"]).rows["attempt"].fill_null("") + "\0"
        return str(column.str.join("").item()).encode()

    if "attempt" in dataset.summary.reading.columns and dataset.summary.responses:
        for text in in_threads(ids, range(len(dataset))):
            digest.update(text)
    return digest.hexdigest()


@dataclass(frozen=True)
class Night:
    dataset: Dataset
    skills: list[str]  # the dataset's, as the history spells them
    vocabulary: list[str]  # histories keep skills that this model lacks: the next model may know them
    earlier: Earlier | None = None
    respellings: dict[str, Spelling] = field(default_factory=dict)  # by column, where tonight's differs
    scored_before: bool = False
    continuation: Continuation = Continuation()  # noqa: RUF009

    @classmethod
    def of(cls, dataset: Dataset, content: str, earlier: Earlier | None, restarts: Restarts | None) -> Night:
        """`content` is the `content_digest`, and `restarts` what the user has said, if anything."""
        skills = dataset.skills.ids
        if earlier is None:
            return cls(
                dataset, skills, vocabulary_of(skills), continuation=Continuation(restarts or Restarts())
            )
        if spelling := Spelling.of(pl.Series(earlier.skills, dtype=pl.String)):
            skills = spelling.apply(pl.Series(skills, dtype=pl.String)).to_list()
        settled = restarts or earlier.manifest.restarts
        night = cls(dataset, skills, vocabulary_of([*skills, *earlier.skills]), earlier)
        if content in earlier.inputs or not dataset.summary.responses:
            return replace(
                night, scored_before=bool(dataset.summary.responses), continuation=Continuation(settled)
            )

        # Format 1 left times and ids out of its fingerprints, so where a log has those, they decide.
        reading = dataset.summary.reading
        known = bool(
            earlier.former_inputs and set(earlier.former_inputs) & set(dataset.former_fingerprints())
        )
        if known and not reading.is_ordered and "attempt" not in reading.columns:
            return replace(night, scored_before=True, continuation=Continuation(settled))
        night = replace(night, respellings=_respellings(dataset, earlier))
        continuation = Continuation.of(*night._sample(earlier), reading, settled)
        return replace(night, continuation=replace(continuation, overlaps=continuation.overlaps or known))

    @property
    def responses(self) -> int:
        """At most so many, in all the histories."""
        return self.dataset.summary.responses + (
            self.earlier.manifest.counts.history_responses if self.earlier else 0
        )

    @property
    def students(self) -> int:
        """At most so many."""
        return self.dataset.summary.students + (self.earlier.manifest.counts.students if self.earlier else 0)

    @property
    def notices(self) -> list[str]:
        """What the user should know of how the input was added to the history."""
        if self.earlier is None:
            return []
        names, continuation = self.dataset.summary.columns, self.continuation
        notices = self.earlier.v1.notices(self.dataset.summary.reading) if self.earlier.v1 else []
        if not self.dataset.summary.responses:
            notices.append("The input has no responses. Every student is carried over.")
        if self.scored_before:
            notices.append("This input was scored before, so all of its rows are skipped.")
        respelled = [role.removesuffix("_id") for role in self.respellings]
        if roles := respelled + ["skill"] * (self.skills != self.dataset.skills.ids):
            notices.append(
                f"The input writes {' and '.join(roles)} ids in another way than the history, as 7.0 for 7 "
                "or 7 for 007. They are taken as the same, and written as in the history."
            )
        for role, restarts in (
            ("attempt", continuation.ids_restart),
            ("order", continuation.positions_restart),
        ):
            if restarts:
                notices.append(
                    f"'{names.get(role, role)}' starts again in each export, so a value that comes again "
                    "does not mark a row as scored before. If that is wrong, see --restarts."
                )
        return notices

    def plan(self, buckets: range, state_size: int, same_model: bool, everyone: bool) -> Pass:
        """Whom to advance over which rows. With the `same_model`, stored states are carried on.

        Unless `everyone` is wanted, students who are not in the input are left out.
        """
        new, reading = self._tonight(buckets), self.dataset.summary.reading
        if self.earlier is None:
            count = len(new)
            shard = Shard(new.students, new.rows.drop(*LOG_COLUMNS, strict=False))
            news = Shard(new.students, new.rows.with_columns(fresh=pl.repeat(True, pl.len())))
            done, nobody = np.zeros(count, np.int64), Students(shard.span(0, 0), None)
            return Pass(shard, None, done, news, Counts(new_students=count), nobody, np.empty(0, np.bool_))

        offered = len(new.rows)
        if self.scored_before:
            new = Shard(new.students.clear(), new.rows.clear())
        hashes = new.students["hash"].to_numpy()
        stored = self.earlier.read(buckets, reading, same_model, None if everyone else hashes)
        old, usable = self._recoded(stored.histories, self.earlier.skills), stored.in_order & same_model
        # Most students have nothing new, and are only copied.
        touched = ~usable | np.isin(old.students["hash"].to_numpy(), hashes)
        merged = merge(_some(old, touched), new, reading, self.continuation)
        earlier = np.append(np.flatnonzero(touched), -1)[merged.earlier]
        returning, usable = earlier >= 0, np.append(usable, False)[earlier]
        carried = usable & merged.intact
        active = ~carried | (merged.added > 0)
        is_idle = ~touched
        is_idle[earlier[~active]] = True
        counts = Counts(
            new_students=int((~returning).sum()),
            continued_students=int((carried & active).sum()),
            idle_students=int(is_idle.sum()),
            late_students=int((usable & ~carried).sum()),
            rescored_students=int((returning & ~usable).sum()),
            replayed_responses=offered - int(merged.added.sum()) - merged.corrected,
            corrected_responses=merged.corrected,
        )
        start, done = None, np.where(carried, merged.shard.lengths - merged.added, 0)
        if counts.continued_students:
            known = States.from_arrow(stored.cells.take(earlier[carried & active]), state_size)
            start = known.among(carried[active])
        histories, news = _some(merged.shard, active), _some(merged.news, active)
        return Pass(histories, start, done[active], news, counts, Students(old, stored.cells), is_idle)

    def _sample(self, earlier: Earlier) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The old and the new rows of some shards, with their students numbered alike."""
        olds, news, count, reading = [], [], earlier.shards, self.dataset.summary.reading
        for index in range(count):
            buckets = shards.buckets_of_shard(index, count)
            news.append(self._tonight(buckets))
            olds.append(self._recoded(earlier.read(buckets, reading).histories, earlier.skills))
            old_rows, new_rows = (sum(len(shard.rows) for shard in side) for side in (olds, news))
            if new_rows >= _ENOUGH_NEW_ROWS or old_rows >= _MOST_OLD_ROWS:
                break
        old, new = Shard.join(olds), Shard.join(news)
        _, old_places, new_places = line_up(old, new)
        return numbered(old, old_places), numbered(new, new_places)

    def _tonight(self, buckets: range) -> Shard:
        """The input's students of `buckets`, with the history's spellings and the vocabulary's codes."""
        if "student_id" in self.respellings:  # that changes hashes, so any shard may hold such students
            spelling = self.respellings["student_id"]
            parts = [_respelled_students(shard, spelling, buckets) for shard in self._input(range(BUCKETS))]
            shard = _regrouped(Shard.join(parts))
        else:
            shard = Shard.join([shards.within(part, buckets) for part in self._input(buckets)])
        columns = [
            self.respellings[name].apply(shard.rows[name]) for name in present(shard.rows, *self.respellings)
        ]
        return self._recoded(Shard(shard.students, shard.rows.with_columns(columns)), self.skills)

    def _input(self, buckets: range) -> Iterator[Shard]:
        return (_input_shard(self.dataset, index) for index in shards.overlapping(buckets, len(self.dataset)))

    def _recoded(self, shard: Shard, skills: Sequence[str]) -> Shard:
        return shard if skills == self.vocabulary else shard.recode(codes_in(skills, self.vocabulary))


def _some(shard: Shard, chosen: Flags) -> Shard:
    return shard if chosen.all() else shard.take(np.flatnonzero(chosen))


@lru_cache(maxsize=1)
def _input_shard(dataset: Dataset, index: int) -> Shard:
    """A night's few rows are one shard, which every shard of the population draws on."""
    return dataset.shard(index)


def _respellings(dataset: Dataset, earlier: Earlier) -> dict[str, Spelling]:
    """The history's spelling of each column of ids that the input spells in another way."""
    count, reading = earlier.shards, dataset.summary.reading
    olds = (earlier.read(shards.buckets_of_shard(index, count), reading).histories for index in range(count))
    if (old := next((shard for shard in olds if len(shard)), None)) is None:
        return {}
    new = next(shard for index in range(len(dataset)) if len(shard := _input_shard(dataset, index)))
    found = {}
    for before, now in ((old.students, new.students), (old.rows, new.rows)):
        for name in present(before, *present(now, "student_id", "item", "attempt", "bundle")):
            was, ids = (side[name].gather_every(len(side) // _SPELLING_SAMPLE + 1) for side in (before, now))
            if (spelling := Spelling.of(was)) and not spelling.apply(ids).equals(ids):
                found[name] = spelling
    return found


def _respelled_students(shard: Shard, spelling: Spelling, buckets: range) -> Shard:
    """Those students who belong to `buckets` once their ids are respelled."""
    given = shard.students["student_id"]
    ids = spelling.apply(given)
    hashes = np.where((ids == given).to_numpy(), shard.students["hash"], cells.stable_hash(ids.to_arrow()))
    shard = Shard(shard.students.with_columns(student_id=ids, hash=hashes), shard.rows)
    return shard.take(np.flatnonzero(np.isin(shards.bucket_of(hashes), buckets)))


def _regrouped(shard: Shard) -> Shard:
    """In the order of their hashes, and each student once, if the input had both spellings."""
    students = shard.students.with_row_index("place").sort("hash", "student_id", maintain_order=True)
    places = students["place"].to_numpy()
    rows = shard.rows[ranges(offsets_of(shard.lengths)[places], shard.lengths[places])]
    students = students.group_by("student_id", "hash", maintain_order=True).agg(pl.col("responses").sum())
    if len(students) < len(shard) and "order" in rows:
        owners = np.repeat(np.arange(len(students)), students["responses"].to_numpy())
        rows = rows.sort(pl.Series(owners), *present(rows, "order", "nanos"), maintain_order=True)
    return Shard(students, rows)
