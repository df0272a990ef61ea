"""The numbers of a report. Linkages, and blocks of permutations for each pair of models, are tasks."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score

from kqn_dist.analysis import clustering, distances, replication
from kqn_dist.analysis.distances import PAPER_DISTANCES, Array
from kqn_dist.analysis.mantel import METHODS, MantelTest, p_value
from kqn_dist.analysis.replication import Replication
from kqn_dist.core.batch import Ints
from kqn_dist.core.errors import InputError
from kqn_dist.data.dataset import codes_in
from kqn_dist.data.threads import Spread
from kqn_dist.model.saved import SavedModel

MAX_SKILLS = 20_000
_PERMUTATION_BLOCK = 512


@dataclass(frozen=True)
class Choices:
    clusters: int | None = None
    linkage: str = "ward"
    distance: str = "residual"
    permutations: int = 999
    seed: int = 0
    min_responses: int = 20


@dataclass(frozen=True)
class Subject:
    """A model, and those of its skills that statistics can use."""

    name: str
    model: SavedModel
    usable: Ints
    excluded: dict[str, str]  # skill id to reason
    _points: dict[str, Array] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, name: str, model: SavedModel, min_responses: int) -> Subject:
        rare = np.array(model.skill_responses) < min_responses
        empty = ~model.skill_vectors.any(1)
        excluded = {
            model.skill_ids[k]: "few responses" if rare[k] else "all-zero vector"
            for k in np.flatnonzero(rare | empty)
        }
        usable = np.flatnonzero(~(rare | empty))
        if not 3 <= len(usable) <= MAX_SKILLS:
            raise InputError(
                f"{name} has {len(usable):,} skills with at least {min_responses} responses, and a report "
                f"takes from 3 to {MAX_SKILLS:,}. Change --min-responses."
            )
        return cls(name, model, usable, excluded)

    @property
    def ids(self) -> list[str]:
        return [self.model.skill_ids[skill] for skill in self.usable]

    def points(self, distance: str, places: Ints | slice = slice(None)) -> Array:
        if distance not in self._points:
            self._points[distance] = distances.points(self.model, self.usable, distance)
        return self._points[distance][places]

    def shared_with(self, other: Subject) -> tuple[Ints, Ints]:
        """The places in each of the usable skills that both have."""
        theirs = codes_in(self.ids, other.ids).astype(np.int64)
        ours = np.flatnonzero(theirs >= 0)
        if len(ours) < 3:
            raise InputError(
                f"{self.name} and {other.name} share {len(ours)} usable skills, and comparing them takes 3."
            )
        return ours, theirs[ours]


@dataclass(frozen=True)
class Study:
    subjects: Sequence[Subject]  # the first is the one reported on
    choices: Choices
    merges: Array
    labels: Ints  # of the first subject's usable skills
    ari: float | None
    stability: dict[int, float]  # by cluster, where models are compared
    linkages: list[dict[str, Any]]
    comparisons: list[dict[str, Any]]
    mantel: list[dict[str, Any]]
    replication: Replication | None  # if the model has the statistics to judge by

    @cached_property
    def verdicts(self) -> dict[int, str]:
        """By cluster."""
        if self.replication is None:
            return dict.fromkeys(np.unique(self.labels).tolist(), replication.NOT_JUDGED)
        return {
            cluster: replication.REPLICATES if found else replication.DOES_NOT
            for cluster, found in enumerate(self.replication.replicates, 1)
        }


def check(subjects: Sequence[Subject], choices: Choices, truth: Mapping[str, str] | None) -> None:
    skills = len(subjects[0].usable)
    if (choices.clusters or 0) > skills:
        raise InputError(
            f"--clusters {choices.clusters} is more than the {skills} skills that can be clustered."
        )
    if truth is not None and len(truth.keys() & set(subjects[0].ids)) < 2:
        raise InputError(
            f"--true-clusters labels none of the model's skills, which look like '{subjects[0].ids[0]}'."
        )
    for a, b in itertools.combinations(subjects, 2):
        a.shared_with(b)


def effort(subjects: Sequence[Subject], choices: Choices) -> float:
    """Roughly, in seconds of one core."""
    pairs, skills = len(subjects) * (len(subjects) - 1) / 2, len(subjects[0].usable)
    return skills**2 * (4e-7 + pairs * choices.permutations * 1.5e-9)


def study(
    subjects: Sequence[Subject], choices: Choices, truth: Mapping[str, str] | None, spread: Spread
) -> Study:
    main = subjects[0]
    choices = replace(choices, distance=_measurable(choices.distance, [main]))
    ways = list(
        dict.fromkeys(
            [(choices.distance, choices.linkage), *itertools.product(PAPER_DISTANCES, clustering.LINKAGES)]
        )
    )
    points = {distance: main.points(distance) for distance, _ in ways}
    trees = list(
        spread(operator.call, [partial(clustering.tree, points[d], d, linkage) for d, linkage in ways])
    )
    pairs, skills = main.model.skill_pairs, len(main.model.skill_ids)
    evidence = (
        partial(replication.evidence, pairs.among(main.usable, skills))
        if pairs and choices.distance == "residual"
        else None
    )
    count = choices.clusters or clustering.choose_count(
        points[choices.distance], choices.distance, trees[0], evidence
    )
    labellings = [clustering.cut(tree, count) for tree in trees]
    known = [place for place, skill in enumerate(main.ids) if skill in (truth or {})]
    true_labels = [truth[skill] for skill in main.ids if skill in truth] if truth else []
    linkages = [
        {
            "linkage": linkage,
            "distance": distance,
            "silhouette": clustering.silhouettes(points[distance], distance, [labels])[0],
            "agreement": adjusted_rand_score(labellings[0], labels),
            "ari": adjusted_rand_score(true_labels, labels[known]) if truth else None,
        }
        for (distance, linkage), labels in zip(ways, labellings, strict=True)
    ]
    stability = _stability(subjects, choices, labellings[0], spread)
    return Study(
        subjects,
        choices,
        trees[0],
        labellings[0],
        linkages[0]["ari"],
        stability,
        linkages,
        *_compare(subjects, choices, spread),
        replication.judge(pairs, skills, main.usable, labellings[0], choices.linkage) if pairs else None,
    )


def _measurable(distance: str, subjects: Sequence[Subject]) -> str:
    """`distance`, or the influence distance if one of the models lacks the statistics for it."""
    return distance if all(distance in distances.available(s.model) for s in subjects) else "influence"


def _stability(
    subjects: Sequence[Subject], choices: Choices, labels: Ints, spread: Spread
) -> dict[int, float]:
    """How nearly each cluster recurs when the other models cluster the same skills, on average."""
    shared = [subjects[0].shared_with(other) for other in subjects[1:]]
    tasks = [
        partial(clustering.tree, other.points(distance, theirs), distance, choices.linkage)
        for other, (_, theirs) in zip(subjects[1:], shared, strict=True)
        for distance in [_measurable(choices.distance, [other])]
    ]
    overlaps: dict[int, list[float]] = {}
    for (ours, _), tree in zip(shared, spread(operator.call, tasks), strict=True):
        again = clustering.cut(tree, len(np.unique(labels[ours])))
        for cluster, overlap in clustering.best_overlap(labels[ours], again).items():
            overlaps.setdefault(cluster, []).append(overlap)
    return {cluster: float(np.mean(values)) for cluster, values in overlaps.items()}


def _compare(
    subjects: Sequence[Subject], choices: Choices, spread: Spread
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    numbers = range(choices.permutations)
    blocks = [numbers[first : first + _PERMUTATION_BLOCK] for first in numbers[::_PERMUTATION_BLOCK]]
    pairs = []
    for a, b in itertools.combinations(subjects, 2):
        ours, theirs = a.shared_with(b)
        for metric in PAPER_DISTANCES:
            row = {"a": a.name, "b": b.name, "metric": metric, "skills": len(ours)}
            pairs.append((row, (a.points(metric, ours), b.points(metric, theirs), metric)))
    gaps = spread(operator.call, [partial(mean_distances, *vectors) for _, vectors in pairs])
    comparisons = [row | gap for (row, _), gap in zip(pairs, gaps, strict=True)]

    # The two distances rank pairs alike, so one Spearman test serves both.
    tests = [
        (row, vectors, m)
        for row, vectors in pairs
        for m in METHODS
        if m == "pearson" or row["metric"] == "cosine"
    ]
    tasks = [
        partial(_mantel_block, *vectors, method, block, choices.seed)
        for _, vectors, method in tests
        for block in blocks
    ]
    results, mantel = spread(operator.call, tasks), []
    for row, _, method in tests:
        rhos, counts = zip(*itertools.islice(results, len(blocks)), strict=True)
        p = None if rhos[0] is None else p_value(sum(counts), choices.permutations)
        metrics = [row["metric"]] if method == "pearson" else PAPER_DISTANCES
        mantel += [row | {"metric": metric, "method": method, "rho": rhos[0], "p": p} for metric in metrics]
    return comparisons, sorted(mantel, key=lambda test: test["method"])


def mean_distances(a: Array, b: Array, metric: str) -> dict[str, float]:
    """The paper's η, each model's mean distance between skills, and ξ, their mean difference."""
    first, second = distances.condensed(a, metric), distances.condensed(b, metric)
    means = {"eta_a": float(first.mean()), "eta_b": float(second.mean())}
    first -= second
    return {"xi": float(np.abs(first, out=first).mean())} | means


def _mantel_block(
    a: Array, b: Array, metric: str, method: str, block: range, seed: int
) -> tuple[float | None, int]:
    test = MantelTest.of(distances.condensed(a, metric), distances.condensed(b, metric), method)
    return (None, 0) if test is None else (test.rho, test.exceedances(block, seed))
