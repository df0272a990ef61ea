"""fused = reference = the paper, in outputs and gradients."""

import numpy as np
import pytest
import torch
from numba import njit
from torch import nn
from torch.nn.functional import one_hot, relu

from kqn_dist.core.batch import Histories
from kqn_dist.model.kqn import KQN
from kqn_dist.model.targets import Queries
from kqn_dist.ops import recurrence, reference
from kqn_dist.ops.cpu import cells, fused, matmul, simd
from kqn_dist.ops.operands import Dropout, Inputs, Reads, Weights

SKILLS = 7
CELLS = pytest.mark.parametrize("rnn", ["lstm", "gru"])


def histories(lengths, seed=0):
    tokens = np.random.default_rng(seed).integers(0, 2 * SKILLS, sum(lengths), dtype=np.int32)
    return Histories.of(lengths, tokens >> 1, tokens & 1)


def network(rnn, hidden):
    torch.manual_seed(0)
    model = KQN(SKILLS, rnn, hidden, 11, 5)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


def results(backend, rnn, hidden, lengths, form):
    """The reads, the final states, and the gradient of everything that has one."""
    rng, batch = np.random.default_rng(1), histories(lengths)
    count = batch.responses + 3  # so some states are asked twice, and some histories end unasked
    weights = Weights(*(tensor.detach() for tensor in network(rnn, hidden).tables().weights[:5]))
    inputs, state, vectors = Inputs(batch.offsets, batch.tokens[:, None]), None, None
    if form != "single rows from zero":
        rows = rng.integers(0, 2 * SKILLS, (batch.responses, 3), dtype=np.int32)
        inputs = Inputs(batch.offsets, rows, rng.normal(size=rows.shape).round().astype(np.float32) / 2)
        state, vectors = noise(len(batch), weights.state_size), noise(count // 2, hidden)
    if form == "projected sums":
        weights = weights._replace(inputs=noise(2 * SKILLS, 5), projection=weights.inputs[:5].clone())
    masks = Dropout(
        rng.integers(0, 50, count, dtype=np.int32), (rng.random(49 + hidden) < 0.6) / np.float32(0.6)
    )
    states = rng.integers(0, batch.responses + len(batch), count)
    reads = Reads(states, rng.integers(0, SKILLS, count, dtype=np.int32), masks)
    if vectors is not None:
        reads = reads.with_vectors(rng.permutation(count)[: count // 2], vectors)
    leaves = [tensor.requires_grad_() for tensor in (*weights, state, vectors) if tensor is not None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrence, "backend_for", lambda _: backend)
        with torch.no_grad():
            plain = recurrence.recurrence(weights, inputs, reads, state)
        values, final = recurrence.recurrence(weights, inputs, reads, state, final=state is not None)
    loss = values @ noise(count) + (0 if state is None else (final * state.detach().flip(0)).sum())
    return [*plain, values.detach(), *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=2e-5 * max(1, b.abs().max().item()))


FORMS = pytest.mark.parametrize("form", ["single rows from zero", "sums of rows", "projected sums"])


@CELLS
@FORMS
@pytest.mark.parametrize("hidden", [1, 13, 32, 70])
@pytest.mark.parametrize("lengths", [[1], [0, 0], [5, 0, 1, 17, 5], [150, *range(40), *[3] * 130]], ids=len)
def test_fused_equals_reference(rnn, hidden, lengths, form):
    assert_same(*(results(backend, rnn, hidden, lengths, form) for backend in (fused, reference)))


@CELLS
@FORMS
def test_the_reference_steps_the_cell_itself_where_one_hot_inputs_are_too_wide(rnn, form, monkeypatch):
    case = (reference, rnn, 13, [5, 0, 1, 17, 5], form)
    expected = results(*case)
    monkeypatch.setattr(reference, "ONE_HOT_ROWS", 3)
    if form != "projected sums":
        monkeypatch.delattr(torch, rnn)
    assert_same(results(*case), expected)


@CELLS
@FORMS
@pytest.mark.parametrize("backend", [fused, reference])
@pytest.mark.parametrize("limit", ["ACTIVATION_BUDGET", "MAX_STEPS"])
def test_long_histories_run_in_spans_with_exact_gradients(rnn, backend, form, limit, monkeypatch):
    case = (backend, rnn, 13, [90, 0, 3, 41, 20], form)
    whole, held, record = results(*case), [], backend.record

    def spy(weights, inputs, *rest):
        held.append(len(inputs.rows) - 5 if limit == "ACTIVATION_BUDGET" else np.diff(inputs.offsets).max())
        return record(weights, inputs, *rest)

    monkeypatch.setattr(backend, "record", spy)
    monkeypatch.setattr(recurrence, limit, 13 * 20 if limit == "ACTIVATION_BUDGET" else 20)
    assert_same(results(*case), whole)
    assert max(held) <= 20


def paper(model, rnn, tokens):
    """Logits of responses 2 to T of one student, written as the paper's equations are."""
    skills, correct = torch.as_tensor(tokens // 2).long(), torch.as_tensor(tokens % 2).long()
    x = one_hot(skills + SKILLS * correct, 2 * SKILLS).float()
    e = one_hot(skills, SKILLS).float()
    hidden = model.recurrent.shape[1]
    layer = {"lstm": nn.LSTM, "gru": nn.GRU}[rnn](2 * SKILLS, hidden)
    inner_bias = torch.cat([torch.zeros(len(model.gate_bias) - hidden), model.candidate_bias])
    parameters = {
        "weight_ih_l0": torch.cat(model.response_rows.chunk(2, 1)).T,
        "weight_hh_l0": model.recurrent,
        "bias_ih_l0": model.gate_bias,
        "bias_hh_l0": inner_bias * (rnn == "gru"),
    }
    h, _ = torch.func.functional_call(layer, parameters, (x,))
    knowledge = h @ model.knowledge.weight.T + model.knowledge.bias
    o = relu(e @ model.skill_rows + model.skill_bias)
    o = relu(o @ model.skill_output.weight.T + model.skill_output.bias)
    s = o / o.norm(dim=1, keepdim=True)
    return (knowledge[:-1] * s[1:]).sum(1)


@CELLS
@pytest.mark.parametrize("hidden", [3, 33])
@pytest.mark.parametrize("backend", [fused, reference])
def test_the_network_equals_the_paper(rnn, hidden, backend, monkeypatch):
    model, batch = network(rnn, hidden), histories([9, 2, 30, 1])
    literal = torch.cat([paper(model, rnn, t) for t in np.split(batch.tokens, batch.offsets[1:-1])])
    later = np.setdiff1d(np.arange(batch.responses), batch.offsets)
    monkeypatch.setattr(recurrence, "backend_for", lambda _: backend)
    logits = model(batch, Queries.own(batch))[0][later]
    ours, theirs = (
        [z.detach(), *torch.autograd.grad(z, list(model.parameters()), noise(len(z)), materialize_grads=True)]
        for z in (logits, literal)
    )
    assert_same(ours, theirs)


@CELLS
@torch.no_grad()
def test_later_answers_and_other_students_change_no_prediction(rnn):
    model, batch = network(rnn, 40), histories([25, *range(1, 60)])

    def predict(part):
        logits = model(part, Queries.own(part))[0]
        assert torch.equal(logits, model(part, Queries.own(part), final=True)[0])
        return logits

    alone = batch.take(np.array([0]))
    together = predict(batch)[:25]
    assert torch.equal(predict(alone), together)
    alone["correct"][10:] ^= True
    assert torch.equal(predict(alone)[:11], together[:11])
    assert not torch.equal(predict(alone)[11:], together[11:])


def test_tanh_is_accurate_and_keeps_nan():
    @njit
    def apply(x):
        for j in range(0, len(x), simd.WIDTH):
            simd.store(simd.pointer(x), j, cells.tanh(simd.load(simd.pointer(x), j)))

    x = np.linspace(-30, 30, 2**18, dtype=np.float32)
    x[:3] = np.nan, np.inf, -np.inf
    expected = np.tanh(x.astype(float))
    apply(x)
    np.testing.assert_allclose(x, expected, atol=4e-7, rtol=0)


@pytest.mark.parametrize(
    ("rows", "width", "panels"), [(8, 16, 1), (4, 16, 1), (3, 16, 2), (3, 8, 1), (1, 8, 2), (3, 4, 1)]
)
def test_the_tiles_of_every_instruction_set(rows, width, panels):
    tile, panel, n = matmul.tile(rows, width, panels), matmul.PANEL, panels * matmul.PANEL

    @njit
    def apply(a, b, c):
        tile(simd.pointer(a), 5, 1, simd.pointer(b), panel, n, simd.pointer(c), n, 5, True)

    rng = np.random.default_rng(0)
    a, b, c = (rng.random(shape, np.float32) for shape in [(rows, 5), (5, n), (rows, n)])
    expected = c + a @ b
    apply(a, b, c)
    np.testing.assert_allclose(c, expected, rtol=1e-5)
