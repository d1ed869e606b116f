"""All the checks of one operator: each group's cases, and finite differences in float64."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvmops.check import compare, tuned
from tvmops.check.case import Case, CaseGroup
from tvmops.check.cases import Cases
from tvmops.check.gradients.run import check_grad
from tvmops.check.higher import check_derivatives
from tvmops.check.on_gpu import OnGpu
from tvmops.check.sizes import CaseLayout
from tvmops.check.stored import StoredCases
from tvmops.check.unrounded import Unrounded
from tvmops.errors import Error, GradientError, InvalidArgumentError, MismatchError, NoGradientError
from tvmops.frontend.declaration import Declared
from tvmops.ops import BUILT_IN
from tvmops.runtime.advice import build_command
from tvmops.runtime.backend import Shape
from tvmops.runtime.bundle import BundledOperator
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.operator import Operator

DIRECTIONS = 4


@dataclass(frozen=True)
class GroupOutcome:
    """A group's worst error, as a share of the error allowed, where it was, and what failed.

    `shapes` are the inputs' in each call with something to compare, without repeats. `differences`
    counts the directional derivatives that were compared with finite differences.
    """

    calls: int
    shapes: tuple[dict[str, Shape], ...]
    worst: float
    where: str
    differences: int
    failures: tuple[Error, ...]

    @property
    def passed(self) -> bool:
        return not self.failures


def declaration_of(operator: Operator[...]) -> Declared[...] | None:
    """Return what has an operator's reference and samples. A bundle lacks a user's source."""
    if isinstance(operator, BundledOperator):
        return None if operator._origin else BUILT_IN.get(operator.__name__)
    return operator if isinstance(operator, Declared) else None


class Suite:
    """An operator's checks. `settings` are options that every call gets, at `shapes` if any."""

    def __init__(
        self,
        operator: Operator[...],
        gpu: Gpu | None = None,
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
        shapes: Sequence[CaseLayout] = (),
    ) -> None:
        self.name, self._seed = operator.__name__, seed
        self._operator, self._gpu = operator, gpu
        self._tuned_types: set[str] = set()
        self._has_higher = False
        self._placed = OnGpu(operator, gpu) if gpu else operator
        self._cases = _cases(operator, seed, settings or {}, shapes)
        self.groups, self.notes = self._cases.groups, list(self._cases.notes)
        if isinstance(operator, BundledOperator) and not any(map(_is_double, self.groups)):
            command = build_command(operator._bundle._manifest, operator._bundle._folder, "float64")
            self.notes.append(
                "Finite differences are skipped, since the bundle has no float64 kernels"
                + (", so a gradient written by hand is taken on trust" if operator._origin else "")
                + f". To include them, run `{command}`."
            )

    def run(self, group: CaseGroup) -> GroupOutcome:
        calls, differences = 0, 0
        differentiable: set[str] = set()
        wanted = {"value"}
        telling: set[str] = set()
        shapes: list[dict[str, Shape]] = []
        worst: dict[bool, tuple[float, str]] = {False: (0.0, ""), True: (0.0, "")}
        mismatch: GradientError | None = None
        smooth: Case | None = None
        for case in self._cases.of(group, bool(self._gpu)):
            calls += 1
            for what, share in self._shares(group, case).items():
                is_gradient = "gradient of" in what
                if worst[is_gradient][0] <= 1:  # The first failure has the smallest shape.
                    worst[is_gradient] = max(worst[is_gradient], (share, f"{what} for {case}"))
            differentiable |= case.gradients.keys()
            results = case.values | {f"gradient of {n}": e for n, e in case.gradients.items()}
            wanted = (wanted if calls > 1 else set()) | results.keys()
            if all(array.size for array in case.inputs.values()):
                telling |= {name for name, exact in results.items() if exact.telling.any()}
                shape = {name: array.shape for name, array in case.inputs.items()}
                tells = any(exact.telling.any() for exact in case.values.values())
                shapes += [shape] if tells and shape not in shapes else []
            if _is_double(group) and case.differenced and case.gradients and not mismatch:
                try:
                    differences += self._differences(case)
                except GradientError as error:
                    differences += error.report.checked
                    mismatch = GradientError(f"{self.name}: for {case}:\n{error}", error.report)
                smooth = case if differences and not (mismatch or case.rounds) else smooth
        if lacking := wanted - telling:
            raise self._nothing_to_compare(group, lacking)
        self._note_gaps(group, differentiable, differences)
        failures: list[Error] = [
            (GradientError if is_gradient else MismatchError)(
                f"{self.name}: in {group.dtype}, the {where} is off by {share:.3g} times the limit."
            )
            for is_gradient, (share, where) in worst.items()
            if share > 1
        ]
        failures += [mismatch] if mismatch else []
        failures += self._higher(smooth) if smooth and not failures else []
        failures += self._tuned(group.dtype, case.options)
        return GroupOutcome(
            calls, tuple(shapes), *max(worst.values()), differences, tuple(failures)
        )

    def _shares(self, group: CaseGroup, case: Case) -> dict[str, float]:
        shares, every = compare.one_pass(self._placed, case), tuple(case.gradients)
        # A gradient that is asked for alone has other loops. One type is enough to try them.
        alone = [(name,) for name in every] if group.dtype == "float32" else [every]
        for wrt in filter(None, alone):
            shares |= compare.two_pass(self._placed, case, wrt)
        return shares

    def _higher(self, case: Case) -> list[Error]:
        """One case is enough to show a wrong formula, and each variant costs two more kernels."""
        if self._has_higher or isinstance(self._operator, BundledOperator):
            return []
        self._has_higher, gpu = True, self._gpu
        try:
            check_derivatives(
                self._operator,
                lambda op: OnGpu(op, gpu) if gpu else op,
                case,
                DIRECTIONS,
                self._seed,
            )
        except NoGradientError as error:
            self.notes.append(_reason([str(error)]))
        except GradientError as error:
            return [error]
        return []

    def _tuned(self, dtype: str, options: Mapping[str, Any]) -> list[Error]:
        operator = self._operator
        if not isinstance(operator, BundledOperator) or dtype in self._tuned_types:
            return []
        self._tuned_types.add(dtype)
        declared = declaration_of(operator) or operator
        found = list(tuned.mismatches(operator, declared, self._gpu, dtype, options))
        if found:
            self.notes.append(f"Each {dtype} tuned kernel is compared with the default one.")
        return [MismatchError(f"{self.name}: {problem}.") for problem in found if problem]

    def _differences(self, case: Case) -> int:
        arguments, wrt = {**case.inputs, **case.options}, tuple(case.gradients)
        operator = self._placed
        if case.rounds and (declared := declaration_of(self._operator)):
            operator = Unrounded(declared)
        try:
            report = check_grad(
                operator, (), arguments, wrt=wrt, directions=DIRECTIONS, seed=self._seed
            )
        except InvalidArgumentError:  # This point is all kinks or noise. Others may not be.
            return 0
        return report.checked

    def _note_gaps(self, group: CaseGroup, differentiable: set[str], differences: int) -> None:
        notes = [
            f"It has no gradient for {spec.name}."
            for spec in self._placed._signature.inputs
            if spec.kind == "float" and not spec.optional and spec.name not in differentiable
        ]
        if _is_double(group) and differentiable and not differences:
            notes.append(
                "Finite differences are skipped, as no sample gives finite, smooth floats."
            )
        if left_out := self._cases.left_out:
            notes.append(
                f"Some shapes are left out, with no valid one near them. {_reason(left_out)}"
            )
        self.notes += [note for note in notes if note not in self.notes]

    def _nothing_to_compare(self, group: CaseGroup, lacking: set[str]) -> InvalidArgumentError:
        what = min(lacking, key=lambda name: (not name.startswith("value"), name))
        return InvalidArgumentError(
            f"{self.name}: in {group.dtype}, no input that was tried is valid and gives a finite "
            f"{what}, so there is nothing to compare. "
            + (f"{_reason(left_out)} " if (left_out := self._cases.left_out) else "")
            + "Give valid sizes with --shape or shapes=, or valid inputs with a function decorated "
            f"with @{self.name}.samples."
        )


def _reason(refusals: Sequence[str]) -> str:
    reason = refusals[0].partition(": ")[2]
    return reason[0].upper() + reason[1:]


def _is_double(group: CaseGroup) -> bool:
    return {group.dtype, *group.extra.values()} <= {"float64", None}


def _cases(
    operator: Operator[...], seed: int, settings: Mapping[str, Any], shapes: Sequence[CaseLayout]
) -> Cases | StoredCases:
    declared = declaration_of(operator)
    if not isinstance(operator, BundledOperator):
        assert declared
        return Cases(declared, seed, settings, shapes=shapes)
    if declared and (operator._samples is None or settings or shapes):  # Samples need no TVM.
        return Cases(declared, seed, settings, list(operator._variants.values()), shapes=shapes)
    if settings:
        raise InvalidArgumentError(
            f"{operator.__name__}: a bundle holds its results only for the options that it was "
            "built with. Give --set to `tvmops build`, or check the source file."
        )
    if shapes:
        raise InvalidArgumentError(
            f"{operator.__name__}: a bundle holds its results only for a few shapes of its own. To "
            "choose the shapes, check the source file."
        )
    return StoredCases(operator)
