"""`linear_cross_entropy` as an operator, made of a plain loss: the package's or a bundle's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tvmops.runtime.arguments import accept_upstream, check_out, check_upstream
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.differentiable import Arrays, Backward, Differentiable, Options, Positions
from tvmops.runtime.linear.chunks import Pass
from tvmops.runtime.linear.products import Products, products_for
from tvmops.runtime.linear.signature import HIDDEN, MATRIX, NAME, Call, check, signature_for
from tvmops.runtime.operator import Operator
from tvmops.runtime.place import Layouts, Place, Shape


def linear_of(loss: Operator[...]) -> "LinearCrossEntropy":
    """Return the one fused loss that is made of this softmax cross-entropy."""
    return vars(loss).setdefault("_linear", LinearCrossEntropy(loss))


class LinearCrossEntropy(Differentiable[...]):
    def __init__(self, loss: Operator[...]) -> None:
        super().__init__(signature_for(loss._signature))
        self._loss = loss

    def __reduce__(self) -> tuple[Any, ...]:
        return linear_of, (self._loss,)

    def _mark(self) -> str:
        return self._loss._mark()

    def _autocast(self) -> Positions:
        return HIDDEN, MATRIX

    def _result_layout(
        self, gpu: Callable[[], Gpu | None], layouts: Layouts, options: Options, wrt: Positions
    ) -> tuple[Shape, np.dtype]:
        call = check(self._signature, layouts, options, wrt)
        return call.result_shape, call.real

    def _evaluate(self, place: Place, arrays: Arrays, options: Options) -> Any:
        return self._early(place, arrays, options, ())[0]

    def _early(
        self, place: Place, arrays: Arrays, options: Options, wrt: Positions
    ) -> tuple[Any, list[Any]]:
        """Return the value, and the gradients for an upstream of ones, in the compute type."""
        call, products = self._prepare(place, arrays, options, wrt)
        with products.quiet():
            value, sums = Pass(self._loss, products, call, arrays, wrt).run(None)
        return place.result(value), sums

    def _value_and_grad(
        self,
        place: Place,
        arrays: Arrays,
        options: Options,
        wrt: Positions,
        upstream: Any,
        out: Any,
    ) -> tuple[Any, tuple[Any, ...]]:
        call, products = self._prepare(place, arrays, options, wrt)
        upstream = _upstream(place, call, upstream)
        if out is not None:
            check_out(NAME, out, place, self._names[wrt[0]], self._named(arrays))
        with products.quiet():
            for_each_row = None
            if call.result_shape:
                # The upstream goes into the kernel, so that a scaled loss lifts float16 operands.
                for_each_row, upstream = _for_each_row(place, call, upstream), 1.0
            value, sums = Pass(self._loss, products, call, arrays, wrt).run(for_each_row)
            gradients = _finish(place, arrays, wrt, sums, upstream)
        if out is not None:
            place.deliver(out, gradients[0])
        return place.result(value), gradients if out is None else (out,)

    def _gradients(
        self, place: Place, arrays: Arrays, options: Options, wrt: Positions, upstream: Any
    ) -> tuple[Any, ...]:
        return self._value_and_grad(place, arrays, options, wrt, upstream, None)[1]

    def _forward(
        self, place: Place, arrays: Arrays, options: Options, wrt: Positions
    ) -> tuple[Any, Backward]:
        call, products = self._prepare(place, arrays, options, wrt)
        early = call.options["reduction"] != "none"
        value, sums = self._early(place, arrays, options, wrt if early else ())

        def backward(kept: Arrays, upstream: Any) -> tuple[Any, ...]:
            if not sums:
                return self._gradients(place, kept, options, wrt, upstream)
            # They are handed over, not copied. A second backward pass works them out again.
            upstream, ours = _upstream(place, call, upstream), sums.copy()
            sums.clear()
            with products.quiet():
                return _finish(place, kept, wrt, ours, upstream)

        return value, backward

    def _prepare(
        self, place: Place, arrays: Arrays, options: Options, wrt: Positions
    ) -> tuple[Call, Products]:
        layouts = tuple(None if array is None else place.layout(array) for array in arrays)
        call = check(self._signature, layouts, options, wrt)
        return call, products_for(place, arrays[HIDDEN], arrays[MATRIX], call.real)


def _upstream(place: Place, call: Call, given: Any) -> Any:
    upstream, _ = accept_upstream(NAME, given, place)
    if type(upstream) is float:
        return upstream
    check_upstream(NAME, upstream, place, call.result_shape)
    return place.readable(upstream, call.real)


def _for_each_row(place: Place, call: Call, upstream: Any) -> Any:
    count = math.prod(call.rows)
    if type(upstream) is float or not upstream.shape:
        return place.full((count,), upstream, call.real)
    return upstream.reshape(count)


def _finish(
    place: Place, arrays: Arrays, wrt: Positions, sums: list[Any], upstream: Any
) -> tuple[Any, ...]:
    """Scale the sums in place, and only then round them, so that a scaled loss keeps small ones."""
    if (place.gpu and type(upstream) is not float) or upstream != 1:
        for array in sums:
            array *= upstream
    types = (place.layout(arrays[position])[1] for position in wrt)
    return tuple(place.readable(array, dtype) for array, dtype in zip(sums, types, strict=True))
