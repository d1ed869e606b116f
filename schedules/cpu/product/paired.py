"""Products on a matrix unit, which takes two bfloat16 terms in each 32-bit cell.

An operand that bfloat16 cannot hold is split in two: its rounding, and the rounding of the rest.
That takes another pass of the unit, and keeps 16 bits or more.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.ir.factors import unmasked
from tvmops.ir.graph import (
    TRUE,
    Node,
    Operand,
    apply,
    bits_as,
    cast,
    ceil_div,
    const,
    intern,
    loads,
    select,
)
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.matrix_unit import SIDE, MatrixUnit
from tvmops.schedules.cpu.product.boxes import (
    TERMS,
    Matrix,
    matrices_at,
    padded_panel,
    rounded_up,
    words_of,
)
from tvmops.schedules.cpu.product.microkernel import Microkernel, Transposition, runs
from tvmops.schedules.emitter import Variable, iota

_LEFT, _RIGHT = 4, 6  # The first of each one's two registers. Those before hold sums.
_HIGH = 0xFFFF0000


class Multiplier:
    """One product of panels: on the matrix unit if it suits, and else by the microkernel.

    `operands` are the two sides' values, and `most` their greatest rows, columns and depth. Unless
    the sums are `long`, the errors of split operands would not average out.
    """

    def __init__(
        self,
        microkernel: Microkernel,
        operands: Sequence[Node],
        masked: bool,
        most: Sequence[Node],
        long: Node,
        used: Node = TRUE,
    ) -> None:
        self.microkernel, self._masked, unit = microkernel, masked, microkernel.unit
        suits = (
            unit
            and microkernel.dtype == "float32"
            and any(_is_from(x, unit.dtype) for x in operands)
        )
        self._unit = unit if suits else None
        self._splits = [not (unit and _is_in(value, unit.dtype)) for value in operands]
        self._long = long if any(self._splits) else TRUE
        rows, columns, depth = most
        self._cells = rounded_up(depth, TERMS) // 2
        self._left = padded_panel("@left_cells", "float32", rows, 2 * self._cells, used)
        self._right = padded_panel("@right_cells", "float32", 2 * self._cells, columns, used)
        self._turned = padded_panel("@turned", "float32", rows, depth)
        # A square for the unit's sums, and a row for each side that is NaN unless it is finite.
        self._spare = padded_panel("@spare", "float32", const(SIDE + 2), const(SIDE))

    def _runs(self, emit: CpuEmitter) -> Node:
        return self._unit.usable(emit) & self._long if self._unit else ~TRUE

    def begin(self, emit: CpuEmitter, left: Matrix, rows: Node, depth: Node) -> None:
        """Take the left panel of the products that follow."""
        if not self._unit:
            return
        with emit.when(self._runs(emit)):
            if left.step is not const(1):
                with emit.loop(ceil_div(depth, SIDE)) as strip:
                    both = left.transposed.part(strip * SIDE, 0), self._turned.part(0, strip * SIDE)
                    emit.call(Transposition("float32", SIDE), *words_of(*both), rows)
                left = self._turned
            matrices = left, self._left, self._left.part(0, self._cells), self._spare.part(SIDE, 0)
            emit.call(_Cells(True, self._splits[0]), *words_of(*matrices), rows, depth)

    def add(
        self,
        emit: CpuEmitter,
        left: Matrix,
        right: Matrix,
        sums: Matrix,
        sizes: Sequence[Node],
        fresh: Node,
    ) -> None:
        """Add `left @ right`. The arguments are as for `Microkernel.call`."""
        paired = ~TRUE
        if self._unit:
            spare, rests = (
                self._spare,
                (self._left.part(0, self._cells), self._right.part(self._cells, 0)),
            )
            with emit.when(paired := self._runs(emit)):
                matrices = right, self._right, rests[1], spare.part(SIDE + 1, 0)
                emit.call(_Cells(False, self._splits[1]), *words_of(*matrices), sizes[2], sizes[1])
            if self._masked or any(self._splits):  # Either may bring a 0 to an infinity.
                a, b = (emit.read(spare.buffer, spare.at(SIDE + n), SIDE) for n in (0, 1))
                paired &= ~apply("any", apply("isnan", a + b))
            with emit.when(paired):
                matrices = self._left, self._right, sums, spare
                others = (
                    select(const(s, "bool"), r.address(), 0)
                    for s, r in zip(self._splits, rests, strict=True)
                )
                emit.call(
                    _Paired(self._unit), *words_of(*matrices), *others, *sizes, cast(fresh, INDEX)
                )
        with emit.when(~paired):
            self.microkernel.call(emit, left, right, sums, sizes, fresh, self._masked)


def _is_in(value: Node, dtype: str) -> bool:
    """Tell whether narrowing would round nothing."""
    _, value = unmasked(value)
    return (
        value.data.dtype if value.op == "load" else value.op == "rounded" and value.data
    ) == dtype


def _is_from(value: Node, dtype: str) -> bool:
    given = (read.data for read in loads([value]) if not read.data.temporary)
    return {buffer.dtype for buffer in given if "float" in buffer.dtype} == {dtype}


def _rounded(value: Node) -> Node:
    return bits_as((bits_as(value, "uint32") + 0x8000) & _HIGH, "float32")


def _paired(first: Node, second: Node) -> Node:
    return bits_as((bits_as(first, "uint32") >> 16) | bits_as(second, "uint32"), "float32")


@dataclass(frozen=True)
class _Cells:
    """Pairs a panel's terms, which lie along its rows if it is the `left`. Zeros pad them."""

    left: bool
    split: bool

    def __call__(self, emit: CpuEmitter, *words: Node) -> None:
        """Take the panel, its cells, those of the rest, the test of finiteness, and its shape."""
        panel, cells, rests, test = matrices_at(emit, words[:8], "float32")
        (rows, columns), width = words[8:], TERMS if self.left else SIDE
        spoilt = Variable(emit, const(0, "float32"), SIDE)
        down = rows if self.left else ceil_div(rows, TERMS) * SIDE
        with emit.loop(down) as row, emit.loop(ceil_div(columns, width)) as step:
            exists = iota(width, "int32") < cast(columns - step * width, "int32")

            def read(at: Node) -> Node:
                value = emit.read(panel.buffer, panel.at(at, step * width), width)
                return select(exists & (at < rows), value, 0)

            if self.left:
                terms = read(row)
                pair = [intern("lanes", "float32", (terms,), range(i, TERMS, 2)) for i in (0, 1)]
            else:
                pair = [read(2 * row), read(2 * row + 1)]
            high = list(map(_rounded, pair)) if self.split else pair
            low = [_rounded(whole - part) for whole, part in zip(pair, high, strict=True)]
            spoilt.set(apply("fma", pair[0] + pair[1] + high[0] + high[1], 0, spoilt.get()))
            for to, values in [(cells, high), (rests, low)][: 1 + self.split]:
                emit.write(to.buffer, to.at(row, step * SIDE), _paired(*values), SIDE)
        emit.write(test.buffer, test.start, spoilt.get(), SIDE)


@dataclass(frozen=True)
class _Paired:
    """Adds `left @ right` to `sums`, in whole registers, which may reach past their last rows."""

    unit: type[MatrixUnit]

    def __call__(self, emit: CpuEmitter, *words: Node) -> None:
        """Take those, a spare square, each side's rests or 0, the three sizes, and `fresh`."""
        left, right, sums, spare = matrices_at(emit, words[:8], "float32")
        left_rests, right_rests, rows, columns, depth, fresh = words[8:]
        passes = 1 + cast(left_rests > 0, INDEX) + cast(right_rests > 0, INDEX)
        unit = self.unit(emit)
        for height, top in runs(emit, ceil_div(rows, SIDE), 2):
            for width, first in runs(emit, ceil_div(columns, SIDE), 2):
                tile = list(enumerate(itertools.product(range(height), range(width))))
                for register, _ in tile:
                    unit.zero(register)
                with emit.loop(passes) as turn, emit.loop(ceil_div(depth, TERMS), "k") as k:
                    a = select((left_rests > 0) & turn.equals(1), left_rests - words[0], 0)
                    b = select(
                        (right_rests > 0) & turn.equals(passes - 1), right_rests - words[2], 0
                    )
                    for i in range(height):
                        unit.load(_LEFT + i, *_square(left, top + i, k, a))
                    for n in range(width):
                        unit.load(_RIGHT + n, *_square(right, k, first + n, b))
                    for register, (i, n) in tile:
                        unit.multiply(register, _LEFT + i, _RIGHT + n)
                for register, (i, n) in tile:
                    with emit.when(fresh > 0):
                        unit.store(register, *_square(sums, top + i, first + n))
                    with emit.when(fresh.equals(0)):
                        unit.store(register, *_square(spare, const(0), const(0)))
                        _add(emit, spare, sums.part((top + i) * SIDE, (first + n) * SIDE))
        unit.release()


def _square(matrix: Matrix, down: Node, across: Node, further: Operand = 0) -> tuple[Node, Node]:
    return matrix.address(down * SIDE, across * SIDE) + further, matrix.spacing * 4


def _add(emit: CpuEmitter, square: Matrix, to: Matrix) -> None:
    with emit.loop(SIDE) as row:
        new, old = (emit.read(m.buffer, m.at(row), SIDE) for m in (square, to))
        emit.write(to.buffer, to.at(row), new + old, SIDE)
