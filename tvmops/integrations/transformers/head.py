"""Fuses a model's last layer with its loss."""

import inspect
import threading
from dataclasses import dataclass
from typing import Any

import torch

from tvmops.integrations.torch.sdpa import autocast_type
from tvmops.integrations.transformers.logits import Formula, Logits
from tvmops.integrations.transformers.replacement import (
    Declined,
    Forward,
    Module,
    Replacement,
    is_hooked,
    own_forward,
    takes,
)

_running = threading.local()  # Its `head` is that of the model which this thread gave labels.


def proposals(model: Module, *_: Any) -> list[Replacement]:
    head, names = model.get_output_embeddings(), list(inspect.signature(model.forward).parameters)
    if head is None or "labels" not in names:
        raise Declined("the model has no head over a vocabulary with a loss")
    if own_forward(head) is not torch.nn.Linear.forward:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise Declined(f"the head is a {kind}, and not a plain linear layer")
    return [FusedLoss(names.index("labels"), vars(model).get("_loss_function"))]


@dataclass(frozen=True)
class FusedLoss(Replacement):
    """Has the head defer its logits in a call with labels, and keeps them out of the output."""

    labels_position: int
    loss_function: Any  # The one that was confirmed, or None for the library's.

    def install(self, module: Module) -> None:
        super().install(module)
        _Head().install(module.get_output_embeddings())

    def inspect(self, output: Any) -> None:
        values = output if isinstance(output, tuple) else (output.get("logits"),)
        if any(torch.is_tensor(value) and value.ndim for value in values[:2]):
            raise Declined("the model needs its logits for more than one plain cross-entropy")

    def run(self, module: Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        by_position = len(args) > self.labels_position
        labels = args[self.labels_position] if by_position else kwargs.get("labels")
        if labels is None or getattr(module, "_loss_function", None) is not self.loss_function:
            return forward(module, *args, **kwargs)
        head = module.get_output_embeddings()
        if type(head) is torch.nn.Linear and not torch.compiler.is_compiling():
            _Head().install(head)  # Resizing the vocabulary makes a new one.
        _running.head = head
        try:
            output = forward(module, *args, **kwargs)
        finally:
            _running.head = None
        if isinstance(output, tuple):
            return tuple(_settled(value) for value in output)
        if any(isinstance(value, Logits) for value in output.values()):
            return type(output)(**{name: _settled(value) for name, value in output.items()})
        return output


class _Head(Replacement):
    def run(self, module: Module, forward: Forward, /, input: Any) -> Any:
        matrix, bias = module.weight, module.bias
        awaited = getattr(_running, "head", None) is module and "forward" not in module.__dict__
        if not awaited or is_hooked(module) or not takes(input, matrix, bias):
            return forward(module, input)
        arrays, dtype = (input, matrix, bias), autocast_type(input)
        return Logits(torch.nn.functional.linear, arrays, {}, Formula(*arrays, dtype, dtype))


def _settled(value: Any) -> Any:
    if isinstance(value, Logits):
        return None if value.is_spent else value.tensor()
    return value
