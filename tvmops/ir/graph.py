"""Hash-consed expressions over named axes: equal expressions are one object.

So what two stages share is computed once, and the axes that a node varies along say in which loop
it belongs.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tvmops.ir.operations import COMPARISONS, INSIDE, LARGEST, MAX_SHIFTED, MONOIDS, NONZERO, SCAN
from tvmops.runtime import formulas
from tvmops.runtime.dtypes import BOOL, INDEX


class Node:
    """One value for each point of `axes`. Build nodes with `make`, and compare them with `is`."""

    op: str
    dtype: str
    args: tuple[Node, ...]
    data: Any  # A constant's value, an argument's name, a load's buffer or an axis's number.
    axes: frozenset[Node]

    def __reduce__(self) -> tuple[Any, ...]:
        return intern, (self.op, self.dtype, self.args, self.data)

    def __bool__(self) -> bool:
        raise TypeError("A node has no truth value until the kernel runs.")

    @property
    def is_reduction(self) -> bool:
        return self.op in MONOIDS

    @functools.cached_property
    def order(self) -> int:
        """A key for sorting nodes, which is the same in every process."""
        data = self.data.name if isinstance(self.data, Buffer) else self.data
        return zlib.crc32(repr((self.op, data, [arg.order for arg in self.args])).encode())

    @property
    def extent(self) -> Node:
        """The size of an axis."""
        return self.args[0]

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("div", other, self)

    def __floordiv__(self, other: Operand) -> Node:
        """Divide integers, rounding toward zero."""
        return apply("div", self, other)

    def __rfloordiv__(self, other: Operand) -> Node:
        return apply("div", other, self)

    def __mod__(self, other: Operand) -> Node:
        return apply("mod", self, other)

    def __neg__(self) -> Node:
        return self * -1

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return apply("or", self, other)

    def __invert__(self) -> Node:
        return apply("not", self)

    def __lshift__(self, other: Operand) -> Node:
        return apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Node:
        return apply("shr", self, other)

    def equals(self, other: Operand) -> Node:
        return apply("eq", self, other)


Operand = Node | float


@dataclass(frozen=True)
class Stride:
    """Element i of an axis lies `i * step` on, plus `i // run * jump` for each of `jumps`."""

    step: Node
    jumps: tuple[tuple[Node, Node], ...] = ()


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array in memory: a kernel's argument, or a temporary.

    An interleaved buffer is (rows, classes) to the graph, and (rows / inner, classes, inner)
    in memory. That is how a class axis that is not last needs no transposed copy.
    """

    name: str
    dtype: str
    shape: tuple[Node, ...]
    temporary: bool = False
    interleaved: bool = False
    reusable: bool = False  # The caller may have a result written over it.
    scratch: bool = False  # A rule's own temporary, which is never indexed out of range.
    strides: tuple[Stride, ...] = ()  # One for each axis, unless it is dense.
    step: Node | None = None  # 0 where it holds one number many times over, and otherwise 1.
    label: str = ""  # What the declaration calls it. It never goes into generated code.
    base: Buffer | None = None  # The same memory, if this is a view of it with another shape.

    @property
    def memory(self) -> Buffer:
        return self.base or self


_nodes: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def intern(op: str, dtype: str, args: tuple[Node, ...] = (), data: Any = None) -> Node:
    """Return the one node with these fields, as it is."""
    key = (op, dtype, args, repr(data) if op == "const" else data)  # repr tells -0.0 from 0.0.
    with _lock:
        node = _nodes.get(key)
        if node is None:
            node = _nodes[key] = Node()
            node.op, node.dtype, node.args, node.data = op, dtype, args, data
            node.axes = frozenset([node] if op == "axis" else []).union(*(a.axes for a in args))
            if node.is_reduction or op == LARGEST:
                node.axes -= {args[1]}
            elif op == SCAN and data[1] == "final":
                node.axes -= {args[0]}
        return node


def make(op: str, dtype: str, args: tuple[Node, ...] = (), data: Any = None) -> Node:
    """Return the node with these fields, or a simpler one of the same value."""
    simpler = _simplified(op, dtype, args)
    return intern(op, dtype, args, data) if simpler is None else simpler


def const(value: float, dtype: str = INDEX) -> Node:
    kind = bool if dtype == BOOL else float if "float" in dtype else int
    return intern("const", dtype, (), kind(value))


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def argument(name: str, dtype: str = INDEX) -> Node:
    """Return a size or scalar that the kernel is given at run time."""
    return intern("argument", dtype, (), name)


def axis(extent: Node, taken: Container[Node] = ()) -> Node:
    """Return the first axis of this size that is not in `taken`."""
    number = 0
    while (node := intern("axis", INDEX, (extent,), number)) in taken:
        number += 1
    return node


def axes_of(shape: Iterable[Node], taken: Iterable[Node] = ()) -> tuple[Node, ...]:
    """Return one distinct axis for each size."""
    axes: list[Node] = []
    for extent in shape:
        axes.append(axis(extent, [*axes, *taken]))
    return tuple(axes)


def apply(op: str, *operands: Operand) -> Node:
    """Apply an operation to operands of one type, to which plain numbers are converted."""
    dtype = next((x.dtype for x in operands if isinstance(x, Node)), INDEX)
    args = tuple(x if isinstance(x, Node) else const(x, dtype) for x in operands)
    return make(op, BOOL if op in (*COMPARISONS, "isnan", NONZERO) else dtype, args)


def select(condition: Node, then: Operand, otherwise: Operand) -> Node:
    dtype = next((x.dtype for x in (then, otherwise) if isinstance(x, Node)), INDEX)
    a, b = (x if isinstance(x, Node) else const(x, dtype) for x in (then, otherwise))
    return make("select", dtype, (condition, a, b))


def cast(value: Node, dtype: str) -> Node:
    return make("cast", dtype, (value,))


def bits_as(value: Node, dtype: str) -> Node:
    """Read a value's bits as another type of the same width."""
    return make("bits", dtype, (value,))


def minimum(a: Operand, b: Operand) -> Node:
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Node:
    return apply("max", a, b)


def ceil_div(a: Node, b: Operand) -> Node:
    return (a + (b - 1)) // b


def times(counts: Iterable[Node]) -> Node:
    return math.prod(counts, start=const(1))


def is_natural(node: Node) -> bool:
    """Tell whether an integer is sure not to be negative."""
    if node.op in ("const", "argument"):
        return node.data >= 0 if node.op == "const" else node.data.startswith("#")
    if node.op in ("add", "mul", "div", "mod", "floordiv", "floormod", "min"):
        return all(map(is_natural, node.args))
    return node.op == "axis" or (node.op == "max" and any(map(is_natural, node.args)))


def in_range(index: Node, size: Node) -> Node:
    """Return the test that an index is valid. One that a loop provides needs none."""
    if index.op == INSIDE or (index.op == "axis" and index.extent is size):
        return TRUE
    return (index >= 0) & (index < size)


def reduce(op: str, body: Node, along: Node) -> Node:
    return make(op, body.dtype, (body, along))


def identity(reduction: Node) -> Node:
    """Return a reduction's value over no elements."""
    value, limit = MONOIDS[reduction.op].identity, 2**63 - 1
    return const(
        value if "float" in reduction.dtype else min(max(value, -limit), limit), reduction.dtype
    )


def load(buffer: Buffer, indices: Iterable[Node], dtype: str | None = None) -> Node:
    """Read an element, and convert it to `dtype`."""
    return make("load", dtype or buffer.dtype, tuple(indices), buffer)


def walk(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """List each node once, after its arguments. Nodes in `known` are not entered or listed."""
    seen: dict[Node, None] = {}
    path: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while path:
        parent, children = path[-1]
        for node in children:
            if node not in seen and node not in known:
                path.append((node, iter(node.args)))
                break
        else:
            path.pop()
            if parent is not None:
                seen[parent] = None
    return list(seen)


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """Return `root` with some nodes replaced, simplified again."""
    return rewriter(done=dict(replacements))(root)


# From a node and its rewritten operands to what takes its place, or None for the same operation.
Rewrite = Callable[[Node, tuple[Node, ...]], Node | None]


def rewriter(
    rule: Rewrite | None = None, done: dict[Node, Node] | None = None
) -> Callable[[Node], Node]:
    """Return a function that rebuilds expressions from their leaves up, each node once."""
    done = {} if done is None else done

    def rewritten(root: Node) -> Node:
        for node in walk([root], done):
            args = tuple([done[arg] for arg in node.args])
            found = rule(node, args) if rule else None
            done[node] = rebuilt(node, args) if found is None else found
        return done[root]

    return rewritten


def rebuilt(node: Node, args: tuple[Node, ...]) -> Node:
    return node if args == node.args else make(node.op, node.dtype, args, node.data)


def loads(roots: Iterable[Node]) -> list[Node]:
    return [node for node in walk(roots) if node.op == "load"]


_FOLDS: dict[str, Callable[..., Any]] = {
    **{op: formulas.OPERATIONS[op] for op in ("add", "sub", "mul", "min", "max", *COMPARISONS)},
    "cast": lambda value: value,
    "floordiv": lambda a, b: b and a // b,
    "floormod": lambda a, b: b and a % b,
}


def _is(node: Node, value: float) -> bool:
    return node.op == "const" and node.data == value


def _implies(a: Node, b: Node) -> bool:
    return a is b or (a.op == "and" and any(_implies(arg, b) for arg in a.args))


def _simplified(op: str, dtype: str, args: tuple[Node, ...]) -> Node | None:
    """Apply the rewrites that hold for every value, infinities and NaN included."""
    if op in _FOLDS and all(arg.op == "const" and arg.dtype == INDEX for arg in args):
        return const(_FOLDS[op](*(arg.data for arg in args)), dtype)
    match op, args:
        case "select", (condition, a, b) if condition.op == "const" or a is b:
            return b if condition is FALSE else a
        case "select", (test, a, b) if test.op == NONZERO and test.args[0] is a and _is(b, 0):
            return a
        case "select", (test, a, b) if a.op == "sum" and _is(b, 0):
            return a if test is (a.args[1].extent > 0) else None
        case "not", (a,) if a.op == "const" and dtype == BOOL:
            return const(not a.data, BOOL)
        case (("and" | "or"), (a, b)) if dtype == BOOL and "const" in (a.op, b.op):
            fixed, other = (a, b) if a.op == "const" else (b, a)
            return other if fixed.data == (op == "and") else fixed
        case (("and" | "or"), (a, b)) if dtype == BOOL and (_implies(a, b) or _implies(b, a)):
            return a if _implies(a, b) == (op == "and") else b
        case "or", (a, b) if dtype == BOOL and b.op == "not" and b.args[0] is a:
            return TRUE
        case "abs", (a,) if a.op == "mul" and _is(a.args[1], -1):
            return apply("abs", a.args[0])
        case "max_shifted", (a,) if a.op == MAX_SHIFTED:
            return a
        case "not", (a,) if a.op == "not":
            return a.args[0]
        case "and", (a, b) if b.op == "not" and dtype == BOOL and _implies(a, b.args[0]):
            return FALSE
        case "cast", (a,) if a.dtype == dtype:
            return a
        case "cast", (a,) if a.op == "const" and (dtype == "float64" or a.dtype == BOOL):
            return const(a.data, dtype)
        case "mul", (a, b) if dtype == INDEX and (_is(a, 0) or _is(b, 0)):
            return const(0)
        case (("mul" | "div" | "floordiv"), (a, b)) if _is(b, 1):
            return a
        case "mul", (a, b) if _is(a, 1):
            return b
        case (("mod" | "floormod"), (_, b)) if _is(b, 1) and dtype == INDEX:
            return const(0)
        case (("add" | "sub"), (a, b)) if _is(b, 0) and dtype == INDEX:
            return a
        case "add", (a, b) if _is(a, 0) and dtype == INDEX:
            return b
        case "sub", (a, b) if a.op == "exp" and _is(b, 1):  # The same value, with all its digits.
            return apply("expm1", *a.args)
        case "sum", (body, along) if along not in body.axes:
            return select(along.extent > 0, body * cast(along.extent, dtype), 0)
    return None
