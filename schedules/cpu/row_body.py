"""What the row rules share: all the passes over one row, or over one vector of rows."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial

from tvmops.ir.graph import Buffer, Node, cast, ceil_div, const, load, minimum
from tvmops.schedules.cpu.emitter import CACHE_LINE, THREAD, THREADS, CpuEmitter
from tvmops.schedules.cpu.math import FUNCTIONS
from tvmops.schedules.cpu.scratch import shares
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.cpu.sweep import Sweep, sweep
from tvmops.schedules.rows import Pass, Rows, passes, switches


@dataclass(frozen=True)
class RowBody:
    """How to work through a row.

    The results of `saved` operations wait in the thread's scratch memory for later passes.
    `fetch_next` is emitted in the pass with the most arithmetic, where memory is idle.
    """

    sweep: Sweep
    saved: Container[str] = ()
    fetch_next: Callable[[CpuEmitter, Span], None] = lambda emit, span: None

    def emit(self, emit: CpuEmitter, rows: Rows) -> None:
        cases = rows.cases()
        if emit.lanes(guard := cases[0][0]) > 1:  # A vector of rows is skipped only as a whole.
            needed = emit.fold("or", cast(guard, "int32")) > 0
            cases = [(needed, rows), (~needed, cases[1][1])]
        for condition, case in cases:
            with emit.when(condition):
                for setting, known in switches(case.nodes, case.column):
                    with emit.when(setting):
                        self._passes(emit, case.replacing(known))

    def _passes(self, emit: CpuEmitter, rows: Rows) -> None:
        plan = passes(rows, self.saved)
        scratch = {node: _scratch(emit, rows, node) for each in plan for node in each.saves}
        busiest = max((p for p in plan if p.reductions), key=_arithmetic, default=None)

        def visit(current: Pass, span: Span) -> None:
            if current is busiest:
                self.fetch_next(emit, span)
            for node in current.reuses:
                emit.bind(node, scratch[node])
            for node in current.saves:
                emit.save(scratch[node], node)

        for current in plan:
            if current.reductions:
                sweep(emit, rows.column, self.sweep, current.reductions, partial(visit, current))
        # A row's own values go first: its elements' stores may overwrite an input.
        emit.store(*rows.row_stores)
        if rows.element_stores:
            for node in rows.row_values:
                emit.value(node)
            sweep(
                emit, rows.column, self.sweep, (), partial(visit, plan[-1]), stores=plan[-1].stores
            )


def _arithmetic(current: Pass) -> int:
    return sum(node.op in FUNCTIONS for node in current.computes)


def _scratch(emit: CpuEmitter, rows: Rows, node: Node) -> Node:
    """Return a load of the place where this thread keeps `node` for the current row or rows."""
    threads, columns, span = minimum(THREADS, rows.row.extent), rows.column.extent, emit.span
    if span is None:
        padded = ceil_div(columns, CACHE_LINE) * CACHE_LINE
        buffer = shares("scratch", node.dtype, threads, padded)
        return load(buffer, (THREAD, rows.column))
    shape = (threads, columns + CACHE_LINE, const(span.lanes))
    buffer = Buffer("scratch", node.dtype, shape, temporary=True, scratch=True)
    return load(buffer, (THREAD, rows.column, span.lane))
