"""Decides which gradients a workload times."""

from dataclasses import replace

from tvmops.compiler.declaration import UserOperator
from tvmops.compiler.workload import Workload
from tvmops.errors import NoGradientError
from tvmops.runtime.bundle import BundledOperator
from tvmops.runtime.operator import Operator
from tvmops.runtime.signature import Input, Signature
from tvmops.runtime.variant import plain_variant


def wanted_gradients(operator: Operator[...], work: Workload) -> tuple[str, ...]:
    """Return those that it names, or else what training needs, as far as the operator has them."""
    if not work.gradient:
        return ()
    signature = operator._signature
    parameters = [spec for spec in signature.inputs if _is_parameter(signature, spec, work)]
    return work.wrt or tuple(
        spec.name
        for spec in (signature.leader, *parameters)
        if _has_gradient(operator, spec.name, work)
    )


def _is_parameter(signature: Signature, spec: Input, work: Workload) -> bool:
    """Tell whether this is a float input of the call, with fewer axes than the first such."""
    given = spec.name in work.extra or not spec.optional
    if not given or spec is signature.leader or spec.kind != "float" or not spec.differentiable:
        return False
    if signature.broadcasts:
        return len(work.others.get(spec.name, work.shape[-1:])) < len(work.shape)
    return len(spec.axes) < len(signature.leader.axes)


def _has_gradient(operator: Operator[...], name: str, work: Workload) -> bool:
    if isinstance(operator, BundledOperator):
        return any(name in variant.gradients for variant in operator._variants.values())
    if isinstance(operator, UserOperator):
        variant = plain_variant(operator._signature, work.dtype, work.extra, work.options)
        try:
            operator._program(replace(variant, gradients=(name,)))
        except NoGradientError:
            return False
    return True
