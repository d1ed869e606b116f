"""Drop-in replacements for PyTorch's cross-entropy and attention, and the loss of a linear head."""

from typing import Any

from tvmops import linear_cross_entropy, softmax_with_cross_entropy
from tvmops.errors import InvalidArgumentError, MissingPackageError
from tvmops.ops import BUILT_IN
from tvmops.ops.attention import attention_with_dropout
from tvmops.runtime.options import check_options
from tvmops.runtime.symbolic import differ, surely

try:
    import torch
except ModuleNotFoundError:
    raise MissingPackageError(
        "tvmops.torch: it needs PyTorch 2.8 or later, but none is installed."
    ) from None

from tvmops.integrations.torch.autograd import call
from tvmops.integrations.torch.custom_ops import custom_ops
from tvmops.integrations.torch.sdpa import scaled_dot_product_attention

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "cross_entropy",
    "scaled_dot_product_attention",
]


def cross_entropy(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    prior: torch.Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.cross_entropy`, with three options of `softmax_with_cross_entropy`.

    The classes are on axis 1, or on the only one. `prior` is what `label_smoothing` mixes in,
    `z_loss` adds that multiple of the squared log-sum-exp, and `softcap` bounds the logits by tanh.
    """
    if not (isinstance(input, torch.Tensor) and isinstance(target, torch.Tensor)):
        raise InvalidArgumentError(
            f"cross_entropy: input and target are of types {type(input).__name__} and "
            f"{type(target).__name__}, but must both be tensors."
        )
    if size_average is not None or reduce is not None:
        reduction = torch.nn.CrossEntropyLoss(size_average=size_average, reduce=reduce).reduction
    logits, labels, axis = input, target, 1 if input.ndim > 1 else 0
    soft = target.is_floating_point()
    if input.ndim > 2 and _has_classes_last(input):
        moved = input.movedim(1, -1)
        if not differ(target.shape, input.shape if soft else moved.shape[:-1]):
            logits, labels, axis = moved, target.movedim(1, -1) if soft else target, -1
    options = {
        "weight": weight,
        "prior": prior,
        "label_smoothing": label_smoothing,
        "ignore_index": ignore_index,
        "reduction": reduction,
        "axis": axis,
        "z_loss": z_loss,
        "softcap": softcap,
    }
    loss = call(softmax_with_cross_entropy, (logits, labels), options)
    dtype = input.dtype
    if soft:
        dtype = torch.promote_types(dtype, target.dtype)
        if isinstance(weight, torch.Tensor):
            dtype = torch.promote_types(dtype, weight.dtype)
    if dtype == loss.dtype:
        return loss
    autocast = not input.is_meta and torch.is_autocast_enabled(input.device.type)
    return loss.to(torch.promote_types(dtype, torch.float32) if autocast else dtype)


def _has_classes_last(input: torch.Tensor) -> bool:
    """Tell whether the classes lie side by side, as in a channels-last or transposed tensor."""
    return input.layout == torch.strided and not input.is_nested and surely(input.stride(1) == 1)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, with the further options of `cross_entropy`.

    `prior` moves with the module but is not in its `state_dict`, which is therefore PyTorch's.
    """

    def __init__(
        self,
        weight: torch.Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        prior: torch.Tensor | None = None,
        z_loss: float = 0.0,
        softcap: float | None = None,
    ) -> None:
        _check_tables("CrossEntropyLoss", weight, prior)
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.register_buffer("prior", prior, persistent=False)
        self.z_loss, self.softcap = z_loss, softcap

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            prior=self.prior,
            z_loss=self.z_loss,
            softcap=self.softcap,
        )


class LinearCrossEntropyLoss(torch.nn.Module):
    """`tvmops.linear_cross_entropy` with its options fixed. It owns neither matrix nor bias."""

    def __init__(
        self,
        *,
        weight: torch.Tensor | None = None,
        prior: torch.Tensor | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        reduction: str = "mean",
        z_loss: float = 0.0,
        softcap: float | None = None,
        chunk_bytes: int | None = None,
    ) -> None:
        _check_tables("LinearCrossEntropyLoss", weight, prior)
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("prior", prior, persistent=False)
        self.label_smoothing, self.ignore_index = label_smoothing, ignore_index
        self.reduction, self.z_loss, self.softcap = reduction, z_loss, softcap
        self.chunk_bytes = chunk_bytes
        check_options(linear_cross_entropy._signature, self._options())

    def forward(
        self,
        hidden: torch.Tensor,
        matrix: torch.Tensor,
        labels: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        tables = {"bias": bias, "weight": self.weight, "prior": self.prior}
        return linear_cross_entropy(hidden, matrix, labels, **tables, **self._options())

    def _options(self) -> dict[str, Any]:
        return {
            "label_smoothing": self.label_smoothing,
            "ignore_index": self.ignore_index,
            "reduction": self.reduction,
            "z_loss": self.z_loss,
            "softcap": self.softcap,
            "chunk_bytes": self.chunk_bytes,
        }


def _check_tables(module: str, weight: Any, prior: Any) -> None:
    for name, table in ("weight", weight), ("prior", prior):
        if table is not None and not isinstance(table, torch.Tensor):
            raise InvalidArgumentError(
                f"{module}: {name} is of type {type(table).__name__}, but must be a tensor or None."
            )


# With these registered, a process can load an exported program that holds the built-in operators.
for _operator in (*BUILT_IN.values(), linear_cross_entropy, attention_with_dropout):
    custom_ops(_operator)
