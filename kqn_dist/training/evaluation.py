"""How well a network predicts a set of students."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kqn_dist.core.batch import Flags, Histories
from kqn_dist.model.network import Network
from kqn_dist.model.targets import Attempts, Queries, Targets
from kqn_dist.training import metrics
from kqn_dist.training.metrics import Answers, Logits

LATER_DRAWS = 5
WRONG_MOVE = 0.01
HISTORY_BANDS = (0, 1, 5, 20, 100, 500)  # attempts before the predicted one


@dataclass(frozen=True)
class Predictions:
    """What a network said about each attempt, and about each response within them."""

    logits: Logits
    correct: Answers
    students: NDArray[np.int32]
    positions: NDArray[np.int32]
    later_logits: Logits
    later_correct: Answers
    response_logits: Logits
    response_skills: NDArray[np.int32]
    response_correct: Answers
    wrong_moves: Answers


def held_out(histories: Histories) -> Flags:
    """The responses to measure: all, unless a column marks the latest and the others are only history."""
    return histories.columns.get("held_out", np.ones(histories.responses, np.bool_))


@torch.no_grad()
def predict(network: Network, chunks: Iterable[Histories]) -> Predictions:
    rng, parts, students = np.random.default_rng(0), [], 0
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
        parts.append(
            (
                asked[0].pool(now).numpy().copy(),
                attempts.correct[tested],
                (attempts.students[tested] + students).astype(np.int32),
                attempts.positions[tested].astype(np.int32),
                asked[1].pool(ahead).numpy().copy(),
                attempts.correct[later],
                now.numpy().copy(),
                chunk["skill"][responses],
                correct,
                np.where(correct, -move, move) > WRONG_MOVE,
            )
        )
        students += len(chunk)
    return Predictions(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def headline(logits: Logits, correct: Answers) -> dict[str, Any]:
    return {
        "auc": metrics.auc(logits, correct),
        "log_loss": metrics.log_loss(logits, correct),
        "accuracy": metrics.accuracy(logits, correct),
        "targets": len(logits),
    }


def summarise(predictions: Predictions) -> dict[str, Any]:
    """The overall measures. As in the paper, a student's first attempt is not a target."""
    scored = predictions.positions > 0
    logits, correct = predictions.logits[scored], predictions.correct[scored]
    bins = metrics.calibration(logits, correct)
    return headline(logits, correct) | {
        "auc_interval": metrics.auc_interval(logits, correct, predictions.students[scored]),
        "later_auc": metrics.auc(predictions.later_logits, predictions.later_correct),
        "calibration_error": metrics.calibration_error(bins),
        "wrong_direction_rate": float(predictions.wrong_moves.mean()),
        "calibration": bins,
    }


def measure(network: Network, chunks: Iterable[Histories]) -> dict[str, Any]:
    """The overall measures of a network on some students."""
    return summarise(predict(network, chunks))


def slices(predictions: Predictions, skill_ids: list[str]) -> dict[str, list[dict[str, Any]]]:
    """The measures by length of history and by skill, first attempts included."""
    by_history = []
    for low, high in zip(HISTORY_BANDS, [*HISTORY_BANDS[1:], np.inf], strict=True):
        inside = (predictions.positions >= low) & (predictions.positions < high)
        name = f"{low}+" if high == np.inf else f"{low}-{high - 1}" if low else "0"
        if inside.any():
            measures = headline(predictions.logits[inside], predictions.correct[inside])
            by_history.append({"earlier_attempts": name} | measures)
    skills = predictions.response_skills.astype(np.min_scalar_type(len(skill_ids)))  # for a radix sort
    groups = np.split(np.argsort(skills, kind="stable"), np.cumsum(np.bincount(skills))[:-1])
    by_skill = [
        {"skill_id": skill} | headline(predictions.response_logits[rows], predictions.response_correct[rows])
        for skill, rows in zip(skill_ids, groups, strict=False)
        if len(rows)
    ]
    return {"by_history": by_history, "by_skill": by_skill}
