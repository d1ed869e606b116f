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


def peers(bundled: bool) -> list[Contender]:
    """Return the peers. A bundle is timed without importing TVM."""
    return [peer for peer in PEERS if not (bundled and peer is STOCK)]
