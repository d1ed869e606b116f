"""The counter-based generator behind `te.uniform`, as integer arithmetic for any target.

The seed and the leading indices make a 64-bit key, with SplitMix64's mixing. The last index then
goes through two keyed rounds of 32 bits, which is what vector units multiply fastest. Results
must stay the same from one release to the next.
"""

from tvmops.ir.graph import Node, cast, const

BITS = 24  # All that a float32 holds, so that float64 draws the same numbers.
STEP = 0x9E3779B97F4A7C15
WIDE = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # Shifts and factors.
NARROW = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))


def random_bits(*counters: Node) -> Node:
    key, (*leading, last) = const(0, "uint64"), (cast(each, "uint64") for each in counters)
    for counter in leading:
        key = _mixed(key + (counter + 1) * const(STEP, "uint64"), WIDE)
    low, high = cast(last, "uint32"), cast(last >> 32, "uint32")
    bits = _mixed(_xor(low, cast(key, "uint32")), NARROW) + cast(key >> 32, "uint32")
    return cast(_mixed(bits + high * const(NARROW[0][1], "uint32"), NARROW) >> (32 - BITS), "int32")


def _mixed(bits: Node, rounds: tuple[tuple[int, int], ...]) -> Node:
    for shift, factor in rounds:
        bits = _xor(bits, bits >> shift) * const(factor, bits.dtype)
    return bits


def _xor(a: Node, b: Node) -> Node:
    return (a | b) & ~(a & b)
