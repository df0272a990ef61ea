"""A network's AUC and log loss on the validation students, after each epoch and in bounded memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kqn_dist.core.loader import HistoryLoader
from kqn_dist.model.network import Network
from kqn_dist.model.targets import Targets
from kqn_dist.training import metrics
from kqn_dist.training.histograms import Histogram
from kqn_dist.training.workers import WorkerGroup


@torch.no_grad()
def validate(
    network: Network, students: HistoryLoader, group: WorkerGroup
) -> tuple[float | None, float | None]:
    """The AUC and the log loss, alike on every worker. The loss is not finite if the network has diverged."""
    histogram, sums = Histogram(), np.zeros(2)
    for chunk in students:
        mine, _ = group.share(chunk)
        targets, correct = Targets.scored(mine)
        logits = targets.pool(network(mine, targets.queries)[0]).cpu().numpy()
        histogram.add(logits, correct)
        sums += metrics.losses(logits, correct).sum(dtype=np.float64), len(logits)
    if group.size > 1:
        histogram, sums = _merged(histogram.settle(), group), _added_up(sums, group)
    loss, count = sums.tolist()
    return histogram.aucs()[0], loss / count if count else None


def _merged(own: Histogram, group: WorkerGroup) -> Histogram:
    """Every worker's histogram in one. Each fills its own row of a table of zeros."""
    longest = _added_up(np.eye(group.size, dtype=np.int64)[group.rank] * len(own.cells), group).max()
    table, whole = np.zeros((group.size, 2, max(longest, 1)), np.int64), Histogram()
    table[group.rank, :, : len(own.cells)] = own.cells, own.counts
    whole.surplus = _added_up(own.surplus, group)
    for cells, counts in _added_up(table, group):
        whole.add_counts(cells[counts > 0], counts[counts > 0])
    return whole


def _added_up(values: NDArray[Any], group: WorkerGroup) -> NDArray[Any]:
    total = torch.tensor(values.ravel(), device=group.device)
    group.add_up(total)
    return np.asarray(total.cpu().numpy()).reshape(values.shape)
