"""What `patch` tells of its work."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """`replaced[kind]` names modules, and `left[kind][reason]` those that stay as they were."""

    model: str
    replaced: Mapping[str, list[str]]
    left: Mapping[str, Mapping[str, list[str]]]

    def __bool__(self) -> bool:
        return bool(self.replaced)

    def __repr__(self) -> str:
        outcome = "patched, for training on the CPU" if self else "nothing to patch"
        lines = [f"{self.model}: {outcome}."]
        lines += [f"  replaced  {kind}{_count(names)}" for kind, names in self.replaced.items()]
        lines += [
            f"  left      {kind}{_count(names)}: {reason}"
            for kind, reasons in self.left.items()
            for reason, names in reasons.items()
        ]
        return "\n".join(lines)


def _count(names: list[str]) -> str:
    return f" ({len(names)})" if any(names) else ""
