"""The field's simpler models, which show whether the network is worth having.

Each is a function from training students and the number of skills to a `Predictor`.
"""

from collections.abc import Callable
from functools import partial

from kqn_dist.core.batch import Histories
from kqn_dist.core.loader import HistoryLoader
from kqn_dist.training.baselines import bkt, irt, logistic
from kqn_dist.training.baselines.predictors import Predictor, scored_logits, skill_mean
from kqn_dist.training.evaluation import held_out
from kqn_dist.training.histograms import Histogram

Fit = Callable[[Histories, int], Predictor]

BASELINES: dict[str, Fit] = {
    "IRT": irt.fit,
    "PFA": logistic.pfa,
    "BKT": bkt.fit,
    "Best-LR": logistic.best_lr,
}

_QUICK_RESPONSES = 2**20  # students are stored in hash order, so the first are a random sample


def baseline_aucs(train: HistoryLoader, test: HistoryLoader, skills: int) -> dict[str, float | None]:
    """The AUC on `test`, over the network's targets, of the baselines that are quickly fitted to `train`."""
    sample = train.head(_QUICK_RESPONSES)
    fits: dict[str, Fit] = {"skill mean": skill_mean, "PFA": partial(logistic.pfa, tolerance=1e-3)}
    if "item" in sample.columns:
        fits["IRT"] = irt.fit
    return {name: _auc(test, fit(sample, skills)) for name, fit in fits.items()}


def _auc(test: HistoryLoader, predict: Predictor) -> float | None:
    histogram = Histogram()
    for chunk in test:
        if chunk.responses:
            own, firsts = scored_logits(predict, chunk)
            tested = held_out(chunk)[firsts]
            histogram.add(own[tested], chunk["correct"][firsts[tested]])
    return histogram.aucs()[0]
