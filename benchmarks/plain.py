"""The default model and its loss in plain PyTorch, as fast as we could make that.

It has every advantage that leaves it the same model: a 32-wide embedding into `nn.GRU`, where ours has a
row of gates; padded length buckets; and its features, queries and random draws made before the clock starts.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, normalize, softplus

from kqn_dist.core.batch import Histories, ranges
from kqn_dist.core.settings import Settings
from kqn_dist.model.context import QUESTION_GAIN
from kqn_dist.model.kqn import KQN
from kqn_dist.model.network import VECTOR_GAIN
from kqn_dist.model.records import compute_features
from kqn_dist.training.loss import FREE_MOVE, Terms, count_targets, dropout_masks, hide_questions

EMBEDDING = 32


class Batch(NamedTuple):
    tokens: Tensor  # [students, steps], like the next two
    question_tokens: Tensor  # 0 and 1 for a question without vectors
    inputs: Tensor
    states: Tensor  # by query, like the next four
    skills: Tensor
    students: Tensor
    difficulties: Tensor
    masks: Tensor
    described: Tensor  # the queries that have the next two
    features: Tensor
    slots: Tensor
    histories: Histories
    terms: Terms


def buckets(students: Histories, network: KQN, settings: Settings) -> list[Batch]:
    rng, order, batches = np.random.default_rng(0), np.argsort(students.lengths, kind="stable"), []
    for some in np.array_split(order, -(-len(order) // settings.batch_size)):
        seeds = rng.integers(2**63, size=len(some), dtype=np.uint64)
        batch = hide_questions(students.take(some), settings.question_dropout, seeds)
        terms = Terms.of(settings, batch, seeds, dropout_masks(settings, rng), count_targets(settings, batch))
        queries, steps, slots = terms.targets.queries, batch.lengths.max(), batch["slot"]
        f = compute_features(batch, queries, network.context.host_priors, None, False)
        padded = []
        for column in (batch.tokens, 2 * slots + batch["correct"], f.inputs):
            padded.append(np.zeros((len(batch), steps, *column.shape[1:]), column.dtype))
            padded[-1][np.arange(steps) < batch.lengths[:, None]] = column
        states = ranges(np.arange(len(batch)) * (steps + 1), batch.lengths + 1)[queries.states]
        masks = terms.dropout.masks[terms.dropout.starts[:, None] + np.arange(settings.rnn_hidden)]
        by_query = (states, queries.skills, f.students, f.difficulties, masks)
        described = (f.described, f.queries, np.append(slots, 0)[queries.responses[f.described]])
        batches.append(Batch(*map(torch.tensor, (*padded, *by_query, *described)), batch, terms))
    return batches


class Plain(nn.Module):
    """It takes its parameters from a `network` with `embedding=32`, so that the two can be compared."""

    def __init__(self, network: KQN, settings: Settings, steps_per_epoch: int) -> None:
        super().__init__()
        self.network, hidden = network, settings.rnn_hidden
        self.rnn = nn.GRU(EMBEDDING, hidden, batch_first=True)
        with torch.no_grad():
            self.rnn.weight_ih_l0.copy_(network.input_matrix.T)
            self.rnn.bias_ih_l0.copy_(network.gate_bias)
            self.rnn.weight_hh_l0.copy_(network.recurrent)
            self.rnn.bias_hh_l0.zero_()[2 * hidden :] = network.candidate_bias
        self.weights = list(self.parameters())
        self.average = [weight.detach().clone() for weight in self.weights]
        decay = settings.weight_decay / steps_per_epoch / settings.learning_rate
        self.optimiser = torch.optim.AdamW(
            self.weights, settings.learning_rate, weight_decay=decay, fused=True
        )

    def forward(self, batch: Batch) -> Tensor:
        """The loss."""
        n, c, terms = self.network, self.network.context, batch.terms
        s = normalize(n.skill_output((n.skill_rows + n.skill_bias).relu()).relu())
        responses = torch.addmm(n.response_rows, s, n.projection, alpha=VECTOR_GAIN) + n.answer_rows.flatten()
        x = embedding(batch.tokens, responses.view(-1, EMBEDDING)) + batch.inputs @ c.feature_inputs
        questions = embedding(batch.question_tokens, c.question_inputs.view(-1, EMBEDDING))
        outputs, _ = self.rnn(x.addcmul(questions, QUESTION_GAIN * (batch.question_tokens > 1)[..., None]))
        states = nn.functional.pad(outputs, (0, 0, 1, 0)).flatten(0, 1)
        h = states.index_select(0, batch.states) * batch.masks

        readout, bias = (s @ n.knowledge.weight).index_select(0, batch.skills), s @ n.knowledge.bias
        logits = (h * readout).sum(1) + bias.index_select(0, batch.skills) + batch.students @ c.student
        logits = c.priors[batch.skills] + c.trust[batch.skills] * logits - batch.difficulties
        skills = (c.skill_rows * c.trust[:, None]).index_select(0, batch.skills[batch.described])
        z = torch.addmm(
            skills + c.question_rows.index_select(0, batch.slots), batch.features, c.features
        ).relu()
        shifts = (torch.addmm(c.to_logit, h.index_select(0, batch.described), c.to_vector.T) * z).sum(1)

        logits = terms.targets.pool(logits.index_add(0, batch.described, shifts))
        count = len(terms.weights)
        against = logits * torch.from_numpy(terms.signs)
        before, after = against[count:].sigmoid().chunk(2)
        wrong_way = (after - before - FREE_MOVE).relu().sum()
        return softplus(against[:count]) @ torch.from_numpy(terms.weights) + terms.move_weight * wrong_way

    def train_epoch(self, batches: list[Batch]) -> None:
        for batch in batches:
            self.optimiser.zero_grad()
            self(batch).backward()
            self.optimiser.step()
            with torch.no_grad():
                torch._foreach_lerp_(self.average, self.weights, 0.01)
