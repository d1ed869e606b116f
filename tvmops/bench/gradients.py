"""Decides which gradients a workload times."""

from dataclasses import replace

from tvmops.errors import InvalidArgumentError, NoGradientError
from tvmops.frontend.declaration import UserOperator
from tvmops.frontend.workload import Workload
from tvmops.runtime.bundle import BundledOperator
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.dtypes import FLOATS
from tvmops.runtime.operator import Operator
from tvmops.runtime.signature import Signature
from tvmops.runtime.variant import plain_variant


def wanted_gradients(operator: Operator[...], work: Workload) -> tuple[str, ...]:
    """Return those that it names, or else what training needs, as far as the operator has them.

    Training needs that of every float input, since earlier layers may have made any of them. Soft
    labels are data.
    """
    if not work.gradient or work.out:
        return ()
    signature = operator._signature
    floats = [s.name for s in signature.inputs if s.kind == "float" and s.differentiable]
    return work.wrt or tuple(
        name
        for name in float_inputs(signature, work)
        if name in floats and _has_gradient(operator, name, work)
    )


def check_wrt(operator: Operator[...], work: Workload) -> None:
    """Raise unless the call has each gradient that the workload names."""
    for name in work.wrt:
        start = f"{operator.__name__}: --wrt names {name}, but"
        if name not in float_inputs(operator._signature, work):
            raise InvalidArgumentError(
                f"{start} the call does not give it as floats. Add --with {name}:{work.dtype}."
            )
        if not _has_gradient(operator, name, work):
            raise InvalidArgumentError(f"{start} the operator has no gradient for it.")


def float_inputs(signature: Signature, work: Workload) -> list[str]:
    """Name the inputs that the call gives as floats, with the one that sets the type first."""
    variant = plain_variant(signature, work.dtype, work.extra, work.options)
    return [name for name, dtype in variant.types if dtype in FLOATS]


def _has_gradient(operator: Operator[...], name: str, work: Workload) -> bool:
    """Tell whether there is one worth timing. A result of integers or conditions has none."""
    if isinstance(operator, BundledOperator):
        variants = operator._variants.values()
        return any(name in v.gradients and _has_floats(v.spec) for v in variants)
    if isinstance(operator, UserOperator):
        variant = plain_variant(operator._signature, work.dtype, work.extra, work.options)
        try:
            spec = operator._program(replace(variant, gradients=(name,))).spec
        except NoGradientError:
            return False
        return _has_floats(spec)
    return True


def _has_floats(spec: CallSpec) -> bool:
    return any(result.dtype in FLOATS for result in spec.results)
