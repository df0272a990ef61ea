"""The fused layer = PyTorch's, in outputs and gradients."""

import numpy as np
import pytest
import torch

from kqn_dist.ops import dense


def results(function, count, inputs, outputs, lookups, activation, with_dot):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    x = torch.randn(count, inputs, requires_grad=inputs % 32 == 0)
    weight, dot = (
        (torch.randn(outputs, inputs) / 8).requires_grad_(),
        torch.randn(outputs, requires_grad=True),
    )
    given = [
        (torch.randn(size, outputs), rng.integers(size, size=count, dtype=np.int32))
        if size
        else (torch.randn(outputs), None)
        for size in lookups
    ]
    leaves = [weight, dot, *(table.requires_grad_() for table, _ in given), *[x] * x.requires_grad]
    y, dots = function(x, weight.T, given, activation, dot if with_dot else None)
    loss = (y * torch.randn(y.shape)).sum() + dots @ torch.randn(dots.shape)
    return [y, dots, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


@pytest.mark.parametrize("count", [0, 1, 3, 50, 1001])
@pytest.mark.parametrize(
    "form",
    [
        (20, 64, [7, 300], "relu", True),
        (20, 64, [7, 0], "relu", False),
        (64, 96, [0], "unit", True),
        (32, 32, [], "none", False),
        (64, 384, [0], "none", True),
    ],
)
def test_the_kernel_equals_the_reference(count, form, monkeypatch):
    expected = results(dense.reference, count, *form)
    monkeypatch.delattr(dense, "reference")
    for ours, theirs in zip(results(dense.dense, count, *form), expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * max(1, count / 20))


def test_a_row_with_nothing_positive_stays_zero_and_nan_gets_through():
    x = torch.tensor([[-1.0], [float("nan")]]).expand(2, 32)
    y, _ = dense.dense(x, torch.ones(32, 32), activation="unit")
    assert not y[0].any()
    assert y[1].isnan().all()
