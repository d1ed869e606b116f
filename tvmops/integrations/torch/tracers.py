"""Tells whether a tracer or a mode of PyTorch's is active. Modes have no public query."""

from torch._C import (
    DispatchKey,
    _dispatch_tls_is_dispatch_key_included,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Modes that trace before autograd, as with `make_fx(pre_dispatch=True)`, are on a stack apart.
_PRE_DISPATCH = DispatchKey.PreDispatch


def is_watched() -> bool:
    """Tell whether something watches the dispatcher, which a direct call of a kernel would skip."""
    return bool(
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_recorded() -> bool:
    """Tell whether what watches builds a graph or fakes tensors, where a FLOP counter only looks.

    Dynamo does not count: it breaks its graph at what it cannot record.
    """
    if is_dynamo_compiling() or not is_watched():
        return False
    return (
        _is_tracing()
        or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())
    )
