"""A head's logits, followed through the model's own code to its cross-entropy."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from tvmops.integrations.torch.autograd import call
from tvmops.integrations.transformers import rounding
from tvmops.integrations.transformers.deferred import Args, Deferred
from tvmops.ops.softmax_with_cross_entropy import softmax_with_cross_entropy
from tvmops.runtime.linear.operator import linear_of

_LINEAR_CROSS_ENTROPY = linear_of(softmax_with_cross_entropy)
_LOSS_OPTIONS = ("ignore_index", "reduction", "label_smoothing")


@dataclass(frozen=True)
class Formula:
    """z = scale * (hidden @ matrix.T + bias), or cap * tanh(z) if there is a cap."""

    hidden: Any
    matrix: Any
    bias: Any
    operand: Any  # The type in which the head would multiply.
    dtype: Any
    scale: float = 1.0
    cap: float | None = None

    def after(self, name: str, *args: Any, **kwargs: Any) -> "Formula | None":
        """Return the formula of an operation's result, if it has this form too."""
        hidden, (classes, features) = self.hidden, self.matrix.shape
        if name in ("float", "to", "contiguous"):
            like = getattr(hidden.new_empty(0, dtype=self.dtype), name)(*args, **kwargs)
            fits = like.is_cpu and like.is_floating_point()
            return replace(self, dtype=like.dtype) if fits else None
        if name == "tanh" and self.cap is None and not kwargs:
            return replace(self, cap=1.0)
        if kwargs or not args:
            return None
        first = args[0]
        if name in ("view", "reshape"):
            *rows, last = first if isinstance(first, tuple | list) else args
            return (
                replace(self, hidden=hidden.reshape(*rows, features)) if last == classes else None
            )
        if name == "getitem" and _picks_rows(first, hidden.ndim):
            return replace(self, hidden=hidden[first])
        if name in ("mul", "rmul", "truediv") and isinstance(first, int | float) and first > 0:
            factor = 1 / first if name == "truediv" else first
            if self.cap is None:
                return replace(self, scale=self.scale * factor)
            return replace(self, cap=self.cap * factor)
        if name == "add" and self.cap is None and _is_bias(first, classes, hidden.ndim):
            more = first.reshape(classes) / self.scale
            bias = more if self.bias is None else self.bias + more
            return replace(self, bias=bias, dtype=torch.promote_types(self.dtype, first.dtype))
        return None

    def cross_entropy(self, target: Any, **options: Any) -> Any:
        """Return `F.cross_entropy` of the logits, or None for a use that language models lack."""
        given = {name: value for name, value in options.items() if value is not None}
        if self.hidden.ndim != 2 or target.ndim != 1 or any(n not in _LOSS_OPTIONS for n in given):
            return None
        hidden, bias, scale = self.hidden, self.bias, self.scale * (self.cap or 1)
        if not math.isclose(scale, 1, rel_tol=1e-12):
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        given |= {"bias": bias, "softcap": self.cap}
        operator, matrix = _LINEAR_CROSS_ENTROPY, self.matrix
        if self.operand == torch.bfloat16 and rounding.IS_FASTER:
            operator = rounding.linear_cross_entropy
            hidden, matrix = hidden.bfloat16(), matrix.bfloat16()
        loss = call(operator, (hidden, matrix, target), given)
        return loss if torch.is_autocast_enabled("cpu") else loss.to(self.dtype)


class Logits(Deferred):
    def __init__(
        self, function: Any, args: Args, kwargs: Any, formula: Formula, source: Any = None
    ) -> None:
        super().__init__(function, args, kwargs)
        self._formula, self._source = formula, source
        self._has_loss = False

    @property
    def _first(self) -> "Logits":
        """Return the head's own result, which knows what became of all that were made of it."""
        return self if self._source is None else self._source

    @property
    def is_spent(self) -> bool:
        """Tell whether the loss was worked out, and nothing has needed the numbers."""
        return self._first._has_loss and self._first._tensor is None

    @property
    def shape(self) -> Any:
        return torch.Size((*self._formula.hidden.shape[:-1], self._formula.matrix.shape[0]))

    @property
    def dtype(self) -> Any:
        return self._formula.dtype

    @property
    def device(self) -> Any:
        return self._formula.hidden.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def fused(self, name: str, function: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        if args[0] is not self or self._first._tensor is not None:  # It may have been changed.
            return None
        if name == "cross_entropy":
            loss = self._formula.cross_entropy(*args[1:], **kwargs)
            self._first._has_loss = loss is not None
            return loss
        formula = self._formula.after(name, *args[1:], **kwargs)
        return None if formula is None else Logits(function, args, kwargs, formula, self._first)


def _picks_rows(index: Any, axes: int) -> bool:
    if not isinstance(index, tuple) or not all(i is ... or isinstance(i, slice) for i in index):
        return False
    short = len(index) < axes and not any(i is ... for i in index)
    return short or index[-1] == slice(None)


def _is_bias(value: Any, classes: int, axes: int) -> bool:
    if not isinstance(value, torch.Tensor) or not 0 < value.ndim <= axes:
        return False
    return value.numel() == value.shape[-1] == classes
