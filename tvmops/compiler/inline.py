"""Reads TE stages into the expression graph."""

from collections.abc import Mapping
from typing import Any

from tvm import ir, tirx

from tvmops.compiler import graph
from tvmops.compiler.graph import BOOL, GAP, Buffer, Node
from tvmops.errors import UnsupportedError
from tvmops.runtime.dtypes import INDEX

_BINARY = {
    name: name.lower()
    for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "LT", "LE", "EQ", "NE", "And", "Or")
}
_MIRRORED = {"GT": "lt", "GE": "le"}
_CALLS = {name: name for name in ("exp", "log", "log1p", "tanh", "sigmoid", "isnan")}
_CALLS["fabs"] = "abs"
_REDUCERS = {"Add": "sum", "Max": "amax", "Min": "amin"}


class Inliner:
    """Gives any element of a TE tensor as one expression of the inputs.

    Every float becomes the compute type and every integer 64 bits wide, whatever TE chose.
    """

    def __init__(self, compute_type: str) -> None:
        self._compute_type = compute_type
        self.variables: dict[Any, Node] = {}
        self.buffers: dict[Any, Buffer] = {}
        self._elements: dict[tuple[Any, tuple[Node, ...]], Node] = {}

    def dtype(self, expr: Any) -> str:
        name = str(expr.ty.dtype)
        return self._compute_type if "float" in name else BOOL if name == BOOL else INDEX

    def element(self, tensor: Any, indices: tuple[Node, ...]) -> Node:
        op = tensor.op
        if op in self.buffers:
            buffer = self.buffers[op]
            return graph.load(
                buffer, indices, INDEX if buffer.dtype == INDEX else self._compute_type
            )
        if (op, indices) not in self._elements:
            bound = {axis.var: index for axis, index in zip(op.axis, indices, strict=True)}
            value = self.expression(op.body[0], bound)
            self._elements[op, indices] = graph.apply(GAP, value) if op.tag == GAP else value
        return self._elements[op, indices]

    def expression(self, expr: Any, bound: Mapping[Any, Node]) -> Node:
        def read(*parts: Any) -> list[Node]:
            return [self.expression(part, bound) for part in parts]

        kind = type(expr).__name__
        if kind == "Var":
            return bound[expr] if expr in bound else self.variables[expr]
        if kind in ("FloatImm", "IntImm"):
            return graph.const(expr.value, self.dtype(expr))
        if kind in _BINARY:
            return graph.apply(_BINARY[kind], *read(expr.a, expr.b))
        if kind in _MIRRORED:
            return graph.apply(_MIRRORED[kind], *read(expr.b, expr.a))
        if kind == "Not":
            return ~read(expr.a)[0]
        if kind == "Cast":
            return graph.cast(read(expr.value)[0], self.dtype(expr))
        if isinstance(expr, tirx.Reduce):
            return self._reduction(expr, bound)
        if isinstance(expr, ir.Call):
            kind = expr.op.name.rpartition(".")[2]
            if kind == "tensor_load":
                tensor, *indices = expr.args
                return self.element(tensor, tuple(read(*indices)))
            if kind == "if_then_else":
                return graph.select(*read(*expr.args))
            if kind in _CALLS:
                return graph.apply(_CALLS[kind], *read(*expr.args))
        raise UnsupportedError(f"A declaration uses {kind}, which tvmops cannot compile.")

    def _reduction(self, expr: Any, bound: Mapping[Any, Node]) -> Node:
        (reduced,), (source,) = expr.axis, expr.source
        taken = {axis for node in bound.values() for axis in node.axes}
        along = graph.axis(self.expression(reduced.dom.extent, bound), taken)
        index = self.expression(reduced.dom.min, bound) + along
        body = self.expression(source, {**bound, reduced.var: index})
        return graph.reduce(_REDUCERS[type(expr.combiner.result[0]).__name__], body, along)
