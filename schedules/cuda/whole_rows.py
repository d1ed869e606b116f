"""What the rules share that give each row to one team, from its first read to its last write."""

from tvmops.ir.graph import Node, argument, ceil_div, const, minimum, select
from tvmops.runtime.cuda.launches import SHARED_LIMIT
from tvmops.schedules.cuda.emitter import CudaEmitter, on_host
from tvmops.schedules.cuda.fold import Fold
from tvmops.schedules.cuda.row_tile import AccessPlan, RowTile, shared_bytes
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.thread_group import ThreadGroup
from tvmops.schedules.online import groups
from tvmops.schedules.rows import Rows


def launch(rows: Rows, access: AccessPlan, team: ThreadGroup, resident: int = 1) -> Launch:
    """Return a kernel in which each team takes a row, `resident` on the chip if it fits."""
    (needed, live), *_ = cases = rows.cases()
    passes = groups(live.nodes)
    size = shared_bytes(access, team)
    keeps = resident and len(passes) + bool(rows.element_stores) > 1
    fits = size <= argument(SHARED_LIMIT)

    def task(emit: CudaEmitter, number: Node) -> None:
        if access.adjacent:
            emit.assume_flat_rows()
        row = number * on_host(team.per_block) + team.number
        # Threads past the last row do nothing, but must still come to each barrier.
        present = row < rows.row.extent
        emit.bind(rows.row, minimum(row, rows.row.extent - 1))
        bounds = (const(0), rows.column.extent)
        stretch = RowTile(emit, access, bounds, team, on_host(fits) if keeps else None)
        for group in passes:
            fold = Fold(emit, group, many=not access.adjacent)
            stretch.reduce(fold, present & needed)
            emit.bind_all(fold.finish(team))
        with emit.when(present & team.lane.equals(0)):
            emit.store_cases([(condition, case.row_stores) for condition, case in cases])
        if rows.element_stores:
            if live.gathers:  # They must be read before any thread writes a result over an input.
                for node in Rows(rows.row, rows.column, tuple(live.element_stores)).gathers:
                    emit.value(node)
                emit.do("barrier")
            for condition, case in cases:
                with emit.when(present & condition):
                    stretch.store(case.element_stores, reduced=case is live)

    tasks = ceil_div(rows.row.extent, team.per_block)
    return Launch(tasks, team.threads, task, select(fits, size, 0) if keeps else const(0))
