"""Works out what a call should give: from a built-in's NumPy formulas, or a user's declaration."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tvmops.check import limits
from tvmops.check.case import Case
from tvmops.check.estimates import Estimate
from tvmops.check.interpreter import Interpreter
from tvmops.errors import InvalidArgumentError
from tvmops.frontend.bundling import possible
from tvmops.frontend.declaration import Declared, UserOperator
from tvmops.ir.factors import is_product
from tvmops.ir.function import FAULTS
from tvmops.ir.graph import walk
from tvmops.ir.operations import STOP
from tvmops.ir.program import Program
from tvmops.runtime.backend import Shape
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.dtypes import BOOL, FLOATS, INDEX, compute_type
from tvmops.runtime.extents import check_extents, check_requirements, numbers_in
from tvmops.runtime.faults import decoded
from tvmops.runtime.options import check_options, selected
from tvmops.runtime.parameters import given_slot, result_slot, upstream_slot
from tvmops.runtime.shapes import match_axes, match_types, result_shape
from tvmops.runtime.signature import gradient_slot, size_slot
from tvmops.runtime.variant import Variant

Arrays = Mapping[str, np.ndarray]
# Gives one from a result's shape, its place, and the count of results. In a tuple it may give None.
Upstream = Callable[[Shape, int, int], Any]
_LARGEST_NUMBER = 1 << 16


class RefusedError(InvalidArgumentError):
    """A call that the operator must refuse: for an index, a size or a `te.require`."""


def oracle_for(declared: Declared[...]) -> "ReferenceOracle | InterpretedOracle":
    return (
        InterpretedOracle(declared)
        if isinstance(declared, UserOperator)
        else ReferenceOracle(declared)
    )


class ReferenceOracle:
    """A built-in's `reference`, with the terms that its value and its gradients are the sums of."""

    def __init__(self, declared: Declared[...]) -> None:
        self._signature, self._parts = declared._signature, declared._parts

    def on_gpu(self, case: Case) -> Case:
        return case  # These have no products.

    @np.errstate(all="ignore")
    def case(self, inputs: Arrays, options: Mapping[str, Any], upstream_for: Upstream) -> Case:
        signature, parts = self._signature, self._parts
        dtype = inputs[signature.leader.name].dtype.name
        real = compute_type(dtype)
        arguments: dict[str, Any] = dict.fromkeys(spec.name for spec in signature.inputs)
        arguments |= _widened(inputs) | check_options(signature, options)
        result = parts["reference"](**arguments)
        if signature.is_loss:
            value = limits.of_loss(result, real)
        else:
            terms = parts["value_terms"](**arguments) if "value_terms" in parts else [result]
            value = limits.of_elements(result, sum(map(np.abs, terms)), dtype, real)
        upstream = upstream_for(np.shape(result), 0, 1)
        wide = np.broadcast_to(np.asarray(upstream, np.float64), np.shape(result))
        gradients = {
            name: limits.of_elements(
                sum(terms), sum(map(np.abs, terms)), inputs[name].dtype.name, real
            )
            for name, terms in parts["gradient_terms"](wide, **arguments).items()
            if name in inputs and inputs[name].dtype.kind not in "iu"
        }
        return Case(inputs, options, upstream, value, gradients, differenced=True)


class InterpretedOracle:
    """A user's declaration, interpreted. Its `reference`, if it has one, gives the value."""

    def __init__(self, declared: Declared[...]) -> None:
        self._declared, self.signature = declared, declared._signature
        self.traced = functools.cache(self._traced)

    def _traced(self, variant: Variant) -> tuple[tuple[str, ...], Program]:
        """Return the gradients that a variant can have, and its program with all of them."""
        floats = tuple(name for name, dtype in variant.types if dtype in FLOATS)
        names = tuple(name for name in self._declared._names if name in floats)
        fullest = possible(self._declared, [variant, replace(variant, gradients=names)])[-1]
        return fullest.gradients, self._declared._program(fullest)

    def points(self, variant: Variant, sizes: Mapping[str, Shape], options: Any) -> int:
        """Return what a call costs, with the real axes behind each named one."""
        return Interpreter(self.traced(variant)[1], self._scalars(sizes, options)).points()

    def numbers(self, variant: Variant, options: Mapping[str, Any]) -> set[int]:
        """Return the whole numbers that indices and sizes are made of, as far as sizes may be."""
        program, values = self._declared._program(variant), check_options(self.signature, options)
        roots = (node for stage in program.function.stages for node in (*stage.axes, stage.value))
        nodes = [node for node in walk(roots) if node.dtype == INDEX]
        found = [node.data for node in nodes if node.op == "const"]
        found += [values.get(node.data, 0) for node in nodes if node.op == "argument"]
        found += numbers_in(program.spec, values)
        return {abs(number) for number in found if 1 < abs(number) <= _LARGEST_NUMBER}

    def check_sizes(self, variant: Variant, sizes: Mapping[str, Shape], options: Any) -> None:
        """Raise `RefusedError` for sizes that the operator refuses, whatever the data."""
        spec, scalars = self.traced(variant)[1].spec, self._scalars(sizes, options)
        try:
            check_requirements(self.signature.name, spec, scalars)
            check_extents(self.signature.name, spec, scalars)
        except InvalidArgumentError as error:
            raise RefusedError(str(error)) from None

    def check_valid(self, inputs: Arrays, options: Mapping[str, Any]) -> None:
        """Raise `RefusedError` for a call that the operator refuses."""
        variant, sizes = self._matched(inputs, options)
        self.check_sizes(variant, sizes, options)
        program, scalars = self.traced(variant)[1], self._scalars(sizes, options)
        if not program.spec.bounds:
            return
        arrays = _widened(inputs)
        for number, result in enumerate(program.spec.results):
            shape = result_shape(result.axes, sizes, scalars)
            arrays[upstream_slot(number)] = np.broadcast_to(1.0, shape)
        fault = Interpreter(program, scalars).run(arrays, [FAULTS])[FAULTS].value
        if fault > 0:
            target = program.spec.bounds[decoded(int(fault))[1]].target
            shapes = ", ".join(f"{key} of shape {a.shape}" for key, a in inputs.items())
            raise RefusedError(f"{self.signature.name}: for {shapes}, it reads outside {target}.")

    def _matched(self, inputs: Arrays, options: Any) -> tuple[Variant, dict[str, Shape]]:
        signature = self.signature
        types = match_types(signature, {name: array.dtype for name, array in inputs.items()})
        given, choices = selected(signature, check_options(signature, options))
        sizes = match_axes(signature, {name: array.shape for name, array in inputs.items()}).axes
        return Variant(tuple(types.items()), given, (), choices), sizes

    def on_gpu(self, case: Case) -> Case:
        """Return a case with the limits that it has where tensor cores take its products."""
        program = self.traced(self._matched(case.inputs, case.options)[0])[1]
        if not program.half or not any(is_product(s.value) for s in program.function.stages):
            return case
        upstreams = case.upstream if isinstance(case.value, tuple) else (case.upstream,)
        wider = self.case(case.inputs, case.options, lambda _, n, __: upstreams[n], True)
        return replace(case, value=wider.value, gradients=wider.gradients)

    def case(
        self,
        inputs: Arrays,
        options: Mapping[str, Any],
        upstream_for: Upstream,
        tensor_cores: bool = False,
    ) -> Case:
        variant, sizes = self._matched(inputs, options)
        (wrt, program), types = self.traced(variant), dict(variant.types)
        self.check_valid(inputs, options)
        spec, scalars, arrays = program.spec, self._scalars(sizes, options), _widened(inputs)
        shapes = [result_shape(result.axes, sizes, scalars) for result in spec.results]
        upstreams = [upstream_for(shape, n, len(shapes)) for n, shape in enumerate(shapes)]
        for number, (upstream, shape) in enumerate(zip(upstreams, shapes, strict=True)):
            scalars[given_slot(number)] = int(upstream is not None)
            wide = np.asarray(0 if upstream is None else upstream, np.float64)
            arrays[upstream_slot(number)] = np.broadcast_to(wide, shape)
        stored = Interpreter(program, scalars, tensor_cores).run(arrays)

        def exact(found: Estimate, shape: Shape, dtype: str) -> limits.Exact:
            if dtype not in FLOATS:  # It is exact, unless it rests on a near tie.
                return limits.Exact(
                    found.value.reshape(shape), np.where(found.error.reshape(shape), np.inf, 0)
                )
            real = variant.compute_type
            with np.errstate(over="ignore"):
                magnitude = np.fmax(found.terms, found.error / limits.ELEMENT_TOLERANCE[real])
            value, magnitude = found.value.reshape(shape), magnitude.reshape(shape)
            return limits.of_elements(value, magnitude, dtype, real)

        results = [stored[result_slot(number)] for number in range(len(shapes))]
        if "reference" in self._declared._parts:
            given = check_options(self.signature, options)
            wanted = self._reference(arrays, sizes, given, spec, [r.value.shape for r in results])
            results = [replace(r, value=v) for r, v in zip(results, wanted, strict=True)]
        gradients = {n: exact(stored[gradient_slot(n)], inputs[n].shape, types[n]) for n in wrt}
        dtypes = [result.dtype for result in spec.results]
        values = tuple(map(exact, results, shapes, dtypes))
        upstream, value = (tuple(upstreams), values) if spec.is_tuple else (upstreams[0], values[0])
        has_floats = any(dtype in FLOATS for dtype in dtypes)
        return Case(inputs, options, upstream, value, gradients, has_floats, program.rounds)

    def holding_constant(
        self, inputs: Arrays, options: Mapping[str, Any]
    ) -> Callable[[], Any] | None:
        """Return the operator on these arrays, with each `te.stop_gradient` held as it is now."""
        variant, sizes = self._matched(inputs, options)
        program, scalars = self._declared._program(variant), self._scalars(sizes, options)
        if not any(node.op == STOP for node in walk(s.value for s in program.function.stages)):
            return None
        tape: list[Estimate] = []

        def evaluated() -> Any:
            interpreter, turns = Interpreter(program, scalars), itertools.count()

            def stopped(found: Estimate) -> Estimate:
                tape.extend([found] if (turn := next(turns)) == len(tape) else [])
                return tape[turn]

            interpreter.stopped = stopped
            stored = interpreter.run(_widened(inputs))
            shapes = (result_shape(result.axes, sizes, scalars) for result in program.spec.results)
            values = tuple(
                stored[result_slot(n)].value.reshape(shape) for n, shape in enumerate(shapes)
            )
            return values if program.spec.is_tuple else values[0]

        evaluated()
        return evaluated

    def _scalars(self, sizes: Mapping[str, Shape], options: Mapping[str, Any]) -> dict[str, Any]:
        flat = {size_slot(axis): math.prod(real) for axis, real in sizes.items()}
        given = check_options(self.signature, options)
        return flat | {o.name: o.passed(given[o.name]) for o in self.signature.options}

    def _reference(
        self,
        arrays: Arrays,
        sizes: Mapping[str, Shape],
        options: Mapping[str, Any],
        spec: CallSpec,
        shapes: list[Shape],
    ) -> list[Any]:
        """Call the reference on arrays as the body sees them, with one axis for a starred one."""
        name, specs = self.signature.name, self.signature.inputs
        flat = {
            each.name: arrays[each.name].reshape([math.prod(sizes[a]) for a in each.axes]).copy()
            for each in specs
            if each.name in arrays
        }
        found = ", ".join(f"{key} of shape {array.shape}" for key, array in flat.items())
        ordered = [flat.get(each.name) for each in specs if not each.keyword]
        keywords = {each.name: flat.get(each.name) for each in specs if each.keyword}
        try:
            with np.errstate(all="ignore"):
                returned = self._declared._parts["reference"](*ordered, **keywords, **options)
            is_tuple = spec.is_tuple and isinstance(returned, tuple | list)
            results = [
                _as_result(each, result.dtype)
                for each, result in zip(
                    returned if is_tuple else [returned], itertools.cycle(spec.results)
                )
            ]
        except Exception as error:
            raise InvalidArgumentError(
                f"{name}: for {found}, its reference raised {type(error).__name__}: "
                f"{str(error).rstrip('.')}."
            ) from error
        if (theirs := [result.shape for result in results]) != shapes:
            raise InvalidArgumentError(
                f"{name}: for {found}, its reference gives shape {' and '.join(map(str, theirs))}, "
                f"but the declaration gives {' and '.join(map(str, shapes))}."
            )
        return results


def _as_result(value: Any, dtype: str) -> np.ndarray:
    whole = dtype not in FLOATS and np.asarray(value).dtype.kind in "biu"
    return np.asarray(value, INDEX if whole else np.float64)


def _widened(arrays: Arrays) -> dict[str, Any]:
    """Return arrays in the widest types of those that a body sees."""
    wide = {"b": BOOL, "i": INDEX, "u": INDEX}
    return {name: a.astype(wide.get(a.dtype.kind, "float64")) for name, a in arrays.items()}
