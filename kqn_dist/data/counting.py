"""Counting what shards hold, and adding the counts up to a dataset's summary."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kqn_dist.core.batch import Histories, Ints
from kqn_dist.data import arrays
from kqn_dist.data.inflation import Pairs, inflation_notice
from kqn_dist.data.reading.choices import Reading
from kqn_dist.data.shards import Shard, joint_fingerprint
from kqn_dist.data.summary import Counts, HistoryLengths, ShardCounts, Summary


@dataclass(frozen=True)
class Tally:
    """Of one shard."""

    counts: ShardCounts
    attempts: int
    blocks: int
    shared_rows: int
    skill_responses: Ints
    lengths: Counter[int]  # students, by length of history
    fingerprint: tuple[int, int]
    pairs: Pairs | None

    @classmethod
    def of(cls, shard: Shard, skill_hashes: NDArray[np.uint64], reading: Reading) -> Tally:
        histories = shard.histories
        attempts, blocks = (int(np.count_nonzero(histories[name])) for name in ("start", "block"))
        return cls(
            _counts(histories, shard.is_validation()),
            attempts,
            blocks,
            _shared_rows(histories) if blocks < attempts else 0,
            arrays.count(histories["skill"], len(skill_hashes)),
            Counter(shard.lengths.tolist()),
            shard.fingerprint(skill_hashes),
            Pairs.of(histories, len(skill_hashes), reading),
        )


def skill_responses(tallies: Sequence[Tally]) -> Ints:
    return np.asarray(np.sum([tally.skill_responses for tally in tallies], axis=0))


def summarise(
    tallies: Sequence[Tally],
    reading: Reading,
    skills: Sequence[str],
    *,
    sources: Sequence[str],
    joined: Mapping[str, int],
    dropped: Mapping[str, int],
    dropped_examples: Mapping[str, str],
    notices: Sequence[str],
) -> Summary:
    by_skill, lengths = skill_responses(tallies), Counter[int]()
    for tally in tallies:
        lengths.update(tally.lengths)
    responses, shared = int(by_skill.sum()), sum(tally.shared_rows for tally in tallies)
    notices = [*notices, *inflation_notice([t.pairs for t in tallies if t.pairs], skills, responses)]
    bundle = reading.columns.get("bundle")
    if shared > responses / 2 and (not bundle or reading.layout == "generic"):
        remedy = f"If '{bundle}' is no set of questions, add --bundle-col none"
        notices.append(
            f"{shared:,} of {responses:,} rows share a block ({reading.grouping}), so each is predicted "
            "without the others of its block. "
            f"{remedy if bundle else 'If every row is a separate answer, add --separate-answers'}."
        )
    return Summary(
        reading=reading,
        students=lengths.total(),
        skills=int(np.count_nonzero(by_skill)),
        responses=responses,
        attempts=sum(tally.attempts for tally in tallies),
        blocks=sum(tally.blocks for tally in tallies),
        shared_rows=shared,
        history=_history_lengths(lengths),
        joined=dict(joined),
        dropped=dict(dropped),
        dropped_examples=dict(dropped_examples),
        notices=notices,
        fingerprint=joint_fingerprint([tally.fingerprint for tally in tallies]),
        sources=list(sources),
        shards=[tally.counts for tally in tallies],
    )


def _history_lengths(students: Counter[int]) -> HistoryLengths:
    if not students:
        return HistoryLengths(0, 0, 0)
    lengths, counts = np.array(sorted(students.items())).T
    median = lengths[np.searchsorted(counts.cumsum(), (students.total() + 1) // 2)]
    return HistoryLengths(int(lengths[0]), int(median), int(lengths[-1]))


def _shared_rows(histories: Histories) -> int:
    firsts = np.flatnonzero(histories["block"])
    attempts = np.add.reduceat(histories["start"], firsts, dtype=np.int32)
    return int(np.diff(firsts, append=histories.responses)[attempts > 1].sum())


def _counts(histories: Histories, valid: NDArray[np.bool_]) -> ShardCounts:
    targets, valid_rows = histories["start"].copy(), np.repeat(valid, histories.lengths)
    targets[histories.offsets[:-1]] = False
    correct = targets & histories["correct"]

    def count(students: NDArray[np.bool_], rows: NDArray[np.bool_]) -> Counts:
        return Counts(*(int(np.count_nonzero(x)) for x in (students, rows, rows & targets, rows & correct)))

    return ShardCounts(count(~valid, ~valid_rows), count(valid, valid_rows))
