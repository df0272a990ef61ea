"""Mantel's test: are two distance matrices over the same things correlated?"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.distance import squareform

from kqn_dist.core.errors import InputError
from kqn_dist.core.jit import compiled

Array = NDArray[np.float64]
METHODS = ("pearson", "spearman")
_BLOCK = 64  # permutations that share one pass over the matrices
_TIE = 1e-6  # float32 sums this close to the observed one count as equal to it


def mantel(
    a: ArrayLike, b: ArrayLike, permutations: int = 999, seed: int = 0, method: str = "pearson"
) -> tuple[float, float]:
    """The correlation `rho` between two square distance matrices, and its two-sided p-value.

    `rho` is Pearson's or Spearman's over the pairs above the diagonal. Rows and columns of one matrix
    are permuted together, and p = (1 + #{|permuted rho| ≥ |rho|}) / (1 + permutations), so it is never
    below 1 / (1 + permutations). Row i must mean the same thing in both matrices.

    Mantel, N. (1967). The detection of disease clustering and a generalized regression approach.
    """
    if method not in METHODS:
        raise InputError(f"method must be pearson or spearman, not '{method}'.")
    if permutations < 1:
        raise InputError("permutations must be at least 1.")
    first, second = _condensed(a, "a"), _condensed(b, "b")
    if len(first) != len(second):
        raise InputError("The two distance matrices differ in size.")
    test = MantelTest.of(first, second, method)
    if test is None:
        raise InputError("All the distances of one matrix are equal, so there is no correlation.")
    return test.rho, p_value(test.exceedances(range(permutations), seed), permutations)


def p_value(exceedances: int, permutations: int) -> float:
    return (1 + exceedances) / (1 + permutations)


@dataclass(frozen=True)
class MantelTest:
    """Both matrices, scaled so that the sum of their products over pairs is the correlation."""

    rho: float
    square: NDArray[np.float32]
    pairs: NDArray[np.float32]

    @classmethod
    def of(cls, first: Array, second: Array, method: str) -> MantelTest | None:
        """From condensed matrices, which it overwrites. None if either is constant."""
        for values in (first, second):
            if np.ptp(values) <= 1e-12 * abs(values[0]):
                return None
            if method == "spearman":
                order = np.argsort(values)
                _rank(values, order)
                del order
            values -= values.mean()
            values /= np.sqrt(np.einsum("i,i", values, values))  # BLAS would leave its threads spinning
        rho = float(np.clip(np.einsum("i,i", first, second), -1, 1))
        return cls(rho, squareform(first.astype(np.float32)), second.astype(np.float32))

    def exceedances(self, permutations: range, seed: int) -> int:
        """How many of the numbered permutations correlate at least as strongly.

        A permutation depends on the seed and its number alone, so any division of the work agrees.
        """
        size = len(self.square)

        def count(first: int) -> int:
            numbers = permutations[first : first + _BLOCK]
            orders = [np.random.default_rng([seed, number]).permutation(size) for number in numbers]
            sums = _permuted_sums(self.square, self.pairs, np.array(orders, np.uint32))
            return int(np.count_nonzero(np.abs(sums) >= abs(self.rho) - _TIE))

        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            return sum(pool.map(count, range(0, len(permutations), _BLOCK)))


def _condensed(matrix: Any, name: str) -> Array:
    square = np.asarray(matrix, np.float64)
    if square.ndim != 2 or square.shape[0] != square.shape[1] or len(square) < 3:
        raise InputError(f"{name} must be a square distance matrix of at least 3 rows, not {square.shape}.")
    if not np.isfinite(largest := max(square.max(), -square.min())):
        raise InputError(f"{name} holds NaN or infinity.")
    if _asymmetry(square) > 1e-5 * largest or np.abs(square.diagonal()).max() > 1e-3 * largest:
        raise InputError(
            f"{name} is not a distance matrix: it must be symmetric, with zeros on the diagonal."
        )
    return np.asarray(squareform(square, checks=False))


@compiled()
def _asymmetry(square: Array) -> float:
    worst = 0.0
    for i in range(len(square)):
        for j in range(i):
            worst = max(worst, abs(square[i, j] - square[j, i]))
    return worst


@compiled()
def _rank(values: Array, order: NDArray[np.int64]) -> None:
    """Average ranks, in place: SciPy's `rankdata` takes five times the memory."""
    low = 0
    while low < len(order):
        high = low + 1
        while high < len(order) and values[order[high]] == values[order[low]]:
            high += 1
        for place in range(low, high):
            values[order[place]] = (low + high) / 2
        low = high


@compiled(fastmath={"reassoc", "contract"})
def _permuted_sums(
    square: NDArray[np.float32], pairs: NDArray[np.float32], orders: NDArray[np.uint32]
) -> Array:
    """For each order p, the sum over i < j of square[p[i], p[j]] * pairs[i, j]."""
    size, sums, start = len(square), np.zeros(len(orders)), 0
    for i in range(size - 1):
        weights = pairs[start : start + size - 1 - i]
        for number in range(len(orders)):
            row, columns, total = square[orders[number, i]], orders[number, i + 1 :], np.float32(0)
            for j in range(len(weights)):
                total += row[columns[j]] * weights[j]
            sums[number] += total
        start += len(weights)
    return sums
