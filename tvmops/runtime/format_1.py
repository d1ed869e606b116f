"""Brings a kernel's entry in a manifest of format 1, which 0.1.0 wrote, up to today's format.

Its kernels had one result, read only dense inputs, and took their arguments in a fixed order.
"""

from dataclasses import dataclass, replace
from typing import Any

from tvmops.runtime.call_spec import Bound, CallSpec, ResultSpec
from tvmops.runtime.coherence import check_types
from tvmops.runtime.fields import read
from tvmops.runtime.formulas import Formula
from tvmops.runtime.parameters import Parameter
from tvmops.runtime.signature import Signature
from tvmops.runtime.variant import Variant, declared_spec


@dataclass(frozen=True)
class _Outline:
    """What format 1 says of a user's kernel."""

    result: tuple[Formula, ...]
    bounds: tuple[Bound, ...] = ()


def migrated(signature: Signature, variant: Variant, written: dict[str, Any]) -> Variant:
    """Return a kernel's variant with its parameters and its spec. `written` is its JSON."""
    check_types(variant)
    if outline := read(_Outline | None, written.get("outline"), "'outline'"):
        spec = CallSpec((ResultSpec(outline.result, variant.dtype),), bounds=outline.bounds)
    else:  # Nothing says that such a kernel reads an element before it writes there.
        (result,) = declared_spec(signature, variant).results
        spec = CallSpec((replace(result, overwrites=()),))
    return replace(variant, parameters=_parameters(signature), spec=spec)


def _parameters(signature: Signature) -> tuple[Parameter, ...]:
    names = [spec.name for spec in signature.inputs]
    return (
        *(Parameter(name, "input", name) for name in names),
        Parameter("@upstream", "upstream"),
        Parameter("@upstream_step", "upstream_step"),
        Parameter("@result", "result"),
        Parameter("@total", "total"),
        *(Parameter(f"@d_{name}", "gradient", name) for name in names),
        *(Parameter(f"#{axis.lstrip('*')}", "size", axis) for axis in signature.axes),
        Parameter("@inner", "inner"),
        *(Parameter(o.name, "option", o.name) for o in signature.options if not o.is_choice),
    )
