"""linear_cross_entropy's path for a GPU, with the emulator and host tensors in place of one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.torch_version import TorchVersion
from torch_cases import gradients, labels_for, randn

import tvmops
from tvmops.integrations.torch.backends import HOST_TENSORS
from tvmops.integrations.torch.products import TorchProducts


@pytest.fixture(params=["2.9.1+cu128", "2.10.0"])
def version(request, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(request.param))


@pytest.fixture
def operands(emulator, torch_on, version, monkeypatch):
    """The types that are multiplied, after the checks of that version's CUDA products.

    The CPU lacks `out_dtype`, so here they are widened.
    """
    seen, mm, addmm = set(), torch.mm, torch.addmm

    def widened(a, b, out, out_dtype):
        assert a.dtype == b.dtype and (out_dtype or a.dtype) == torch.float32
        assert out is None or out.dtype == torch.float32
        seen.add(a.dtype)
        return a.float(), b.float()

    def cuda_mm(a, b, *, out=None, out_dtype=None):
        return mm(*widened(a, b, out, out_dtype), out=out)

    def cuda_addmm(start, a, b, *, beta, out, out_dtype=None):
        if start.dtype != b.dtype and torch.__version__ < (2, 10):
            raise RuntimeError("self and mat2 must have the same dtype")
        return addmm(start, *widened(a, b, out, out_dtype), beta=beta, out=out)

    torch_on(emulator, 0)
    monkeypatch.setattr(torch, "mm", cuda_mm)
    monkeypatch.setattr(torch, "addmm", cuda_addmm)
    return seen


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_it_never_waits_and_multiplies_in_the_inputs_type(operands, dtype, reduction, monkeypatch):
    hidden, matrix = randn(8, 5).to(dtype), randn(37, 5, seed=1).to(dtype)
    labels, options = labels_for(8), {"weight": 100 * randn(37).exp(), "reduction": reduction}
    expected = gradients(
        lambda h, m: F.cross_entropy(h.float() @ m.float().T, labels, **options), hidden, matrix
    )
    hidden[labels < 0] = torch.nan
    with monkeypatch.context() as patch:
        for name in ("item", "cpu", "numpy", "tolist", "nonzero", "__bool__", "__float__"):
            patch.setattr(torch.Tensor, name, lambda *_: pytest.fail("this would wait"))
        found = gradients(
            lambda h, m: tvmops.linear_cross_entropy(h, m, labels, chunk_bytes=1200, **options),
            hidden,
            matrix,
        )
    assert operands == {dtype}
    assert_close(found[0], expected[0])
    for ours, theirs in zip(found[1], expected[1], strict=True):
        limit = max(2 * torch.finfo(dtype).eps, 1e-5) * theirs.abs().max().item()
        assert_close(ours, theirs, rtol=0, atol=limit)


def test_small_probabilities_survive_float16_operands(operands):
    hidden, matrix = torch.ones(400, 1).half(), torch.tensor([[0.0], [-16.0]]).half()
    _, gradient = tvmops.linear_cross_entropy.value_and_grad(
        hidden, matrix, torch.zeros(400, dtype=torch.int64), wrt="matrix", upstream=2.0**16
    )
    assert gradient[1].item() == pytest.approx(2**16 * torch.e**-16, rel=2e-3)


@pytest.mark.parametrize(("weight", "z_loss"), [(1e-4, 1e-2), (1.0, 5.0)])
def test_z_loss_does_not_overflow_float16_operands(operands, weight, z_loss):
    inputs = torch.full((1, 1), 20.0), torch.tensor([[1.0], [0.5]]), torch.tensor([1])
    options = {"weight": torch.full((2,), weight), "z_loss": z_loss, "reduction": "sum"}
    run = tvmops.linear_cross_entropy.value_and_grad
    found = run(inputs[0].half(), inputs[1].half(), inputs[2], **options)[1]
    assert_close(found, run(*inputs, **options)[1].half())


@pytest.mark.parametrize("add", [False, True])
def test_pytorch_accepts_the_call_of_the_widening_product(version, add):
    out = torch.empty(4, 4, device="meta")
    TorchProducts(HOST_TENSORS, np.dtype(np.float16)).multiply(out, out.half(), out.half(), add)
    assert out.dtype == torch.float32
