"""Item response theory: the Rasch model of `difficulty`, with a new student's ability estimated online."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kqn_dist.core.batch import Flags, Floats, Histories, Ints
from kqn_dist.core.jit import compiled
from kqn_dist.core.loader import HistoryLoader
from kqn_dist.training.baselines.predictors import Predictor
from kqn_dist.training.difficulty import ABILITY_PRECISION, average_logits, estimate, shares_of


def fit(train: Histories, skills: int) -> Predictor:
    one_fold = train.with_columns(fold=np.zeros(train.responses, np.uint8))
    known = estimate(HistoryLoader.of(one_fold), skills)

    def predict(histories: Histories) -> NDArray[Any]:
        answers = histories["correct"], histories["block"], shares_of(histories["start"])
        average = average_logits(known, histories)
        return _add_abilities(average, histories.offsets, *answers, ABILITY_PRECISION)

    return predict


@compiled(error_model="numpy")
def _add_abilities(
    average: Floats, offsets: Ints, correct: Flags, blocks: Flags, shares: Floats, prior_precision: float
) -> Floats:
    """An average student's logits, plus each student's ability as it stood before the block.

    The ability's posterior is kept as a Gaussian, which each answer moves by one Newton step.
    """
    logits = np.empty(len(average), np.float32)
    for student in range(len(offsets) - 1):
        ability, before_block, precision = 0.0, 0.0, prior_precision
        for row in range(offsets[student], offsets[student + 1]):
            if blocks[row]:
                before_block = ability
            logits[row] = average[row] + before_block
            chance = 1 / (1 + np.exp(-average[row] - ability))
            precision += shares[row] * chance * (1 - chance)
            ability += shares[row] * (correct[row] - chance) / precision
    return logits
