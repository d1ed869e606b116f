"""Packs a block's two operands into panels, and has the microkernel multiply them.

All that is computed from an operand happens in its packing: a conversion, a scale, a window's
gather, or a test of padding.
"""

from dataclasses import dataclass

from tvmops.ir.factors import is_masked
from tvmops.ir.graph import FALSE, TRUE, Node, cast, const, maximum, select
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.contraction import Contraction, Side
from tvmops.schedules.cpu.emitter import THREADS, CpuEmitter
from tvmops.schedules.cpu.matrix_unit import SIDE, MatrixUnit
from tvmops.schedules.cpu.product.blocking import Blocking
from tvmops.schedules.cpu.product.boxes import (
    Block,
    Box,
    Matrix,
    fetch_ahead,
    panel,
    rounded_up,
    windowed,
    words_of,
)
from tvmops.schedules.cpu.product.microkernel import Microkernel, Transposition
from tvmops.schedules.cpu.product.paired import TERMS, PairedMicrokernel, pair_left

_AHEAD = 8  # Rows. A box's are too short for the processor to fetch them ahead by itself.


def padded_panel(name: str, dtype: str, rows: Node, columns: Node, used: Node = TRUE) -> Matrix:
    """Return a panel in which a square may reach past the last row."""
    return panel(name, dtype, rounded_up(rows, TERMS), columns, select(used, THREADS, 0))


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


@dataclass(frozen=True)
class Tiles:
    contraction: Contraction
    microkernel: Microkernel
    left: Matrix
    right: Matrix
    strip: Matrix
    unit: type[MatrixUnit] | None

    def begin(self, emit: CpuEmitter, rows: Box, summed: Box) -> None:
        assert self.contraction.left
        self._pack(emit, self.contraction.left, rows, summed, self.left)
        if self.unit:
            with emit.when(self.unit.usable(emit)):
                emit.call(pair_left, *words_of(self.left), rows.size, summed.size)

    def add(self, emit: CpuEmitter, block: Block) -> None:
        assert self.contraction.right
        self._pack(emit, self.contraction.right, block.summed, block.columns, self.right)
        matrices = words_of(self.left, self.right, block.sums)
        sizes = block.rows.size, block.columns.size, block.summed.size
        fresh, paired = cast(block.fresh, INDEX), FALSE
        if self.unit:
            with emit.when(paired := self.unit.usable(emit)):
                spare = words_of(self.strip)
                emit.call(PairedMicrokernel(self.unit), *matrices, *spare, *sizes, fresh)
        with emit.when(~paired):
            given = self.left, self.right, block.sums, sizes, block.fresh
            self.microkernel.call(emit, *given, self.contraction.masked)

    def _pack(self, emit: CpuEmitter, side: Side, down: Box, across: Box, to: Matrix) -> None:
        value = side.marked if self.contraction.masked else side.value
        pack(emit, value, down, across, to, self.strip, self.microkernel.lanes, side.along)


def tiles(
    c: Contraction, b: Blocking, microkernel: Microkernel, unit: type[MatrixUnit] | None
) -> Tiles:
    rows, columns, depth = b.rows.capacity, b.columns.capacity, b.summed.capacity
    dtype, used = microkernel.dtype, b.methods["tiles"]
    suits = (
        unit and not c.masked and all(s and _is_in(s.value, unit.dtype) for s in (c.left, c.right))
    )
    return Tiles(
        c,
        microkernel,
        padded_panel("@left", dtype, rows, const(microkernel.depth), used),
        padded_panel("@right", dtype, depth, columns, used),
        padded_panel("@strip", dtype, const(SIDE), maximum(rows, depth), used),
        unit if suits else None,
    )


def _is_in(value: Node, dtype: str) -> bool:
    """Tell whether narrowing would round nothing."""
    if is_masked(value):
        return _is_in(value.args[1], dtype)
    stored = value.data.dtype if value.op == "load" else value.op == "rounded" and value.data
    return stored == dtype and value.dtype == "float32"


def _tested(value: Node, box: Box) -> bool:
    """Tell whether a vector has masks to work out, which the box's other axes can then share."""
    return box.axes[-1] in windowed(value)
