"""How to launch a variant's kernels, as data: formulas of the call's sizes and addresses."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tvmops.runtime.formulas import Formula, evaluate, value_name

WORKSPACE = "@workspace"  # The address of the call's working memory.
SHARED_LIMIT = "@shared_limit"  # The bytes of shared memory that a block may ask for.
H100_SHARED_LIMIT = 227 << 10  # It stands for any chip where none is at hand.


@dataclass(frozen=True)
class KernelLaunch:
    """One kernel. Each parameter has 8 bytes.

    It is skipped when it has no tasks, or is `wanted_by` some arguments and all of those are 0.
    """

    name: str
    tasks: Formula
    threads: Formula
    shared_bytes: Formula
    parameters: list[Formula]
    wanted_by: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Description:
    """Any formula may use the `values`, and each of those the ones before it."""

    workspace_bytes: Formula
    steps: list[KernelLaunch]
    values: list[Formula] = field(default_factory=list)

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.name for step in self.steps))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: bytes) -> "Description":
        data = json.loads(text)
        steps = [KernelLaunch(**step) for step in data["steps"]]
        return Description(data["workspace_bytes"], steps, data.get("values", []))

    def for_sizes(self, known: Mapping[str, Any]) -> "Description":
        """Return the steps that run at these sizes, with only the addresses left open."""
        known = dict(known)
        for number, value in enumerate(self.values):
            known[value_name(number)] = evaluate(value, known)
        steps = [
            KernelLaunch(
                step.name,
                evaluate(step.tasks, known),
                evaluate(step.threads, known),
                evaluate(step.shared_bytes, known),
                [evaluate(parameter, known) for parameter in step.parameters],
                step.wanted_by,
            )
            for step in self.steps
            if evaluate(step.tasks, known)
        ]
        return Description(evaluate(self.workspace_bytes, known), steps)
