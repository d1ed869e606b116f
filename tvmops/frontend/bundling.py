"""Chooses the kernels that a bundle needs, for each declaration and target."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmops.artifacts import logs, lookup
from tvmops.codegen.jobs import Job
from tvmops.errors import Error, InvalidArgumentError, NoGradientError
from tvmops.frontend.declaration import Declared, Derived, TracedBuiltIn, UserOperator
from tvmops.frontend.variants import variants
from tvmops.runtime.cuda.gpu import OLDEST, PORTABLE, capability_of
from tvmops.runtime.derived import BUNDLED, Tangent, bundled_step
from tvmops.runtime.dtypes import FLOATS
from tvmops.runtime.options import checked
from tvmops.runtime.processor import X86_LEVELS, portable_levels, runnable_levels
from tvmops.runtime.variant import Variant, plain_variant, usual_type

DEFAULT_TYPES = ("float32", "bfloat16")


def levels_of(target: str) -> tuple[str, ...]:
    """Return the instruction-set levels that a `--target` stands for."""
    if target == "cpu":
        return portable_levels()
    if target == "native":
        return runnable_levels()[:1]
    if target == PORTABLE or (capability_of(target) or 0) >= OLDEST:
        return (target,)
    if target in X86_LEVELS and runnable_levels()[-1] in X86_LEVELS:
        return (target,)
    raise InvalidArgumentError(
        f"--target: the value is {target!r}, but must be cpu, native, cuda, or a chip "
        "from sm_80 on, as in cuda:sm_90."
    )


def plan(
    operators: Sequence[Declared[...]],
    targets: Sequence[str] = ("cpu",),
    dtypes: Sequence[str] = DEFAULT_TYPES,
    extra: Mapping[str, Sequence[str]] | None = None,
    settings: Mapping[str, Sequence[Any]] | None = None,
    fixed: bool = False,
) -> list[Job]:
    """Return the kernels that a bundle needs. The last three arguments are as for `variants`."""
    levels = dict.fromkeys(level for target in targets for level in levels_of(target))
    operators = list(dict.fromkeys(operators))
    names = [operator.__name__ for operator in operators]
    for name in (name for name in names if name.startswith("_") or names.count(name) > 1):
        raise InvalidArgumentError(
            f"{name}: in a bundle, each operator needs a name of its own that does not start with "
            "an underscore. Rename its function."
        )
    jobs = [
        Job(operator._source(variant, waits=not level.startswith(PORTABLE)), variant, level)
        for operator in operators
        for dtype in dict.fromkeys(dtypes)
        for variant in possible(
            operator, variants(operator._signature, dtype, extra or {}, settings or {}, fixed)
        )
        if _is_reached(operator, variant)
        for level in levels
    ]
    for name, values in (settings or {}).items():
        for value in values:
            _check_included(operators, jobs, name, value)
    return jobs


def is_usual(job: Job) -> bool:
    """Tell whether a bundle of all the built-ins has a kernel. A chain takes seconds to compile.

    So unless they are named, those get only calls that leave out what is optional, on one type or
    with float32 parameters.
    """
    signature, variant = job.operator._signature, job.variant
    needed = (spec for spec in signature.inputs if not spec.optional)
    mixed = {
        s.name: usual_type(s, variant.compute_type) for s in needed if signature.is_parameter(s)
    }
    usual = [plain_variant(signature, variant.dtype, types, {}) for types in ({}, mixed)]
    return not isinstance(job.operator, TracedBuiltIn) or replace(variant, gradients=()) in usual


def _is_reached(operator: Declared[...], variant: Variant) -> bool:
    """No call asks for a wide upstream unless a result has the leader's type."""
    if not variant.wide_upstream:
        return True
    plain = replace(variant, gradients=(), wide_upstream=False)
    return any(r.dtype == variant.dtype for r in operator._spec(plain, lambda: None).results)


def tuned(
    operators: Sequence[Declared[...]], planned: Sequence[Job], folders: Sequence[Path]
) -> list[Job]:
    """Return a kernel for each tuning record that calls of the planned ones would use."""
    jobs = []
    for operator, level in itertools.product(operators, dict.fromkeys(j.level for j in planned)):
        held = [job.variant for job in planned if job.name == operator.__name__]
        identity = functools.partial(_identity_if_served, operator, held)
        is_cuda = level.startswith(PORTABLE)
        # Any CUDA module may be the one that a chip loads, so each gets every chip's records.
        for target in logs.chips(folders) if is_cuda else [level]:
            for record in lookup.in_use(operator.__name__, identity, target, folders):
                variant = record.subject.variant
                source = operator._source(variant, waits=not is_cuda)
                jobs.append(Job(source, replace(variant, tuning=record.tuning), level))
    return jobs


def derived(operators: Sequence[Declared[...]], planned: Sequence[Job]) -> list[Job]:
    """Return the kernels of the planned ones' tangents, and of mapped calls of both."""
    jobs = []
    for operator, path in itertools.product(operators, BUNDLED):
        own = [job for job in planned if job.name == operator.__name__]
        moving = {name for job in own for name in job.variant.gradients}
        tangents = {
            n: t.name for n, t in Tangent.inputs(operator._signature).items() if n in moving
        }
        steps, made = path.split(), operator
        if ("mapped" in steps and made._signature.broadcasts) or (
            "tangent" in steps and not moving
        ):
            continue
        for name in steps:
            made = Derived(made, bundled_step(name, made._signature))
        for job in own:
            variant = _moved(job.variant, tangents) if "tangent" in steps else job.variant
            with contextlib.suppress(NoGradientError):  # A call then says that it is lacking.
                source = made._source(variant, waits=not job.is_cuda)
                jobs.append(Job(source, variant, job.level, path=path))
    return jobs


def _moved(variant: Variant, tangents: Mapping[str, str]) -> Variant:
    """Return it with a tangent for each of those inputs that holds floats."""
    more = tuple((tangents[n], t) for n, t in variant.types if n in tangents and t in FLOATS)
    pattern = tuple(
        (*held, *(tangents[n] for n in held if n in tangents)) for held in variant.pattern
    )
    return replace(variant, types=variant.types + more, pattern=pattern)


def _identity_if_served(operator: Declared[...], held: Sequence[Variant], variant: Variant) -> str:
    """A log may hold any variant, and one that the operator does not have cannot be traced."""
    served = any(other.serves(variant, operator._signature) for other in held)
    return operator._identity(variant) if served else ""


def _check_included(
    operators: Sequence[Declared[...]], jobs: Sequence[Job], name: str, value: Any
) -> None:
    """Raise the body's own error if it refuses a choice that was asked for."""
    lacking = []
    for operator in operators:
        signature = operator._signature
        held = [job.variant for job in jobs if job.name == signature.name]
        for option in (o for o in signature.options if o.name == name and o.is_choice):
            try:
                choice = checked(signature.name, option, value)
            except InvalidArgumentError:  # It is for another operator's option.
                continue
            chosen = [repr(dict(variant.choices).get(name)) for variant in held]
            if choice is None or option.kind == "bool" or repr(choice) in chosen:
                return
            choices = tuple((dict(held[0].choices) | {name: choice}).items())
            lacking.append((operator, replace(held[0], choices=choices)))
    for operator, variant in lacking:
        possible(operator, [variant])


def origin(operator: Declared[...]) -> str | None:
    """Return the name by which a command finds a user's operator."""
    if not isinstance(operator, UserOperator) or operator._sealed:
        return None
    if operator._found_by:
        return operator._found_by[1][0]
    return f"{operator._parts['body'].__code__.co_filename}:{operator.__name__}"


def possible(operator: Declared[...], wanted: Sequence[Variant]) -> list[Variant]:
    """Leave out the options that a user's body refuses, and the gradients that it lacks."""

    def failure(variant: Variant) -> Error | None:
        try:
            operator._source(variant, waits=True)
        except (InvalidArgumentError, NoGradientError) as error:
            return error
        return None

    found = []
    for variant in wanted:
        gradients = [g for g in variant.gradients if not failure(replace(variant, gradients=(g,)))]
        if gradients or not (variant.gradients or failure(variant)):
            found.append(replace(variant, gradients=tuple(gradients)))
    if not found and (error := failure(wanted[0])):
        raise error
    return found
