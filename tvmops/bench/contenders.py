"""Who is timed."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Contender:
    """`prepare` names a function in this package, from a `Task` to a `Call`.

    It is a name so that only the contender's own process imports its library, `needs`.
    """

    name: str
    prepare: str
    needs: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)


# Without huge pages, PyTorch spends much of a large call in page faults. NumPy asks for them.
_SMALL_PAGES = {"THP_MEM_ALLOC_ENABLE": "0"}
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}

OURS = Contender("tvmops", "ours:prepare")
COPY = Contender("copy", "threaded_copy:prepare")
STOCK = Contender("TVM stock", "stock_peer:prepare", "tvm")
PEERS = (
    Contender("torch", "torch_peer:eager", "torch", _SMALL_PAGES),
    Contender("torch THP", "torch_peer:eager", "torch", _HUGE_PAGES),
    Contender("torch.compile", "torch_peer:compiled", "torch", _SMALL_PAGES),
    Contender("torch.compile THP", "torch_peer:compiled", "torch", _HUGE_PAGES),
    Contender("jax.jit", "jax_peer:prepare", "jax", {"JAX_PLATFORMS": "cpu"}),
    STOCK,
)

CUDA_OURS = Contender(OURS.name, "on_gpu:ours")
CUDA_COPY = Contender(COPY.name, "on_gpu:copy")
CUDA_PEERS = (
    Contender("torch", "on_gpu:eager", "torch"),
    # Its pool of compiling processes takes longer to start than these few kernels take to build.
    Contender("torch.compile", "on_gpu:compiled", "torch", {"TORCHINDUCTOR_COMPILE_THREADS": "1"}),
    Contender("Liger", "on_gpu:liger", "liger_kernel"),
    Contender("QuACK", "on_gpu:quack", "quack"),
)


def lineup(device: str, bundled: bool) -> list[Contender]:
    """Return all who are timed, ours first and the copy last. A bundle is timed without TVM."""
    if device == "cuda":
        return [CUDA_OURS, *CUDA_PEERS, CUDA_COPY]
    return [OURS, *(peer for peer in PEERS if not (bundled and peer is STOCK)), COPY]
