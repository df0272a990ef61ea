"""What a model remembers of its training data, so that it is not tested on answers that it has learnt.

A fingerprint knows only the very same log. To know a longer export or a part of it too, each answer is
hashed to a sign and to one of 256 sums (a count sketch). The sums of two logs correlate if the logs share
answers, and not otherwise. They mix all students, and no id or answer can be read from them.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kqn_dist.core.batch import Flags, Ints, offsets_of
from kqn_dist.core.hashing import mix
from kqn_dist.data.dataset import Dataset
from kqn_dist.data.model_input import is_timed
from kqn_dist.data.reading import cells
from kqn_dist.data.shards import Shard
from kqn_dist.storage.manifests import to_json

_WIDTH = 256
_FEWEST_RESPONSES = 512  # with fewer, the sums would be those of single answers
_PERIOD_RESPONSES = 8192  # about the fewest in a period
_RARER_ANSWERS = 3
_SIGMAS = 5.5  # chance gives this in one comparison of some millions


@dataclass(frozen=True)
class Provenance:
    """Of one training log. With times, it is cut into periods that each have their own sums.

    Each period has half the answers of the one before, so an export of the last few days is known too.
    """

    fingerprint: str
    responses: int = 0  # 0 where only the fingerprint is known, which may be one of format 1
    edges: list[int] = field(default_factory=list)  # the periods' starts and the end, in seconds since 1970
    sums: str = ""  # whole numbers, period by period

    @classmethod
    def of(cls, dataset: Dataset) -> Provenance:
        responses, edges = dataset.summary.responses, _edges(dataset) if is_timed(dataset) else []
        sums = _sketch(dataset, edges)[0].ravel().tolist() if responses >= _FEWEST_RESPONSES else []
        return cls(dataset.fingerprint, responses, edges, " ".join(map(str, sums)))

    def shared_with(self, log: Dataset, since: int | None = None) -> int:
        """About how many responses of `log`, from `since` on, are known to have been trained on."""
        if self.edges and since is not None and since >= self.edges[-1]:
            return 0
        if self.fingerprint in ([log.fingerprint] if self.responses else _fingerprints(log)):
            return _sketch(log, self.edges, since)[1]
        if not self.sums or bool(self.edges) != is_timed(log):
            return 0
        trained = np.array(self.sums.split(), np.float64).reshape(-1, _WIDTH)
        sums, tested = _sketch(log, self.edges, since)
        products = (trained * sums).sum(1)
        scales = np.linalg.norm(trained, axis=1) * np.linalg.norm(sums, axis=1) / np.sqrt(_WIDTH)
        sigmas = products[scales > 0] / scales[scales > 0]
        if not len(sigmas) or max(sigmas.max(), sigmas.sum() / np.sqrt(len(sigmas))) < _SIGMAS:
            return 0
        # Two logs that each number their students from 1 agree by chance on how some histories begin.
        if not self.edges and products.sum() < min((trained**2).sum(), (sums**2).sum()) / 2:
            return 0
        return min(tested, round(max(products.sum(), products.max())))


def describe(dataset: Dataset) -> dict[str, Any]:
    """An entry of `SavedModel.trained_on`."""
    return to_json(Provenance.of(dataset))


def _fingerprints(log: Dataset) -> list[str]:
    return [log.fingerprint, *log.former_fingerprints()]


def _edges(dataset: Dataset) -> list[int]:
    sample, ends = np.empty(0, np.int64), []
    for index in range(len(dataset)):
        if len(times := dataset.shard(index, ["order"]).rows["order"].to_numpy()):
            sample = sample if len(sample) else times  # a shard is a random sample of the students
            ends += [int(times.min()), int(times.max()) + 1]
    halvings = np.arange(1, (dataset.summary.responses // _PERIOD_RESPONSES).bit_length())
    return sorted({min(ends), *map(int, np.quantile(sample, 1 - 0.5**halvings)), max(ends)})


def _sketch(dataset: Dataset, edges: list[int], since: int | None = None) -> tuple[NDArray[np.int64], int]:
    """The sums of each period, and the number of responses in the periods from `since` on."""
    skills = cells.stable_hash(pa.array(map(cells.as_seen, dataset.skills.ids), pa.string()))
    periods = max(len(edges) - 1, 1)
    counts, tested, timed = np.zeros(2 * periods * _WIDTH, np.int64), 0, is_timed(dataset)
    for index in range(len(dataset)):
        shard = dataset.shard(index, ["skill", "correct", "order"])
        times = shard.rows["order"].to_numpy().astype(np.int64) if timed else None
        hashes, period = _answer_hashes(shard, skills, times), np.zeros(len(shard.rows), np.int64)
        if edges and times is not None:
            period = np.searchsorted(edges, times, "right") - 1
        inside = (period >= 0) & (period < periods)
        places = 2 * _WIDTH * period + (hashes % np.uint64(2 * _WIDTH)).astype(np.int64)
        counts += np.bincount(places[inside if timed else _distinctive(shard)], minlength=len(counts))
        tested += int((inside if since is None or times is None else inside & (times >= since)).sum())
    return (counts[0::2] - counts[1::2]).reshape(periods, _WIDTH), tested


def _distinctive(shard: Shard) -> Flags:
    """The responses that follow some right and some wrong ones. Until then, many histories are alike."""
    firsts, correct = np.repeat(shard.offsets[:-1], shard.lengths), shard.rows["correct"].to_numpy()
    right, wrong = (so_far[1:] - so_far[firsts] for so_far in map(offsets_of, (correct, ~correct)))
    return np.asarray(np.minimum(right, wrong) >= _RARER_ANSWERS)


def _answer_hashes(shard: Shard, skills: NDArray[np.uint64], times: Ints | None) -> NDArray[np.uint64]:
    """An answer is known by its student and time, or without times by all that the student did up to it."""
    students = np.repeat(shard.students["hash"].to_numpy(), shard.lengths)
    answers = mix(skills[shard.rows["skill"].to_numpy()] + shard.rows["correct"].to_numpy().astype(np.uint64))
    if times is not None:
        return np.asarray(mix(mix(students + times.view(np.uint64)) + answers))
    firsts = np.repeat(shard.offsets[:-1], shard.lengths)
    steps = mix(answers + (np.arange(len(answers)) - firsts).astype(np.uint64))
    totals = np.cumsum(steps)
    return np.asarray(mix(students + totals - (totals - steps)[firsts]))
