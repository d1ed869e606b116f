"""What the rules share that give each row to one team, from its first read to its last write."""

from tvmops.compiler.graph import Node, argument, ceil_div, const, minimum, select
from tvmops.runtime.cuda.launches import SHARED_LIMIT
from tvmops.schedules.cuda.emitter import THREAD, CudaEmitter, on_host
from tvmops.schedules.cuda.fold import Fold
from tvmops.schedules.cuda.schedule import Launch
from tvmops.schedules.cuda.stretch import Stretch, Traffic, shared_bytes
from tvmops.schedules.online import groups
from tvmops.schedules.rows import Rows


def launch(rows: Rows, traffic: Traffic, team: Node, threads: Node) -> Launch:
    """Return a kernel in which each `team` neighbouring threads of a block take a row."""
    (needed, live), *_ = cases = rows.cases()
    passes = groups(live.nodes)
    size = shared_bytes(traffic, team, threads)
    keeps = len(passes) + bool(rows.element_stores) > 1
    fits = size <= argument(SHARED_LIMIT)
    per_block = threads // team

    def task(emit: CudaEmitter, number: Node) -> None:
        if traffic.adjacent:
            emit.assume_flat_rows()
        members = on_host(team)
        row = number * on_host(per_block) + THREAD // members
        # Threads past the last row do nothing, but must still come to each barrier.
        present = row < rows.row.extent
        emit.bind(rows.row, minimum(row, rows.row.extent - 1))
        bounds = (const(0), rows.column.extent)
        stretch = Stretch(emit, traffic, bounds, members, on_host(fits) if keeps else None)
        for group in passes:
            fold = Fold(emit, group, many=not traffic.adjacent)
            stretch.reduce(fold, present & needed)
            for reduction, value in fold.finish(members).items():
                emit.bind(reduction, value)
        with emit.when(present & (THREAD & (members - 1)).equals(0)):
            for condition, case in cases:
                with emit.when(condition):
                    emit.store(*case.row_stores)
        if rows.element_stores:
            if live.gathers:  # They must be read before any thread writes a result over an input.
                for node in Rows(rows.row, rows.column, tuple(live.element_stores)).gathers:
                    emit.value(node)
                emit.do("barrier")
            for condition, case in cases:
                with emit.when(present & condition):
                    stretch.store(case.element_stores)

    tasks = ceil_div(rows.row.extent, per_block)
    return Launch(tasks, threads, task, select(fits, size, 0) if keeps else const(0))
