"""What `check_grad` returns, and how it reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Comparison:
    """An analytic derivative of the loss beside the numeric one. A direction has no `index`."""

    index: tuple[int, ...] | None
    analytic: float
    numeric: float

    @property
    def abs_error(self) -> float:
        return abs(self.analytic - self.numeric)

    @property
    def rel_error(self) -> float:
        return self.abs_error and self.abs_error / (abs(self.analytic) + abs(self.numeric))


@dataclass(frozen=True)
class InputReport:
    """One input's counts, in which `checked` includes `failed`, and its largest errors.

    If any comparison failed, the worst are among those. They are None if none was made.
    """

    checked: int
    skipped: int
    failed: int
    worst_absolute: Comparison | None
    worst_relative: Comparison | None
    note: str


@dataclass(frozen=True)
class GradientReport:
    """The result of `check_grad`. Its counts are of elements, or with `directions`, of those."""

    inputs: Mapping[str, InputReport]
    _subject: str = field(repr=False)
    _unit: str = field(repr=False)

    @property
    def passed(self) -> bool:
        return not self.failed

    @property
    def checked(self) -> int:
        return sum(entry.checked for entry in self.inputs.values())

    @property
    def skipped(self) -> int:
        return sum(entry.skipped for entry in self.inputs.values())

    @property
    def failed(self) -> int:
        return sum(entry.failed for entry in self.inputs.values())

    def __str__(self) -> str:
        wrong = " and ".join(name for name, entry in self.inputs.items() if entry.failed)
        verdict = f"for {wrong} does not match" if wrong else "matches"
        lines = [f"check_grad: the gradient of {self._subject} {verdict} its finite differences."]
        for name, entry in self.inputs.items():
            units = self._unit if entry.checked == 1 else f"{self._unit}s"
            lines.append(
                f"  {name}: {entry.failed} of {entry.checked} {units} failed, "
                f"{entry.skipped} skipped."
            )
            absolute, relative = entry.worst_absolute, entry.worst_relative
            if absolute:
                lines.append(f"    Worst: {_describe(name, absolute)}.")
            if entry.failed and absolute and relative and relative.index != absolute.index:
                lines.append(f"    Worst in proportion: {_describe(name, relative)}.")
            if entry.note:
                lines.append(f"    {entry.note}")
        return "\n".join(lines)


def _describe(name: str, found: Comparison) -> str:
    if found.index is None:
        place = "a direction"
    else:
        place = f"{name}{list(found.index)}" if found.index else name
    return (
        f"{place} has analytic {found.analytic:.8g} and numeric {found.numeric:.8g} "
        f"(absolute error {found.abs_error:.2g}, relative {found.rel_error:.2g})"
    )
