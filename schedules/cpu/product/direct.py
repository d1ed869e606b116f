"""Products in which no element is used often enough to repay its packing.

They are bound by memory, which serves several rows at once sooner than one after another. So the
loop over the large operand's rows is unrolled and jammed. That keeps the order of each sum.
"""

from collections.abc import Callable

from tvmops.ir.factors import is_masked
from tvmops.ir.graph import Node, apply, const, select
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.product.boxes import Block, Box, fetch_ahead, windowed
from tvmops.schedules.emitter import Variable

JAM = 4  # Rows that are read side by side. Eight are no faster.


def dots(emit: CpuEmitter, block: Block, term: Node, lanes: int) -> None:
    """Each result is a dot product, with vectors along the sum."""
    sums, jam = block.sums, 1 if _is_window(block.summed, term) else JAM
    tall = _last_side(block.rows) > _last_side(block.columns)

    def add(_: Node) -> None:
        assert emit.span
        for row, column, total in zip(rows, columns, totals, strict=True):
            with emit.scope():
                emit.bind_all({**row.indices, **column.indices})
                for box in block.rows, block.columns:
                    fetch_ahead(emit, term, box, jam)
                old = total.get()
                total.set(select(emit.span.fresh(), added(term, old), old))

    with (
        block.rows.groups(emit, select(tall, const(jam), 1), jam) as rows,
        block.columns.groups(emit, select(tall, const(1), jam), jam) as columns,
    ):
        totals = [Variable(emit, const(0, term.dtype), lanes) for _ in range(jam)]
        _each_vector(emit, block.summed, term, lanes, add)
        # All are read before any is written, since a repeated point has the same place.
        places = [sums.at(r.place, c.place) for r, c in zip(rows, columns, strict=True)]
        olds = [select(block.fresh, 0, emit.read(sums.buffer, at)) for at in places]
        for at, old, total in zip(places, olds, totals, strict=True):
            emit.write(sums.buffer, at, old + emit.fold("add", total.get()), 1)


def axpy(emit: CpuEmitter, block: Block, term: Node, lanes: int) -> None:
    """Each term is added to a run of results, with vectors along the columns. All start from 0."""
    sums, jam = block.sums, 1 if _is_window(block.columns, term) else JAM
    with block.vectors(emit, lanes) as at:
        emit.write(sums.buffer, sums.start + at, const(0, term.dtype), lanes)

    def add(column: Node) -> None:
        total = Variable(emit, emit.read(sums.buffer, sums.at(row, column), lanes), lanes)
        for point in points:
            with emit.scope():
                emit.bind_all(point.indices)
                fetch_ahead(emit, term, block.summed, max(jam, 2))
                old = total.get()
                total.set(select(point.real, added(term, old), old))
        emit.write(sums.buffer, sums.at(row, column), total.get(), lanes)

    # The rows of an image share each vector's masks. One long row is better walked in order.
    image = len(axes := block.columns.axes) > 1 and windowed(term).issuperset(axes[-2:])
    with block.summed.groups(emit, jam, jam) as points, block.rows.points(emit) as row:
        _each_vector(emit, block.columns, term, lanes, add, image)


def _is_window(box: Box, term: Node) -> bool:
    """Such vectors mostly have an edge, and come from the cache: one short loop serves best."""
    return box.axes[-1] in windowed(term)


def _each_vector(
    emit: CpuEmitter,
    box: Box,
    term: Node,
    lanes: int,
    body: Callable[[Node], None],
    outermost: bool = False,
) -> None:
    if _is_window(box, term):
        with box.vectors(emit, lanes, outermost) as place:
            body(place)
    else:
        box.peeled(emit, lanes, body)


def _last_side(box: Box) -> Node:
    return box.lengths[-1] if box.axes else const(1)


def added(term: Node, total: Node) -> Node:
    if is_masked(term):
        return select(term.args[0], added(term.args[1], total), total)
    return apply("fma", *term.args, total) if term.op == "mul" else total + term
