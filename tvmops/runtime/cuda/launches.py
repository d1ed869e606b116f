"""How to launch a variant's kernels, as data: formulas of the call's sizes and addresses."""

import json
import operator
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

WORKSPACE = "@workspace"  # The address of the call's working memory.
SHARED_LIMIT = "@shared_limit"  # The bytes of shared memory that a block may ask for.

# A number, the name of an argument, or a list of an operation and its operands.
Formula = Any

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "min": min,
    "max": max,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
    "power_of_two": lambda n: 1 << max(n - 1, 0).bit_length(),  # The least that is at least n.
}


@dataclass(frozen=True)
class Step:
    """One kernel. It is skipped when it has no tasks. Each parameter has 8 bytes."""

    name: str
    tasks: Formula
    threads: Formula
    shared_bytes: Formula
    parameters: list[Formula]


@dataclass(frozen=True)
class Description:
    workspace_bytes: Formula
    steps: list[Step]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: bytes) -> "Description":
        data = json.loads(text)
        return Description(data["workspace_bytes"], [Step(**step) for step in data["steps"]])

    def for_sizes(self, known: Mapping[str, Any]) -> "Description":
        """Return the steps that run at these sizes, with only the addresses left open."""
        steps = [
            Step(
                step.name,
                evaluate(step.tasks, known),
                evaluate(step.threads, known),
                evaluate(step.shared_bytes, known),
                [evaluate(parameter, known) for parameter in step.parameters],
            )
            for step in self.steps
            if evaluate(step.tasks, known)
        ]
        return Description(evaluate(self.workspace_bytes, known), steps)


def evaluate(formula: Formula, known: Mapping[str, Any]) -> Formula:
    """Work out as much of a formula as the known arguments allow."""
    if isinstance(formula, str):
        return known.get(formula, formula)
    if not isinstance(formula, list):
        return formula
    operands = [evaluate(operand, known) for operand in formula[1:]]
    if any(isinstance(operand, str | list) for operand in operands):
        return [formula[0], *operands]
    return _OPERATIONS[formula[0]](*operands)
