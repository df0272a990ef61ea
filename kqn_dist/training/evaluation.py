"""Asking a network what the measures of `evaluate` need."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from kqn_dist.core.batch import Flags, Histories
from kqn_dist.model.network import Network
from kqn_dist.model.targets import Attempts, Queries, Targets
from kqn_dist.training.tally import Predictions, Tally

LATER_DRAWS = 5
WRONG_MOVE = 0.01


def held_out(histories: Histories) -> Flags:
    """The responses to measure: all, unless a column marks the latest and the others are only history."""
    return histories.columns.get("held_out", np.ones(histories.responses, np.bool_))


def measure(network: Network, chunks: Iterable[Histories]) -> dict[str, Any]:
    """The overall measures of a network on some students."""
    tally = Tally()
    for predictions in predict(network, chunks):
        tally.add(predictions)
    return tally.measures()


@torch.no_grad()
def predict(network: Network, chunks: Iterable[Histories], attempts_before: int = 0) -> Iterator[Predictions]:
    """A chunk at a time. The later attempts are drawn as in one pass over the whole log."""
    rng = np.random.Generator(np.random.PCG64(0).advance(LATER_DRAWS * attempts_before))
    for chunk in chunks:
        attempts, responses = Attempts.of(chunk), held_out(chunk)
        tested = np.flatnonzero(responses[attempts.bounds[:-1]])
        scored, correct = tested[attempts.positions[tested] > 0], chunk["correct"][responses]
        draws = rng.random((len(attempts.students), LATER_DRAWS)).T
        later = np.concatenate([attempts.draw_later(draw)[scored] for draw in draws])
        asked = [
            Targets.ask(chunk, attempts, attempts.states_before[tested], tested),
            Targets.ask(chunk, attempts, np.tile(attempts.states_before[scored], LATER_DRAWS), later, own=0),
            *(
                Targets.ask(chunk, attempts, states[tested], tested, own=0)
                for states in attempts.states_around
            ),
        ]
        logits, _ = network(chunk, Queries.join([targets.queries for targets in asked]))
        now, ahead, before, after = logits.cpu().split([len(targets.shares) for targets in asked])
        move = (after.sigmoid() - before.sigmoid()).numpy()
        yield Predictions(
            asked[0].pool(now).numpy(),
            attempts.correct[tested],
            attempts.students[tested],
            attempts.positions[tested],
            asked[1].pool(ahead).numpy(),
            attempts.correct[later],
            now.numpy(),
            chunk["skill"][responses],
            correct,
            np.where(correct, -move, move) > WRONG_MOVE,
        )
