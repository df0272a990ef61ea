"""The loss of one batch: the paper's cross-entropy, and the terms that the default recipe adds."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import softplus

from kqn_dist.core.batch import Codes, Floats, Histories, Ints
from kqn_dist.core.devices import to_device
from kqn_dist.core.hashing import mix
from kqn_dist.core.jit import compiled
from kqn_dist.core.settings import Settings
from kqn_dist.model.targets import Attempts, Targets
from kqn_dist.ops.operands import Dropout

LATER_SHARE, MOVE_SHARE = 0.5, 0.25
"""Of attempts, those that get these terms in a step. Their weights make up for the others."""

_MASK_STARTS = 4096
FREE_MOVE = 0.005  # of probability: a smaller move in the wrong direction costs nothing


def dropout_masks(settings: Settings, rng: np.random.Generator) -> Floats:
    """One step's bank of dropout masks: see `Dropout`."""
    keep = np.float32(1 - settings.dropout)
    kept = rng.random(_MASK_STARTS + settings.rnn_hidden, np.float32) < keep
    return kept.astype(np.float32) / keep


def count_targets(settings: Settings, batch: Histories) -> int:
    unscored = 0 if settings.first_attempts else np.count_nonzero(batch.lengths)
    return int(np.count_nonzero(batch["start"]) - unscored)


def hide_questions(batch: Histories, share: float, seeds: NDArray[np.uint64]) -> Histories:
    """Make questions look unknown: all those of a `share` of the students, and a few of the others'.

    That teaches the network what a typical question is, and to do without questions altogether.
    """
    if not share or "slot" not in batch.columns:
        return batch
    known = _uniform_by_key(seeds.repeat(batch.lengths), batch["key"]) >= share / 7
    known &= (seeds % np.uint64(1000) >= 1000 * share).repeat(batch.lengths)
    return batch.with_columns(**{name: batch[name] * known for name in ("difficulty", "evidence", "slot")})


@compiled()
def _uniform_by_key(seeds: NDArray[np.uint64], keys: Codes) -> Floats:
    draws = np.empty(len(keys), np.float32)
    for row, key in enumerate(keys):
        draws[row] = _uniform(mix(seeds[row] - np.uint64(key)))
    return draws


class Terms(NamedTuple):
    """What a step asks of the network. The targets are, in this order:

    - predictions: each attempt, and a random later one, from the state before the attempt's block;
    - the skills of some attempts just before the attempt, and then the same skills just after it.
    """

    targets: Targets
    dropout: Dropout
    signs: Floats  # by target: 1 where the answer was wrong, and -1 where it was correct
    weights: Floats  # by prediction
    move_weight: float

    @classmethod
    def of(
        cls, settings: Settings, batch: Histories, seeds: NDArray[np.uint64], masks: Floats, count: int
    ) -> Terms:
        """The terms whose sum is the mean loss of `count` targets.

        A student's random draws come from their entry of `seeds`, so the sum does not depend on how
        the batch is divided between workers.
        """
        attempts = Attempts.of(batch)
        states, about, mask_starts, signs, weights, own = _choose(
            attempts,
            batch["skill"],
            seeds,
            settings.first_attempts,
            settings.later_weight,
            settings.direction_weight > 0,
            LATER_SHARE,
            MOVE_SHARE,
        )
        targets = Targets.ask(batch, attempts, states, about, own)
        dropout = Dropout(mask_starts.take(targets.target_of), masks)
        return cls(
            targets,
            dropout,
            signs,
            np.divide(weights, count, out=weights),
            settings.direction_weight / MOVE_SHARE / count,
        )

    def loss(self, logits: Tensor) -> Tensor:
        """The cross-entropy of each prediction, and a penalty for each move in the wrong direction."""
        device, moves = logits.device, (len(self.signs) - len(self.weights)) // 2
        against = self.targets.pool(logits) * to_device(
            self.signs, device
        )  # the logit of the answer that was not given
        weights = to_device(self.weights, device)
        if not moves:
            return softplus(against).dot(weights)
        predicted, before, after = against.split([len(weights), moves, moves])
        wrong_way = (after.sigmoid() - before.sigmoid() - FREE_MOVE).relu()
        return torch.add(softplus(predicted).dot(weights), wrong_way.sum(), alpha=self.move_weight)


@compiled(error_model="numpy")
def _choose(
    attempts: Attempts,
    skills: Codes,
    seeds: NDArray[np.uint64],
    first_attempts: bool,
    later_weight: float,
    with_moves: bool,
    later_share: float,
    move_share: float,
) -> tuple[Ints, Ints, Codes, Floats, Floats, int]:
    """Each target's state, attempt, mask and sign; each prediction's weight; and how many are not later."""
    bounds, students, positions, remaining, states_before, correct = attempts
    most = len(students) * (1 + (later_weight > 0) + 2 * with_moves)
    states, about, mask_starts = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.int32)
    signs, weights = np.empty(most, np.float32), np.empty(most, np.float32)

    def noise_of(attempt: int) -> Any:
        return mix(seeds[students[attempt]] + np.uint64(positions[attempt]))

    def put(term: int, state: int, attempt: int, noise: Any, weight: float) -> int:
        states[term], about[term], weights[term] = state, attempt, weight
        signs[term], mask_starts[term] = 1 - 2 * correct[attempt], noise & np.uint64(_MASK_STARTS - 1)
        return term + 1

    n = 0
    for attempt in range(len(students)):
        if first_attempts or positions[attempt]:
            n = put(n, states_before[attempt], attempt, noise_of(attempt), 1.0)
    own = n
    for attempt in about[: own if later_weight else 0]:
        noise = noise_of(attempt)
        later = attempt + int(_uniform(noise) * remaining[attempt])
        # The query for the skill that does come next is left to the next answer alone.
        if skills[bounds[later]] != skills[bounds[attempt]] and _uniform(mix(noise)) < later_share:
            n = put(n, states_before[attempt], later, noise >> np.uint64(16), later_weight / later_share)
    predictions = n
    for side in range(2 * with_moves):  # under the same dropout mask
        for attempt in range(len(students)):
            noise = noise_of(attempt)
            if _uniform(mix(noise)) >= 1 - move_share:
                n = put(n, bounds[attempt + side] + students[attempt], attempt, noise, 0.0)
    return states[:n], about[:n], mask_starts[:n], signs[:n], weights[:predictions], own


@compiled()
def _uniform(noise: Any) -> float:
    return float(noise >> np.uint64(32)) / 2**32
