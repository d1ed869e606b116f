"""Works out a dear operand once, into working memory, where each tile would repeat it."""

from tvmops.ir.factors import spans
from tvmops.ir.graph import (
    Buffer,
    Node,
    axes_of,
    cast,
    ceil_div,
    const,
    load,
    loads,
    select,
    times,
    walk,
)
from tvmops.ir.indexing import unravelled
from tvmops.ir.operations import OPERATIONS
from tvmops.runtime.dtypes import INDEX, item_size
from tvmops.schedules.cuda.emitter import OWN, WARP, WORD_BYTES, CudaEmitter, on_host, small
from tvmops.schedules.cuda.product.problem import Problem
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.tiles.panels import PanelSource
from tvmops.schedules.cuda.tiles.spans import Run, chunks
from tvmops.schedules.cuda.tiles.units import Unit

_LINES = 8  # In a block. Each has a warp.
_DEAR = OPERATIONS["exp"].cost


def packed(p: Problem, unit: Unit, used: Node) -> tuple[list[PanelSource], list[Launch]]:
    """Return the two sides or their copies, and the launches that make those if `used`."""
    sources, launches = [p.left, p.right], []
    for place, source in enumerate(sources):
        value = source.value
        dear = any(n.axes == value.axes and OPERATIONS[n.op].cost >= _DEAR for n in walk([value]))
        # The copy of a window would be larger than its array.
        if dear and not p.c.limits and any(spans(read, value.axes) for read in loads([value])):
            batch = [along for along in p.c.batch if along in value.axes]
            sources[place], launch = _copy(source, batch, unit, used)
            launches.append(launch)
    return sources, launches


def _copy(
    source: PanelSource, batch: list[Node], unit: Unit, used: Node
) -> tuple[PanelSource, Launch]:
    order, size = 1 if source.along_sum else -1, WORD_BYTES // item_size(unit.dtype)
    lines, along = (source.points, source.terms)[::order]
    shape = (
        *(axis.extent for axis in batch),
        select(used, lines.most, 0),
        ceil_div(along.most, size) * size,
    )
    buffer = Buffer("@packed", unit.dtype, shape, temporary=True, scratch=True)
    counts = times(shape[:-2]), ceil_div(lines.most, _LINES), ceil_div(along.most, WARP * size)

    def task(emit: CudaEmitter, number: Node) -> None:
        point, down, across = (
            cast(n, INDEX) for n in unravelled(small(number), [small(on_host(n)) for n in counts])
        )
        emit.bind_point(batch, point)
        rows, columns = (
            lines.span(down, _LINES),
            along.span(across, WARP * size),
        )
        line, at = OWN // WARP, OWN % WARP * size
        with (
            emit.when((line < rows.count) & (at < columns.count)),
            chunks(emit, source.value, rows, columns, (1, size), lambda _: (line, at)) as (
                _,
                values,
            ),
        ):
            held = unit.packed(emit, values)
            to = emit.pointer(
                buffer, (*batch, rows.start + cast(line, INDEX), columns.start + cast(at, INDEX))
            )
            emit.do("Move::word<16>", to, held.pointer())

    flat = axes_of((lines.most, along.most), batch)
    points, terms = (Run.of([axis]) for axis in flat[::order])
    copy = PanelSource(load(buffer, (*batch, *flat), source.value.dtype), points, terms)
    return copy, Launch(times(counts), const(_LINES * WARP), task)
