"""Products in which no element is used often enough to repay its packing."""

from tvmops.ir.factors import is_masked
from tvmops.ir.graph import Node, apply, const, select
from tvmops.schedules.cpu.emitter import CpuEmitter
from tvmops.schedules.cpu.product.boxes import Block, fetch_ahead, windowed
from tvmops.schedules.emitter import Variable


def dots(emit: CpuEmitter, block: Block, term: Node, lanes: int) -> None:
    """Each result is a dot product, with vectors along the sum."""
    sums = block.sums
    with block.rows.points(emit) as row, block.columns.points(emit) as column:
        total = Variable(emit, const(0, term.dtype), lanes)
        with block.summed.vectors(emit, lanes):
            assert emit.span
            for box in block.rows, block.columns:
                fetch_ahead(emit, term, box, 1)
            old = total.get()
            total.set(select(emit.span.fresh(), added(term, old), old))
        old = select(block.fresh, 0, emit.read(sums.buffer, sums.at(row, column)))
        emit.write(sums.buffer, sums.at(row, column), old + emit.fold("add", total.get()), 1)


def axpy(emit: CpuEmitter, block: Block, term: Node, lanes: int) -> None:
    """Each term is added to a run of results, with vectors along the columns. All start from 0."""
    sums = block.sums
    with block.vectors(emit, lanes) as at:
        emit.write(sums.buffer, sums.start + at, const(0, term.dtype), lanes)
    # The rows of an image share each vector's masks. One long row is better walked in order.
    image = len(axes := block.columns.axes) > 1 and windowed(term).issuperset(axes[-2:])
    with (
        block.summed.points(emit),
        block.rows.points(emit) as row,
        block.columns.vectors(emit, lanes, image) as column,
    ):
        fetch_ahead(emit, term, block.summed, 2)
        old = emit.read(sums.buffer, sums.at(row, column), lanes)
        emit.write(sums.buffer, sums.at(row, column), added(term, old), lanes)


def added(term: Node, total: Node) -> Node:
    if is_masked(term):
        return select(term.args[0], added(term.args[1], total), total)
    return apply("fma", *term.args, total) if term.op == "mul" else total + term
