"""The microkernel for a matrix unit. It takes the same panels, and narrows them where they lie.

Their numbers came from bfloat16, so a float32's high half is all of it.
"""

import itertools
from dataclasses import dataclass

from tvmops.ir.graph import Node, bits_as, cast, ceil_div, const, intern, select
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.matrix_unit import SIDE, MatrixUnit
from tvmops.schedules.cpu.product.boxes import Matrix, matrices_at
from tvmops.schedules.cpu.product.microkernel import runs
from tvmops.schedules.emitter import iota

TERMS = 2 * SIDE  # In one instruction. Both panels are padded to a multiple with zeros.
_LEFT, _RIGHT = 4, 6  # The first of each one's two registers. Those before hold sums.


def _paired(first: Node, second: Node) -> Node:
    return bits_as((bits_as(first, "uint32") >> 16) | bits_as(second, "uint32"), "float32")


def pair_left(emit: CpuEmitter, *words: Node) -> None:
    """Take the panel, its rows and its depth. Each row's cells take the first half of it."""
    (left,), (rows, depth) = matrices_at(emit, words[:2], "float32"), words[2:]
    with emit.loop(rows) as row, emit.loop(ceil_div(depth, TERMS)) as step:
        exists = iota(TERMS, "int32") < cast(depth - step * TERMS, "int32")
        terms = select(exists, emit.read(left.buffer, left.at(row, step * TERMS), TERMS), 0)
        even, odd = (intern("lanes", "float32", (terms,), range(i, TERMS, 2)) for i in (0, 1))
        emit.write(left.buffer, left.at(row, step * SIDE), _paired(even, odd), SIDE)


@dataclass(frozen=True)
class PairedMicrokernel:
    """Adds `left @ right` to `sums`, in whole registers, which may reach past their last rows."""

    unit: type[MatrixUnit]

    def __call__(self, emit: CpuEmitter, *words: Node) -> None:
        """Take the three matrices, a spare one of `SIDE` rows, the three sizes, and `fresh`."""
        left, right, sums, spare = matrices_at(emit, words[:8], "float32")
        rows, columns, depth, fresh = words[8:]
        steps, vectors = ceil_div(depth, TERMS), ceil_div(columns, SIDE)
        with emit.loop(steps * SIDE) as pair, emit.loop(vectors) as j:
            both = (
                select(k < depth, emit.read(right.buffer, right.at(k, j * SIDE), SIDE), 0)
                for k in (2 * pair, 2 * pair + 1)
            )
            emit.write(right.buffer, right.at(pair, j * SIDE), _paired(*both), SIDE)
        unit = self.unit(emit)
        for height, top in runs(emit, ceil_div(rows, SIDE), 2):
            for width, first in runs(emit, vectors, 2):
                tile = list(enumerate(itertools.product(range(height), range(width))))
                for register, _ in tile:
                    unit.zero(register)
                with emit.loop(steps, "k") as k:
                    for i in range(height):
                        unit.load(_LEFT + i, *_square(left, top + i, k))
                    for n in range(width):
                        unit.load(_RIGHT + n, *_square(right, k, first + n))
                    for register, (i, n) in tile:
                        unit.multiply(register, _LEFT + i, _RIGHT + n)
                for register, (i, n) in tile:
                    with emit.when(fresh > 0):
                        unit.store(register, *_square(sums, top + i, first + n))
                    with emit.when(fresh.equals(0)):
                        unit.store(register, *_square(spare, const(0), const(0)))
                        _add(emit, spare, sums.part((top + i) * SIDE, (first + n) * SIDE))
        unit.release()


def _square(matrix: Matrix, down: Node, across: Node) -> tuple[Node, Node]:
    return matrix.address(down * SIDE, across * SIDE), matrix.spacing * 4


def _add(emit: CpuEmitter, square: Matrix, to: Matrix) -> None:
    with emit.loop(SIDE) as row:
        new, old = (emit.read(m.buffer, m.at(row), SIDE) for m in (square, to))
        emit.write(to.buffer, to.at(row), new + old, SIDE)
