"""The CPU's side of emitting: arguments, vector loads and stores, and LLVM's intrinsics."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import tirx

from tvmops.ir.axes import either
from tvmops.ir.graph import (
    FALSE,
    TRUE,
    Buffer,
    Node,
    apply,
    argument,
    cast,
    const,
    in_range,
    intern,
    loads,
    maximum,
    minimum,
    select,
    substitute,
    walk,
)
from tvmops.ir.nest import Store
from tvmops.ir.operations import CARRY, SCAN
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.cpu import libm, masked
from tvmops.schedules.cpu.math import FUNCTIONS
from tvmops.schedules.cpu.ramps import Ramps
from tvmops.schedules.cpu.span import Span
from tvmops.schedules.cpu.storage import narrowed, storage, widened
from tvmops.schedules.cpu.subnormals import LOWERED_PRODUCT, lowered_product
from tvmops.schedules.emitter import Emitter, Value, Variable, iota
from tvmops.schedules.memory import address_of, in_bounds, offset, spaced_offset, step_of
from tvmops.schedules.tir import flat_buffer, pointer_type, vector_type

CACHE_LINE = 64
PLANNED = "planned"
SECOND_LEVEL = 2  # LLVM's number for that cache, in a prefetch.
THREAD = argument("@thread")  # In a step: which thread this is.
THREADS = argument("@threads")  # In a plan: the most threads that a step may have.
PHASE = argument("@phase")  # In a plan: the step's own `phase`.

_INTRINSICS = {
    "fma": "llvm.fmuladd",
    "abs": "llvm.fabs",
    "fence": "llvm.arithmetic.fence",
    "round": "llvm.nearbyint",  # The launcher sets the mode in which ties go to the even number.
    **{name: f"llvm.{name}" for name in ("copysign", "sqrt", "floor", "ceil", "trunc")},
}
# TVM tells LLVM that unsigned arithmetic never wraps. In twice the bits that is true, and LLVM
# narrows it again.
_WIDER = {"uint32": "uint64", "uint64": "uint128"}
# Written out at each use, a chain of these would grow exponentially.
_COMPOUND_TESTS = ("and", "or", "select")

# A function of integers, emitted once for a whole kernel. Equal ones are the same code.
Routine = Callable[..., None]


def planned(node: Node) -> Node:
    """Return an integer that a call works out once, before its steps. It must not be negative."""
    return node if node.op == "const" else intern(PLANNED, INDEX, (node,))


@dataclass(frozen=True)
class _Location:
    """An element's offset, or a first offset, a stride and each lane's number.

    It is right only where it `holds`, and for the lanes in range where it is `regular`. No lane
    is in range where they are `outside`.
    """

    place: tuple[Node, ...]
    holds: Node = TRUE
    outside: Node = FALSE
    regular: Node = TRUE


class CpuEmitter(Emitter):
    """Builds one step of a CPU kernel."""

    def __init__(
        self,
        given: dict[Node, Any],
        word: Callable[[Node], Any],
        symbol_of: Callable[[Routine, int], str],
    ) -> None:
        super().__init__()
        self.blocks[0].values.update({node: Value(expr) for node, expr in given.items()})
        self._word, self._symbol_of = word, symbol_of
        self._views: dict[Buffer, Any] = {}
        self._adjacent_rows = False
        self._spans: dict[int, tuple[object, Span]] = {}

    def assume_adjacent_rows(self) -> None:
        """Promise that the rows of one vector are adjacent in interleaved memory."""
        self._adjacent_rows = True

    def enter(self, span: Span) -> None:
        """Put an axis at some points until the current block ends."""
        self.bind(span.axis, span.start + span.lane)
        if span.lanes > 1:
            self._spans[len(self.blocks) - 1] = (self.blocks[-1], span)

    @property
    def span(self) -> Span | None:
        for depth, block in enumerate(self.blocks):
            if depth in self._spans and self._spans[depth][0] is block:
                return self._spans[depth][1]
        return None

    def name(self, expr: Any, dtype: str, lanes: int, name: str) -> tuple[list[Any], Any]:
        if dtype == "bool":  # TVM gives a vector of these less room than it writes.
            if name not in _COMPOUND_TESTS:
                return [], expr
            statements, byte = self.name(
                tirx.Cast(vector_type("uint8", lanes), expr), "uint8", lanes, name
            )
            return statements, tirx.NE(byte, self.expr(const(0, "uint8"), lanes))
        # A one-element buffer becomes a register. TVM would analyse a `Bind`, which is slow, and
        # raises on a comparison of vectors.
        register = flat_buffer(name, vector_type(dtype, lanes), 1, CACHE_LINE)
        statements = [tirx.AllocBuffer(register), tirx.BufferStore(register, expr, [0])]
        return statements, tirx.BufferLoad(register, [0])

    def expand(self, node: Node) -> Node | None:
        if node.op in FUNCTIONS:
            return FUNCTIONS[node.op](*node.args)
        if node.op == LOWERED_PRODUCT:
            return lowered_product(self, node)
        if node.op == "any" and self.lanes(node.args[0]) == 1:
            return node.args[0]
        if node.op == "rsqrt":
            return 1 / apply("sqrt", *node.args)
        if node.op == "rounded":
            narrow = Buffer("rounded", node.data, ())
            return widened(narrowed(node.args[0], narrow), narrow, node.dtype)
        if node.op == "load":
            return widened(self._read(node.data, node.args), node.data, node.dtype)
        span = self.span
        if node.op == "eq" and span and span.axis in node.args:
            other = node.args[node.args[0] is span.axis]
            if self.lanes(other) == 1:  # 32-bit lanes line up with float32 ones.
                lane = minimum(maximum(maximum(other, -1) - span.start, -1), span.lanes)
                return iota(span.lanes, "int32").equals(cast(lane, "int32"))
        return super().expand(node)

    def lower(self, node: Node) -> Value:
        if node.op == libm.CALL:
            return libm.lower(self, node)
        if node.op in ("argument", "address"):
            word = self._word(node)
            name = node.data if node.op == "argument" else node.data.name
            if "float" in node.dtype:
                word = tirx.reinterpret("float64", word).astype(node.dtype)
            return self.define(word, node.dtype, 1, 0, name.lstrip("@#"))
        if node.op == PLANNED:
            return self.define(self._word(node), INDEX, 1, 0, PLANNED)
        if node.op == "any":
            mask = self.value(node.args[0])
            found = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", mask.expr)
            return Value(found, 1, mask.depth)
        if node.op == "read":
            place, lanes = self._place(*node.args)
            depth = max(self.value(arg).depth for arg in node.args)
            read = tirx.BufferLoad(self._view(node.data), [place])
            return self.define(read, node.dtype, lanes, depth, node.data.name.lstrip("@"))
        return super().lower(node)

    def operation(self, node: Node, operands: list[Any], lanes: int) -> Any:
        dtype = vector_type(node.dtype, lanes)
        if node.op in _INTRINSICS:
            return tirx.call_llvm_pure_intrin(dtype, _INTRINSICS[node.op], *operands)
        if node.op in ("add", "mul") and node.dtype in _WIDER:
            wide = [tirx.Cast(vector_type(_WIDER[node.dtype], lanes), x) for x in operands]
            return tirx.Cast(dtype, super().operation(node, wide, lanes))
        result = super().operation(node, operands, lanes)
        if node.op == "mul" and "float" in dtype:
            # Left alone, LLVM fuses a product into a sum in one pass and not in another. Then
            # x * s - max(x * s) is not 0 at the maximum.
            return tirx.call_llvm_pure_intrin(dtype, _INTRINSICS["fence"], result)
        return result

    def store(self, *stores: Store) -> None:
        self.share(stores)
        for store in stores:
            with self.when(self.is_given(store.buffer)):
                self._write(store.buffer, store.axes, store.value, self.span)

    def is_given(self, buffer: Buffer) -> Node:
        """Return the test that the caller wants this result."""
        return TRUE if buffer.temporary else apply("ne", address_of(buffer), 0)

    def hoist(self, roots: Iterable[Node], along: Node) -> None:
        """Read now what a loop along an axis would read again at each turn."""
        for read in loads(roots):
            if along not in read.axes and all(axis in self for axis in read.axes):
                self.value(read)

    def save(self, place: Node, value: Node) -> None:
        """Write all the lanes of `value` where the load `place` will find them."""
        self._write(place.data, place.args, value, None)

    def call(self, routine: Routine, *words: Node) -> None:
        symbol = self._symbol_of(routine, len(words))
        self.add(tirx.Evaluate(tirx.call_extern("int32", symbol, *map(self.expr, words))))

    def read(self, scratch: Buffer, start: Node, lanes: int = 1) -> Node:
        """Read neighbouring elements here and now, from an offset."""
        place, _ = self._place(start, *((const(1), iota(lanes)) if lanes > 1 else ()))
        return self.adopt(tirx.BufferLoad(self._view(scratch), [place]), scratch.dtype, lanes)

    def write(self, scratch: Buffer, start: Node, value: Node, lanes: int) -> None:
        """Write neighbouring elements from an offset, as far as the current span has points."""
        self._put(
            scratch, (start, const(1), iota(lanes))[: 3 if lanes > 1 else 1], value, self.span
        )

    def fill(self, scratch: Buffer, start: Node, value: Node, lanes: int) -> None:
        """Write a whole vector from an offset."""
        self._put(scratch, (start, const(1), iota(lanes)), value, None)

    def _write(
        self, buffer: Buffer, indices: tuple[Node, ...], value: Node, span: Span | None
    ) -> None:
        self._put(buffer, self._locate(buffer, indices, trusted=True).place, value, span)

    def _put(self, buffer: Buffer, at: tuple[Node, ...], value: Node, span: Span | None) -> None:
        view, value = self._view(buffer), narrowed(value, buffer)
        if span and span.count is not None:
            masked.write(self, view, at[0], at[1], value, span.fresh(), span.count, span.lanes)
            return
        place, lanes = self._place(*at)
        new = self.expr(value, lanes)
        if span and span.stale is not None:
            # When a result overwrites an input, the stale lanes were computed from results.
            kept = tirx.Select(self.expr(span.fresh()), new, tirx.BufferLoad(view, [place]))
            new = tirx.if_then_else(self.expr(span.stale > 0), kept, new)
        self.add(tirx.BufferStore(view, new, [place]))

    def prefetch(
        self,
        buffer: Buffer,
        at: tuple[Node, ...],
        ahead: Node,
        count: int,
        locality: int = SECOND_LEVEL,
    ) -> None:
        """Ask for `count` elements, `ahead` of the one `at`, to be brought into the cache."""
        if not all(axis in self for index in at for axis in index.axes):
            return  # It is read in a deeper loop.
        span = self.span
        first = tuple(substitute(index, {span.axis: span.start}) if span else index for index in at)
        start = offset(buffer, first, self.inner) + ahead * step_of(buffer)  # Any address will do.
        view = self._view(buffer)
        for line in range(0, count, CACHE_LINE * 8 // view.ty.dtype.dtype.bits):
            place = tirx.address_of(tirx.BufferLoad(view, [self.expr(start + line)]))
            self.add(
                tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", place, 0, locality, 1))
            )

    def _read(self, buffer: Buffer, indices: tuple[Node, ...]) -> Node:
        stored, span = storage(buffer), self.span
        if self.decided(in_bounds(buffer, indices)) is FALSE:  # Its branch is not taken.
            return const(0, stored)
        found = self._locate(buffer, indices)
        whole = intern("read", stored, found.place, buffer)
        if span and span.count is not None and any(span.axis in i.axes for i in indices):
            return self._read_counted(buffer, indices, found, span)
        if found.holds is TRUE or span is None:
            return whole
        for node in found.place[:2]:  # Before the branch, so that they can leave the loop.
            self.value(node)
        result = Variable(self, const(0, stored), span.lanes)
        with self.when(found.holds):
            result.set(whole)
        with self.when(~found.holds & ~found.outside):
            result.set(self._lane_by_lane(buffer, indices, span))
        return result.get()

    def _read_counted(
        self, buffer: Buffer, indices: tuple[Node, ...], found: _Location, span: Span
    ) -> Node:
        """A short row or a padded one has an edge in most vectors, so those take a mask."""
        stored, lanes = storage(buffer), span.lanes
        result, (start, *ramp) = Variable(self, const(0, stored), lanes), found.place
        mask, left = span.fresh(), TRUE
        for index, size in zip(indices, buffer.shape, strict=True):
            if span.axis in index.axes:
                mask &= in_range(index, size)
            else:
                left &= in_range(index, size)

        def case(test: Node, value: Callable[[], Node]) -> None:
            nonlocal left
            if (runs := left & test) is not FALSE:
                with self.when(runs):
                    result.set(value())
            left &= ~test

        assert span.count is not None
        if ramp:  # A matrix of one column is dense down that too.
            whole = intern("read", stored, (start, const(1), span.lane), buffer)
            case(ramp[0].equals(1) & found.holds & span.count.equals(lanes), lambda: whole)
        if ramp and not any(span.axis in index.axes for index in indices[:-1]):
            for slope in 1, 2:
                some = partial(masked.read, self, self._view(buffer), start, slope, mask, lanes)
                case(ramp[0].equals(slope) & found.regular, some)
            if ramp[0].op != "const" or ramp[0].data not in (1, 2):
                spaced = partial(intern, "read", stored, found.place, buffer)
                case(found.holds & span.count.equals(lanes), spaced)
        elif not ramp and found.regular is not FALSE:
            case(found.holds, lambda: intern("read", stored, found.place, buffer))
        case(TRUE, lambda: self._lane_by_lane(buffer, indices, span))
        return result.get()

    def _lane_by_lane(self, buffer: Buffer, indices: tuple[Node, ...], span: Span) -> Node:
        """Gather in a loop, which compiles far sooner than a load for each lane."""
        stored = storage(buffer)
        if any(node.is_reduction or node.op in (CARRY, SCAN) for node in walk(indices)):
            places = select(span.fresh(), self._clamped(buffer, indices), 0)  # It is only a vector.
            return intern("read", stored, (places,), buffer)
        values = flat_buffer("lanes", stored, span.lanes, CACHE_LINE)
        self.add(tirx.AllocBuffer(values))
        with self.loop(span.lanes, "lane") as lane:
            point = span.start + (lane if span.count is None else minimum(lane, span.count - 1))
            at = self._clamped(buffer, tuple(substitute(i, {span.axis: point}) for i in indices))
            self.add(
                tirx.BufferStore(
                    values, self.expr(intern("read", stored, (at,), buffer)), [self.expr(lane)]
                )
            )
        every = tirx.Ramp(self.expr(0), self.expr(1), span.lanes)
        return self.adopt(tirx.BufferLoad(values, [every]), stored, span.lanes)

    def _clamped(self, buffer: Buffer, indices: tuple[Node, ...]) -> Node:
        """An index out of range gives offset 0, so no data can make a kernel read out of bounds."""
        span, place = self.span, offset(buffer, indices, self.inner)
        if span and self._adjacent_rows and buffer.interleaved and indices[0] is span.axis:
            first = offset(buffer, (span.start, indices[1]), self.inner)  # One division for all.
            place = first + span.lane * step_of(buffer)
        return select(in_bounds(buffer, indices), place, 0)

    def _locate(
        self, buffer: Buffer, indices: tuple[Node, ...], trusted: bool = False
    ) -> _Location:
        span = self.span
        if span and indices and indices[-1] is span.lane:
            return _Location(
                (offset(buffer, (*indices[:-1], const(0)), self.inner), const(1), span.lane)
            )
        if span is None or not any(span.axis in index.axes for index in indices):
            return _Location((self._clamped(buffer, indices),))
        ramps = Ramps(span.axis, span.start, span.lanes)
        each = [ramp for index in indices if (ramp := ramps.of(index))]
        whole = ramps.of(spaced_offset(buffer, indices, self.inner))
        if whole is None or len(each) < len(indices):
            return _Location((self._clamped(buffer, indices),), regular=FALSE)
        start = whole.first * step_of(buffer)
        slope = whole.slope if whole.slope is const(1) else whole.slope * step_of(buffer)
        place = (start,) if slope is const(0) else (start, slope, span.lane)
        if trusted or (
            self._adjacent_rows
            and buffer.interleaved
            and in_bounds(buffer, indices) is TRUE
            and indices[0] is span.axis
        ):
            return _Location(place)
        holds, outside = whole.holds, []
        for index, ramp, size in zip(indices, each, buffer.shape, strict=True):
            if self.decided(in_range(index, size)) is not TRUE and not buffer.scratch:
                first, last = ramp.first, ramps.last(ramp)
                holds &= in_range(first, size) & in_range(last, size)
                outside.append(
                    ramp.holds & (((first < 0) & (last < 0)) | ((first >= size) & (last >= size)))
                )
        return _Location(place, holds, either(outside), whole.holds)

    def _place(self, start: Node, *ramp: Node) -> tuple[Any, int]:
        if not ramp:
            return self.expr(start), self.lanes(start)
        stride, lanes = ramp[0], self.lanes(ramp[1])
        return tirx.Ramp(self.expr(start), self.expr(stride), lanes), lanes

    def _view(self, buffer: Buffer) -> Any:
        if buffer not in self._views:
            name, dtype = buffer.name.lstrip("@"), storage(buffer)
            pointer = tirx.Var(f"{name}_data", pointer_type(dtype))
            address = tirx.reinterpret(pointer.ty, self.expr(address_of(buffer)))
            view = self._views[buffer] = flat_buffer(name, dtype)
            self.blocks[0].statements += [
                tirx.Bind(pointer, address),
                tirx.DeclBuffer(view, data=pointer),
            ]
        return self._views[buffer]
