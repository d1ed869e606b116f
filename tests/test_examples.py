"""The example operators, against PyTorch."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from declaring import assert_like_torch, normal

from tvmops.check.emulator import Emulator
from tvmops.check.on_gpu import OnGpu
from tvmops.check.samples import make_inputs
from tvmops.frontend.sources import find
from tvmops.runtime.options import check_options

EXAMPLES = Path(__file__).parents[1] / "examples"
OPTIONS = {
    "rms_norm": {"eps": 1e-3},
    "focal_loss": {"gamma": 1.5, "ignore_index": 1},
    "distillation": {"temperature": 3.0},
}


def example(name):
    return find(f"{EXAMPLES / name}.py:{name}")


@pytest.mark.parametrize("target", ["cpu", "emulated cuda"])
@pytest.mark.parametrize("name", OPTIONS)
def test_value_and_gradients(name, target):
    declared, rng = example(name), np.random.default_rng(0)
    operator = declared if target == "cpu" else OnGpu(declared, Emulator())
    options = check_options(declared._signature, OPTIONS[name])
    for shape in [(37, 3), (2, 5, 131), (2, 65539)]:
        inputs = make_inputs(declared, rng, shape, "float64", {}, options)
        tensors = {k: torch.tensor(a, requires_grad=a.dtype.kind == "f") for k, a in inputs.items()}
        wrt = tuple(key for key, tensor in tensors.items() if tensor.requires_grad)
        exact = declared._parts["torch"](torch, **tensors, **options)
        upstream = rng.normal(size=exact.shape)
        exact.backward(torch.tensor(upstream))
        value, gradients = operator.value_and_grad(**inputs, **options, wrt=wrt, upstream=upstream)
        np.testing.assert_allclose(value, exact.detach(), rtol=1e-11)
        for key, gradient in zip(wrt, gradients, strict=True):
            np.testing.assert_allclose(gradient, tensors[key].grad, rtol=1e-9, atol=1e-14)


PRODUCTS = {
    "linear_gelu": [(2, 9, 37), (21, 37), (21,)],
    "gated_mlp": [(13, 19), (35, 19), (35, 19), (19, 35)],
    "int8_linear": [(3, 70), (21, 70), (21,)],
    "causal_attention": [(2, 19, 8)] * 3,
    "conv2d": [(2, 3, 7, 18), (5, 3, 3, 2)],
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, on_target):
    declared, arrays = (
        example(name),
        [normal(*shape, seed=n) / 4 for n, shape in enumerate(PRODUCTS[name])],
    )
    if name == "int8_linear":
        arrays[1] = np.clip(arrays[1] * 300, -128, 127).astype(np.int8)
    options = {"stride": 2, "padding": 1} if name == "conv2d" else {}
    assert_like_torch(
        on_target(declared), partial(declared._parts["torch"], torch), *arrays, **options
    )


def test_focal_loss_is_finite_at_a_certain_prediction():
    logits = np.float32([[100, 0]])
    loss, d_logits = example("focal_loss").value_and_grad(logits, [0], gamma=0.5)
    assert loss == 0 and not d_logits.any()


def test_distillation_ignores_a_class_that_both_mask():
    student, teacher = np.float32([[0, 1, -np.inf]]), np.float32([[2, 1, -np.inf]])
    loss, d_student = example("distillation").value_and_grad(student, teacher)
    plain, d_plain = example("distillation").value_and_grad(student[:, :2], teacher[:, :2])
    assert loss == plain and d_student.tolist() == [[*d_plain[0], 0]]


@pytest.mark.parametrize("name", ["hessian_vector", "per_sample", "train_in_jax"])
def test_the_derivatives_agree_with_the_plain_formulas(name):
    """Each example asserts that itself."""
    runpy.run_path(str(EXAMPLES / f"derivatives/{name}.py"), run_name="__main__")
