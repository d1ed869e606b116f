"""An operator that one kernel computes: plans a call, and launches the kernel."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from tvmops import forks
from tvmops.errors import InvalidArgumentError
from tvmops.runtime import faults
from tvmops.runtime.arguments import accept
from tvmops.runtime.backend import ArrayBackend, Layout, Layouts
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.differentiable import Arrays, Backward, Differentiable, Options, P, Positions
from tvmops.runtime.dtypes import item_size
from tvmops.runtime.extents import check_requirements
from tvmops.runtime.library import Kernel, Run
from tvmops.runtime.options import Deferred, spellings
from tvmops.runtime.outs import check_gradient_out, check_result_outs, one_each, writable
from tvmops.runtime.parameters import COMPUTES_RESIDUALS, residual_slot
from tvmops.runtime.plan import Plan, make_plan, request, result_layouts, scalars_of
from tvmops.runtime.signature import Signature
from tvmops.runtime.symbolic import is_symbol
from tvmops.runtime.tuning import Extent
from tvmops.runtime.upstreams import UpstreamTypes, bind_upstreams, needs_wide, upstream_types
from tvmops.runtime.variant import Variant, declared_spec

# Plans for each operator. A miss costs some tens of microseconds and compiles nothing.
PLANS_KEPT = 256


class Operator(Differentiable[P]):
    """An operator with its gradients. A subclass says where the kernels come from."""

    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        self._plans: dict[Hashable, Plan] = {}
        self._shortcuts: dict[Hashable, Any] = {}  # See integrations/torch/shortcuts.py.

    def _kernel(self, variant: Variant, extent: Extent, gpu: Gpu | None) -> Kernel:
        raise NotImplementedError

    def _version(self) -> Hashable | None:
        """Return something that changes whenever the kernels may, or None if nothing can tell."""
        return 0

    def _spec(self, variant: Variant, gpu: Callable[[], Gpu | None]) -> CallSpec:
        """Describe a variant's results, without its kernel if that can be."""
        if self._signature.result is None and not self._signature.broadcasts:
            return self._kernel(variant, Extent(0, 0), gpu()).variant.spec
        return declared_spec(self._signature, variant)

    def _evaluate(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, out: Any = None
    ) -> Any:
        plan = self._plan(backend, arrays, (), options)
        if out is not None:
            return self._evaluate_into(backend, plan, arrays, out)
        results = _new_results(backend, plan)
        self._launch(backend, plan, arrays, *_read(backend, plan, arrays), results, {})
        return _returned(backend, plan, results)

    def _evaluate_into(self, backend: ArrayBackend, plan: Plan, arrays: Arrays, out: Any) -> Any:
        named = one_each(self.__name__, out, len(plan.results), plan.is_tuple)
        outs = [(name, writable(self.__name__, name, own, backend)) for name, own in named]
        layouts = [(result.shape, result.dtype) for result in plan.results]
        aliases = check_result_outs(self.__name__, outs, backend, layouts, self._named(arrays))
        clean, run, words = _read(backend, plan, arrays)
        copied = {n for n, a, b in zip(self._names, arrays, clean, strict=True) if a is not b}
        results = []
        for number, (_, given) in enumerate(outs):
            safe = aliases[number] <= {*plan.variant.spec.results[number].overwrites, *copied}
            direct = given is not None and safe and backend.is_clean(given, layouts[number][1])
            results.append(given if direct else backend.empty(*layouts[number]))
        self._launch(backend, plan, arrays, clean, run, words, results, {})
        for number, (_, given) in enumerate(outs):
            if given is not None:
                backend.deliver(given, results[number])
            results[number] = backend.result(results[number]) if given is None else named[number][1]
        return tuple(results) if plan.is_tuple else results[0]

    def _value_and_grad(
        self,
        backend: ArrayBackend,
        arrays: Arrays,
        options: Options,
        wrt: Positions,
        upstream: Any,
        out: Any,
    ) -> tuple[Any, tuple[Any, ...]]:
        types = upstream_types(self.__name__, upstream, backend)
        plan = self._plan(backend, arrays, wrt, options, types)
        results = _new_results(backend, plan)
        gradients = self._differentiate(backend, plan, arrays, upstream, results, out)
        return _returned(backend, plan, results), gradients

    def _gradients(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, wrt: Positions, upstream: Any
    ) -> tuple[Any, ...]:
        types = upstream_types(self.__name__, upstream, backend)
        plan = self._plan(backend, arrays, wrt, options, types)
        return self._differentiate(backend, plan, arrays, upstream, (), None)

    def _forward(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, wrt: Positions
    ) -> tuple[Any, Arrays, Backward]:
        # The plan is made now, because a constant in the declaration may change before it runs.
        version, plan = self._version(), self._plan(backend, arrays, wrt, options)
        spec, leader = plan.variant.spec, plan.variant.dtype
        if any(type(value) is list for value in options.values()):  # The caller may change it.
            options = plan.options

        def backward(kept: Arrays, upstream: Any) -> tuple[Any, ...]:
            inputs, residuals = kept[: len(self._names)], kept[len(self._names) :]
            types = upstream_types(self.__name__, upstream, backend)
            wider = item_size(leader) == 2 and needs_wide(spec, leader, types)
            if wider and version is not None and version == self._version():
                wide = self._plan(backend, inputs, wrt, options, types)
                return self._pull(backend, wide, inputs, upstream)
            return self._pull(backend, plan, inputs, upstream, residuals)

        if not plan.keeps_residuals:
            return self._evaluate(backend, arrays, options), (), backward
        results, (clean, run, words) = _new_results(backend, plan), _read(backend, plan, arrays)
        residuals = _bind_residuals(backend, plan, (), words)
        self._launch(backend, plan, arrays, clean, run, words, results, {})
        return _returned(backend, plan, results), residuals, backward

    def _pull(
        self, backend: ArrayBackend, plan: Plan, arrays: Arrays, upstream: Any, kept: Arrays = ()
    ) -> tuple[Any, ...]:
        """Return the gradients by an earlier plan. The inputs may have changed."""
        for name, array in self._named(arrays).items():
            if accept(self.__name__, name, array, backend).shape != plan.shapes[name]:
                raise InvalidArgumentError(
                    f"{self.__name__}: {name} has shape {tuple(array.shape)}, but had shape "
                    f"{plan.shapes[name]} in the forward pass."
                )
        return self._differentiate(backend, plan, arrays, upstream, (), None, kept)

    def _kept(self, backend: ArrayBackend, arrays: Arrays, options: Options) -> Arrays:
        plan = self._plan(backend, arrays, (), options)
        self._check_unsigned(backend, plan, arrays)
        clean = _read(backend, plan, arrays)[0]
        return [None if given is None else ours for given, ours in zip(arrays, clean, strict=True)]

    def _result_layouts(
        self, gpu: Callable[[], Gpu | None], layouts: Layouts, options: Options, wrt: Positions
    ) -> tuple[list[Layout], bool]:
        signature, asked = self._signature, request(self._signature, layouts, wrt, options)
        spec, scalars = (
            self._spec(asked.variant, gpu),
            scalars_of(signature, asked.sizes, asked.options),
        )
        deferred = {name for name, value in options.items() if isinstance(value, Deferred)}
        known = {n: v for n, v in scalars.items() if not (n in deferred or is_symbol(v))}
        check_requirements(signature.name, spec, known)
        return result_layouts(signature, asked, spec), spec.is_tuple

    def _plan(
        self,
        backend: ArrayBackend,
        arrays: Arrays,
        wrt: tuple[int, ...],
        options: dict[str, Any],
        upstreams: UpstreamTypes = (),
    ) -> Plan:
        layouts = tuple([None if array is None else backend.layout(array) for array in arrays])
        version = self._version()
        key: tuple[Any, ...] = (version, backend.gpu, layouts, wrt, upstreams)
        if options:  # True == 1, but is no number.
            values = [tuple(v) if type(v) is list else v for v in options.values()]
            key += (*options, *values, *map(type, values), *spellings(values))
        try:
            return self._plans[key]
        except KeyError:
            keep = version is not None
        except TypeError:
            keep = False
        with forks.held_off():
            asked = request(self._signature, layouts, wrt, options)
            variant, leader = asked.variant, asked.variant.dtype
            if item_size(leader) == 2 and any(
                t is not None and t.name != leader for t in upstreams
            ):
                spec = self._spec(variant, lambda: backend.gpu)
                variant = replace(variant, wide_upstream=needs_wide(spec, leader, upstreams))
            plan = make_plan(
                self._signature, asked, self._kernel(variant, asked.extent, backend.gpu)
            )
        if keep:
            if len(self._plans) >= PLANS_KEPT:
                self._plans.clear()
            self._plans[key] = plan
        return plan

    def _differentiate(
        self,
        backend: ArrayBackend,
        plan: Plan,
        arrays: Arrays,
        upstream: Any,
        results: Sequence[Any],
        out: Any,
        kept: Arrays = (),
    ) -> tuple[Any, ...]:
        """Return the gradients, and write the value into `results` if there are any.

        `kept` are the residuals of the forward pass, if it left any.
        """
        clean, run, words = _read(backend, plan, arrays)
        upstreams = bind_upstreams(self.__name__, upstream, backend, plan, words)
        residuals = _bind_residuals(backend, plan, kept, words) if plan.residuals else ()
        read = [*clean, *upstreams, *residuals]
        if out is None:
            gradients = {i: backend.empty(*backend.layout(clean[i])) for i in plan.wrt}
            self._launch(backend, plan, arrays, read, run, words, results, gradients)
            return tuple(gradients.values())
        (position,), given, out = plan.wrt, out, writable(self.__name__, "out", out, backend)
        inputs = self._named(arrays) | {
            f"upstream[{number}]" if plan.is_tuple else "upstream": array
            for number, array in enumerate(upstreams)
        }
        is_first = check_gradient_out(self.__name__, out, backend, self._names[position], inputs)
        shape, dtype = backend.layout(clean[position])
        in_place = self._signature.is_loss  # Only their kernels read before they overwrite.
        if backend.is_clean(out, dtype) and (in_place or not is_first):
            gradient = out
        else:  # Our own copy of the first input, if we made one, can take the gradient on its way.
            spare = in_place and position == 0 and clean[0] is not arrays[0]
            gradient = clean[0] if spare else backend.empty(shape, dtype)
        self._launch(backend, plan, arrays, read, run, words, results, {position: gradient})
        backend.deliver(out, gradient)
        return (given,)

    def _launch(
        self,
        backend: ArrayBackend,
        plan: Plan,
        arrays: Arrays,
        read: Arrays,
        run: Run,
        words: dict[str, int],
        results: Sequence[Any],
        gradients: dict[int, Any],
    ) -> None:
        """Run the kernel. `words` already point into the arrays that it will `read`."""
        if plan.unsigned:
            self._check_unsigned(backend, plan, arrays)
        for number, array in enumerate(results):
            words[plan.results[number].slot] = backend.address(array)
        for position, array in gradients.items():
            words[plan.inputs[position].gradient_slot] = backend.address(array)
        if fault := run(backend, words):
            named = {name: backend.numpy(array) for name, array in self._named(arrays).items()}
            raise faults.explain(self._signature, plan, named, fault)

    def _check_unsigned(self, backend: ArrayBackend, plan: Plan, arrays: Arrays) -> None:
        for name in plan.unsigned if backend.gpu is None else ():
            faults.check_fits(self.__name__, name, backend.numpy(self._named(arrays)[name]))


def _read(
    backend: ArrayBackend, plan: Plan, arrays: Arrays
) -> tuple[list[Any], Run, dict[str, int]]:
    """Return the arrays that the kernel reads, its run for their strides, and their addresses."""
    clean, words = list(arrays), plan.blank.copy()
    layout: tuple[tuple[str, int], ...] = ()
    for position, how in enumerate(plan.inputs):
        array, dtype = arrays[position], how.dtype
        if dtype is None:
            if not how.stand_in:
                continue
            array = clean[position] = backend.full(*how.stand_in)
        elif not backend.is_clean(array, dtype):
            if values := how.strides and how.strides.describe(backend.geometry(array), dtype):
                layout += tuple(values.items())
            else:
                array = clean[position] = backend.copy(array, dtype)
        words[how.name] = backend.address(array)
    return clean, plan.strided(layout) if layout else plan.run, words


def _bind_residuals(
    backend: ArrayBackend, plan: Plan, kept: Arrays, words: dict[str, int]
) -> Arrays:
    """Return the residuals that the kernel reads, or new ones for it to fill."""
    usable = kept and all(
        backend.layout(array) == layout and backend.is_clean(array, layout[1])
        for array, layout in zip(kept, plan.residuals, strict=True)
    )  # A hook on saved tensors may give them back in another form.
    residuals = kept if usable else [backend.empty(*layout) for layout in plan.residuals]
    words |= {residual_slot(n): backend.address(array) for n, array in enumerate(residuals)}
    words[COMPUTES_RESIDUALS] = int(not usable)
    return residuals


def _new_results(backend: ArrayBackend, plan: Plan) -> list[Any]:
    return [backend.empty(result.shape, result.dtype) for result in plan.results]


def _returned(backend: ArrayBackend, plan: Plan, results: Sequence[Any]) -> Any:
    return tuple(map(backend.result, results)) if plan.is_tuple else backend.result(results[0])
