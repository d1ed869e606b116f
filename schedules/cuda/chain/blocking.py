"""Picks a pass's tasks from the sizes alone, and each kernel's tiles to fit its registers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tvmops.ir.graph import Node, ceil_div, const, maximum, minimum, select, times
from tvmops.runtime.dtypes import item_size
from tvmops.schedules.cuda.chain.passes import ChainPass, Product
from tvmops.schedules.cuda.emitter import WARP
from tvmops.schedules.cuda.schedule import ENOUGH_BLOCKS
from tvmops.schedules.cuda.tiles.fragments import SIDE

# Of a thread's 255. The rest hold operands, addresses and rows' values. Tuning may risk a spill.
_TILE_REGISTERS, _TUNED_REGISTERS = 160, 192
_LIGHT_MAP = 32  # Instructions for each pair. A longer map needs the registers of a second strip.
_PART_STEP = 128  # A part has a multiple of so many inner points, which every tile divides.
_PART_POINTS = 256  # The fewest that repay one more part.
_PART_SUMS = 2**23  # Elements that all the parts' sums may have together.


@dataclass(frozen=True)
class Blocking:
    """A task has `rows` outer points, of which each warp has a `strip`, and tiles of `columns`.

    Along each axis of the batch, and the blocks of rows, either `apart` go to different tasks or
    `in_turn` follow each other. Too few tasks are multiplied by `parts` of the inner axis.
    """

    rows: int
    strip: int
    columns: int
    registers: int
    apart: list[Node]
    in_turn: list[Node]
    parts: Node
    part_points: Node
    one_chunk: bool = False  # Whether the kernel is only for features that are no more.
    tight: bool = False  # Whether it has no registers to spare for addresses.

    @property
    def threads(self) -> int:
        return self.rows // self.strip * WARP

    @property
    def tasks(self) -> Node:
        return times(self.apart) * self.parts

    def chunks(self, product: Product) -> Node:
        count = maximum(ceil_div(product.along.extent, product.chunk), 1)
        return const(1) if self.one_chunk else count

    def fitted(self, p: ChainPass, one_chunk: bool = False, careful: bool = False) -> "Blocking":
        """Return it for one kernel. Its `columns` stay, where they decide the bits."""
        strip, columns, copies = self.strip, self.columns, 1 + careful
        light = one_chunk and p.cost <= _LIGHT_MAP and not p.along(p.c.pairs.inner)
        if not light or _registers(p, strip, columns, copies) > self.registers:
            strip = SIDE
        while p.on_tensor_cores and not p.c.peaks and columns > SIDE:
            fits = _registers(p, strip, columns, copies) <= self.registers - SIDE * careful
            if fits and (columns <= 2 * SIDE or not careful):
                break
            columns //= 2
        tight = _registers(p, strip, columns, copies) >= _TILE_REGISTERS
        return replace(self, strip=strip, columns=columns, one_chunk=one_chunk, tight=tight)


def blocking(p: ChainPass, knobs: Mapping[str, int]) -> Blocking:
    """On tensor cores the defaults are FlashAttention-2's: 128 by 64, with 4 warps or else 8."""
    rows, columns = (128, 64) if p.on_tensor_cores else (64, 32)
    rows, columns = SIDE if p.scatter else knobs.get("rows", rows), knobs.get("columns", columns)
    strip = min(max(rows // knobs.get("warps", 4), SIDE), 2 * SIDE)
    registers = _TUNED_REGISTERS if knobs else _TILE_REGISTERS
    while (p.c.peaks or not p.on_tensor_cores) and columns > SIDE:
        if _registers(p, SIDE, columns, 1) <= registers:
            break
        columns //= 2

    outer, inner = p.c.pairs.axes[-2:]
    apart, in_turn = p.counts(ceil_div(outer.extent, rows))
    units = maximum(times(apart), 1)
    sums = sum((product.along.extent for product in p.wide.values()), const(1))
    parts = minimum(ENOUGH_BLOCKS // units, inner.extent // _PART_POINTS)
    parts = minimum(parts, _PART_SUMS // (units * maximum(minimum(outer.extent, rows), 1) * sums))
    parts = maximum(select(p.c.shared(inner), 1, parts) if p.scatter else parts, 1)
    each = maximum(ceil_div(inner.extent, parts * _PART_STEP), 1) * _PART_STEP
    parts = maximum(ceil_div(inner.extent, each), 1)
    return Blocking(rows, strip, columns, registers, apart, in_turn, parts, each)


def _registers(p: ChainPass, strip: int, columns: int, copies: int) -> int:
    """A careful kernel keeps two `copies`, tables and weights. Register tiles need operands."""
    tiles = 0
    for leaf, table in p.tables.items():
        tiles += columns * item_size(leaf.dtype) * (copies + 2 * table.unit.compensates)
    for consumer, product in p.wide.items():
        tiles += product.chunk * item_size(consumer.total.dtype) * (1 + product.unit.compensates)
    return strip * tiles // (4 * WARP)
