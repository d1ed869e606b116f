"""Writes graph nodes and loops as TVM statements, each value once and in its outermost loop."""

import functools
import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import tirx

from tvmops.ir.graph import (
    FALSE,
    TRUE,
    Node,
    Operand,
    apply,
    argument,
    cast,
    const,
    intern,
    rebuilt,
    select,
    walk,
)
from tvmops.ir.hashing import BITS, random_bits
from tvmops.ir.indexing import divided, unravelled
from tvmops.ir.nest import Store
from tvmops.ir.operations import INSIDE, MAX_SHIFTED, NONZERO, STOP, TIED, UNIFORM
from tvmops.runtime.dtypes import INDEX
from tvmops.runtime.signature import INNER
from tvmops.schedules.composite import COMPOSITE
from tvmops.schedules.memory import JUMPED
from tvmops.schedules.tir import flat_buffer, sequence, vector_type

_ARITHMETIC = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "mod": tirx.Mod,
    "lt": tirx.LT,
    "le": tirx.LE,
    "eq": tirx.EQ,
    "select": tirx.Select,
    "shl": tirx.shift_left,
    "shr": tirx.shift_right,
    "isnan": tirx.isnan,
    # One instruction each. When either operand is NaN, they give the second.
    "greater": tirx.Max,
    "lesser": tirx.Min,
}
_LOGIC = {
    "and": (tirx.And, tirx.bitwise_and),
    "or": (tirx.Or, tirx.bitwise_or),
    "not": (tirx.Not, tirx.bitwise_not),
}


@dataclass(frozen=True)
class Value:
    """A TVM expression, its number of lanes, and the depth of the block that defines it."""

    expr: Any
    lanes: int = 1
    depth: int = 0


@dataclass
class Block:
    """The body of a function, loop or condition."""

    conditional: bool = False
    statements: list[Any] = field(default_factory=list)
    values: dict[Node, Value] = field(default_factory=dict)
    facts: dict[Node, Node] = field(default_factory=dict)


def iota(lanes: int, dtype: str = INDEX) -> Node:
    """Return each lane's own number."""
    return intern("iota", dtype, (), lanes) if lanes > 1 else const(0, dtype)


class Emitter(ABC):
    """Builds one function body. A target's subclass adds arguments, memory and math functions.

    TVM's expression classes are used directly and its simplifier never runs, because it rewrites
    floating-point arithmetic as if there were no NaN or infinity.
    """

    def __init__(self) -> None:
        self.blocks = [Block()]
        self.inner = argument(INNER)  # The distance between an interleaved row's elements.

    def assume_flat_rows(self) -> None:
        """Promise that each row's elements are adjacent in memory."""
        self.inner = const(1)

    def body(self) -> Any:
        return sequence(self.blocks[0].statements)

    def add(self, statement: Any) -> None:
        self.blocks[-1].statements.append(statement)

    def __contains__(self, node: object) -> bool:
        return any(node in block.values for block in self.blocks)

    def value(self, node: Node) -> Value:
        for block in reversed(self.blocks):
            if node in block.values:
                return block.values[node]
        if (taken := self.taken(node)) is not None:
            return self.value(taken)
        if node.op != "load":  # Operands first and in a loop, since a formula may be deep.
            for inner in walk(node.args, _Known(self)):
                self.value(inner)
        expansion = self.expand(node)
        value = self.lower(node) if expansion is None else self.value(expansion)
        # An assumption can make a constant of what varies elsewhere.
        assumed = (depth for depth, block in enumerate(self.blocks) if block.facts and node.axes)
        self.blocks[max([value.depth, *assumed])].values[node] = value
        return value

    def expr(self, node: Operand, lanes: int = 1) -> Any:
        """Return a node's expression, with a scalar repeated to fill `lanes`."""
        value = self.value(node if isinstance(node, Node) else const(node))
        return tirx.Broadcast(value.expr, lanes) if value.lanes < lanes else value.expr

    def lanes(self, node: Node) -> int:
        return self.value(node).lanes

    def bind(self, node: Node, meaning: Node) -> None:
        """Make `node` stand for `meaning` until the current block ends."""
        value = self.value(meaning)
        self.blocks[-1].values[node] = Value(value.expr, value.lanes, len(self.blocks) - 1)

    def bind_all(self, meanings: Mapping[Node, Node]) -> None:
        for node, meaning in meanings.items():
            self.bind(node, meaning)

    def bind_point(self, axes: Sequence[Node], number: Node) -> None:
        """Go to the point of some axes that has this number in row-major order."""
        indices = unravelled(number, [axis.extent for axis in axes])
        self.bind_all(dict(zip(axes, indices, strict=True)))

    def assume(self, facts: Mapping[Node, Node]) -> None:
        """Take each of these tests for TRUE or FALSE until the current block ends."""
        self.blocks[-1].facts = dict(facts)
        self.bind_all(facts)

    def decided(self, test: Node) -> Node:
        """Return a test without the parts that are assumed."""
        block = next((block for block in reversed(self.blocks) if block.facts), None)
        if block and test not in block.facts and test.op in ("and", "or", "not"):
            block.facts[test] = rebuilt(test, tuple(map(self.decided, test.args)))
        return block.facts.get(test, test) if block else test

    def taken(self, node: Node) -> Node | None:
        """Return the branch of a choice whose test is assumed."""
        test = self.decided(node.args[0]) if node.op == "select" else node
        return (
            node.args[1 if test is TRUE else 2]
            if node.op == "select" and test.op == "const"
            else None
        )

    def adopt(self, expr: Any, dtype: str, lanes: int = 1) -> Node:
        """Evaluate a TVM expression here and now, and return a node for its value."""
        node = intern("value", dtype, (), object())
        self.blocks[-1].values[node] = self.define(expr, dtype, lanes, len(self.blocks) - 1)
        return node

    def define(self, expr: Any, dtype: str, lanes: int, depth: int, name: str = "v") -> Value:
        """Give an expression a name, in the block at `depth`."""
        if depth:  # What varies in a loop stays under the conditions that guard it.
            depth = max([depth, *(i for i, block in enumerate(self.blocks) if block.conditional)])
        statements, named = self.name(expr, dtype, lanes, name)
        self.blocks[depth].statements += statements
        return Value(named, lanes, depth)

    @abstractmethod
    def name(self, expr: Any, dtype: str, lanes: int, name: str) -> tuple[list[Any], Any]:
        """Return statements that evaluate an expression, and the way to refer to its value."""

    @abstractmethod
    def store(self, *stores: Store) -> None:
        """Write each store's value at the current point. A null argument is not written."""

    def share(self, stores: Sequence[Store]) -> None:
        """Evaluate what several stores need, before each goes under the test that it is wanted.

        So too what one of them may be written over.
        """
        uses = Counter(node for store in stores for node in walk([store.value], self))
        for node, count in uses.items():
            reusable = node.op == "load" and node.data.reusable and len(stores) > 1
            if reusable or (count > 1 and node.axes):
                self.value(node)

    def store_cases(self, cases: Sequence[tuple[Node, Sequence[Store]]]) -> None:
        """Write each list of stores where its condition holds."""
        for condition, stores in cases:
            with self.when(condition):
                self.store(*stores)

    def expand(self, node: Node) -> Node | None:
        """Return `node` in terms of simpler operations, or None if `lower` handles it."""
        if node.op in ("max", "min"):
            a, b = node.args
            plain = apply("greater" if node.op == "max" else "lesser", a, b)
            return select(apply("isnan", a), a, plain) if "float" in node.dtype else plain
        if node.op in COMPOSITE:
            return COMPOSITE[node.op](*node.args)
        if node.op in (MAX_SHIFTED, INSIDE, STOP):
            return node.args[0]
        if node.op in TIED.values():
            return apply(node.op.removeprefix("tied_"), *node.args[:2])
        if node.op == UNIFORM:
            return cast(random_bits(*node.args), node.dtype) * 2.0**-BITS
        if node.op in ("floordiv", "floormod"):
            return divided(node.op, *node.args)
        if node.op == NONZERO:
            return ~node.args[0].equals(0)
        if node.op == "ne":  # TVM's own is false for NaN.
            return ~apply("eq", *node.args)
        return None

    def lower(self, node: Node) -> Value:
        if node.op == "const":
            if "float" not in node.dtype:
                return Value(tirx.IntImm(node.dtype, node.data))
            with np.errstate(over="ignore"):  # TVM refuses a number that rounds to infinity.
                return Value(tirx.FloatImm(node.dtype, float(np.array(node.data, node.dtype))))
        if node.op == "iota":
            first, step = (tirx.IntImm(node.dtype, n) for n in (0, 1))
            return Value(tirx.Ramp(first, step, node.data), node.data)
        values = [self.value(arg) for arg in node.args]
        lanes, depth = max(v.lanes for v in values), max(v.depth for v in values)
        if node.op == "lanes":
            lanes = len(node.data)
            expr = tirx.Shuffle([value.expr for value in values], list(node.data))
        elif node.op == JUMPED:
            expr = self._jumped(node, lanes)
        else:
            expr = self.operation(node, [self.expr(arg, lanes) for arg in node.args], lanes)
        return self.define(expr, node.dtype, lanes, depth, node.op)

    def _jumped(self, node: Node, lanes: int) -> Any:
        at, runs, jumps = self.expr(node.args[0]), node.args[1::2], node.args[2::2]
        terms = [
            tirx.Mul(tirx.Div(at, self.expr(run, lanes)), self.expr(jump, lanes))
            for run, jump in zip(runs, jumps, strict=True)
        ]
        dense = self.expr(functools.reduce(operator.or_, jumps).equals(0))
        return tirx.if_then_else(dense, self.expr(0, lanes), functools.reduce(tirx.Add, terms))

    def operation(self, node: Node, operands: list[Any], lanes: int) -> Any:
        dtype = vector_type(node.dtype, lanes)
        if node.op == "cast":
            return tirx.Cast(dtype, *operands)
        if node.op == "bits":
            return tirx.reinterpret(dtype, *operands)
        if node.op in _LOGIC:
            return _LOGIC[node.op][node.dtype != "bool"](*operands)
        return _ARITHMETIC[node.op](*operands)

    def split(self, node: Node, lanes: int) -> list[Node]:
        """Cut a vector into vectors of at most `lanes` lanes."""
        if self.lanes(node) <= lanes:
            return [node]
        starts = range(0, self.lanes(node), lanes)
        return [intern("lanes", node.dtype, (node,), range(i, i + lanes)) for i in starts]

    def fold(self, op: str, node: Node, lanes: int = 1) -> Node:
        """Combine the halves of a vector with `op` until it has `lanes` lanes."""
        while (half := self.lanes(node) // 2) >= lanes:
            node = apply(op, *self.split(node, half))
        return node

    @contextmanager
    def _block(self, conditional: bool = False) -> Iterator[Block]:
        self.blocks.append(Block(conditional))
        yield self.blocks[-1]
        self.blocks.pop()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Limit how long bindings last."""
        with self._block() as block:
            yield
        self.blocks[-1].statements += block.statements

    @contextmanager
    def loop(self, count: Operand, name: str = "i", unrolled: bool | None = None) -> Iterator[Node]:
        """Repeat the body, and yield the counter. Unless told, the back end may unroll it."""
        extent = self.expr(count)
        counter = tirx.Var(name, dtype := str(extent.ty.dtype))
        with self._block() as block:
            yield self.adopt(counter, dtype)
        kind = tirx.ForKind.UNROLLED if unrolled else tirx.ForKind.SERIAL
        notes = {"disable_unroll": True} if unrolled is False else None
        first, body = tirx.IntImm(dtype, 0), sequence(block.statements)
        self.add(tirx.For(counter, first, extent, kind, body, annotations=notes))

    @contextmanager
    def stride(self, first: Node, end: Node, step: Node) -> Iterator[tuple[Node, Node]]:
        """Repeat the body for first, first + step and so on. Yield the count so far, and the point.

        Unlike a counted loop this needs no division, which is slow on a GPU.
        """
        done = Variable(self, const(0, first.dtype))
        test = tirx.LT(self.expr(first) + done.current() * self.expr(step), self.expr(end))
        with self._block() as block:
            count = done.get()
            yield count, first + count * step
            done.set(count + 1)
        self.add(tirx.While(test, sequence(block.statements)))

    @contextmanager
    def repeat(self, test: Callable[[], Node]) -> Iterator[None]:
        """Repeat the body while a test of some variables holds."""
        going = Variable(self, cast(test(), INDEX))
        with self._block(conditional=True) as block:
            yield
            going.set(cast(test(), INDEX))
        self.add(tirx.While(tirx.LT(self.expr(0), going.current()), sequence(block.statements)))

    @contextmanager
    def when(self, condition: Node) -> Iterator[None]:
        """Run the body only if a scalar condition holds."""
        if condition is TRUE:
            yield
            return
        test = self.expr(condition)
        with self._block(conditional=True) as block:
            yield
        if condition is not FALSE:
            self.add(tirx.IfThenElse(test, sequence(block.statements), None))


@dataclass(frozen=True)
class _Known:
    """The nodes that have a value, and the indices and loads, which a target takes whole."""

    emit: Emitter

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        whole = node.dtype == INDEX or node.op == "load" or not node.args
        return whole or node in self.emit or self.emit.taken(node) is not None


class Variable:
    """A register that a loop updates."""

    def __init__(self, emit: Emitter, initial: Node, lanes: int = 1) -> None:
        self._emit, self._dtype, self._lanes = emit, initial.dtype, lanes
        self._buffer = flat_buffer("running", vector_type(initial.dtype, lanes), 1, 16, "local")
        emit.add(tirx.AllocBuffer(self._buffer))
        self.set(initial)

    def current(self) -> Any:
        return tirx.BufferLoad(self._buffer, [0])

    def get(self) -> Node:
        return self._emit.adopt(self.current(), self._dtype, self._lanes)

    def set(self, value: Node) -> None:
        self._emit.add(tirx.BufferStore(self._buffer, self._emit.expr(value, self._lanes), [0]))
