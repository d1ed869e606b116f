"""Any nest in plain loops: the core of each target's fallback."""

from collections.abc import Callable, Sequence
from functools import partial

from tvmops.ir.graph import Node, walk
from tvmops.ir.nest import Store
from tvmops.schedules.emitter import Emitter
from tvmops.schedules.rows import reduction_groups

# Walks an axis, emits the callable at each point, and binds the reductions to their values.
Loop = Callable[[Node, Sequence[Node], Callable[[], None]], None]


def compute(
    emit: Emitter,
    loop: Loop,
    loops: tuple[Node, ...],
    stores: Sequence[Store],
    terms: Sequence[Node] = (),
) -> None:
    """Inside `loops`, emit the stores, and the reductions that they and `terms` need."""
    nodes = walk([*terms, *(store.value for store in stores)], emit)
    for group in reduction_groups(nodes):
        if ready := [node for node in group if node.axes == set(loops)]:
            along, bodies = ready[0].args[1], [node.args[0] for node in ready]
            loop(along, ready, partial(compute, emit, loop, (*loops, along), (), bodies))
    emit.store(*(store for store in stores if store.axes == loops))
    for node in nodes:  # Read now: the stores in deeper loops may overwrite this input.
        if node.op == "load" and node.data.reusable and node.axes <= set(loops):
            emit.value(node)
    deeper = [store for store in stores if store.axes != loops]
    for along in dict.fromkeys(store.axes[len(loops)] for store in deeper):
        inside = [store for store in deeper if store.axes[len(loops)] is along]
        loop(along, (), partial(compute, emit, loop, (*loops, along), inside))
