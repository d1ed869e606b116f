"""Any other loops, with vectors along the results' last axis and the reductions inside each lane.

That suits a window, and a reduction over a middle axis. An array that lies along another axis is
transposed, a tile at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tvmops.ir.graph import FALSE, TRUE, Node, ceil_div, const, loads, maximum, select, times, walk
from tvmops.ir.indexing import linear
from tvmops.ir.nest import Nest, Store
from tvmops.schedules import scalar
from tvmops.schedules.choice import Schedule
from tvmops.schedules.contraction import contiguous
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.matrix_unit import SIDE
from tvmops.schedules.cpu.product.boxes import (
    Box,
    Tiling,
    fetch_windows,
    padded_panel,
    tiling,
    windowed,
)
from tvmops.schedules.cpu.product.tiles import pack
from tvmops.schedules.cpu.schedule import Body, Machine, Step
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.cpu.sweep import Sweep, sweep
from tvmops.schedules.rows import as_rows

_TASK = 2**14  # Terms.
_TILE = 64  # The side of one that is transposed.
_FEWEST = 4  # Points along the vectors, below which another rule does better.


def schedule(nest: Nest, machine: Machine, knobs: Mapping[str, int]) -> Schedule[Step] | None:
    stores = nest.unmerged or nest.stores
    axes, nodes = stores[0].axes, walk(store.value for store in stores)
    reductions = [node for node in nodes if node.is_reduction]
    if not axes or any(store.axes != axes for store in stores):
        return None
    if any(not node.axes >= set(axes) for node in reductions):
        return None
    if reductions:
        found = _reducing(stores, reductions, machine)
        return found and replace(
            found, preferred=found.preferred & ~_is_a_row(nest, stores, machine)
        )
    return _transposing(stores, machine)


def _is_a_row(nest: Nest, stores: Sequence[Store], machine: Machine) -> Node:
    """Return the test that each window fills a vector, and lies too far from the next for one."""
    if (rows := as_rows(nest)) is None:
        return FALSE
    for read in loads(store.value for store in stores):
        step = linear(read.args[-1], stores[0].axes[-1]) if read.args else None
        if step and rows.column in read.args[-1].axes:
            return (step[0] > 2) & (rows.column.extent >= machine.lanes)
    return FALSE


def _reducing(
    stores: Sequence[Store], reductions: Sequence[Node], machine: Machine
) -> Schedule[Step] | None:
    axes, terms = (
        stores[0].axes,
        [node.args[0] for node in reductions if not node.args[0].is_reduction],
    )
    if any(contiguous(term) is not axes[-1] for term in terms):
        return None
    depth = maximum(
        times(along.extent for along in dict.fromkeys(r.args[1] for r in reductions)), 1
    )
    # A long walk down a column takes several cache lines at each step.
    lanes = machine.lanes * (1 if any(axes[-1] in windowed(term) for term in terms) else 2)
    boxes = tiling(axes, maximum(_TASK // depth, lanes), lanes)

    def loop(emit: CpuEmitter, along: Node, own: Sequence[Node], visit: Callable[[], None]) -> None:
        def step(_: Span) -> None:
            for term in (r.args[0] for r in own if not r.args[0].is_reduction):
                fetch_windows(emit, term)
                for read in (r for r in loads([term]) if r.args[-1:] == axes[-1:]):
                    if along in read.axes:
                        emit.prefetch(read.data, read.args, const(lanes), lanes)
            visit()

        sweep(emit, along, Sweep(), own, step)

    def task(emit: CpuEmitter, number: Node) -> None:
        with boxes.box(number, {}).vectors(emit, lanes):
            scalar.compute(emit, partial(loop, emit), axes, stores)

    return _schedule(boxes, depth, task, axes[-1].extent >= _FEWEST)


def _transposing(stores: Sequence[Store], machine: Machine) -> Schedule[Step] | None:
    axes, lanes = stores[0].axes, machine.lanes
    reads = [read for read in loads(store.value for store in stores) if "float" in read.dtype]
    lying = [read for read in reads if axes[-1] in read.axes and read.args[-1] in axes[:-1]]
    if not lying:
        return None
    down, across, side = lying[0].args[-1], axes[-1], const(_TILE)
    tiles = {r: padded_panel("@tile", r.dtype, side, side) for r in lying if r.args[-1] is down}
    strips = {r.dtype: padded_panel("@strip", r.dtype, const(SIDE), side) for r in tiles}
    sizes = [side if own in (down, across) else const(1) for own in axes]
    boxes = Tiling(
        axes, tuple(sizes), tuple(ceil_div(a.extent, n) for a, n in zip(axes, sizes, strict=True))
    )

    def task(emit: CpuEmitter, number: Node) -> None:
        box = boxes.box(number, {})
        own = {
            a: Box((a,), (s,), (n,)) for a, s, n in zip(axes, box.starts, box.lengths, strict=True)
        }
        emit.bind_all({a: own[a].starts[0] for a in axes if a not in (down, across)})
        for read, tile in tiles.items():
            pack(emit, read, own[down], own[across], tile, strips[read.dtype], lanes, down)
        with own[down].points(emit) as row, own[across].vectors(emit, lanes) as at:
            for read, tile in tiles.items():
                emit.bind(read, emit.read(tile.buffer, tile.at(row, at), lanes))
            emit.store(*stores)

    return _schedule(boxes, const(1), task, (down.extent >= _FEWEST) & (across.extent >= _FEWEST))


def _schedule(boxes: Tiling, depth: Node, task: Body, preferred: Node) -> Schedule[Step]:
    points = times(own.extent for own in boxes.axes)
    return Schedule(
        TRUE, [Step(select(points > 0, boxes.count, 0), points * depth, task)], preferred
    )
