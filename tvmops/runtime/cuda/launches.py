"""How to launch a variant's kernels, as data: formulas of the call's sizes and addresses."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tvmops.runtime.formulas import Formula, evaluate

WORKSPACE = "@workspace"  # The address of the call's working memory.
SHARED_LIMIT = "@shared_limit"  # The bytes of shared memory that a block may ask for.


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
