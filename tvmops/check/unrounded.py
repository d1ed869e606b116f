"""An operator without its casts to narrower floats, for finite differences.

Such a cast makes a staircase, whose slope is not the gradient that passes it.
"""

from tvmops.frontend.declaration import Declared, UserOperator
from tvmops.ir.program import Program
from tvmops.runtime.variant import Variant


class Unrounded(UserOperator[...]):
    """The same declaration, with the same gradient, whether derived or written by hand."""

    def __init__(self, declared: Declared[...]) -> None:
        super().__init__(declared._signature, declared._parts["body"])
        self._parts = declared._parts

    def _program(self, variant: Variant, waits: bool = True) -> Program:
        from tvmops.frontend.lowering import program

        return program(self._signature, self._parts, variant, waits, rounds=False)
