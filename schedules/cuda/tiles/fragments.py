"""A warp's tile in its lanes' registers, laid out as the tensor cores have their sums.

Each four lanes share every eighth row, and each of them has two neighbours of every eight columns.
A lane numbers its own rows, and its own columns, which are its slots.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from tvmops.ir.graph import Node, Operand, apply, cast, const, select
from tvmops.schedules.cuda.emitter import LANE, CudaEmitter, Registers
from tvmops.schedules.cuda.tiles.spans import Run
from tvmops.schedules.emitter import Variable

QUAD = 4  # The lanes that share a row.
SIDE = 16  # A tile's rows and columns are multiples of this.


def row_of(row: Node) -> Node:
    return LANE // QUAD + row * 8


def column_of(slot: Node) -> Node:
    return LANE % QUAD * 2 + slot % 2 + slot // 2 * 8


class Fragments:
    """A tile of sums. If they are `compensated`, `settle` keeps their error from growing."""

    def __init__(
        self,
        emit: CudaEmitter,
        dtype: str,
        shape: tuple[int, int],
        initial: Operand | None = 0,
        compensated: bool = False,
    ) -> None:
        self._emit, self.rows, self.slots = emit, shape[0] // 8, shape[1] // QUAD
        self._initial = initial
        self.values = Registers(emit, dtype, self.rows * self.slots, initial, "tile")
        self._settled = Registers(emit, dtype, self.values.count, 0) if compensated else None

    def index(self, row: Node, slot: Node) -> Node:
        return row * self.slots + slot

    def __getitem__(self, at: tuple[Node, Node]) -> Node:
        index = self.index(*at)
        return self.values[index] + self._settled[index] if self._settled else self.values[index]

    def __setitem__(self, at: tuple[Node, Node], value: Node) -> None:
        (self._settled or self.values)[self.index(*at)] = value
        if self._settled:
            self.values[self.index(*at)] = 0

    @contextmanager
    def elements(self) -> Iterator[tuple[Node, Node]]:
        with self._emit.unrolled(self.slots) as slot, self._emit.unrolled(self.rows) as row:
            yield row, slot

    def reset(self) -> None:
        assert self._initial is not None
        self.values.fill(self._initial)
        if self._settled:
            self._settled.fill(0)

    def any_not_finite(self) -> Node:
        return any_not_finite(self._emit, self._settled or self.values)

    def scale(self, row: Node, factor: Node) -> None:
        self._emit.value(factor)
        for own in filter(None, (self.values, self._settled)):
            with self._emit.unrolled(self.slots) as slot:
                own[self.index(row, slot)] *= factor

    def settle(self) -> None:
        """Move the latest terms into the totals, and keep what that rounds off: Kahan's sum."""
        if self._settled:
            with self._emit.unrolled(self.values.count) as index:
                old, recent = self._settled[index], self.values[index]
                self._settled[index] = total = old + recent
                self.values[index] = select(is_finite(total), recent - (total - old), 0)

    def close(self) -> None:
        """Take no more terms, so that `values` are the sums."""
        if self._settled:
            with self.elements() as at:
                self.values[self.index(*at)] = self[at]
        self._settled = None

    def from_quad(self, row: Node, column: Node, constant: bool = False) -> Node:
        """Give all the lanes of a row one of its columns. Every lane of the warp must come here."""
        slot = column // 8 * 2 + column % 2
        own = self[row, slot] if constant else self.values.pick(slot, row * self.slots, self.slots)
        return self._emit.ask("from_lane", own.dtype, own, LANE - LANE % QUAD + column % 8 // 2)


def is_finite(value: Node) -> Node:
    return apply("abs", value) <= float(np.finfo(value.dtype).max)


def any_not_finite(emit: CudaEmitter, values: Registers) -> Node:
    spoilt = Variable(emit, const(0, values.dtype))
    with emit.unrolled(values.count) as index:
        spoilt.set(apply("fma", values[index], 0, spoilt.get()))
    return apply("isnan", spoilt.get())


def mend(
    emit: CudaEmitter,
    sums: Registers,
    enter: Callable[[Node], None],
    term: Node,
    terms: tuple[Run, Node, Node],
) -> None:
    """Add up again, term by term, each sum that is not finite. `enter` goes to one by its index.

    A masked 0 may have met an infinity, or an operand may have overflowed its 16 bits. `terms` has
    the run, where to start, and how many to take.
    """
    run, start, count = terms
    with (
        emit.when(any_not_finite(emit, sums)),
        emit.rolled(sums.count) as index,
        emit.when(~is_finite(sums.pick(index))),
    ):
        enter(index)
        total = Variable(emit, const(0, "float64"))
        with emit.rolled(count) as place:
            run.enter(emit, run.indices(start + place))
            total.set(total.get() + cast(term, "float64"))
        sums.put(index, cast(total.get(), sums.dtype))
