"""The panels that a chain's matrix products read. Each is packed once for all that need it."""

from dataclasses import dataclass

from tvmops.ir.graph import TRUE, Node, ceil_div, const, maximum
from tvmops.schedules.contraction import Side
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.matrix_unit import SIDE
from tvmops.schedules.cpu.product.boxes import Box, Matrix, padded_panel, words_of
from tvmops.schedules.cpu.product.microkernel import Transposition
from tvmops.schedules.cpu.product.tiles import pack


@dataclass(frozen=True)
class Operand:
    """A side over one axis of the pair and a `width`, with a row for each point of the former."""

    side: Side
    width: Node

    @property
    def masked(self) -> bool:
        return self.side.mask is not TRUE


class Panels:
    """The operands along one axis of the pair, for `capacity` of its points."""

    def __init__(self, capacity: Node, lanes: int) -> None:
        self._capacity, self._lanes = capacity, lanes
        self._plain: dict[Operand, Matrix] = {}
        self._transposed: dict[Operand, Matrix] = {}
        self._strips: dict[str, Matrix] = {}

    def plain(self, operand: Operand) -> Matrix:
        if operand not in self._plain:
            dtype = operand.side.value.dtype
            self._plain[operand] = padded_panel(
                "@panel", dtype, self._capacity, operand.width.extent
            )
            self._strips.setdefault(
                dtype, padded_panel("@strip", dtype, const(SIDE), self._capacity)
            )
        return self._plain[operand]

    def transposed(self, operand: Operand) -> Matrix:
        if operand not in self._transposed:
            shape = maximum(operand.width.extent, 1), self._capacity
            self._transposed[operand] = padded_panel(
                "@turned", self.plain(operand).buffer.dtype, *shape
            )
        return self._transposed[operand]

    def pack(self, emit: CpuEmitter, box: Box) -> None:
        lanes = self._lanes
        for operand, plain in self._plain.items():
            dtype = plain.buffer.dtype
            pack(
                emit,
                operand.side.marked,
                box,
                Box.of(operand.width),
                plain,
                self._strips[dtype],
                lanes,
                operand.side.along,
            )
            if turned := self._transposed.get(operand):
                with emit.loop(ceil_div(box.size, lanes)) as strip:
                    matrices = words_of(plain.part(strip * lanes, 0), turned.part(0, strip * lanes))
                    emit.call(Transposition(dtype, lanes), *matrices, operand.width.extent)
