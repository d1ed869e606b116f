"""The table of matrix instructions: tensor cores for 16 bits, and register tiles for the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tvmops.ir.factors import unmasked
from tvmops.ir.graph import Node, Operand, apply, loads
from tvmops.runtime.dtypes import item_size
from tvmops.schedules.cuda.emitter import LANE, WORD_BYTES, CudaEmitter, Registers, primitive, small
from tvmops.schedules.cuda.tiles.fragments import QUAD, SIDE, Fragments
from tvmops.schedules.cuda.tiles.panels import Panel

_LARGEST = {name: float(np.finfo(name).max) for name in ("float16", "float32", "float64")}
_LARGEST["bfloat16"] = (2 - 2**-7) * 2.0**127


@dataclass(frozen=True)
class Unit(ABC):
    """Multiplies 16 rows by 16 columns, `depth` terms at a time. Its operands are of `dtype`."""

    dtype: str

    @property
    @abstractmethod
    def depth(self) -> int: ...

    @property
    def compensates(self) -> bool:
        """Whether its sums are kept as accurate at any length, for twice the registers."""
        return item_size(self.dtype) > 2

    def holds(self, value: Node) -> Node:
        """Return the test that a value is finite as an operand."""
        return apply("abs", value) <= _LARGEST[self.dtype]

    def rounds(self, value: Node) -> bool:
        read = unmasked(value)[1]
        return value.dtype != self.dtype and (read.op != "load" or read.data.dtype != self.dtype)

    @abstractmethod
    def packed(self, emit: CudaEmitter, values: Registers) -> Registers:
        """Return values as operands."""

    def as_weights(self, emit: CudaEmitter, values: Registers) -> Registers:
        """Return a tile's values as `from_tile` takes them."""
        return self.packed(emit, values)

    @abstractmethod
    def read(
        self, emit: CudaEmitter, panel: Panel, first: tuple[Operand, Node], step: Node, left: bool
    ) -> Registers:
        """Return one step's operand for 16 points. They start at the sum of `first`'s two parts."""

    @abstractmethod
    def from_tile(self, emit: CudaEmitter, tile: Fragments, strip: Node, step: Node) -> Registers:
        """Return a left operand from 16 rows of a tile."""

    @abstractmethod
    def add(
        self, emit: CudaEmitter, sums: Fragments, at: tuple[Node, Node], a: Registers, b: Registers
    ) -> None:
        """Add one step's products to the sums from this row and slot on."""

    def multiply(
        self,
        emit: CudaEmitter,
        sums: Fragments,
        left: Callable[[Node, Node], Registers],
        right: Panel,
        columns: tuple[Operand, int],
        slot: Operand = 0,
    ) -> None:
        """Add a panel's terms to the sums from `slot` on. `columns` are the first, and their count.

        `left` gives the operand for a strip of 16 rows, and a step.
        """
        with emit.unrolled(right.terms // self.depth) as step:
            strips = [left(small(strip), step) for strip in range(sums.rows // 2)]
            with emit.unrolled(columns[1] // SIDE) as across:
                b = self.read(emit, right, (columns[0], across * SIDE), step, left=False)
                for strip, a in enumerate(strips):
                    self.add(emit, sums, (small(2 * strip), across * QUAD + slot), a, b)


class TensorCores(Unit):
    """`mma.sync.m16n8k16`, fed by `ldmatrix`. A register has two neighbouring terms."""

    depth = 16

    def packed(self, emit: CudaEmitter, values: Registers) -> Registers:
        pairs = Registers(emit, "uint32", values.count // 2)
        with emit.unrolled(pairs.count) as n:
            pairs[n] = primitive(f"pair_{self.dtype}", "uint32", values[2 * n], values[2 * n + 1])
        return pairs

    def read(
        self, emit: CudaEmitter, panel: Panel, first: tuple[Operand, Node], step: Node, left: bool
    ) -> Registers:
        # The left's four matrices go down first, and the right's along the sum first.
        point, term = (LANE // 8 % 2 * 8, LANE // 16 * 8)[:: 1 if left else -1]
        along_sum, held = panel.source.along_sum, Registers(emit, "uint32", 4)
        point, term = (point + LANE % 8, term) if along_sum else (point, term + LANE % 8)
        place = panel.at((point + first[0], term), (first[1], step * self.depth))
        emit.do(f"load_matrices<{str(not along_sum).lower()}>", held.pointer(), place)
        return held

    def from_tile(self, emit: CudaEmitter, tile: Fragments, strip: Node, step: Node) -> Registers:
        held = Registers(emit, "uint32", 4)
        with emit.unrolled(4) as n:
            held[n] = tile.values[tile.index(strip * 2 + n % 2, step * QUAD) // 2 + n // 2]
        return held

    def add(
        self, emit: CudaEmitter, sums: Fragments, at: tuple[Node, Node], a: Registers, b: Registers
    ) -> None:
        with emit.unrolled(2) as half:
            rows = (sums.values.pointer(sums.index(at[0] + n, at[1] + 2 * half)) for n in (0, 1))
            emit.do(f"mma_{self.dtype}", *rows, a.pointer(), b.pointer(2 * half))


class RangedTensorCores(TensorCores):
    """Weights times float16, in `mma.sync.m16n8k8`: TF32 is float16 with float32's range.

    A lane has two neighbouring terms of both operands, and gives them as its terms t and t + 4.
    """

    def holds(self, value: Node) -> Node:
        return apply("abs", value) <= _LARGEST["bfloat16"]

    def as_weights(self, emit: CudaEmitter, values: Registers) -> Registers:
        rounded = Registers(emit, "uint32", values.count)
        with emit.unrolled(values.count) as n:
            rounded[n] = primitive("to_tf32", "uint32", values[n])
        return rounded

    def from_tile(self, emit: CudaEmitter, tile: Fragments, strip: Node, step: Node) -> Registers:
        held = Registers(emit, "uint32", 8)
        with emit.unrolled(8) as n:
            held[n] = tile.values[tile.index(strip * 2 + n % 2, step * QUAD + n // 2)]
        return held

    def add(
        self, emit: CudaEmitter, sums: Fragments, at: tuple[Node, Node], a: Registers, b: Registers
    ) -> None:
        with emit.unrolled(2) as k, emit.unrolled(2) as half:
            rows = (sums.values.pointer(sums.index(at[0] + n, at[1] + 2 * half)) for n in (0, 1))
            emit.do("mma_tf32_by_float16", *rows, a.pointer(4 * k), b[2 * half + k])


class RegisterTiles(Unit):
    """Fused multiply-adds. A lane reads a word of terms for each of its rows and slots."""

    @property
    def depth(self) -> int:
        return WORD_BYTES // item_size(self.dtype)

    def packed(self, emit: CudaEmitter, values: Registers) -> Registers:
        return values

    def read(
        self, emit: CudaEmitter, panel: Panel, first: tuple[Operand, Node], step: Node, left: bool
    ) -> Registers:
        depth, own = self.depth, (LANE // QUAD if left else LANE % QUAD * 2) + first[0]
        together = 1 if left else 2  # A lane's points that are neighbours.
        held = Registers(emit, self.dtype, 2 * together * depth)
        if panel.source.along_sum:
            with emit.unrolled(2 * together) as n:
                place = panel.at(
                    (own, 0), (first[1] + n // together * 8 + n % together, step * depth)
                )
                emit.do(f"recall<{depth}>", held.pointer(n * depth), place)
            return held
        with emit.unrolled(2) as half, emit.unrolled(depth) as k:
            word = Registers(emit, self.dtype, together)
            place = panel.at((own, 0), (first[1] + half * 8, step * depth + k))
            emit.do(f"recall<{together}>", word.pointer(), place)
            with emit.unrolled(together) as n:
                held[(half * together + n) * depth + k] = word[n]
        return held

    def from_tile(self, emit: CudaEmitter, tile: Fragments, strip: Node, step: Node) -> Registers:
        held = Registers(emit, self.dtype, 2 * self.depth)
        with emit.unrolled(2) as n, emit.unrolled(self.depth) as k:
            held[n * self.depth + k] = tile.from_quad(strip * 2 + n, step * self.depth + k, True)
        return held

    def add(
        self, emit: CudaEmitter, sums: Fragments, at: tuple[Node, Node], a: Registers, b: Registers
    ) -> None:
        with emit.unrolled(self.depth) as k, emit.unrolled(2) as row, emit.unrolled(QUAD) as slot:
            index = sums.index(at[0] + row, at[1] + slot)
            factors = a[row * self.depth + k], b[slot * self.depth + k]
            sums.values[index] = apply("fma", *factors, sums.values[index])


def unit_for(half: str | None, *operands: Node) -> Unit:
    """Tensor cores take no input that is wider. What is computed needs bfloat16's range."""
    dtype = operands[0].dtype
    inputs = (read.data for x in operands for read in loads([x]) if read.axes == x.axes)
    wider = (b for b in inputs if not b.temporary and b.dtype != half and item_size(b.dtype) > 1)
    in_range = half != "float16" or all(_is_exact_in_float16(x) for x in operands)
    return (
        TensorCores(half)
        if half and dtype == "float32" and in_range and not any(wider)
        else RegisterTiles(dtype)
    )


def unit_for_weights(half: str | None, right: Node) -> Unit:
    """The left operand is computed, and comes from registers."""
    unit = unit_for(half, right)
    return RangedTensorCores("float16") if unit == TensorCores("float16") else unit


def _is_exact_in_float16(x: Node) -> bool:
    if x.op == "select":
        return all(_is_exact_in_float16(branch) for branch in x.args[1:])
    if x.op == "cast":
        return _is_exact_in_float16(x.args[0])
    if x.op == "const":
        return x.data in (0, 1)
    stored = x.data.dtype if x.op == "load" else x.dtype
    return stored == "float16" or item_size(stored) == 1
