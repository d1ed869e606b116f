"""Operators as users declare them, with the speed that each should show. `make bench` times all.

tvmops bench benchmarks/declared.py:rms_norm benchmarks/declared.py:gelu
"""

import math
from dataclasses import replace
from pathlib import Path

import tvmops
from tvmops import te
from tvmops.frontend import sources
from tvmops.frontend.declaration import UserOperator, part
from tvmops.frontend.parameters import signature_of
from tvmops.frontend.workload import Workload, on_cuda

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
GPT2, GPT2_BATCH = (512, 50257), (8192, 50257)


def timed(operator, *workloads):
    part(operator, "workloads")(lambda: list(workloads))
    return operator


def example(name):
    return sources.find(f"{EXAMPLES / name}.py:{name}")


rms_norm = timed(example("rms_norm"), Workload((8192, 4096), 1.2), *on_cuda((32768, 4096)))
focal_loss = timed(example("focal_loss"), Workload(GPT2, 1.5), *on_cuda(GPT2_BATCH))
STUDENT = ("student",)  # The teacher is frozen.
distillation = timed(
    example("distillation"), Workload(GPT2, 1.5, wrt=STUDENT), *on_cuda(GPT2_BATCH, wrt=STUDENT)
)


class Transformed(UserOperator):
    """A function of one element, whose every call goes through `tvmops.transform`."""

    def __init__(self, function):
        super().__init__(replace(signature_of(function, {"x": ""}), broadcasts=True), function)

    def __call__(self, x):
        return tvmops.transform(self._parts["body"], x)

    def value_and_grad(self, x, **keywords):
        return tvmops.transform.value_and_grad(self._parts["body"], x, **keywords)


@Transformed
def gelu(x):
    return 0.5 * x * (1 + te.erf(x * math.sqrt(0.5)))


timed(gelu, Workload((4096, 4096), 1.0), *on_cuda((16384, 16384)))


@gelu.peer("torch")
def gelu_in_torch(torch, x):
    return torch.nn.functional.gelu(x)


@gelu.peer("jax")
def gelu_in_jax(jax, x):
    return jax.nn.gelu(x, approximate=False)


@tvmops.operator(logits="*rows classes", labels="int *rows")
def cross_entropy(logits, labels):
    """The mean softmax cross-entropy in plain TE, with a derived gradient."""
    rows, classes = logits.shape
    j, k, i = (te.reduce_axis((0, size)) for size in (classes, classes, rows))
    peak = te.compute((rows,), lambda r: te.max(logits[r, j], axis=j))
    total = te.compute((rows,), lambda r: te.sum(te.exp(logits[r, k] - peak[r]), axis=k))
    loss = te.compute((rows,), lambda r: te.log(total[r]) + peak[r] - logits[r, labels[r]])
    summed = te.compute((), lambda: te.sum(loss[i], axis=i))
    return te.compute((), lambda: summed() / rows)


timed(cross_entropy, Workload(GPT2, time_limits={"built-in": 1.5}), *on_cuda(GPT2_BATCH))


@part(cross_entropy, "built-in")
def built_in():
    return tvmops.softmax_with_cross_entropy


@cross_entropy.peer("torch")
def cross_entropy_in_torch(torch, logits, labels):
    return torch.nn.functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.ravel())


@cross_entropy.peer("jax")
def cross_entropy_in_jax(jax, logits, labels):
    hit = jax.numpy.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]
    return (jax.nn.logsumexp(logits, -1) - hit).mean()
