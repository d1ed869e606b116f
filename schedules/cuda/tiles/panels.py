"""Brings a tile of an operand into shared memory: by asynchronous copies, or by computing it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tvmops.ir.factors import unmasked
from tvmops.ir.graph import (
    FALSE,
    TRUE,
    Buffer,
    Node,
    Operand,
    Stride,
    cast,
    const,
    in_range,
    loads,
    maximum,
    minimum,
    select,
)
from tvmops.ir.indexing import Polynomial, linear, node_of, polynomial
from tvmops.runtime.dtypes import INDEX, item_size
from tvmops.schedules.contraction import contiguous
from tvmops.schedules.cuda.emitter import (
    OWN,
    SMALL,
    WORD_BYTES,
    CudaEmitter,
    Registers,
    on_host,
    primitive,
    small,
)
from tvmops.schedules.cuda.tiles.spans import Run, Span, chunks, streams
from tvmops.schedules.memory import address_of, in_bounds, offset

Place = tuple[Operand, Operand]  # A point, and a term.


@dataclass(frozen=True)
class PanelSource:
    """One side of a product: a value for each of its own `points`, and each of the `terms`."""

    value: Node
    points: Run
    terms: Run

    @property
    def along_sum(self) -> bool:
        """Whether it is the terms that are neighbours in memory."""
        return contiguous(self.value) not in self.points.axes

    @property
    def along(self) -> Run:
        return self.terms if self.along_sum else self.points

    def copyable(self, dtype: str) -> Node:
        """Return the test that its chunks can be copied as they lie, into a panel of this type."""
        (test, read), along = unmasked(self.value), self.along
        if (
            read not in streams(read, along)
            or read.data.dtype != dtype
            or along.axes[-1] in test.axes
        ):
            return FALSE
        buffer, size = read.data, WORD_BYTES // item_size(dtype)
        multiples = [stride.step for stride in buffer.strides[:-1]]
        multiples += buffer.shape[-1:] if len(buffer.shape) > 1 and not buffer.strides else ()
        multiples += _coefficients(read.args[-1] - along.axes[-1])
        multiples += along.lengths[-1:] if len(along.axes) > 1 else ()
        fits = on_host((address_of(buffer) % WORD_BYTES).equals(0))
        for multiple in multiples:
            fits &= (multiple & (size - 1)).equals(0)
        for _, jump in (pair for stride in buffer.strides for pair in stride.jumps):
            fits &= jump.equals(0)
        return fits


def _coefficients(index: Node) -> list[Node]:
    """List what an index multiplies its axes by, and what it adds."""
    groups: dict[tuple[Node, ...], Polynomial] = {}
    for monomial, count in polynomial(index).items():
        moving, fixed = (tuple(a for a in monomial if bool(a.axes) == m) for m in (True, False))
        groups.setdefault(moving, {})[fixed] = count
    return list(map(node_of, groups.values()))


def _distance(buffer: Buffer, indices: tuple[Node, ...], lines: Run) -> Node | None:
    """Return how far apart in memory the lines are, if they are evenly spaced."""
    axis, *others = lines.axes
    found = [linear(index, axis) if axis in index.axes else (const(0), index) for index in indices]
    steps = tuple(pair[0] for pair in found if pair)
    return None if others or len(steps) < len(found) else offset(buffer, steps, const(1))


@dataclass(frozen=True)
class Panel:
    """A tile of a source in shared memory. Its lines run as the source's do, and are swizzled."""

    source: PanelSource
    dtype: str
    points: int
    terms: int
    start: Node = const(0, SMALL)  # noqa: RUF009

    @property
    def bytes(self) -> int:
        return self.points * self.terms * item_size(self.dtype)

    @property
    def chunk(self) -> int:
        return WORD_BYTES // item_size(self.dtype)

    def moved(self, start: Node) -> "Panel":
        return replace(self, start=start)

    def at(self, own: Place, fixed: Place) -> Node:
        """Return an element's place. `fixed` is a constant, with no bit in common with `own`."""
        order = 1 if self.source.along_sum else -1
        a, b = (small(line) * self._line + small(at) for line, at in (own[::order], fixed[::order]))
        return self._swizzled(a * item_size(self.dtype), b * item_size(self.dtype))

    def copy(self, emit: CudaEmitter, points: Span, terms: Span, threads: int) -> None:
        """Start the copies of a source that is `copyable`."""
        (test, read), (lines, along) = unmasked(self.source.value), self._spans(points, terms)
        even = tuple(Stride(stride.step) for stride in read.data.strides)
        buffer = replace(read.data, strides=even, base=read.data.memory)
        first, at = self._chunk_of(small(0), threads)
        apart = None if loads([test, *read.args]) else _distance(buffer, read.args, lines.run)
        with emit.when(self._takes_part(threads)), emit.scope():
            along.enter(emit, at if len(along.run.axes) == 1 else select(at < along.count, at, 0))
            if apart is not None:  # The compiler would multiply out each line's address.
                with emit.scope():
                    lines.enter(emit, first)
                    found = emit.expr(offset(buffer, read.args, emit.inner))
                start = emit.adopt(found, INDEX)
            with emit.unrolled(self._turns(threads)) as turn:
                line = self._chunk_of(turn, threads)[0]
                (lines.enter_nearest if apart is None else lines.enter)(emit, line)
                count, left = (
                    minimum(along.count - at, self.chunk),
                    buffer.shape[-1] - read.args[-1],
                )
                if in_range(read.args[-1], buffer.shape[-1]) is not TRUE and not buffer.scratch:
                    count = minimum(count, small(minimum(left, self.chunk)))
                exists = (line < lines.count) & test & in_bounds(buffer, read.args)
                size = select(exists, maximum(count, 0) * item_size(self.dtype), 0)
                later = cast(turn * (threads * self.chunk // self._line), INDEX)
                place = (
                    offset(buffer, read.args, emit.inner)
                    if apart is None
                    else start + later * apart
                )
                emit.do(
                    "copy_async", self._word(turn, threads), emit.pointer_at(buffer, place), size
                )

    def compute(
        self,
        emit: CudaEmitter,
        points: Span,
        terms: Span,
        threads: int,
        packed: Callable[[Registers], Registers],
    ) -> None:
        """Fill it from any source. `packed` gives a chunk's values as the panel holds them."""
        shape, spans = (self._turns(threads), self.chunk), self._spans(points, terms)
        with (
            emit.when(self._takes_part(threads)),
            chunks(
                emit, self.source.value, *spans, shape, lambda n: self._chunk_of(n, threads)
            ) as (turn, values),
        ):
            held = packed(values)
            emit.do(f"keep<{held.count}>", held.pointer(), self._word(turn, threads))

    @property
    def _line(self) -> int:
        return self.terms if self.source.along_sum else self.points

    def _spans(self, points: Span, terms: Span) -> tuple[Span, Span]:
        """The spans may be of other axes, if the source is a copy."""
        points, terms = (
            replace(points, run=self.source.points),
            replace(terms, run=self.source.terms),
        )
        return (points, terms) if self.source.along_sum else (terms, points)

    def _turns(self, threads: int) -> int:
        return max(self.bytes // (WORD_BYTES * threads), 1)

    def _takes_part(self, threads: int) -> Node:
        words = self.bytes // WORD_BYTES
        return TRUE if words >= threads else words > OWN

    def _chunk_of(self, turn: Node, threads: int) -> tuple[Node, Node]:
        """Neighbouring threads take neighbouring chunks, so that a warp reads whole sectors."""
        each = self._line // self.chunk
        assert threads % each == 0
        return OWN // each + turn * (threads // each), OWN % each * self.chunk

    def _word(self, turn: Node, threads: int) -> Node:
        return self._swizzled(OWN * WORD_BYTES, turn * (threads * WORD_BYTES))

    def _swizzled(self, own: Node, fixed: Node) -> Node:
        name = f"swizzled<{self._line * item_size(self.dtype)}>"
        return self.start + primitive(name, SMALL, own, fixed)
