"""Registers an operator with PyTorch's dispatcher, so that a graph can hold it."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tvmops.errors import InvalidArgumentError, UnsupportedError
from tvmops.integrations.torch.backends import check_dense, numpy_dtype, torch_dtype
from tvmops.integrations.torch.double_backward import no_double_backward
from tvmops.runtime.cuda.backends import find_gpu
from tvmops.runtime.differentiable import Differentiable, Options, Positions
from tvmops.runtime.linear.operator import LinearCrossEntropy
from tvmops.runtime.options import Deferred

_TYPES = {"reduction": "str", "axis": "int", "int": "SymInt"}
_REGISTERED: dict[Hashable, "CustomOps"] = {}


def custom_ops(operator: Differentiable[...]) -> "CustomOps":
    """Return an operator's ops, which stay registered until the process ends."""
    fingerprint = operator._fingerprint()
    key = id(operator._signature), fingerprint  # Equal functions in `transform` share both.
    if key not in _REGISTERED:
        _REGISTERED[key] = CustomOps(operator, fingerprint)
    _REGISTERED[key].operator = operator
    return _REGISTERED[key]


class CustomOps:
    """The ops `torch.ops.tvmops.NAME`, `NAME_gradients` and perhaps `NAME_early`.

    Each takes the operator's inputs and then all its options, by position. The second takes `wrt`
    and `upstream` before them. The third takes `wrt`, and is for a loss whose forward pass works
    out the gradients: it returns them after the value, for an upstream of 1.

    Last comes an optional tensor for each float option, which takes that option's place.

    An operator that may return a tuple returns a list, and takes its upstreams as one. A tuple's
    list ends in `nothing`, which tells a tuple of one result from the result alone. That also
    stands for no upstream, since `torch.jit.trace` takes no list that may hold None.
    """

    def __init__(self, operator: Differentiable[...], fingerprint: Hashable) -> None:
        self.operator, self._fingerprint = operator, fingerprint
        signature = operator._signature
        self.name = _free_name(signature.name, operator.cache_key())
        self.is_fused = isinstance(operator, LinearCrossEntropy)
        types = ["Tensor" + "?" * spec.optional for spec in signature.inputs]
        types += [
            "str" if o.static else _TYPES.get(o.kind, o.kind) + "?" * o.optional
            for o in signature.options
        ]
        self._floats = [o.name for o in signature.options if o.kind == "float" and not o.static]
        self._listed = operator._may_return_tuple()
        arguments = ", ".join(
            [f"{kind} argument{i}" for i, kind in enumerate(types)]
            + [f"Tensor? changing{i}=None" for i in range(len(self._floats))]
        )
        self._count = len(signature.inputs)

        result = "Tensor[]" if self._listed else "Tensor"
        value = self._define("", f"({arguments}) -> {result}", self._value, self._fake_value)
        value.register_autograd(self._value_backward, setup_context=self._save)
        schema = f"(int[] wrt, {result} upstream, {arguments}) -> Tensor[]"
        self._gradients_op = self._define(
            "_gradients", schema, self._gradients, self._fake_gradients
        )
        if self.is_fused:
            schema = f"(int[] wrt, {arguments}) -> Tensor[]"
            fused = self._define("_early", schema, self._fused, self._fake_fused)
            fused.register_autograd(self._fused_backward, setup_context=self._save_fused)

    def _define(self, suffix: str, schema: str, real: Callable[..., Any], fake: Any) -> Any:
        name = f"tvmops::{self.name}{suffix}"
        op = torch.library.custom_op(name, real, mutates_args=(), schema=schema)
        op.register_fake(fake)
        return op

    def _split(
        self, arguments: Sequence[Any], read: Callable[[Any], Any]
    ) -> tuple[Sequence[Any], Options]:
        """Return the inputs and the options. `read` gives the value of one that is in a tensor."""
        names = [option.name for option in self.operator._signature.options]
        end = self._count + len(names)
        options = dict(zip(names, arguments[self._count : end], strict=True))
        static = (option.name for option in self.operator._signature.options if option.static)
        options |= {name: json.loads(options[name]) for name in static}
        # The dispatcher leaves out the last arguments, where they are None.
        tensors = zip(self._floats, arguments[end:], strict=False)
        return arguments[: self._count], options | {n: read(t) for n, t in tensors if t is not None}

    def _bound(self, arguments: Sequence[Any]) -> tuple[Any, Any, Options]:
        operator, (arrays, options) = self.operator, self._split(arguments, torch.Tensor.item)
        if operator._fingerprint() != self._fingerprint:
            raise UnsupportedError(
                f"{operator.__name__}: a value that the function reads has changed since PyTorch "
                "traced the call. Pass that value as an argument, or call torch.compiler.reset()."
            )
        return *operator._bind((), dict(zip(operator._names, arrays, strict=True))), options

    def _value(self, *arguments: Any) -> Any:
        return self._returned(self.operator._evaluate(*self._bound(arguments)))

    def _returned(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return [*value, nothing(value[0])]
        return [value] if self._listed else value

    def _gradients(self, wrt: list[int], upstream: Any, *arguments: Any) -> list[Any]:
        bound = self._bound(arguments)
        if self._listed and len(upstream) > 1:
            upstream = [None if each.dtype is torch.bool else each for each in upstream]
        return list(self.operator._gradients(*bound, tuple(wrt), unlisted(upstream)))

    def _fused(self, wrt: list[int], *arguments: Any) -> list[Any]:
        assert isinstance(self.operator, LinearCrossEntropy)
        value, gradients = self.operator.fused_forward_backward(*self._bound(arguments), tuple(wrt))
        return [value, *gradients]

    def _fake_value(self, *arguments: Any, wrt: Positions = ()) -> Any:
        operator, (arrays, options) = self.operator, self._split(arguments, lambda _: Deferred(0.0))
        options |= {n: Deferred(v) for n, v in options.items() if isinstance(v, torch.SymInt)}
        first = arrays[0]
        for name, array in zip(operator._names, arrays, strict=True):
            if array is not None:
                check_dense(operator.__name__, name, array)
            if array is not None and array.device != first.device:
                raise InvalidArgumentError(
                    f"{operator.__name__}: {name} is on {array.device}, but the first input is on "
                    f"{first.device}. Move all the tensors to one device."
                )
        layouts: Any = [a if a is None else (tuple(a.shape), numpy_dtype(a.dtype)) for a in arrays]
        gpu = functools.partial(find_gpu, operator.__name__, first.device.index)
        found, is_tuple = operator._result_layouts(
            gpu if first.is_cuda else lambda: None, tuple(layouts), options, wrt
        )
        results = [first.new_empty(shape, dtype=torch_dtype(dtype)) for shape, dtype in found]
        return self._returned(tuple(results) if is_tuple else results[0])

    def _fake_gradients(self, wrt: list[int], upstream: Any, *arguments: Any) -> list[Any]:
        self._fake_value(*arguments, wrt=tuple(wrt))
        return [arguments[position].new_empty(arguments[position].shape) for position in wrt]

    def _fake_fused(self, wrt: list[int], *arguments: Any) -> list[Any]:
        value = self._fake_value(*arguments, wrt=tuple(wrt))
        return [value, *(value.new_empty(arguments[position].shape) for position in wrt)]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        end = len(inputs) - len(self._floats)
        ctx.save_for_backward(*inputs[: self._count], *inputs[end:])
        ctx.options = inputs[self._count : end]
        ctx.set_materialize_grads(not self._listed or len(output) == 1)

    def _value_backward(self, context: Any, upstream: Any) -> tuple[Any, ...]:
        needed = context.needs_input_grad
        wrt = [position for position, wanted in enumerate(needed[: self._count]) if wanted]

        def backward(saved: Sequence[Any], upstream: Any) -> Any:
            arrays, changing = saved[: self._count], saved[self._count :]
            return self._gradients_op(wrt, upstream, *arrays, *context.options, *changing)

        saved = context.saved_tensors
        if self._listed:
            upstream = [nothing(saved[0]) if u is None else u.to_dense() for u in upstream]
        else:
            upstream = upstream.to_dense()
        found = no_double_backward(self.operator.__name__, backward, saved, upstream)
        return _spread(wrt, found, len(needed))

    def _save_fused(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.wrt, arguments = inputs[0], inputs[1:]
        ctx.types = [arguments[position].dtype for position in ctx.wrt]
        ctx.save_for_backward(*output[1:])
        ctx.set_materialize_grads(False)

    def _fused_backward(self, context: Any, upstreams: Sequence[Any]) -> tuple[Any, ...]:
        def backward(gradients: Sequence[Any], upstream: Any) -> Any:
            return [(g * upstream).to(t) for g, t in zip(gradients, context.types, strict=True)]

        count = len(context.needs_input_grad)
        if upstreams[0] is None:  # What follows the loss gave it no gradient.
            return (None,) * count
        saved, upstream = context.saved_tensors, upstreams[0].to_dense()
        found = no_double_backward(self.operator.__name__, backward, saved, upstream)
        return None, *_spread(context.wrt, found, count - 1)


def nothing(like: Any) -> Any:
    return like.new_empty((0,), dtype=torch.bool)


def unlisted(found: Any) -> Any:
    """Return an op's results, or their upstreams, in the form that the operator has them."""
    if not isinstance(found, (list, tuple)):
        return found
    return found[0] if len(found) == 1 else tuple(found[:-1])


def _spread(wrt: Sequence[int], gradients: Sequence[Any], count: int) -> tuple[Any, ...]:
    return tuple(map(dict(zip(wrt, gradients, strict=True)).get, range(count)))


def _free_name(wanted: str, key: str) -> str:
    """Saved programs and PyTorch's own cache go by this name, so it follows what is computed."""
    stem = re.sub(r"\W", "_", wanted, flags=re.ASCII).strip("_") or "operator"
    stem += f"_{hashlib.sha256(key.encode()).hexdigest()[:10]}" if key else ""
    name, number = stem, 1
    while any(hasattr(torch.ops.tvmops, name + end) for end in ("", "_gradients", "_early")):
        number += 1
        name = f"{stem}_{number}"
    return name
