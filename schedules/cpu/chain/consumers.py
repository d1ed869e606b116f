"""The consumers that need a whole tile. The map leaves them values in tiles of their own."""

from collections.abc import Callable, Mapping
from typing import Protocol

from tvmops.ir.graph import (
    TRUE,
    Node,
    apply,
    axis,
    cast,
    const,
    identity,
    select,
    walk,
)
from tvmops.ir.operations import MONOIDS
from tvmops.runtime.dtypes import BOOL
from tvmops.schedules.chain import Consumer, needs_tiles
from tvmops.schedules.contraction import operands
from tvmops.schedules.cpu.chain.blocking import FEW, STRIP
from tvmops.schedules.cpu.chain.operands import Operand, Panels
from tvmops.schedules.cpu.chain.producers import Tile
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.matrix_unit import SIDE
from tvmops.schedules.cpu.product.boxes import Box, Matrix, padded_panel, panel
from tvmops.schedules.cpu.product.direct import added
from tvmops.schedules.cpu.product.microkernel import Microkernel
from tvmops.schedules.cpu.product.paired import Multiplier
from tvmops.schedules.emitter import Variable
from tvmops.schedules.memory import in_bounds

Save = Callable[[Node], Matrix]  # Asks the map for a tile of a node's values.


class Taker(Protocol):
    def take(
        self, emit: CpuEmitter, tile: Tile, sums: Mapping[Consumer, Matrix], fresh: Node
    ) -> None:
        """Add a tile's terms. It is `fresh` if it is the first of its inner points in the block."""

    def flush(self, emit: CpuEmitter, columns: Box) -> None:
        """Follow the last tile of some inner points."""


class MatrixProduct:
    """A tile times a panel. Sums for the inner points go into memory after each block."""

    def __init__(
        self,
        consumer: Consumer,
        save: Save,
        panels: tuple[Panels, Panels],
        microkernel: Microkernel,
        columns: Node,
    ) -> None:
        microkernel, pairs = microkernel.of(consumer.total.dtype), consumer.pairs
        self._consumer, self._lanes = consumer, microkernel.lanes
        assert consumer.kept is not None
        self._width = axis(const(1), pairs.axes) if consumer.width is None else consumer.width
        left, right = operands(consumer.term, frozenset([consumer.kept]), frozenset([self._width]))
        self._crosses, masked = consumer.kept is pairs.inner, (left.mask & right.mask) is not TRUE
        self._left = save(left.marked if masked else left.value)
        most = self._sizes(const(STRIP), columns)
        long = (pairs.outer if self._crosses else pairs.inner).extent >= SIDE
        long &= consumer.kept.extent > FEW
        self._multiplier = Multiplier(microkernel, (left.value, right.value), masked, most, long)
        self._right = panels[not self._crosses].plain(Operand(right, self._width))
        self._sums = padded_panel("@crossed", consumer.total.dtype, columns, self._width.extent)

    def take(
        self, emit: CpuEmitter, tile: Tile, sums: Mapping[Consumer, Matrix], fresh: Node
    ) -> None:
        assert self._consumer.store
        sizes = self._sizes(tile.strip.size, tile.columns.size)
        if self._crosses:
            left, right, to = self._left, self._right.part(tile.first, 0), self._sums
        else:
            left, right, to = (
                self._left.transposed,
                self._right,
                sums[self._consumer].part(tile.first, 0),
            )
        with emit.when(emit.is_given(self._consumer.store.buffer)):
            self._multiplier.begin(emit, left, sizes[0], sizes[2])
            self._multiplier.add(emit, left, right, to, sizes, fresh if self._crosses else ~TRUE)

    def _sizes(self, outer: Node, inner: Node) -> tuple[Node, ...]:
        return (outer, self._width.extent, inner)[:: -1 if self._crosses else 1]

    def flush(self, emit: CpuEmitter, columns: Box) -> None:
        if self._crosses:
            lanes, sums = 1 if self._consumer.width is None else self._lanes, self._sums
            with columns.points(emit) as row, Box.of(self._width).vectors(emit, lanes) as at:
                emit.store(self._consumer.written(emit.read(sums.buffer, sums.at(row, at), lanes)))


class Direct:
    """Any other reduction with a width, such as a distance's gradient: one column at a time."""

    def __init__(self, consumer: Consumer, save: Save) -> None:
        self._consumer = consumer
        self._saved = {node: save(_as_number(node)) for node in _of_tiles(consumer)}
        self._spill = panel("@spill", consumer.total.dtype, const(1), const(STRIP))

    def take(
        self, emit: CpuEmitter, tile: Tile, sums: Mapping[Consumer, Matrix], fresh: Node
    ) -> None:
        consumer, spill, own = self._consumer, self._spill, sums[self._consumer]
        assert consumer.width is not None
        combine = MONOIDS[consumer.total.op].combine
        with Box.of(consumer.width).points(emit) as column:
            with tile.strip.vectors(emit, STRIP):
                total = Variable(emit, identity(consumer.total), STRIP)
                emit.hoist([consumer.term], consumer.pairs.inner)
                with tile.columns.points(emit) as row:
                    for node, saved in self._saved.items():
                        value = emit.read(saved.buffer, saved.at(row), STRIP)
                        emit.bind(node, value > 0 if node.dtype == BOOL else value)
                    old, term = total.get(), consumer.term
                    total.set(added(term, old) if combine == "add" else apply(combine, term, old))
                emit.fill(spill.buffer, spill.start, total.get(), STRIP)
            with emit.loop(tile.strip.size) as row:
                at = own.at(tile.first + row, column)
                both = emit.read(own.buffer, at), emit.read(spill.buffer, spill.at(0, row))
                emit.write(own.buffer, at, apply(combine, *both), 1)

    def flush(self, emit: CpuEmitter, columns: Box) -> None:
        pass


def _of_tiles(consumer: Consumer) -> list[Node]:
    """List the largest parts of a term that need a table and are the same along the width."""
    wide = [node for node in walk([consumer.term]) if consumer.width in node.axes]
    parts = dict.fromkeys([consumer.term, *(arg for node in wide for arg in node.args)])
    return [node for node in parts if consumer.width not in node.axes and needs_tiles(node)]


def _as_number(node: Node) -> Node:
    return select(node, const(1, "float32"), 0) if node.dtype == BOOL else node


class Scatter:
    """Adds each pair's term where its indices say, one after another."""

    def __init__(self, consumer: Consumer, save: Save) -> None:
        self._consumer, term = consumer, consumer.term
        self._terms = save(term.args[0] if term.op == "cast" else term)

    def take(
        self, emit: CpuEmitter, tile: Tile, sums: Mapping[Consumer, Matrix], fresh: Node
    ) -> None:
        consumer, terms = self._consumer, self._terms
        with emit.loop(tile.strip.size) as lane, tile.columns.points(emit) as row:
            emit.bind(consumer.pairs.outer, tile.strip.starts[0] + lane)
            update = consumer.written(
                cast(emit.read(terms.buffer, terms.at(row, lane)), consumer.total.dtype)
            )
            with emit.when(
                in_bounds(update.buffer, update.axes)
            ):  # It may be outside under a mask.
                emit.store(update)

    def flush(self, emit: CpuEmitter, columns: Box) -> None:
        pass
