"""Reads TE into a function, with a stage for each `te.compute`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import ir, te, tirx

from tvmops.errors import InvalidArgumentError, UnsupportedError
from tvmops.frontend import arithmetic, topi_mends  # noqa: F401
from tvmops.frontend.mistakes import INSTEAD_OF_SCAN
from tvmops.frontend.recording import (
    RETYPED,
    STORED_AS,
    HandWritten,
    Largest,
    Recording,
    Recurrence,
    Special,
    check_stages,
    marked,
)
from tvmops.frontend.reducers import Bindings, Reduction
from tvmops.frontend.tensors import is_expression, kind_of
from tvmops.ir import graph
from tvmops.ir.cutting import Holder
from tvmops.ir.function import CustomGradient, Function, Stage, new_stage
from tvmops.ir.graph import Buffer, Node
from tvmops.ir.indexing import canonical
from tvmops.ir.operations import INSIDE, LARGEST, MAX_SHIFTED, SCATTER, UNIFORM
from tvmops.ir.program import formula
from tvmops.ir.scans import Scan, carries
from tvmops.runtime.call_spec import Requirement, StageSize
from tvmops.runtime.dtypes import BOOL, FLOATS, INDEX
from tvmops.runtime.extents import negative_size
from tvmops.runtime.formulas import OPERATIONS, evaluate

# What to write in the place of an extern stage with such a name.
_INSTEAD = {
    "state": "The step of te.recurrence may use the old state only in its own expression.",
    "searchsorted": "Count the smaller elements with te.sum.",
    **dict.fromkeys(("sort", "topk"), "Write te.topk, which sorts when k is the whole axis."),
    **dict.fromkeys(("scatter", "index_put"), "Write te.scatter."),
}
_ANYTHING_ELSE = "Write an extern stage with te.compute, and give each array a parameter."


class Reader:
    """Each float is at least of the compute type and each integer has 64 bits, whatever TE chose.

    `scalars` are TE's variables by their arguments' names. Without `rounds`, a cast to a narrower
    float is left out.
    """

    def __init__(
        self, real: str, scalars: Mapping[str, Any], recording: Recording, rounds: bool
    ) -> None:
        self._real, self._recording, self._rounds = real, recording, rounds
        self._variables = {v: graph.argument(slot, self.dtype(v)) for slot, v in scalars.items()}
        # By `_key`, since tensors without axes cannot be compared.
        self._buffers: dict[tuple[Any, int], Buffer] = {}
        self._stages: list[Stage] = []
        self._hold = Holder()
        self._states: dict[tuple[Any, int], Node] = {}  # Each recurrence's, inside its step.
        self._extents: dict[Node, str] = {}  # The sizes that may be negative, with their stages.
        self._shapes: dict[Any, tuple[Node, ...]] = {}
        for variable, size in recording.sizes:
            self._variables[variable] = _at_least_0(self._size(size))

    def define(self, tensor: Any, buffer: Buffer) -> None:
        self._buffers[_key(tensor)] = buffer

    def function(self, results: Sequence[Stage]) -> Function:
        """Return the function of these results. Each is a read of an `element`."""
        for upstream in (u for call in self._recording.hand_written for u in call.upstreams):
            zeros = graph.const(0, self._real)
            self._add(upstream, new_stage(graph.axes_of(self.shape(upstream)), zeros, "upstream"))
        customs = tuple(map(self._custom, self._recording.hand_written))
        return Function((), customs).with_stages([*self._stages, *self._hold.stages, *results])

    def _custom(self, call: HandWritten) -> CustomGradient:
        for source, gradient in zip(call.inputs, call.gradients, strict=False):
            if not isinstance(gradient, str) and self.shape(gradient) != self.shape(source):
                name = gradient.op.name.removeprefix("d_")
                raise UnsupportedError(
                    f"the gradient of {name} has shape {list(gradient.shape)}, but must have the "
                    f"shape of {name}: make it with te.compute({name}.shape, ...)."
                )
        inputs, outputs, upstreams = (
            tuple(map(self._buffer, each)) for each in (call.inputs, call.outputs, call.upstreams)
        )
        gradients = tuple(g if isinstance(g, str) else self._buffer(g) for g in call.gradients)
        return CustomGradient(inputs, outputs, upstreams, gradients)

    def extents(self) -> tuple[StageSize, ...]:
        return tuple(StageSize(stage, formula(size)) for size, stage in self._extents.items())

    def requirements(self) -> tuple[tuple[Node, Requirement], ...]:
        """Return those that depend on the call, with their tests. Raise one that none can meet."""
        tests = []
        for condition, message in self._recording.requirements:
            if not is_expression(condition) and not hasattr(condition, "asobject"):
                raise UnsupportedError(
                    f"te.require is given {kind_of(condition)}, but needs a test."
                )
            test = arithmetic.unwrapped(self.expression(tvm.runtime.convert(condition), {}))
            if test.dtype != BOOL or not _is_formula(test):
                raise UnsupportedError(
                    "te.require needs a test of sizes and options, not of an array's elements. It "
                    "may use comparisons, te.all, te.any, +, -, *, //, %, te.min and te.max."
                )
            tests.append((test, message))
        for condition, message in self._recording.ranges:
            test = self.expression(tvm.runtime.convert(condition), {})
            constants = (node.data for node in graph.walk([test]) if node.op == "const")
            if _is_formula(test) and all(map(math.isfinite, constants)):
                tests.append((test, message))
        found = []
        for test, message in tests:
            known = not any(node.op == "argument" for node in graph.walk([test]))
            if known and not evaluate(formula(test), {}):
                raise InvalidArgumentError(f"{message.rstrip('.')}.")
            found += [] if known else [(test, Requirement(formula(test), message))]
        return tuple(found)

    def dtype(self, expr: Any) -> str:
        return self._held_as(str(expr.ty.dtype))

    def _held_as(self, name: str) -> str:
        if name in ("float64", BOOL):
            return name
        return self._real if "float" in name else INDEX

    def shape(self, tensor: Any) -> tuple[Node, ...]:
        """Return a tensor's sizes, and note those that a call must find not to be negative."""
        if (op := tensor.op) not in self._shapes:
            sizes = [self._size(expr) for expr in tensor.shape]
            for size in (size for size in sizes if not graph.is_natural(size)):
                if size.op == "const":
                    raise UnsupportedError(f"{negative_size(op.name, size.data)}.")
                self._extents.setdefault(size, op.name)
            self._shapes[op] = tuple(map(_at_least_0, sizes))
        return self._shapes[op]

    def _size(self, expr: Any) -> Node:
        return self._checked_size(arithmetic.unwrapped(self.expression(expr, {})))

    def _checked_size(self, size: Node) -> Node:
        if any(node.op == "load" or "float" in node.dtype for node in graph.walk([size])):
            raise UnsupportedError(
                "a stage's size must be worked out from the axes' sizes and int options, with "
                "integer arithmetic. Write `//` for a division."
            )
        if not _is_formula(size):
            raise UnsupportedError(
                "a stage's size uses a shift, a bitwise operation or a cast, but may use only "
                "+, -, *, //, %, te.min, te.max and te.if_then_else."
            )
        return size

    def element(self, tensor: Any, indices: tuple[Node, ...]) -> Node:
        op = tensor.op
        if _key(tensor) in self._states:
            return self._states[_key(tensor)]
        if any("float" in index.dtype for index in indices):
            raise UnsupportedError(
                f"{op.name} is indexed with a floating-point value. Declare the input that holds "
                'the index as in "int *rows", or convert it with .astype("int64").'
            )
        plain = (canonical(arithmetic.unwrapped(graph.cast(index, INDEX))) for index in indices)
        buffer = self._buffer(tensor)
        seen = self._real if buffer.dtype in FLOATS else BOOL if buffer.dtype == BOOL else INDEX
        return graph.load(buffer, plain, buffer.dtype if buffer.temporary else seen)

    def _buffer(self, root: Any) -> Buffer:
        """Read a tensor's stage, after those that it reads. A long chain must not recurse."""
        pending = [root]
        while pending:
            tensor = pending.pop()
            if _key(tensor) in self._buffers:
                continue
            if missing := [t for t in self._sources(tensor) if _key(t) not in self._buffers]:
                pending += [tensor, *reversed(missing)]
            elif special := self._recording.specials.get(tensor.op):
                self._add(tensor, self._special(tensor, special))
            else:
                self._add(tensor, self._stage(tensor))
        return self._buffers[_key(root)]

    def _sources(self, tensor: Any) -> list[Any]:
        special = self._recording.specials.get(op := tensor.op)
        if isinstance(special, Recurrence):
            steps, first = special.parts
            return [first, *(t for t in steps.op.input_tensors if _key(t) != _key(special.old))]
        if special:
            return list(special.parts)
        if isinstance(op, te.ComputeOp):
            return list(op.input_tensors)
        if isinstance(op, te.ScanOp):
            raise UnsupportedError(f"{INSTEAD_OF_SCAN}.")
        advice = next((text for name, text in _INSTEAD.items() if name in op.name), _ANYTHING_ELSE)
        raise UnsupportedError(
            f"the tensor {op.name} is neither an input nor made by te.compute. {advice}"
        )

    def _special(self, tensor: Any, special: Special) -> Stage:
        axes, name = graph.axes_of(self.shape(tensor)), str(tensor.op.name)
        if isinstance(special, Recurrence):
            return new_stage(axes, self._scan(tensor, special, axes).node(), name)
        if isinstance(special, Largest):
            along = graph.axis(self.shape(special.parts[0])[-1], axes)
            term = self.element(special.parts[0], (*axes[:-1], along))
            term = graph.cast(term, INDEX) if term.dtype == BOOL else term
            return new_stage(axes, graph.intern(LARGEST, INDEX, (term, along, axes[-1])), name)
        points = graph.axes_of(self.shape(special.parts[0]))
        term, *indices = (self.element(part, points) for part in special.parts)
        if any("float" in index.dtype for index in indices):
            raise UnsupportedError(
                'an index of te.scatter is a float. Convert it with .astype("int64").'
            )
        term = graph.cast(term, INDEX) if term.dtype == BOOL else term
        value = graph.intern(SCATTER, term.dtype, (term, *(graph.cast(i, INDEX) for i in indices)))
        return Stage(new_stage(axes, term, name).buffer, points, value)

    def _scan(self, tensor: Any, special: Recurrence, axes: tuple[Node, ...]) -> Scan:
        (steps, first), along = special.parts, axes[special.axis]
        (old,), (body,) = carries(axes, [self._held_as(str(tensor.dtype))]), steps.op.body
        if isinstance(body, tirx.Reduce):
            raise UnsupportedError(
                "the step of te.recurrence is a reduction. Give that a te.compute of its own: it "
                "cannot depend on the state."
            )
        self._states[_key(special.old)] = old
        step = self.expression(
            body, {own.var: a for own, a in zip(steps.op.axis, axes, strict=True)}
        )
        del self._states[_key(special.old)]
        init = self.element(first, tuple(own for own in axes if own is not along))
        step, init = (graph.cast(node, old.dtype) for node in (step, init))
        return Scan(along, special.reverse, (old,), (step,), (init,))

    def _add(self, tensor: Any, stage: Stage) -> None:
        self.define(tensor, stage.buffer)
        self._stages.append(stage)
        check_stages(len(self._stages))

    def _stage(self, tensor: Any) -> Stage:
        op, axes = tensor.op, graph.axes_of(self.shape(tensor))
        body, tag = op.body[tensor.value_index], str(op.tag)
        bound = {own.var: axis for own, axis in zip(op.axis, axes, strict=True)}
        # topi.nn.rms_norm casts to float32 to widen 16-bit inputs, and not to round.
        widens = tag == RETYPED or (op.name == "T_cast" and str(body.ty.dtype) == "float32")
        if widens and isinstance(body, tirx.Cast) and "float" in str(body.value.ty.dtype):
            body = body.value
        value = (
            Reduction(
                body,
                bound,
                self.expression,
                lambda size: _at_least_0(self._checked_size(size)),
                self._hold,
                self._real,
            ).value(tensor.value_index)
            if isinstance(body, tirx.Reduce)
            else self.expression(body, bound)
        )
        if tag.startswith(STORED_AS):
            value = self._kept(arithmetic.stored(value, tag.removeprefix(STORED_AS), self._real))
        value = graph.apply(MAX_SHIFTED, value) if tag == MAX_SHIFTED else value
        return new_stage(axes, value, str(op.name))

    def _kept(self, cast: Node) -> Node:
        return cast.args[0] if cast.op == "rounded" and not self._rounds else cast

    def expression(self, root: Any, bound: Bindings) -> Node:
        done = dict(bound)  # A loop in Python can share one expression many times over.

        def read(expr: Any) -> Node:
            if expr not in done:
                done[expr] = self._converted(expr, read)
            return done[expr]

        return read(root)

    def _converted(self, expr: Any, read: Any) -> Node:
        kind = type(expr).__name__
        if kind == "Var":
            if expr not in self._variables:
                raise UnsupportedError(
                    "an axis from te.reduce_axis belongs inside the reduction over it, as in "
                    "te.sum(x[r, k], axis=k), where `axis` is that object and not a number. A "
                    "stage's own index belongs inside that stage, and te.require cannot test it."
                )
            return self._variables[expr]
        if kind in ("FloatImm", "IntImm"):
            return graph.const(expr.value, self.dtype(expr))
        if kind == "Cast":
            written, dtype = str(expr.ty.dtype), self.dtype(expr)
            if isinstance(expr.value, tirx.FloatImm) and written == dtype:  # See constants.py.
                return graph.const(expr.value.value, dtype)
            return self._kept(arithmetic.converted(read(expr.value), written, dtype))
        if own := marked(expr):
            return self._own(own[0], [read(operand) for operand in own[1]])
        if isinstance(expr, ir.Call):
            kind, operands = expr.op.name.rpartition(".")[2], expr.args
            if kind == "tensor_load":
                _check_literals(operands[0].op.name, operands[1:])
                return self.element(operands[0], tuple(map(read, operands[1:])))
        elif kind == "Select":
            kind, operands = "if_then_else", (expr.condition, expr.true_value, expr.false_value)
        else:
            operands = [getattr(expr, name) for name in ("a", "b") if hasattr(expr, name)]
        if not arithmetic.knows(kind):
            raise UnsupportedError(
                f"it uses {kind}, which tvmops can neither compile nor differentiate. Write it "
                "with arithmetic, conditions and the math functions of te."
            )
        return arithmetic.applied(kind, [read(operand) for operand in operands], self._real)

    def _own(self, name: str, operands: list[Node]) -> Node:
        if name == UNIFORM:
            if any("float" in operand.dtype for operand in operands):
                raise UnsupportedError(
                    "te.uniform is given a float, but its seed and indices must be integers."
                )
            return graph.intern(UNIFORM, self._real, tuple(graph.cast(x, INDEX) for x in operands))
        return (
            graph.apply(name, *operands)
            if name == INSIDE or "float" in operands[0].dtype
            else operands[0]
        )


def _key(tensor: Any) -> tuple[Any, int]:
    return tensor.op, tensor.value_index


def _is_formula(root: Node) -> bool:
    """Tell whether a caller can work this out, before any kernel runs."""
    for node in graph.walk([root]):
        bitwise = node.op in ("and", "or", "not") and node.dtype != BOOL
        if node.op == "load" or bitwise or (node.op == "div" and node.dtype != INDEX):
            return False
        if (
            node.args
            and node.op.removeprefix("floor") not in OPERATIONS
            and (node.op != "cast" or node.dtype == INDEX)
        ):
            return False
    return True


def _at_least_0(size: Node) -> Node:
    return size if graph.is_natural(size) else graph.maximum(size, 0)


def _check_literals(name: str, indices: Any) -> None:
    if any(isinstance(index, tirx.IntImm) and index.value < 0 for index in indices):
        raise UnsupportedError(
            f"{name} has a negative index, but TE does not count from the end. Write "
            f"{name}.shape[axis] - 1 for the last."
        )
