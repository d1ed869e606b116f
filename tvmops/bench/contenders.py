"""The benchmark's contenders: tvmops, its peers and the copy, and which of them take part."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tvmops.bench.task import Task, parts_of


@dataclass(frozen=True)
class Contender:
    """`prepare` names a function in this package, from a `Task` to a `TimedCall`.

    It is a name so that only the contender's own process imports its library, `needs`.
    It takes part only for an operator that has the part named by `form`.
    """

    name: str
    prepare: str
    needs: str | None = None
    form: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)


# Without huge pages, PyTorch spends much of a large call in page faults. NumPy asks for them.
_SMALL_PAGES = {"THP_MEM_ALLOC_ENABLE": "0"}
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
# Its pool of compiling processes takes longer to start than these few kernels take to build.
_NO_POOL = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}

OURS = Contender("tvmops", "ours:prepare")
COPY = Contender("copy", "threaded_copy:prepare")
BUILT_IN = Contender("built-in", "ours:built_in", form="built-in")
STOCK = Contender("TVM stock", "stock_peer:prepare", "tvm", "gradient")  # TVM derives none.
PEERS = (
    Contender("torch", "torch_peer:eager", "torch", "torch", _SMALL_PAGES),
    Contender("torch THP", "torch_peer:eager", "torch", "torch", _HUGE_PAGES),
    Contender("torch.compile", "torch_peer:compiled", "torch", "torch", _SMALL_PAGES),
    Contender("torch.compile THP", "torch_peer:compiled", "torch", "torch", _HUGE_PAGES),
    Contender("torch fused", "torch_peer:fused", "torch", "fused", _HUGE_PAGES),
    Contender("jax.jit", "jax_peer:prepare", "jax", "jax", {"JAX_PLATFORMS": "cpu"}),
    Contender("NumPy", "numpy_peer:prepare", form="numpy"),
    STOCK,
)

CUDA_OURS = Contender(OURS.name, "on_gpu:ours")
CUDA_COPY = Contender(COPY.name, "on_gpu:copy")
CUDA_BUILT_IN = Contender(BUILT_IN.name, "on_gpu:built_in", form=BUILT_IN.form)
CUDA_PEERS = (
    Contender("torch", "on_gpu:eager", "torch", "torch"),
    Contender("torch.compile", "on_gpu:compiled", "torch", "torch", _NO_POOL),
    Contender("Liger", "on_gpu:liger", "liger_kernel", "liger"),
    Contender("QuACK", "on_gpu:quack", "quack", "quack"),
)


def lineup(*tasks: Task) -> list[Contender]:
    """Return all who are timed on any of these tasks of one device: ours first, the copy last."""
    if tasks[0].workload.device == "cuda":
        everyone = [CUDA_OURS, *CUDA_PEERS, CUDA_BUILT_IN, CUDA_COPY]
    else:
        everyone = [OURS, *PEERS, BUILT_IN, COPY]
    return [c for c in everyone if any(takes_part(c, task) for task in tasks)]


def takes_part(contender: Contender, task: Task) -> bool:
    """Stock TVM is timed on the built-in losses only, and a bundle is timed without TVM."""
    if contender is STOCK and (task.bundle or not task.operator._signature.is_loss):
        return False
    return contender.form is None or contender.form in parts_of(task.operator)
