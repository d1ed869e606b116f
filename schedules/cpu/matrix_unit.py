"""A processor's matrix instructions, behind the few operations that a microkernel needs."""

from typing import Any, Protocol

from tvm import tirx

from tvmops.ir.graph import Node
from tvmops.schedules.emitter import Emitter
from tvmops.schedules.tir import flat_buffer, index, pointer_type

SIDE = 16  # A register has so many rows of so many 32-bit cells.
REGISTERS = 8


class MatrixUnit(Protocol):
    """A cell holds a float32 sum, or two terms' operands in `dtype`, the first in its low half."""

    dtype: str

    def __init__(self, emit: Emitter) -> None:
        """Make the registers ready for this thread."""

    @staticmethod
    def usable(emit: Emitter) -> Node:
        """Return the test that this process may use it."""

    def zero(self, register: int) -> None: ...

    def load(self, register: int, address: Node, row_bytes: Node) -> None: ...

    def store(self, register: int, address: Node, row_bytes: Node) -> None: ...

    def multiply(self, sums: int, left: int, right: int) -> None:
        """Add to each sum (i, j) the two products of the cells (i, k) and (k, j), for every k."""

    def release(self) -> None: ...


class Amx:
    """Intel's Advanced Matrix Extensions. They take subnormal numbers for 0."""

    dtype = "bfloat16"

    def __init__(self, emit: Emitter) -> None:
        self._emit = emit
        # Palette 1, each register's bytes in a row as 16 bits, and each one's rows.
        layout = bytes([1]).ljust(16, b"\0") + bytes([4 * SIDE, 0] * REGISTERS).ljust(32, b"\0")
        layout += bytes([SIDE] * REGISTERS).ljust(16, b"\0")
        words = flat_buffer("layout", "int64", 8, 64)
        emit.add(tirx.AllocBuffer(words))
        for place in range(8):
            word = int.from_bytes(layout[8 * place : 8 * place + 8], "little")
            emit.add(tirx.BufferStore(words, index(word), [index(place)]))
        self._instruction("ldtilecfg", tirx.address_of(tirx.BufferLoad(words, [index(0)])))

    @staticmethod
    def usable(emit: Emitter) -> Node:
        return emit.adopt(tirx.call_extern("int32", "tvmops_amx"), "int32") > 0

    def zero(self, register: int) -> None:
        self._instruction("tilezero", register)

    def load(self, register: int, address: Node, row_bytes: Node) -> None:
        self._instruction("tileloadd64", register, *self._rows(address, row_bytes))

    def store(self, register: int, address: Node, row_bytes: Node) -> None:
        self._instruction("tilestored64", register, *self._rows(address, row_bytes))

    def multiply(self, sums: int, left: int, right: int) -> None:
        self._instruction("tdpbf16ps", sums, left, right)

    def release(self) -> None:
        """oneDNN gives the same threads' registers a layout of its own."""
        self._instruction("tilerelease")

    def _rows(self, address: Node, row_bytes: Node) -> tuple[Any, Any]:
        first = tirx.reinterpret(pointer_type("float32"), self._emit.expr(address))
        return first, self._emit.expr(row_bytes)

    def _instruction(self, name: str, *operands: Any) -> None:
        given = (tirx.IntImm("uint8", x) if isinstance(x, int) else x for x in operands)
        self._emit.add(tirx.Evaluate(tirx.call_llvm_intrin("int32", f"llvm.x86.{name}", *given)))
