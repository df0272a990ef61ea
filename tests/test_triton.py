"""The CUDA kernels without a GPU: their arithmetic in Triton's interpreter, and that they compile."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch

from kqn_dist.ops import cuda, recurrence, reference
from tests.test_recurrence import CELLS, FORMS, assert_same, results

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.experimental import gluon  # noqa: E402
from triton.experimental.gluon._runtime import GluonASTSource  # noqa: E402
from triton.runtime.interpreter import InterpretedFunction  # noqa: E402

from kqn_dist.ops.cuda import fused, kernels  # noqa: E402


class WithoutLayouts:
    """Gluon as plain Triton, which alone has an interpreter. Layouts say only which thread holds a value."""

    def __getattr__(self, name):
        return (lambda *_: None) if name.endswith("Layout") or name == "num_warps" else getattr(tl, name)

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def load(self, pointers, mask=None, other=None):
        # The interpreter holds a broadcast flag as an integer, which its own `load` refuses.
        tensor = tl.load(pointers, None if mask is None else tl.where(mask, 1, 0) > 0, other)
        tensor.type.layout = None
        return tensor

    def sum(self, tensor, axis):
        return tl.reduce(tensor, axis, tl.standard._sum_combine)

    def allocate_shared_memory(self, dtype, shape, layout, value):
        return SimpleNamespace(load=lambda _: value)


@pytest.fixture
def interpreted(monkeypatch):
    module = importlib.util.module_from_spec(kernels.__spec__)
    with monkeypatch.context() as patch:
        patch.setattr(gluon, "jit", InterpretedFunction)
        patch.setattr(gluon, "language", WithoutLayouts())
        kernels.__spec__.loader.exec_module(module)
    module.tl = tl  # which the interpreter looks for
    monkeypatch.setattr(fused, "kernels", module)


@CELLS
@FORMS
@pytest.mark.parametrize(("hidden", "lengths"), [(13, [5, 0, 1, 9]), (64, [3, 2]), (70, [2]), (5, [0, 0])])
def test_the_kernels_equal_the_reference(interpreted, rnn, hidden, lengths, form):
    assert_same(*(results(backend, rnn, hidden, lengths, form) for backend in (fused, reference)))


@CELLS
def test_the_kernels_carry_states_and_gradients_between_spans(interpreted, rnn, monkeypatch):
    case = (rnn, 13, [9, 0, 3], "sums of rows")
    whole = results(reference, *case)
    monkeypatch.setattr(recurrence, "MAX_STEPS", 4)
    assert_same(results(fused, *case), whole)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [kernels.forward, kernels.backward])
@pytest.mark.parametrize(("gates", "hidden", "size"), [(3, 64, 64), (4, 100, 128)])
def test_the_kernels_compile_for_the_oldest_card_that_they_are_used_on(
    kernel, gates, hidden, size, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    lanes, warps = fused._SHAPES[size]
    constants = {"gates": gates, "hidden": hidden, "size": size, "lanes": lanes}
    types = (
        dict.fromkeys(kernel.arg_names, "*fp32") | {"offsets": "*i64"} | dict.fromkeys(constants, "constexpr")
    )
    source = GluonASTSource(kernel, types, constants)
    compiled = triton.compile(
        source, GPUTarget("cuda", 80, 32), {"num_warps": warps, "enable_fp_fusion": True}
    )
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= 4 * gates * size  # so the weights never pass through shared memory


def test_a_card_on_which_triton_cannot_run_falls_back_with_the_reason(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    with pytest.warns(UserWarning, match="uses cuDNN.*triton.runtime"):
        assert not cuda.available.__wrapped__(torch.device("cuda"))
