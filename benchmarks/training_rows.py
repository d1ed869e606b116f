"""What the training benchmark times: its rows, their contenders and their targets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tvmops.bench.measure import ROUNDS

MEGABYTE = 10**6
FUSED_MEMORY = 128 * MEGABYTE
SLOW_ROUNDS = 5  # A fused step takes the CPU seconds.
TINY_TOKENS, TINY_FEATURES, TINY_CLASSES = 24, 16, 301


@dataclass(frozen=True)
class Contender:
    """`loss` names a function of training_worker, so that only a worker imports PyTorch."""

    name: str
    loss: str
    huge_pages: bool = False


OURS = Contender("tvmops", "ours")
EAGER = Contender("torch", "eager")
EAGER_THP = Contender("torch THP", "eager", huge_pages=True)
COMPILED = Contender("torch.compile", "compiled")
COMPILED_THP = Contender("torch.compile THP", "compiled", huge_pages=True)
CHUNKED = Contender("torch chunked", "chunked", huge_pages=True)
PEERS = (EAGER, EAGER_THP, COMPILED, COMPILED_THP, CHUNKED)


@dataclass(frozen=True)
class Row:
    """With `features`, the loss follows a linear layer. Without, it is given the logits.

    With no `rounds`, the time is that of the one step whose memory is measured.
    `speedups` are speeds to reach over a peer's, and `time_limits` are times to stay within.
    """

    name: str
    tokens: int
    classes: int
    peers: tuple[Contender, ...]
    features: int | None = None
    rounds: int = ROUNDS
    half_ignored: bool = False
    speedups: Mapping[Contender, float] = field(default_factory=dict)
    time_limits: Mapping[Contender, float] = field(default_factory=dict)
    memory_limit: int | None = None

    def tiny(self) -> "Row":
        features = self.features and TINY_FEATURES
        classes = min(self.classes, TINY_CLASSES)
        return replace(self, tokens=TINY_TOKENS, features=features, classes=classes, rounds=1)

    def on_gpu(self) -> "Row":
        """Return it with every round, and with no peer that differs only in the host's pages."""
        peers = tuple(peer for peer in self.peers if peer not in (EAGER_THP, COMPILED_THP))
        return replace(self, peers=peers, rounds=ROUNDS)


_PLAIN_PEERS = (EAGER, EAGER_THP, COMPILED, COMPILED_THP)
_FUSED_PEERS = (EAGER, EAGER_THP, CHUNKED)
ROWS = (
    Row(
        "drop-in",
        tokens=512,
        classes=50257,
        peers=_PLAIN_PEERS,
        speedups={EAGER: 3, EAGER_THP: 3, COMPILED: 1.5, COMPILED_THP: 1.5},
    ),
    Row(
        "small",
        tokens=128,
        classes=10,
        peers=_PLAIN_PEERS,
        time_limits={EAGER: 1.5, EAGER_THP: 1.5},
    ),
    Row(
        "fused",
        tokens=2048,
        features=768,
        classes=50257,
        peers=_FUSED_PEERS,
        rounds=SLOW_ROUNDS,
        speedups=dict.fromkeys(_FUSED_PEERS, 1),
        memory_limit=FUSED_MEMORY,
    ),
    Row(
        "long",
        tokens=8192,
        features=768,
        classes=50257,
        peers=(EAGER,),
        rounds=0,
        memory_limit=FUSED_MEMORY,
    ),
    Row(
        "ignored",
        tokens=2048,
        features=768,
        classes=50257,
        peers=_FUSED_PEERS,
        rounds=SLOW_ROUNDS,
        half_ignored=True,
        speedups={EAGER: 1.7, EAGER_THP: 1.7},
    ),
)


@dataclass(frozen=True)
class Job:
    """A row and how to run it. It is sent to each contender's process."""

    row: Row
    device: str
    dtype: str
    threads: int
    bundle: Path | None
    chunk_bytes: int | None
