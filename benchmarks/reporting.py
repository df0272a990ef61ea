"""Reports, and Mantel's test against scikit-bio's."""

from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.distance import pdist, squareform

import kqn_dist
from benchmarks.measuring import Bench, best_time, kqn, show
from benchmarks.speed import untrained
from kqn_dist.storage.locations import Location


def distance_matrices(size: int) -> list[np.ndarray]:
    return [squareform(pdist(np.random.default_rng(seed).random((size, 8)))) for seed in (0, 1)]


def save_untrained(skills: int, size: int, folder: Path) -> None:
    untrained(skills, "gru", size)[2].save(Location.of(folder))


def mantel(bench: Bench) -> None:
    from skbio.stats.distance import DistanceMatrix
    from skbio.stats.distance import mantel as their_mantel

    a, b = distance_matrices(1223)
    theirs = best_time(lambda: their_mantel(DistanceMatrix(a), DistanceMatrix(b), permutations=999))
    ours = best_time(lambda: kqn_dist.mantel(a, b))
    show(
        "Mantel's test, 1,223 skills, 999 permutations",
        ["ours, s", "scikit-bio, s", "ratio"],
        [[ours, theirs, theirs / ours]],
    )


def reports(bench: Bench) -> None:
    rows = []
    for skills, permutations in ((1223, 999), (3000, 99)):
        first, second = (
            bench.made(f"skills{skills}-{size}", partial(save_untrained, skills, size)) for size in (64, 32)
        )
        options = ["--min-responses=0", f"--permutations={permutations}", "--overwrite"]
        usage = kqn("report", "--model", first, "--compare", second, *options, "--out", bench.work / "report")
        rows.append([skills, permutations, usage.seconds, usage.total_gb])
    show("`report --compare`", ["skills", "permutations", "seconds", "GB"], rows)
