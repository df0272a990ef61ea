"""Noticing answers that are written once for each skill, in a log whose columns cannot show it.

This looks at the answers, so it only ever leads to a notice, and never to a grouping.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kqn_dist.core.batch import Histories, Ints
from kqn_dist.core.jit import compiled
from kqn_dist.data.reading.choices import Reading

_SLOTS = 2**18
_KEPT = 4096  # a shard's most frequent pairs
_AGREEMENT = 0.9  # Cohen's kappa; separate answers to related skills stay far below it
_CHANCE = 1e-9
_SHARE = 0.005  # of all responses; fewer copies than that barely move AUC


@dataclass(frozen=True)
class Pairs:
    """Pairs of different skills that follow each other across the edge of a block."""

    skills: Ints  # first skill * number of skills + second skill
    answers: NDArray[np.int32]  # [pairs, 4]: how often they were wrong-wrong, wrong-right, and so on

    @classmethod
    def of(cls, histories: Histories, skills: int, reading: Reading) -> Pairs | None:
        """None where the log itself shows which rows were one answer, or is too short to tell."""
        if reading.columns.keys() & {"item", "attempt", "bundle"} or histories.responses < 50:
            return None
        slots = min(skills * skills, _SLOTS, 8 * histories.responses)
        keys, answers = _count(histories.offsets, histories.tokens, histories["block"], skills, slots)
        used = np.flatnonzero(keys >= 0)
        if len(used) > _KEPT:
            used = used[np.argpartition(answers[used].sum(1), -_KEPT)[-_KEPT:]]
        return cls(keys[used], answers[used])


def inflation_notice(parts: Sequence[Pairs], skills: Sequence[str], responses: int) -> list[str]:
    if not parts:
        return []
    keys, places = np.unique(np.concatenate([part.skills for part in parts]), return_inverse=True)
    answers = np.concatenate([part.answers for part in parts])
    neither, second, first, both = (np.bincount(places, column, len(keys)) for column in answers.T)
    count, same = neither + second + first + both, neither + both
    p, q = (first + both) / count, (second + both) / count
    chance = np.clip(p * q + (1 - p) * (1 - q), 1e-12, 1 - 1e-12)
    # Chernoff's bound on the chance that independent answers agree so often.
    share = np.clip(same / count, 1e-12, 1 - 1e-12)
    surprise = count * (share * np.log(share / chance) + (1 - share) * np.log((1 - share) / (1 - chance)))
    copied = same * ((share - chance > _AGREEMENT * (1 - chance)) & (surprise > -np.log(_CHANCE)))
    if copied.sum() <= _SHARE * responses:
        return []
    top = copied.argmax()
    one, other = (skills[code] for code in divmod(int(keys[top]), len(skills)))
    return [
        f"AUC is inflated: about {copied.sum():,.0f} of {responses:,} rows seem to repeat the answer of the "
        f"row before for another skill. Skill '{other}' follows '{one}' {count[top]:,.0f} times, "
        f"{same[top]:,.0f} of them with the same answer. A column of item or attempt ids "
        "(--item-col, --attempt-col) would mend it."
    ]


@compiled()
def _count(
    offsets: Ints, tokens: NDArray[np.int32], block: NDArray[np.bool_], skills: int, slots: int
) -> tuple[Ints, NDArray[np.int32]]:
    """A hash table of fixed size. A pair whose slot is taken is not counted; frequent ones come early."""
    keys, answers = np.full(slots, -1), np.zeros((slots, 4), np.int32)
    for student in range(len(offsets) - 1):
        for row in range(offsets[student] + 1, offsets[student + 1]):
            before, token = tokens[row - 1], tokens[row]
            key = (before >> 1) * skills + (token >> 1)
            slot = np.uint64(key if slots == skills * skills else (key * 2654435761 >> 7) % slots)
            # Arithmetic and not a branch, since the processor cannot guess where the skill changes.
            counted = block[row] & (before >> 1 != token >> 1) & ((keys[slot] < 0) | (keys[slot] == key))
            keys[slot] += counted * (key - keys[slot])
            answers[slot, np.uint64(2 * (before & 1) + (token & 1))] += counted
    return keys, answers
