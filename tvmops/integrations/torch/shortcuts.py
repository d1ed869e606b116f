"""Repeats a small call on clean CPU tensors with as little Python as possible.

The general path takes several times as long as such a kernel, so the outcome of its checks is kept.
Anything unusual, a fault in the data too, goes back to that path.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tvmops.integrations.torch.backends import HOST_TENSORS, HostTensors, numpy_dtype, torch_dtype
from tvmops.integrations.torch.derivatives import Call, is_last_pass
from tvmops.integrations.torch.tracers import is_watched
from tvmops.runtime.arrays import HOST, HUGE_PAGES_FROM, address
from tvmops.runtime.backend import Shape
from tvmops.runtime.differentiable import Arrays, Options, Positions
from tvmops.runtime.operator import PLANS_KEPT, Operator
from tvmops.runtime.plan import Plan

PLAIN = (torch.Tensor, torch.nn.Parameter)
Arguments = tuple[
    Sequence[Any], Sequence[str]
]  # All the arguments, and the names of the last ones.
_ONE_THREAD_UP_TO = 1 << 12  # Elements, for which even asking for the thread count shows.


class _OneThread(HostTensors):
    def thread_count(self) -> int:
        return 1


class Shortcut:
    """Both passes of one kind of call. `sources` has each given input's place in the call."""

    def __init__(
        self, operator: Operator[...], plans: Sequence[Plan], arrays: Arrays, sources: Sequence[int]
    ) -> None:
        self.operator, (self.forward, self.backward), self.sources = operator, plans, sources
        self.fingerprint = operator._fingerprint()
        self.given = [position for position, array in enumerate(arrays) if array is not None]
        tiny = max(arrays[position].numel() for position in self.given) <= _ONE_THREAD_UP_TO
        self.backend = _OneThread() if tiny else HOST_TENSORS
        self.slots = [operator._names[position] for position in self.given]
        (self.result,) = self.backward.results
        self.new_result = _maker(self.result.shape, torch_dtype(self.result.dtype))
        self.ones = address(HOST.repeated(1.0, self.result.upstream_dtype))
        # For each gradient: its place among what autograd expects, its slot, and its maker.
        self.wanted = [
            (
                1 + self.given.index(position),
                self.backward.inputs[position].gradient_slot,
                _maker(tuple(arrays[position].shape), arrays[position].dtype),
            )
            for position in self.backward.wrt
        ]

    def call(self, values: Sequence[Any]) -> Any:
        """Return the result, or None if the general path must take over."""
        words, tensors, starts = self.forward.blank.copy(), [], []
        try:
            for slot, source in zip(self.slots, self.sources, strict=True):
                tensor = values[source]
                words[slot] = start = tensor.data_ptr()
                clean = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
                if not (clean and start) or start % tensor.itemsize:
                    return None
                tensors.append(tensor)
                starts.append(start)
        except RuntimeError:  # It is sparse, or has no memory.
            return None
        result = self.new_result()
        words[self.result.slot] = result.data_ptr()
        if self.forward.run(self.backend, words):
            return None
        words[self.result.slot] = 0
        return _record((result, self, words, starts), *tensors) if self.wanted else result

    def general_gradients(self, tensors: Sequence[Any], upstream: Any) -> tuple[Any, ...]:
        arrays = list(
            map(dict(zip(self.given, tensors, strict=True)).get, range(len(self.backward.inputs)))
        )
        pull, wrt = (
            functools.partial(self.operator._pull, HOST_TENSORS, self.backward),
            self.backward.wrt,
        )
        if is_last_pass([upstream]):
            return pull(arrays, upstream)
        call = Call(self.operator, self.backward.options, self.fingerprint, planned=pull)
        return tuple(map(call.gradients(arrays, [upstream], wrt).__getitem__, wrt))


class TvmopsSmall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, done: tuple[Any, ...], *tensors: Any) -> Any:
        context.call = done[1:]
        context.save_for_backward(*tensors)
        return done[0]

    @staticmethod
    def backward(context: Any, upstream: Any) -> tuple[Any, ...]:
        (shortcut, words, starts), tensors = context.call, context.saved_tensors
        found = [None] * (1 + len(tensors))
        usual = type(upstream) is torch.Tensor and not (torch.is_grad_enabled() or is_watched())
        usual = usual and forward_ad._current_level < 0
        unmoved = usual and [t.is_contiguous() and t.data_ptr() for t in tensors] == starts
        if unmoved and _has_memory(upstream):
            words, (at, step, _) = words.copy(), shortcut.result.upstream_slots
            if not upstream.ndim and (scale := upstream.item()) == 1:
                words[at] = shortcut.ones
            elif not upstream.ndim:
                repeated = HOST.repeated(scale, shortcut.result.upstream_dtype)
                words[at] = address(repeated)
            elif upstream.is_contiguous() and not upstream.is_neg():
                words[at], words[step] = upstream.data_ptr(), 1
            for place, slot, new in shortcut.wanted:
                found[place] = gradient = new()
                words[slot] = gradient.data_ptr()
            if words[at] and not shortcut.backward.run(shortcut.backend, words):
                return tuple(found)
        HOST_TENSORS.check_untraced(shortcut.operator.__name__)
        general = shortcut.general_gradients(tensors, upstream)
        for (place, _, _), gradient in zip(shortcut.wanted, general, strict=True):
            found[place] = gradient
        return tuple(found)


# Both passes skip PyTorch's Python around them, which is for torch.func and for a `vjp` method.
TvmopsSmall._backward_cls.apply = TvmopsSmall.backward
_record = super(torch.autograd.Function, TvmopsSmall).apply


def keep(
    operator: Any, key: Hashable, call: Arguments, arrays: Arrays, options: Options, wrt: Positions
) -> None:
    """After a call has succeeded, make its shortcut if the kernels read the tensors as they are."""
    given = [array for array in arrays if array is not None]
    if key in operator._shortcuts or any(array.nbytes >= HUGE_PAGES_FROM for array in given):
        return
    values, keywords = call
    count = len(values) - len(keywords)
    places = operator._inputs(tuple(range(count)), {k: count + i for i, k in enumerate(keywords)})
    sources = [place for place, array in zip(places, arrays, strict=True) if array is not None]
    plans = [operator._plan(HOST_TENSORS, arrays, positions, options) for positions in ((), wrt)]
    types = tuple(array if array is None else numpy_dtype(array.dtype) for array in arrays)
    direct = not (plans[0].is_tuple or plans[1].residuals) and all(
        how.dtype == dtype and not how.stand_in
        for plan in plans
        for how, dtype in zip(plan.inputs, types, strict=True)
    )
    result_bytes = math.prod(plans[0].results[0].shape) * plans[0].results[0].dtype.itemsize
    if (
        direct
        and all(type(values[i]) in PLAIN for i in sources)
        and 0 < result_bytes < HUGE_PAGES_FROM
    ):
        if len(operator._shortcuts) >= PLANS_KEPT:
            operator._shortcuts.clear()
        operator._shortcuts[key] = Shortcut(operator, plans, arrays, sources)


def _has_memory(tensor: Any) -> bool:
    try:
        return bool(tensor.data_ptr())
    except RuntimeError:  # It is sparse, or inside torch.vmap.
        return False


def _maker(shape: Shape, dtype: Any) -> Any:
    """Return a function that makes an empty tensor. A model is quicker to read than arguments."""
    with torch.inference_mode(False):
        model = torch.empty((), dtype=dtype, device=HOST_TENSORS.device).expand(shape)
    return functools.partial(torch.empty_like, model, memory_format=torch.contiguous_format)
