"""CUDA's side of emitting: parameters, memory, and the primitives of codegen/device.h."""

import math
from typing import Any

from tvm import tirx

from tvmops.ir.graph import TRUE, Buffer, Node, apply, cast, const, intern, maximum, minimum
from tvmops.ir.nest import Store
from tvmops.ir.operations import MATH
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.composite import COMPOSITE
from tvmops.schedules.emitter import Emitter, Value
from tvmops.schedules.memory import address_of, in_bounds, offset
from tvmops.schedules.rounding import toward_16_bits
from tvmops.schedules.tir import flat_buffer, pointer_type

THREAD, THREADS, BLOCK = (intern("position", INDEX, (), n) for n in ("thread", "threads", "block"))
_FUNCTIONS = set(MATH) - COMPOSITE.keys()
_STORAGE = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}
_HALVES = ("float16", "bfloat16")
# What a read out of range gives. Other types give 0.
_MISSING = {INDEX: -1, "float32": math.nan, "float64": math.nan, **dict.fromkeys(_HALVES, 0x7FFF)}


def on_host(node: Node) -> Node:
    """Mark a function of the sizes as worked out once, before the launch."""
    return node if node.op == "const" else intern("host", node.dtype, (), node)


def storage(buffer: Buffer) -> str:
    return _STORAGE.get(buffer.dtype, buffer.dtype)


def widened(stored: Node, buffer: Buffer, dtype: str) -> Node:
    if buffer.dtype in _HALVES:
        stored = primitive(f"from_{buffer.dtype}", "float32", stored)
    return cast(stored, dtype)


def narrowed(value: Node, buffer: Buffer) -> Node:
    if buffer.dtype in _HALVES:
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

    def name(self, expr: Any, dtype: str, lanes: int, name: str) -> tuple[list[Any], Any]:
        variable = tirx.Var(f"{name}_", dtype)
        return [tirx.Bind(variable, expr)], variable

    def expand(self, node: Node) -> Node | None:
        if node.op == "rounded":
            narrow = Buffer("rounded", node.data, ())
            return widened(narrowed(node.args[0], narrow), narrow, node.dtype)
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
        place = self.expr(offset(buffer, indices, self.inner))
        return tirx.address_of(tirx.BufferLoad(self.view(buffer), [place]))

    def view(self, buffer: Buffer) -> Any:
        buffer = buffer.memory
        if buffer not in self._views:
            name, dtype = buffer.name.lstrip("@"), storage(buffer)
            pointer = tirx.Var(f"{name}_data", pointer_type(dtype))
            self.parameters[address_of(buffer)] = pointer
            self._views[buffer] = flat_buffer(f"{name}_array", dtype)
            self.blocks[0].statements.append(tirx.DeclBuffer(self._views[buffer], data=pointer))
        return self._views[buffer]
