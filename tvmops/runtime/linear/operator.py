"""`linear_cross_entropy` as an operator, made of a plain loss: the package's or a bundle's."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tvmops.runtime.backend import ArrayBackend, Layout, Layouts
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.derived import Step
from tvmops.runtime.differentiable import Arrays, Backward, Differentiable, Options, Positions
from tvmops.runtime.linear.batch import batch_of
from tvmops.runtime.linear.chunks import ChunkedPass
from tvmops.runtime.linear.products import KernelProducts, Kernels, Products, products_for
from tvmops.runtime.linear.signature import HIDDEN, MATRIX, NAME, LinearCall, check, signature_for
from tvmops.runtime.operator import Operator
from tvmops.runtime.outs import check_gradient_out, check_result_outs, writable
from tvmops.runtime.upstreams import accept_upstream, check_upstream


def linear_of(loss: Operator[...]) -> "LinearCrossEntropy":
    """Return the one fused loss that is made of this softmax cross-entropy."""
    return vars(loss).setdefault("_linear", LinearCrossEntropy(loss))


class LinearCrossEntropy(Differentiable[...]):
    _kernels: Kernels = ()  # A bundle has none, and takes the array library's products.

    def __init__(self, loss: Operator[...]) -> None:
        super().__init__(signature_for(loss._signature))
        self._loss = loss

    def __reduce__(self) -> tuple[Any, ...]:
        return linear_of, (self._loss,)

    def cache_key(self) -> str:
        return self._loss.cache_key()

    def _composed(self, tensors: Arrays, options: Options, head: Arrays = ()) -> Any:
        named = dict(zip(self._names, tensors, strict=True))
        own = [tensors[HIDDEN], *(named[name] for name in self._loss._names[1:])]
        options.pop("chunk_bytes", None)
        return self._loss._composed(own, options, (tensors[MATRIX], named["bias"]))

    @functools.cached_property
    def _as_one_body(self) -> Differentiable[...]:
        """Its kernels fuse the product with the loss, so they too hold no logits."""

        def body(hidden: Any, matrix: Any, labels: Any, **rest: Any) -> Any:
            tables = [rest.pop(name) for name in self._names[3:]]
            return self._composed([hidden, matrix, labels, *tables], rest)

        chunk, *others = self._signature.options
        options = (replace(o, kind="str") if o.kind == "reduction" else o for o in others)
        own = replace(self._signature, options=(replace(chunk, unset=0), *options), result=None)
        return self._loss._declare(own, body)

    def _as_one_kernel(self) -> Differentiable[...]:
        return self._as_one_body

    def _derive(self, step: Step) -> Differentiable[...]:
        return self._as_one_body._derive(step)

    def _autocast(self) -> Positions:
        return HIDDEN, MATRIX

    def _result_layouts(
        self, gpu: Callable[[], Gpu | None], layouts: Layouts, options: Options, wrt: Positions
    ) -> tuple[list[Layout], bool]:
        call = check(self._signature, layouts, options, wrt)
        return [(call.result_shape, call.real)], False

    def _evaluate(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, out: Any = None
    ) -> Any:
        if out is None:
            return self.fused_forward_backward(backend, arrays, options, ())[0]
        call, _ = self._prepare(backend, arrays, options, ())
        layouts = [(call.result_shape, call.real)]
        own = writable(NAME, "out", out, backend)
        check_result_outs(NAME, [("out", own)], backend, layouts, self._named(arrays))
        backend.deliver(own, self._evaluate(backend, arrays, options))
        return out

    def fused_forward_backward(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, wrt: Positions
    ) -> tuple[Any, list[Any]]:
        """Return the value, and the gradients for an upstream of ones, in the compute type."""
        call, products = self._prepare(backend, arrays, options, wrt)
        with products.quiet():
            value, sums = self._pass(products, call, arrays, wrt).run(None)
        return backend.result(value), sums

    def _value_and_grad(
        self,
        backend: ArrayBackend,
        arrays: Arrays,
        options: Options,
        wrt: Positions,
        upstream: Any,
        out: Any,
    ) -> tuple[Any, tuple[Any, ...]]:
        call, products = self._prepare(backend, arrays, options, wrt)
        upstream = _upstream(backend, call, upstream)
        if (own := writable(NAME, "out", out, backend)) is not None:
            check_gradient_out(NAME, own, backend, self._names[wrt[0]], self._named(arrays))
        with products.quiet():
            for_each_row = None
            if call.result_shape:
                # The upstream goes into the kernel, so that a scaled loss lifts float16 operands.
                for_each_row, upstream = _for_each_row(backend, call, upstream), 1.0
            value, sums = self._pass(products, call, arrays, wrt).run(for_each_row)
            gradients = _finish(backend, arrays, wrt, sums, upstream)
        if out is not None:
            backend.deliver(own, gradients[0])
        return backend.result(value), gradients if out is None else (out,)

    def _gradients(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, wrt: Positions, upstream: Any
    ) -> tuple[Any, ...]:
        return self._value_and_grad(backend, arrays, options, wrt, upstream, None)[1]

    def _forward(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, wrt: Positions
    ) -> tuple[Any, Arrays, Backward]:
        call, products = self._prepare(backend, arrays, options, wrt)
        early = call.options["reduction"] != "none"
        value, sums = self.fused_forward_backward(backend, arrays, options, wrt if early else ())

        def backward(kept: Arrays, upstream: Any) -> tuple[Any, ...]:
            if not sums:
                return self._gradients(backend, kept, options, wrt, upstream)
            # They are handed over, not copied. A second backward pass works them out again.
            upstream, ours = _upstream(backend, call, upstream), sums.copy()
            sums.clear()
            with products.quiet():
                return _finish(backend, kept, wrt, ours, upstream)

        return value, (), backward

    def _pass(
        self, products: Products, call: LinearCall, arrays: Arrays, wrt: Positions
    ) -> ChunkedPass:
        batch = batch_of(products, call, arrays)
        return ChunkedPass(self._loss, products, call, batch, arrays, wrt)

    def _prepare(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, wrt: Positions
    ) -> tuple[LinearCall, Products]:
        layouts = tuple(None if array is None else backend.layout(array) for array in arrays)
        call = check(self._signature, layouts, options, wrt)
        products = products_for(backend, arrays[HIDDEN], arrays[MATRIX], call.real)
        types = {backend.layout(arrays[i])[1].name for i in (HIDDEN, MATRIX)}
        better = types == {"bfloat16"} or (types == {"float32"} and products.is_slow)
        if self._kernels and better and backend.gpu is None:
            return call, KernelProducts(products, self._kernels)
        return call, products


def _upstream(backend: ArrayBackend, call: LinearCall, given: Any) -> Any:
    upstream = accept_upstream(NAME, given, backend)
    if type(upstream) is float:
        return upstream
    check_upstream(NAME, upstream, backend, call.result_shape)
    return backend.readable(upstream, call.real)


def _for_each_row(backend: ArrayBackend, call: LinearCall, upstream: Any) -> Any:
    count = math.prod(call.rows)
    if type(upstream) is float or not upstream.shape:
        return backend.full((count,), upstream, call.real)
    return upstream.reshape(count)


def _finish(
    backend: ArrayBackend, arrays: Arrays, wrt: Positions, sums: list[Any], upstream: Any
) -> tuple[Any, ...]:
    """Scale the sums in place, and only then round them, so that a scaled loss keeps small ones."""
    if (backend.gpu and type(upstream) is not float) or upstream != 1:
        for array in sums:
            array *= upstream
    types = (backend.layout(arrays[position])[1] for position in wrt)
    return tuple(backend.readable(array, dtype) for array, dtype in zip(sums, types, strict=True))
