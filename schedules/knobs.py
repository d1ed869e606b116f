"""What tuning may change in each rule. A rule gives its own default where it reads a knob.

Every value gives right results, so a record can cost speed and never a number. This file needs
no TVM, so that a tuning log can be checked without it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tvmops.ir.graph import Node, substitute

RULE = "rule"  # The knob that names a rule to use wherever it can run, preferred or not.

_UNROLL = (1, 2, 4, 8)  # Vectors in each turn of a loop.
_WIDTH = (0, 1)  # How many times the vectors are halved.
_SWITCH = (0, 1)
_LOCALITY = (0, 1, 2, 3, 4)  # No prefetch, or LLVM's locality plus 1: from "once" to "keep in L1".
_CHUNK = (2048, 4096, 8192, 32768, 131072)

Space = Mapping[str, Mapping[str, tuple[int, ...]]]

CPU: Space = {
    "elementwise": {"unroll": _UNROLL, "halved": _WIDTH, "chunk": _CHUNK},
    "strided_rows": {"vectors": (1, 2, 4, 8), "ahead": (0, 1, 2, 4, 8, 16), "save": _SWITCH},
    "narrow_rows": {"vectors": (1, 2, 4), "save_loads": _SWITCH, "save": _SWITCH},
    "huge_rows": {"unroll": _UNROLL, "chunk": _CHUNK, "save": _SWITCH},
    "wide_rows": {
        "unroll": _UNROLL,
        "halved": _WIDTH,
        "save": _SWITCH,
        "fetch_inputs": _LOCALITY,
        "fetch_results": _LOCALITY,
    },
    "product": {
        "vectors": (2, 3, 4),  # In a row of a tile, which has as many rows as the registers allow.
        "depth": (128, 192, 256, 384),  # The terms in a block. More would cost accuracy.
        "rows": (128, 256, 512, 1024, 2048),
        "columns": (64, 128, 192, 256, 384, 512),
        "results": (2**18, 2**19, 2**20, 2**21),  # In a task.
    },
    "chain": {
        "rows": (64, 128, 256, 512),  # Outer points in a block, whose operands are packed once.
        "columns": (32, 64, 96, 128, 192, 256),  # Inner points in a tile.
    },
}

_TILE_BYTES = (16, 32, 64, 128)
_SEGMENT = (4096, 8192, 16384, 65536)

CUDA: Space = {
    "elementwise": {"tile_bytes": _TILE_BYTES, "segment": _SEGMENT, "block": (128, 256, 512)},
    "strided_rows": {"team": (1, 2, 4, 8, 16, 32), "resident": _SWITCH},
    "huge_rows": {"tile_bytes": _TILE_BYTES, "segment": _SEGMENT, "block": (128, 256, 512)},
    "team_rows": {
        "tile_bytes": _TILE_BYTES,
        "team": (1, 2, 4, 8, 16, 32, 64, 128, 256, 512),
        "block": (32, 64, 128, 256, 512),
        "resident": _SWITCH,
    },
    # These are for 16 bits. A rule shrinks a tile that its registers cannot hold.
    "product": {
        "rows": (64, 128, 256),
        "columns": (64, 128, 256),
        "depth": (32, 64),  # The terms in a stage of the pipeline.
        "warps": (4, 8),
        "stages": (2, 3, 4, 5),
    },
    "chain": {
        "rows": (64, 128),  # Outer points in a block.
        "columns": (32, 64, 128),  # Inner points in a tile.
        "warps": (2, 4, 8),
    },
}


@dataclass(frozen=True)
class Knobs:
    """A kernel's settings, each named `rule.knob`, and the sizes that it is specialised on."""

    settings: Mapping[str, int | str] = field(default_factory=dict)
    known: Mapping[Node, Node] = field(default_factory=dict)

    def of(self, rule: str) -> dict[str, int]:
        named = ((name.partition("."), value) for name, value in self.settings.items())
        return {knob: int(value) for (owner, _, knob), value in named if owner == rule}

    def specialised(self, node: Node) -> Node:
        return substitute(node, self.known)


def problem(space: Space, settings: Mapping[str, object]) -> str | None:
    """Say what is wrong with a record's settings, if anything."""
    for name, value in settings.items():
        rule, _, knob = name.partition(".")
        allowed = tuple(space) if name == RULE else space.get(rule, {}).get(knob)
        if allowed is None:
            return f"there is no setting named {name!r}"
        if type(value) is not type(allowed[0]) or value not in allowed:
            choices = ", ".join(map(str, allowed))
            return f"{name} must be one of {choices}, but the record gives {value!r}"
    return None
