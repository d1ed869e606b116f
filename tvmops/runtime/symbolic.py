"""Compares and combines sizes that may be a tracer's symbols.

The count of rows in `x[mask]` is an unbacked symbol: it has no value until the graph runs, and
`bool` of a test on it raises. Only a sure mismatch is an error while tracing, since the call checks
its real sizes again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvmops.runtime import libraries
from tvmops.runtime.formulas import OPERATIONS


def surely(condition: Any) -> bool:
    """Tell whether a test of sizes holds. If only the run can tell, the answer is no."""
    for library in libraries.imported():
        if (decided := library.decide(condition)) is not None:
            return decided
    return bool(condition)


def differ(a: Sequence[int], b: Sequence[int]) -> bool:
    """Tell whether two shapes surely differ."""
    return len(a) != len(b) or any(surely(m != n) for m, n in zip(a, b, strict=True))


def unify(a: int, b: int) -> bool:
    """Tell whether two sizes are equal. If only the run can tell, the graph asserts it."""
    if surely(a != b):
        return False
    if not surely(a == b):
        for library in libraries.imported():
            library.assume(a == b)
    return True


def operations_for(values: Mapping[str, Any]) -> Mapping[str, Callable[..., Any]]:
    """Return the operations of a formula, in a form that takes these values."""
    operations = dict(OPERATIONS)
    if any(map(is_symbol, values.values())):
        for library in libraries.imported():
            operations |= library.operations()
    return operations


def is_symbol(value: Any) -> bool:
    return not isinstance(value, int | float | str)
