"""The loss of one batch: the paper's cross-entropy, and the terms that the default recipe adds."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, relu

from kqn_dist.model import recurrence
from kqn_dist.model.batch import Histories, Queries
from kqn_dist.model.hashing import mix
from kqn_dist.model.targets import Attempts, Targets
from kqn_dist.settings import Settings
from kqn_dist.training.learner import Learner

_MASK_STARTS = 4096
_FREE_MOVE = 0.005  # of probability: a smaller move in the wrong direction costs nothing


def dropout_masks(settings: Settings, rng: np.random.Generator) -> NDArray[np.float32]:
    """One step's bank of dropout masks: see `Queries`."""
    keep = np.float32(1 - settings.dropout)
    kept = rng.random(_MASK_STARTS + settings.rnn_hidden, np.float32) < keep
    return kept.astype(np.float32) / keep


def count_targets(settings: Settings, batch: Histories) -> int:
    unscored = 0 if settings.first_attempts else np.count_nonzero(batch.lengths)
    return int(np.count_nonzero(batch.starts) - unscored)


def summed_loss(
    learner: Learner,
    settings: Settings,
    batch: Histories,
    seeds: NDArray[np.uint64],
    masks: NDArray[np.float32],
) -> Tensor:
    """The loss, summed over the batch.

    A student's random draws come from their entry of `seeds`, so the sum does not depend on how
    the batch is divided between workers.
    """
    skills, batch = _compact(batch, learner.skills)
    attempts = Attempts.of(batch)
    count = len(attempts.students)
    noise = mix(seeds[attempts.students] + attempts.positions.view(np.uint64))
    states, about = attempts.states_before, np.arange(count)
    counted = ((attempts.positions > 0) | settings.first_attempts).astype(np.float32)

    # Blocks of one target an attempt: the attempt itself; a later one; the same skills afterwards.
    blocks = [(states, about, noise)]
    if settings.later_weight:
        later = attempts.draw_later((noise >> np.uint64(32)) / 2**32)
        blocks.append((states, later, noise >> np.uint64(16)))
        # The query for the skill that does come next is left to the next answer alone.
        first_skills = batch.tokens[attempts.bounds[:-1]] >> 1
        elsewhere = counted * (first_skills[later] != first_skills)
        counted = np.concatenate([counted, elsewhere * np.float32(settings.later_weight)])
    if settings.direction_weight:
        blocks.append((attempts.states_after, about, noise))  # the same mask, before and after
    states, about, noise = (np.concatenate(column) for column in zip(*blocks, strict=True))
    targets = Targets.ask(batch, attempts, states, about)
    mask_starts = (noise[targets.target_of] & np.uint64(_MASK_STARTS - 1)).astype(np.int32)
    queries = Queries(targets.queries.states, targets.queries.skills, mask_starts, masks)

    device = learner.network.recurrent.device
    weights = learner.weights(None if skills is None else torch.as_tensor(skills, device=device))
    logits = targets.pool(recurrence.run(weights, batch, queries)[0])
    labels = torch.as_tensor(attempts.correct[about[: len(counted)]].astype(np.float32), device=device)
    weight = torch.as_tensor(counted, device=device)
    loss = binary_cross_entropy_with_logits(logits[: len(counted)], labels, weight, reduction="sum")
    if settings.direction_weight:
        move = logits[len(counted) :].sigmoid() - logits[:count].sigmoid()
        wrong_move = relu(move * (1 - 2 * labels[:count]) - _FREE_MOVE)
        loss = loss + settings.direction_weight * wrong_move.sum()
    return loss


def _compact(batch: Histories, skills: int) -> tuple[NDArray[np.int64] | None, Histories]:
    """Renumber the batch over the skills it uses, where that leaves most of them out."""
    used = np.zeros(skills, np.bool_)
    used[batch.tokens >> 1] = True
    if skills <= 256 or np.count_nonzero(used) > skills // 2:
        return None, batch
    return np.flatnonzero(used), batch.recode(np.cumsum(used, dtype=np.int32) - 1)
