"""A network's AUC and log loss on the validation students, after each epoch."""

import numpy as np
import torch
from numpy.typing import NDArray

from kqn_dist.core.loader import HistoryLoader
from kqn_dist.model.network import Network
from kqn_dist.model.targets import Targets
from kqn_dist.training import metrics
from kqn_dist.training.workers import WorkerGroup


@torch.no_grad()
def validate(
    network: Network, students: HistoryLoader, group: WorkerGroup
) -> tuple[float | None, float | None]:
    """The AUC and the log loss, alike on every worker. The loss is not finite if the network has diverged."""
    logits, answers = [], []
    for chunk in students:
        mine, _ = group.share(chunk)
        targets, correct = Targets.scored(mine)
        logits.append(targets.pool(network(mine, targets.queries)[0]))
        answers.append(correct)
    pooled = _pool(group, torch.cat(logits).cpu().numpy())
    correct = _pool(group, np.concatenate(answers, dtype=np.float32)) > 0
    return metrics.auc(pooled, correct), metrics.log_loss(pooled, correct)


def _pool(group: WorkerGroup, values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Every worker's values, end to end."""
    if group.size == 1:
        return values
    counts = torch.zeros(group.size, dtype=torch.int64, device=group.device)
    counts[group.rank] = len(values)
    group.add_up(counts)
    pooled = torch.zeros(int(counts.sum()), device=group.device)
    pooled.split(counts.tolist())[group.rank].copy_(torch.as_tensor(values))
    group.add_up(pooled)
    return pooled.cpu().numpy()
