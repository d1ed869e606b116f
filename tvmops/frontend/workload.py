"""What an operator tells the benchmark: the calls to time, and how fast they should be."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True)
class Workload:
    """A call that the benchmark times, and the speed that it should show.

    `extra` maps an input to its type, or to None for the default, as `--with` does.
    `others` gives the sizes that `shape` does not, as for `make_inputs`.
    `wrt` names the gradients. The default is those of all the float inputs but labels.
    `out` names the input that takes the result, or in a tuple each of them, with None for a new
    array. Such a call has no gradient, and a PyTorch peer updates those tensors in place.
    `spread` is a standard deviation to which the first float input's samples are scaled.

    `target` is a speed-up over the fastest peer, and `peer_targets` are speed-ups over named ones.
    `time_limits` are the multiples of named contenders' times that ours may take.
    `copy_targets` are shares of a copy's bandwidth: where a row fits in a GPU's shared memory, and
    where it does not.
    """

    shape: tuple[int, ...]
    target: float | None = None
    dtype: str = "float32"
    extra: Mapping[str, str | None] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    others: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    gradient: bool = True
    wrt: tuple[str, ...] = ()
    out: str | tuple[str | None, ...] | None = None
    spread: float | None = None
    device: str = "cpu"
    peer_targets: Mapping[str, float] = field(default_factory=dict)
    time_limits: Mapping[str, float] = field(default_factory=dict)
    copy_targets: tuple[float, float] | None = None

    @property
    def outs(self) -> tuple[str | None, ...]:
        return (self.out,) if isinstance(self.out, str) else self.out or ()

    def without_targets(self) -> Self:
        return replace(self, target=None, peer_targets={}, time_limits={}, copy_targets=None)


def on_cuda(shape: tuple[int, ...], **fields: Any) -> list[Workload]:
    """Return the work on a GPU, in the two types that models use there."""
    return [Workload(shape, dtype=t, device="cuda", **fields) for t in ("bfloat16", "float32")]


def bound_by_memory(shape: tuple[int, ...], **fields: Any) -> list[Workload]:
    """Return work with so little arithmetic that it should match any peer, and nearly a copy."""
    return [
        Workload(shape, 1.0, **fields),
        Workload(shape, gradient=False, time_limits={"copy": 1.3}, **fields),
    ]
