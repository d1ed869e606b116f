"""A block for each tile of results. A pipeline of panels feeds the unit, before the epilogue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvmops.ir.graph import FALSE, TRUE, Node, cast, ceil_div, const, minimum, select
from tvmops.ir.indexing import unravelled
from tvmops.runtime.dtypes import INDEX, item_size
from tvmops.schedules.cuda.emitter import (
    OWN,
    OWN_WARP,
    WARP,
    CudaEmitter,
    Registers,
    on_host,
    small,
)
from tvmops.schedules.cuda.product.problem import Parts, Problem
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.tiles.fragments import SIDE, Fragments, column_of, row_of
from tvmops.schedules.cuda.tiles.panels import Panel, PanelSource
from tvmops.schedules.cuda.tiles.spans import Span
from tvmops.schedules.cuda.tiles.units import Unit

_SUM_BYTES = 512  # In a thread's registers: half of them.
_BLOCK_TERMS = 128  # That are added one after another, where sums are compensated.
_GROUP = 8  # Rows of tiles that go along together, so that their panels stay in the L2 cache.
_PADDING = 8  # Elements after each row of sums, which put a warp's rows in different banks.
_ROWS_IN_FLIGHT = 4  # A thread's, in the epilogue.


@dataclass(frozen=True)
class Tile:
    """The defaults are those of Triton's and CUTLASS's kernels for an A100."""

    rows: int = 128
    columns: int = 128
    depth: int = 32
    warps: int = 4
    stages: int = 4

    @staticmethod
    def fitted(unit: Unit, dtype: str, knobs: Mapping[str, int]) -> "Tile":
        tile = Tile(**knobs)
        tile = replace(tile, depth=tile.depth * 2 // item_size(unit.dtype))
        each = item_size(dtype) * (1 + unit.compensates)
        while tile.rows * tile.columns * each > _SUM_BYTES * tile.threads:
            side = "rows" if tile.rows > tile.columns else "columns"
            tile = replace(tile, **{side: getattr(tile, side) // 2})
        return tile

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def of_a_warp(self) -> tuple[int, int]:
        """A square one reads the least from shared memory."""
        rows, columns = self.rows, self.columns
        for _ in range(self.warps.bit_length() - 1):
            rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
        return rows, columns


class Tiled:
    def __init__(
        self, problem: Problem, unit: Unit, tile: Tile, copies: Sequence[PanelSource] = ()
    ) -> None:
        self._p, self._unit, self._tile = problem, unit, tile
        sides = list(
            zip(copies or (problem.left, problem.right), (tile.rows, tile.columns), strict=True)
        )
        self._panels = [Panel(source, unit.dtype, count, tile.depth) for source, count in sides]
        self._counts = [ceil_div(source.points.most, count) for source, count in sides]
        self._stage_bytes = sum(panel.bytes for panel in self._panels)
        self._sum_size = item_size(problem.c.total.dtype)

    @property
    def blocks(self) -> Node:
        """Those of each part of the sum."""
        return self._p.batches * self._counts[0] * self._counts[1]

    @property
    def shared_bytes(self) -> int:
        tile = self._tile
        sums = tile.rows * (tile.columns + _PADDING) * self._sum_size
        return max(tile.stages * self._stage_bytes, sums)

    def launch(self, parts: Parts) -> Launch:
        threads, task = self._tile.threads, partial(self._task, parts)
        return Launch(
            self.blocks * parts.count, const(threads), task, const(self.shared_bytes), threads
        )

    def _task(self, parts: Parts, emit: CudaEmitter, number: Node) -> None:
        p, tile, (down, across) = self._p, self._tile, (small(on_host(n)) for n in self._counts)
        part, point, own = unravelled(
            small(number), [const(0), small(on_host(p.batches)), down * across]
        )
        part, point = cast(part, INDEX), cast(point, INDEX)
        top, within = own // (_GROUP * across) * _GROUP, own % (_GROUP * across)
        height = minimum(down - top, _GROUP)
        p.enter(emit, point)
        rows = p.left.points.span(top + within % height, tile.rows)
        columns = p.right.points.span(within // height, tile.columns)
        shape, share = tile.of_a_warp, p.share(part, parts.count, tile.depth)
        each = tile.columns // shape[1]
        corner = OWN_WARP // each * shape[0], OWN_WARP % each * shape[1]
        with emit.when((rows.count > 0) & (columns.count > 0)):
            sums = Fragments(emit, p.c.total.dtype, shape, compensated=self._unit.compensates)
            self._main_loop(emit, sums, (rows, columns), corner, share)
            sums.close()

            def enter(index: Node) -> None:
                rows.enter_nearest(emit, corner[0] + row_of(index // sums.slots))
                columns.enter_nearest(emit, corner[1] + column_of(index % sums.slots))

            if p.f.mask is not TRUE or any(map(self._unit.rounds, (p.f.left, p.f.right))):
                p.mend(emit, sums.values, enter, share, tile.depth)
            emit.do("barrier")
            with emit.unrolled(sums.rows) as row, emit.unrolled(sums.slots // 2) as pair:
                place = self._sum_at(corner[0] + row_of(row), corner[1] + column_of(2 * pair))
                emit.do("keep<2>", sums.values.pointer(sums.index(row, 2 * pair)), place)
            emit.do("barrier")
            self._write(emit, rows, columns, parts, (part, point))

    def _main_loop(
        self,
        emit: CudaEmitter,
        sums: Fragments,
        spans: tuple[Span, Span],
        corner: tuple[Node, Node],
        share: tuple[Node, Node],
    ) -> None:
        tile, unit, ahead = self._tile, self._unit, self._tile.stages - 1
        first, steps = share
        copied = [panel.source.copyable(unit.dtype) for panel in self._panels]
        for node in steps, *copied, *(span.count for span in spans):
            emit.value(node)
        with emit.rolled(steps + ahead) as turn:
            emit.do(f"wait_for_copies<{ahead - 1}>")
            emit.do("barrier")  # All have this step's panels, and have done with the last step's.
            with emit.when(turn < steps):
                terms = self._p.terms.span(first + turn, tile.depth)
                for panel, points, test in zip(self._stage(turn), spans, copied, strict=True):
                    if test is not FALSE:
                        with emit.when(test):
                            panel.copy(emit, points, terms, tile.threads)
                    with emit.when(~test):
                        emit.forget()
                        panel.compute(emit, points, terms, tile.threads, partial(unit.packed, emit))
            emit.do("commit_copies")
            with emit.when(turn >= ahead):
                left, right = self._stage(turn + 1)

                def strip(number: Node, step: Node) -> Registers:
                    return unit.read(emit, left, (corner[0], number * SIDE), step, left=True)

                unit.multiply(emit, sums, strip, right, (corner[1], tile.of_a_warp[1]))
                if unit.compensates:
                    with emit.when((turn % (_BLOCK_TERMS // tile.depth)).equals(0)):
                        sums.settle()

    def _stage(self, number: Node) -> list[Panel]:
        start, (left, right) = number % self._tile.stages * self._stage_bytes, self._panels
        return [left.moved(start), right.moved(start + left.bytes)]

    def _sum_at(self, row: Node, column: Node) -> Node:
        return (row * (self._tile.columns + _PADDING) + column) * self._sum_size

    def _write(
        self, emit: CudaEmitter, rows: Span, columns: Span, parts: Parts, part: tuple[Node, Node]
    ) -> None:
        """A thread goes down a column, so that a warp writes neighbours."""
        p, tile, dtype = self._p, self._tile, self._p.c.total.dtype
        wide = min(tile.columns, tile.threads)
        apart, whole = tile.threads // wide, on_host(parts.count.equals(1))

        def total(row: Node, column: Node) -> Node:
            held = Registers(emit, dtype, 1)
            emit.do("recall<1>", held.pointer(), self._sum_at(row, column))
            return held[0]

        with (
            emit.rolled(tile.columns // wide) as turn,
            emit.when((column := turn * wide + OWN % wide) < columns.count),
        ):
            with emit.when(~whole), emit.stride(OWN // wide, rows.count, small(apart)) as (_, row):
                places = (s.start + cast(at, INDEX) for s, at in ((rows, row), (columns, column)))
                parts.write(emit, (*part, *places), total(row, column))
            with emit.when(whole):
                columns.enter(emit, column)
                emit.hoist(
                    [p.f.scale, *(s.value for s in p.c.stores)], (*p.c.batch, *columns.run.axes)
                )
                with emit.stride(OWN // wide, rows.count, small(apart * _ROWS_IN_FLIGHT)) as (
                    _,
                    first,
                ):
                    # A store might change what a later row reads, so the loads are put first.
                    held = {s: Registers(emit, s.value.dtype, _ROWS_IN_FLIGHT) for s in p.c.stores}
                    with emit.unrolled(_ROWS_IN_FLIGHT) as n:
                        row = select(first + n * apart < rows.count, first + n * apart, first)
                        rows.enter(emit, row)
                        for store in p.stores(emit, total(row, column)):
                            held[store][n] = store.value
                    with (
                        emit.unrolled(_ROWS_IN_FLIGHT) as n,
                        emit.when(first + n * apart < rows.count),
                    ):
                        rows.enter(emit, first + n * apart)
                        emit.store(*(replace(store, value=own[n]) for store, own in held.items()))
