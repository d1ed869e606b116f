"""Converts between the type in which an array is stored and that of the arithmetic."""

from tvmops.ir.graph import Buffer, Node, apply, bits_as, cast, select
from tvmops.runtime.dtypes import INDEX, item_size
from tvmops.schedules.rounding import toward_16_bits


def storage(buffer: Buffer) -> str:
    return {"bfloat16": "uint16", "bool": "uint8"}.get(buffer.dtype, buffer.dtype)


def widened(stored: Node, buffer: Buffer, dtype: str) -> Node:
    if buffer.dtype == "bfloat16":
        stored = bits_as(cast(stored, "uint32") << 16, "float32")
    return cast(stored, dtype)


def narrowed(value: Node, buffer: Buffer) -> Node:
    if buffer.dtype == "bfloat16":  # Round to the nearest, and a tie to the even one.
        single = toward_16_bits(value)
        bits = bits_as(single, "uint32")
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return cast(select(apply("isnan", single), 0x7FC0, rounded), "uint16")
    if buffer.dtype == "float16":  # No x86 level that we build for converts from float64.
        value = toward_16_bits(value)
    if value.op == "cast" and value.dtype == INDEX and item_size(buffer.dtype) == 1:
        value = cast(value.args[0], "int32")  # It has saturated, and AVX2 has no wider conversion.
    return cast(value, storage(buffer))
