"""Short forms for the types, buffers and statements of TVM's low-level IR."""

from typing import Any

from tvm import ir, tirx

from tvmops.runtime.dtypes import INDEX


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def index(value: int) -> Any:
    return tirx.IntImm(INDEX, value)


def flat_buffer(
    name: str, dtype: str, size: int = 1 << 62, alignment: int = 1, scope: str = ""
) -> Any:
    """Declare memory. TVM assumes 64-byte alignment unless it is told otherwise."""
    return tirx.decl_buffer(
        (index(size),), dtype, name, scope=scope, layout=None, data_alignment=alignment
    )


def pointer_type(dtype: str) -> Any:
    return ir.PointerType(ir.PrimType(dtype))


def sequence(statements: list[Any]) -> Any:
    return tirx.stmt_seq(*statements) if statements else tirx.Evaluate(0)
