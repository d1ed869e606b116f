"""`check_operator`: runs an operator's suite of checks from Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvmops.check.gradients.settings import is_integer
from tvmops.errors import InvalidArgumentError
from tvmops.frontend.transform import transform
from tvmops.runtime.backend import Shape
from tvmops.runtime.cuda.backends import find_gpu
from tvmops.runtime.linear.operator import LinearCrossEntropy
from tvmops.runtime.linear.signature import NAME as LINEAR
from tvmops.runtime.operator import Operator

_SHAPES = 'a list of shapes, as in [(8, 64), {"rows": 3, "cols": 128}]'
NOT_FOR_TRANSFORM = (
    "transform: it has no kernels of its own, only those of each function that it is given. "
    "Declare the function with @tvmops.operator, and name that operator instead."
)
NOT_FOR_LINEAR = (
    f"{LINEAR}: it has no kernels of its own, only those of softmax_with_cross_entropy. Name that "
    "operator instead: a bundle that holds it has both. For an export, use linear_log_probs."
)


@dataclass(frozen=True)
class Coverage:
    """What a check that passed has covered: its calls, the inputs' shapes in them, and its gaps."""

    calls: int
    shapes: tuple[dict[str, Shape], ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        shapes = f"{len(self.shapes)} shape{'s' * (len(self.shapes) != 1)}"
        return " ".join([f"It passed {self.calls} calls, at {shapes}.", *self.notes])


def check_operator(
    op: Operator[Any],
    *,
    device: str = "cpu",
    seed: int = 0,
    shapes: Sequence[Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Coverage:
    """Run all that `tvmops check` does on a built-in, a user's or a bundle's operator.

    In each type, values and gradients are compared with the reference, or else with the declaration
    as it is written, and float64 gradients with finite differences. A wrong gradient raises
    `GradientError`, and a wrong value another `tvmops.Error` that is also an `AssertionError`.

    Each of `shapes` is the first input's, or a dict that gives inputs their shapes or axes their
    sizes. They replace the usual ones. Every call gets `options`. Without them, a number with no
    default is taken to be 0.5, or 2 if it is an int.
    """
    from tvmops.check.asked import asked_layout
    from tvmops.check.suite import Suite  # Here, so that `import tvmops` stays quick.

    if op is transform:  # type: ignore[comparison-overlap]
        raise InvalidArgumentError(NOT_FOR_TRANSFORM)
    if isinstance(op, LinearCrossEntropy):
        raise InvalidArgumentError(NOT_FOR_LINEAR)
    for name, value, valid, expected in (
        ("op", op, isinstance(op, Operator), "a tvmops operator"),
        ("device", device, device in ("cpu", "cuda"), '"cpu" or "cuda"'),
        ("seed", seed, is_integer(seed) and seed >= 0, "an integer, 0 or more"),
        (
            "shapes",
            shapes,
            shapes is None or (isinstance(shapes, list | tuple) and shapes),
            _SHAPES,
        ),
        ("options", options, options is None or isinstance(options, Mapping), "a dict"),
    ):
        if not valid:
            raise InvalidArgumentError(
                f"check_operator: {name} is {value!r}, but must be {expected}."
            )
    asked = [asked_layout(op._signature, shape) for shape in shapes or ()]
    suite = Suite(op, find_gpu(op.__name__) if device == "cuda" else None, seed, options, asked)
    calls, covered = 0, []
    for group in suite.groups:
        outcome = suite.run(group)
        calls += outcome.calls
        covered += [shape for shape in outcome.shapes if shape not in covered]
        for failure in outcome.failures:
            failure.add_note(" ".join([f"The seed is {seed}.", *suite.notes]))
            raise failure
    return Coverage(calls, tuple(covered), tuple(suite.notes))
