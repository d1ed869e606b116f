"""The element types that operators accept, by name."""

import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)
INDEX = "int64"
BOOL = "bool"
INTEGERS = (INDEX, "int32", "int16", "int8", "uint32", "uint16", "uint8")  # Read as they are.
STORED_INTEGERS = ("int8", "uint8", "int32")  # What `te.stored_as` may round a result to.


def compute_type(name: str) -> str:
    """Return the type in which arithmetic on `name` is done."""
    return "float64" if name == "float64" else "float32"


def numpy_type(name: str) -> np.dtype:
    """Return NumPy's type for `name`. ml_dtypes is slow to import, so only bfloat16 loads it."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def item_size(name: str) -> int:
    """Return the bytes in one element."""
    return 2 if name == "bfloat16" else np.dtype(name).itemsize


def upstream_type(result: str, leader: str, wide: bool) -> str:
    """Return the type in which a kernel reads the upstream of a result of this type."""
    if result == "float64" or (result == leader and not wide):
        return result
    return compute_type(leader)
