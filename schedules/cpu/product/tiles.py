"""Packs a block's two operands into panels, and has the microkernel multiply them.

All that is computed from an operand happens in its packing: a conversion, a scale, a window's
gather, or a test of padding.
"""

from tvmops.ir.graph import Node, const, maximum
from tvmops.schedules.contraction import Contraction, Side
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.matrix_unit import SIDE
from tvmops.schedules.cpu.product.blocking import Blocking
from tvmops.schedules.cpu.product.boxes import (
    Block,
    Box,
    Matrix,
    fetch_ahead,
    padded_panel,
    windowed,
    words_of,
)
from tvmops.schedules.cpu.product.microkernel import Microkernel, Transposition
from tvmops.schedules.cpu.product.paired import Multiplier

_AHEAD = 8  # Rows. A box's are too short for the processor to fetch them ahead by itself.


def pack(
    emit: CpuEmitter,
    value: Node,
    down: Box,
    across: Box,
    to: Matrix,
    strip: Matrix,
    lanes: int,
    along: Node | None,
) -> None:
    """Write a node's values into a panel. Those `along` its columns go through `strip`."""
    if along is not down.axes[-1]:
        with down.points(emit) as row, across.vectors(emit, lanes, _tested(value, across)) as place:
            fetch_ahead(emit, value, down, _AHEAD)
            emit.write(to.buffer, to.at(row, place), value, lanes)
        return
    with across.points(emit) as column:
        with down.vectors(emit, lanes, _tested(value, down)) as place:
            fetch_ahead(emit, value, across, _AHEAD)
            emit.write(strip.buffer, strip.at(column % lanes, place), value, lanes)
        with emit.when((column % lanes).equals(lanes - 1) | column.equals(across.size - 1)):
            matrices = words_of(strip, to.part(0, column - column % lanes))
            emit.call(Transposition(value.dtype, lanes), *matrices, down.size)


class Tiles:
    def __init__(self, c: Contraction, b: Blocking, microkernel: Microkernel) -> None:
        assert c.left and c.right
        self._sides, self._masked, self._lanes = (c.left, c.right), c.masked, microkernel.lanes
        most = rows, columns, depth = b.rows.capacity, b.columns.capacity, b.summed.capacity
        dtype, used = microkernel.dtype, b.methods["tiles"]
        self._left = padded_panel("@left", dtype, rows, const(microkernel.depth), used)
        self._right = padded_panel("@right", dtype, depth, columns, used)
        self._strip = padded_panel("@strip", dtype, const(SIDE), maximum(rows, depth), used)
        values = c.left.value, c.right.value
        self._multiplier = Multiplier(microkernel, values, c.masked, most, depth >= SIDE, used)

    def begin(self, emit: CpuEmitter, rows: Box, summed: Box) -> None:
        self._pack(emit, self._sides[0], rows, summed, self._left)
        self._multiplier.begin(emit, self._left, rows.size, summed.size)

    def add(self, emit: CpuEmitter, block: Block) -> None:
        self._pack(emit, self._sides[1], block.summed, block.columns, self._right)
        sizes = block.rows.size, block.columns.size, block.summed.size
        self._multiplier.add(emit, self._left, self._right, block.sums, sizes, block.fresh)

    def _pack(self, emit: CpuEmitter, side: Side, down: Box, across: Box, to: Matrix) -> None:
        value = side.marked if self._masked else side.value
        pack(emit, value, down, across, to, self._strip, self._lanes, side.along)


def _tested(value: Node, box: Box) -> bool:
    """Tell whether a vector has masks to work out, which the box's other axes can then share."""
    return box.axes[-1] in windowed(value)
