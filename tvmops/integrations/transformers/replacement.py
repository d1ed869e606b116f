"""How one module's computation is replaced, and when the replacement steps aside."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import torch
from torch.nn.modules import module as every_module

Module: TypeAlias = Any  # torch.nn.Module, which mypy does not read.
Forward = Callable[..., Any]
_HOOKS_ON_RESULTS = ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks")


class Declined(Exception):
    """A module looks like a part, but is left alone. The message says why."""


class Replacement:
    """Stands between a module and its class's `forward`, so that the module's hooks still run."""

    scales: ClassVar[tuple[float, ...]] = (1.0,)  # Of the first input, to confirm it with.
    needs_parent: ClassVar[bool] = False  # To confirm it, since the parent completes its work.
    unused: ClassVar[str] = "it is called in a way that our kernel does not take"

    def install(self, module: Module) -> None:
        """A subclass, unlike a method on the instance, survives copying and wrapping."""
        if not hasattr(type(module), "_tvmops"):
            module.__class__ = _subclass(module.__class__)
        module._tvmops = self

    def inspect(self, output: Any) -> None:
        """Raise `Declined` if a trial's output shows that replacing would gain nothing."""

    def run(self, module: Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call in training mode. `forward` is the class's own function."""
        raise NotImplementedError


def takes(*tensors: Any) -> bool:
    """Tell whether our kernels should get these. No GPU has shown them to be as fast as its own."""
    plain = (torch.Tensor, torch.nn.Parameter)
    return all(t is None or (type(t) in plain and t.is_cpu and not t.is_nested) for t in tensors)


def is_recorded_eagerly() -> bool:
    """Generation records nothing, and `torch.compile` fuses elementwise work by itself."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def is_hooked(module: Module, ignoring: str | None = None) -> bool:
    """Tell whether a hook would see the module's result. Those from one package may not count."""
    tables = [getattr(module, name) for name in _HOOKS_ON_RESULTS]
    tables += [getattr(every_module, f"_global{name}") for name in _HOOKS_ON_RESULTS]
    hooks = [hook for table in tables for hook in table.values()]
    if ignoring:
        hooks = [h for h in hooks if not f"{getattr(h, '__module__', '')}".startswith(ignoring)]
    return len(hooks) > 0


def needs_its_result(module: Module, ignoring: str | None = None) -> bool:
    """As `is_hooked`, but checkpointing repeats the forward pass even if the hook has gone."""
    hooked = is_hooked(module, ignoring)
    if torch.compiler.is_compiling():
        return hooked
    if torch._C._current_graph_task_id() < 0:  # No backward pass is running.
        module._tvmops_was_hooked = hooked
    return hooked or getattr(module, "_tvmops_was_hooked", False)


def own_forward(module: Module) -> Forward:
    """Return the `forward` that a module's class had before any replacement."""
    return getattr(module, "_unpatched", type(module)).forward


@functools.cache
def _subclass(base: Any) -> type:
    @functools.wraps(base.forward)  # Trainer picks a data set's columns by this signature.
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._tvmops is None or not self.training:
            return base.forward(self, *args, **kwargs)
        return self._tvmops.run(self, base.forward, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (base,), self.__getstate__()

    # torch.compile allows each code object only a few graphs.
    own: Any = forward
    own.__code__ = own.__code__.replace(co_name=f"{base.__name__}_forward")
    # transformers looks classes up by these names.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = {"forward": forward, "__reduce_ex__": reduce, "_tvmops": None, "_unpatched": base}
    return type(base)(base.__name__, (base,), {"__doc__": base.__doc__, **names, **members})


def _blank(base: type) -> Any:
    return object.__new__(_subclass(base))
