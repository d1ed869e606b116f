"""The divergence between two linear heads."""

import math
from typing import Any, Literal

import numpy as np

from tvmops.codegen.toolchain import te
from tvmops.frontend.declaration import declare_traced, part
from tvmops.frontend.workload import Workload
from tvmops.ops._heads import POSITIVE, exact_log_probs, log_probs_of, logits_of, sizes
from tvmops.ops._rows import Tensor, row_sum


@declare_traced(
    hidden="*rows features",
    matrix="classes features",
    teacher_hidden="*rows teacher_features",
    teacher_matrix="classes teacher_features",
    temperature=POSITIVE,
)
def linear_distillation(
    hidden: Tensor,
    matrix: Tensor,
    teacher_hidden: Tensor,
    teacher_matrix: Tensor,
    *,
    temperature: float = 1.0,
    divergence: Literal["forward", "reverse", "jsd"] = "forward",
) -> Tensor:
    """Each row's divergence between the softmaxes of two heads' logits over `temperature`.

    Neither's logits are stored. "forward" is KL(teacher, student), "reverse" is KL(student,
    teacher), and "jsd" is the Jensen-Shannon divergence. The result is float32 for 16-bit inputs.
    """

    def head(logits: Tensor) -> Tensor:
        return log_probs_of(te.compute(logits.shape, lambda r, c: logits[r, c] / temperature))

    student = head(logits_of(hidden, matrix))
    teacher = head(logits_of(teacher_hidden, teacher_matrix))

    def term(r: Any, c: Any) -> Tensor:
        return _term(
            te.exp,
            lambda a, b: te.log(te.exp(a) + te.exp(b)),
            student[r, c],
            teacher[r, c],
            divergence,
        )

    return te.unrounded(row_sum(student, term, "divergence"))


def _term(exp: Any, logaddexp: Any, student: Any, teacher: Any, divergence: str) -> Any:
    if divergence == "forward":
        return exp(teacher) * (teacher - student)
    if divergence == "reverse":
        return exp(student) * (student - teacher)
    middle = logaddexp(student, teacher) - math.log(2)
    return (exp(student) * (student - middle) + exp(teacher) * (teacher - middle)) * 0.5


@linear_distillation.reference
def _reference(*arrays: Any, temperature: float, divergence: str) -> Any:
    student, teacher = (exact_log_probs(x @ w.T / temperature) for x, w in (arrays[:2], arrays[2:]))
    p, q = np.exp(teacher), np.exp(student)
    if divergence != "jsd":
        return ((p if divergence == "forward" else -q) * (teacher - student)).sum(-1)
    mixed = np.logaddexp(student, teacher) - math.log(2)
    return (p * teacher + q * student - (p + q) * mixed).sum(-1) / 2


@linear_distillation.samples
def _samples(rng: np.random.Generator, sizes: dict[str, int], dtype: np.dtype) -> dict[str, Any]:
    depths = {"matrix": sizes["features"], "teacher_matrix": sizes["teacher_features"]}
    return {
        name: rng.standard_normal((sizes["classes"], depth), np.float32)
        * np.float32(max(depth, 1) ** -0.5)
        for name, depth in depths.items()
    }


part(linear_distillation, "sizes")(lambda: sizes("features", "teacher_features"))
part(linear_distillation, "settings")(
    lambda: [{}, {"temperature": 2.0}, {"divergence": "reverse"}, {"divergence": "jsd"}]
)


@linear_distillation.peer("torch")
def _torch(torch: Any, *, temperature: float, divergence: str, **arrays: Any) -> Any:
    pairs = ((arrays[f"{own}hidden"], arrays[f"{own}matrix"]) for own in ("", "teacher_"))
    student, teacher = (((x @ w.T).float() / temperature).log_softmax(-1) for x, w in pairs)
    return _term(torch.exp, torch.logaddexp, student, teacher, divergence).sum(-1)


@part(linear_distillation, "workloads")
def _workloads() -> list[Workload]:
    others = {"classes": (50257,), "teacher_features": (768,)}
    return [Workload((512, 768), others=others, wrt=("hidden", "matrix"))]
