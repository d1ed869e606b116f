"""CUDA's side of emitting: parameters, memory, and the primitives of codegen/device.h."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from tvm import tirx

from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    Operand,
    apply,
    cast,
    const,
    intern,
    maximum,
    minimum,
    select,
    walk,
)
from tvmops.ir.nest import Store
from tvmops.ir.operations import MATH, MAX_SHIFTED
from tvmops.runtime.dtypes import HALVES, INDEX
from tvmops.schedules.composite import COMPOSITE
from tvmops.schedules.emitter import Emitter, Value, Variable
from tvmops.schedules.memory import address_of, in_bounds, offset
from tvmops.schedules.rounding import toward_16_bits
from tvmops.schedules.tir import flat_buffer, pointer_type

THREAD, THREADS, BLOCK = (intern("position", INDEX, (), n) for n in ("thread", "threads", "block"))
WARP = 32
WORD_BYTES = 16  # The widest access.
SMALL = "int32"  # Counting within a tile in 32 bits saves both registers and instructions.
OWN = cast(THREAD, SMALL)
LANE, OWN_WARP = OWN & (WARP - 1), OWN // WARP
_FUNCTIONS = {*MATH, "fma"} - COMPOSITE.keys()
_STORAGE = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}
# What a read out of range gives. Other types give 0.
_MISSING = {INDEX: -1, "float32": math.nan, "float64": math.nan, **dict.fromkeys(HALVES, 0x7FFF)}


def on_host(node: Node) -> Node:
    """Mark a function of the sizes as worked out once, before the launch."""
    return node if node.op == "const" else intern("host", node.dtype, (), node)


def small(value: Operand) -> Node:
    return cast(value, SMALL) if isinstance(value, Node) else const(value, SMALL)


def storage(buffer: Buffer) -> str:
    return _STORAGE.get(buffer.dtype, buffer.dtype)


def widened(stored: Node, buffer: Buffer, dtype: str) -> Node:
    if buffer.dtype in HALVES:
        stored = primitive(f"from_{buffer.dtype}", "float32", stored)
    return cast(stored, dtype)


def narrowed(value: Node, buffer: Buffer) -> Node:
    if buffer.dtype in HALVES:
        return primitive(f"to_{buffer.dtype}", "uint16", toward_16_bits(value))
    return cast(value, storage(buffer))


def primitive(name: str, dtype: str, *args: Node) -> Node:
    """Call a function of device.h whose result depends only on its arguments."""
    return intern("primitive", dtype, args, name)


class CudaEmitter(Emitter):
    """Builds one CUDA kernel. Every value is a scalar of one thread."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: dict[Node, Any] = {}
        self.flushes = False  # Whether a softmax's weight may be 0 where it would be subnormal.
        self._views: dict[Buffer, Any] = {}
        self._steps: dict[Node, tuple[Any, Node, Node]] = {}

    def enter(self, axis: Node, start: Node, step: Node) -> None:
        """Put an axis `step` after `start`, until the current block ends."""
        self.bind(axis, start + cast(step, INDEX))
        self._steps[axis] = (self.value(axis), start, step)

    def call(self, name: str, *args: Any, dtype: str = "void") -> Any:
        """Return a call of a function of device.h, on nodes or TVM expressions."""
        operands = [self.expr(arg) if isinstance(arg, Node) else arg for arg in args]
        return tirx.call_extern(dtype, f"tvmops::{name}", *operands)

    def do(self, name: str, *args: Any) -> None:
        self.add(tirx.Evaluate(self.call(name, *args)))

    def ask(self, name: str, dtype: str, *args: Any) -> Node:
        """Call a function of device.h here and now, and return its value."""
        return self.adopt(self.call(name, *args, dtype=dtype), dtype)

    def unrolled(self, count: int) -> AbstractContextManager[Node]:
        """A loop whose counter may index registers."""
        return self.loop(small(count), unrolled=True)

    def rolled(self, count: Operand) -> AbstractContextManager[Node]:
        return self.loop(count if isinstance(count, Node) else small(count), unrolled=False)

    def forget(self, *indices: Node) -> None:
        """Have the addresses that follow from these indices worked out again, from here on.

        A compiler would move them out of the loop, and spill the registers that then hold them.
        """
        same = {index: self.ask("opaque", INDEX, index) for index in indices}
        derived = {THREAD, *indices}
        for node in walk(node for block in self.blocks for node in block.values):
            derived |= set() if derived.isdisjoint(node.args) or "float" in node.dtype else {node}
        for block in self.blocks:
            kept = (
                (n, value) for n, value in block.values.items() if n not in derived or n in indices
            )
            block.values = dict(kept)
        self.bind_all(same | {THREAD: self.ask("thread_again", INDEX)})

    def hoist(self, roots: Iterable[Node], bound: Iterable[Node]) -> None:
        """Work out now what varies along no other axes, since no value leaves a condition later."""
        axes, waiting = set(bound), set[Node]()
        for node in walk(roots, self):
            if node.is_reduction or not waiting.isdisjoint(node.args) or node.op == "axis":
                waiting.add(node)
            elif node.axes and node.axes <= axes:
                self.value(node)

    def name(self, expr: Any, dtype: str, lanes: int, name: str) -> tuple[list[Any], Any]:
        variable = tirx.Var(f"{name}_", dtype)
        return [tirx.Bind(variable, expr)], variable

    def expand(self, node: Node) -> Node | None:
        if node.op == "rounded":
            narrow = Buffer("rounded", node.data, ())
            return widened(narrowed(node.args[0], narrow), narrow, node.dtype)
        if self.flushes and node.op == "exp" and node.args[0].op == MAX_SHIFTED:
            return primitive("normal_exp", node.dtype, *node.args)
        if node.op in _FUNCTIONS or (node.op in ("max", "min") and "float" in node.dtype):
            return primitive(node.op, node.dtype, *node.args)
        if node.op == "load":
            buffer, indices = node.data, node.args
            place = (offset(buffer, indices, self.inner), in_bounds(buffer, indices))
            return widened(intern("read", storage(buffer), place, buffer), buffer, node.dtype)
        if node.op == "eq":
            for axis, other in (node.args, node.args[::-1]):
                value, start, step = self._steps.get(axis, (None, axis, axis))
                current = axis in self and self.value(axis) is value
                if current and step.dtype == "int32" and axis not in other.axes:
                    # One 64-bit subtraction for the stretch, then a 32-bit test for each element.
                    distance = minimum(maximum(maximum(other, -1) - start, -1), 1 << 30)
                    return cast(distance, "int32").equals(step)
        return super().expand(node)

    def lower(self, node: Node) -> Value:
        if node.op == "position":
            return self.define(self.call(node.data, dtype=INDEX), INDEX, 1, 0, node.data)
        if node.op in ("argument", "host"):
            name = node.data.lstrip("@#") if node.op == "argument" else "planned"
            passed = "float64" if "float" in node.dtype else INDEX
            variable = self.parameters[node] = tirx.Var(f"{name}_given", passed)
            return self.define(variable.astype(node.dtype), node.dtype, 1, 0, name)
        if node.op == "read":
            place, inside = node.args
            read = tirx.BufferLoad(self.view(node.data), [self.expr(place)])
            if inside is not TRUE:  # So that no data can make a kernel read out of bounds.
                missing = const(_MISSING.get(node.data.dtype, 0), node.dtype)
                read = tirx.if_then_else(self.expr(inside), read, self.expr(missing))
            depth = max(self.value(arg).depth for arg in node.args)
            return self.define(read, node.dtype, 1, depth, node.data.name.lstrip("@"))
        return super().lower(node)

    def operation(self, node: Node, operands: list[Any], lanes: int) -> Any:
        if node.op == "primitive":
            return self.call(node.data, *operands, dtype=node.dtype)
        return super().operation(node, operands, lanes)

    def store(self, *stores: Store) -> None:
        self.share(stores)
        for store in stores:
            with self.when(self.is_given(store.buffer)):
                place = self.expr(offset(store.buffer, store.axes, self.inner))
                value = self.expr(narrowed(store.value, store.buffer))
                self.add(tirx.BufferStore(self.view(store.buffer), value, [place]))

    def is_given(self, buffer: Buffer) -> Node:
        """Return the test that the caller wants this result."""
        if buffer.temporary:
            return TRUE
        return on_host(apply("ne", address_of(buffer), 0))

    def pointer(self, buffer: Buffer, indices: tuple[Node, ...]) -> Any:
        return self.pointer_at(buffer, offset(buffer, indices, self.inner))

    def pointer_at(self, buffer: Buffer, place: Node) -> Any:
        return tirx.address_of(tirx.BufferLoad(self.view(buffer), [self.expr(place)]))

    def view(self, buffer: Buffer, address: Node | None = None) -> Any:
        """The first use of a buffer may give it an `address`, which the host works out."""
        buffer = buffer.memory
        if buffer not in self._views:
            name, dtype = buffer.name.lstrip("@"), storage(buffer)
            pointer = tirx.Var(f"{name}_data", pointer_type(dtype))
            self.parameters[address_of(buffer) if address is None else address] = pointer
            self._views[buffer] = flat_buffer(f"{name}_array", dtype)
            self.blocks[0].statements.append(tirx.DeclBuffer(self._views[buffer], data=pointer))
        return self._views[buffer]


class Registers:
    """A thread's array. Once loops are unrolled, each index must be a constant."""

    def __init__(
        self,
        emit: CudaEmitter,
        dtype: str,
        count: int,
        initial: Operand | None = None,
        name: str = "held",
    ) -> None:
        self._emit, self.dtype, self.count = emit, dtype, count
        self._buffer = flat_buffer(name, dtype, count, WORD_BYTES, "local")
        emit.add(tirx.AllocBuffer(self._buffer))
        if initial is not None:
            self.fill(initial)

    def __getitem__(self, index: Operand) -> Node:
        return self._emit.adopt(self._element(index), self.dtype)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        value = cast(value, self.dtype) if isinstance(value, Node) else const(value, self.dtype)
        place = self._emit.expr(small(index))
        self._emit.add(tirx.BufferStore(self._buffer, self._emit.expr(value), [place]))

    def pointer(self, index: Operand = 0) -> Any:
        return tirx.address_of(self._element(index))

    def fill(self, value: Operand) -> None:
        with self._emit.unrolled(self.count) as index:
            self[index] = value

    def pick(self, index: Node, first: Operand = 0, count: int | None = None) -> Node:
        """Read at `first + index`, where only `first` is a constant, by a test of each place."""
        found = Variable(self._emit, self[first])
        with self._emit.unrolled(count or self.count) as place:
            found.set(select(place.equals(index), self[place + first], found.get()))
        return found.get()

    def put(self, index: Node, value: Node) -> None:
        """Write at an index that is no constant."""
        self._emit.value(value)
        with self._emit.unrolled(self.count) as place:
            self[place] = select(place.equals(index), value, self[place])

    def _element(self, index: Operand) -> Any:
        return tirx.BufferLoad(self._buffer, [self._emit.expr(small(index))])
