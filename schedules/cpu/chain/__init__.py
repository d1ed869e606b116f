"""A chain, a tile at a time: products fill the tables' tiles, a map follows, and products use it.

An outer point has a lane, so a row's maximum and sums need no work across lanes.
"""

from collections.abc import Mapping
from dataclasses import replace

from tvmops.ir.graph import TRUE, Node, ceil_div, const, maximum, minimum, select, times
from tvmops.ir.indexing import unravelled
from tvmops.ir.nest import Nest
from tvmops.passes.chains import is_matrix_product
from tvmops.schedules.chain import Chain, chain
from tvmops.schedules.choice import Schedule
from tvmops.schedules.cpu.chain.blocking import SEGMENT, STRIP, Blocking, blocking
from tvmops.schedules.cpu.chain.consumers import Direct, MatrixProduct, Scatter, Taker
from tvmops.schedules.cpu.chain.masks import unless_empty
from tvmops.schedules.cpu.chain.operands import Panels
from tvmops.schedules.cpu.chain.producers import Producer, Tile
from tvmops.schedules.cpu.chain.tile_map import TileMap
from tvmops.schedules.cpu.chain.totals import Totals, totals
from tvmops.schedules.cpu.emitter import THREAD, THREADS, CpuEmitter, planned
from tvmops.schedules.cpu.product.boxes import Box
from tvmops.schedules.cpu.product.microkernel import Microkernel, microkernel_for
from tvmops.schedules.cpu.schedule import Machine, Step
from tvmops.schedules.emitter import Variable


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step]:
    c = chain(nest)
    b = blocking(c, knobs)
    dtype = min(table.dtype for table in c.tables.values())
    body = _Task(c, b, replace(microkernel_for(dtype, machine, knobs), strided=True))
    pairs = minimum(times(axis.extent for axis in c.pairs.axes), 2**40) // maximum(b.rounds, 1)
    lanes_used = minimum(maximum(c.pairs.outer.extent, 1), machine.lanes)
    elements = pairs * minimum(b.work, 2**20) // lanes_used
    return Schedule(TRUE, [Step(b.tasks, elements, body, rounds=b.rounds)])


class _Task:
    def __init__(self, c: Chain, b: Blocking, microkernel: Microkernel) -> None:
        self._c, self._b, self._lanes = c, b, microkernel.lanes
        self._panels = Panels(b.rows, self._lanes), Panels(b.columns, self._lanes)
        shared = self._panels, microkernel, b.columns
        self._producers = {leaf: Producer(t, c.pairs, *shared) for leaf, t in c.tables.items()}
        tiles = {leaf: producer.tile for leaf, producer in self._producers.items()}
        self._map = TileMap(c, tiles, b.columns, self._lanes, microkernel.dtype)
        self._takers: list[Taker] = []
        for consumer in c.consumers:
            if consumer.kept is None:
                self._takers.append(Scatter(consumer, self._map.save))
            elif consumer.kept is c.pairs.outer and consumer.width is None:
                continue
            elif is_matrix_product(consumer.total, consumer.kept, consumer.width):
                self._takers.append(MatrixProduct(consumer, self._map.save, *shared))
            else:
                self._takers.append(Direct(consumer, self._map.save))
        self._recent = totals(c, self._lanes, b.rows, select(b.parts > 1, b.tasks, THREADS))
        self._totals = totals(c, self._lanes, b.rows, wide=True)

    def __call__(self, emit: CpuEmitter, number: Node) -> None:
        c, b = self._c, self._b
        tasks, parts = planned(b.tasks), planned(b.parts)
        round_, task = number // tasks, number % tasks
        merging, part = (round_ % 2).equals(1), task % parts
        own = unravelled(task // parts, [planned(count) for count in b.apart])
        turns = select(parts > 1, select(merging & (part > 0), 0, 1), planned(times(b.in_turn)))
        with emit.loop(turns, "turn") as turn:
            later = unravelled(round_ // 2 + turn, [planned(count) for count in b.in_turn])
            *point, block = (a + b for a, b in zip(own, later, strict=True))
            emit.bind_all(dict(zip(c.pairs.batch, point, strict=True)))
            # Under a causal mask the last block has the most work, so it goes first.
            last = planned(maximum(ceil_div(c.pairs.outer.extent, b.rows) - 1, 0))
            rows = _box(c.pairs.outer, last - block, planned(b.rows))
            self._unit(emit, rows, task, part, merging)

    def _unit(self, emit: CpuEmitter, rows: Box, task: Node, part: Node, merging: Node) -> None:
        b, parts = self._b, planned(self._b.parts)
        tiles = ceil_div(planned(ceil_div(self._c.pairs.inner.extent, b.columns)) - part, parts)
        with emit.when(~merging):
            self._panels[0].pack(emit, rows)
        self._totals.reset(emit, rows.size)
        with emit.loop(select(merging, parts, ceil_div(tiles, SEGMENT)), "segment") as segment:
            recent = self._recent.of(select(parts > 1, task + select(merging, segment, 0), THREAD))
            with emit.when(~merging):
                recent.reset(emit, rows.size)
                with emit.loop(minimum(tiles - segment * SEGMENT, SEGMENT), "tile") as tile:
                    # Parts take the tiles in turn, so that a mask leaves them equal shares.
                    at = (segment * SEGMENT + tile) * parts + part
                    self._tiles(
                        emit, rows, _box(self._c.pairs.inner, at, planned(b.columns)), recent
                    )
            self._totals.merge(emit, recent, rows.size)
        with emit.when(done := merging | parts.equals(1)):
            self._totals.store(emit, rows)
        with emit.when(~done):
            self._recent.of(task).reset(emit, rows.size, self._totals)

    def _tiles(self, emit: CpuEmitter, rows: Box, columns: Box, recent: Totals) -> None:
        taken = Variable(emit, const(0))
        with emit.loop(ceil_div(rows.size, STRIP), "strip") as strip:
            first = strip * STRIP
            size = minimum(rows.size - first, STRIP)
            tile = Tile(Box(rows.axes, (rows.starts[0] + first,), (size,)), columns, first)
            with unless_empty(emit, self._c, tile.strip, columns, self._lanes):
                with emit.when(fresh := taken.get().equals(0)):
                    self._panels[1].pack(emit, columns)
                for producer in self._producers.values():
                    producer.fill(emit, tile)
                self._map.run(emit, tile, recent)
                for taker in self._takers:
                    taker.take(emit, tile, recent.matrices, fresh)
                taken.set(const(1))
        with emit.when(taken.get() > 0):
            for taker in self._takers:
                taker.flush(emit, columns)


def _box(axis: Node, number: Node, size: Node) -> Box:
    return Box((axis,), (number * size,), (minimum(axis.extent - number * size, size),))
