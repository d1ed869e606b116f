"""Ways to hold an array's values other than as a clean array."""

import tempfile

import numpy as np


def sliced(array):
    wider = np.zeros(tuple(2 * size + 1 for size in array.shape), array.dtype)
    view = wider[(*[slice(1, None, 2)] * array.ndim, ...)]
    view[...] = array
    return view


def transposed(array):
    return np.swapaxes(np.swapaxes(array, 0, -1).copy(), 0, -1) if array.ndim else array.copy()


def reversed_view(array):
    return np.flip(np.flip(array).copy()) if array.ndim else array.copy()


def fortran(array):
    return array.copy(order="F")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def memory_mapped(array):
    with tempfile.TemporaryFile() as file:
        file.write(array.tobytes() + b"\0")  # An empty file cannot be mapped.
        file.flush()
        return np.memmap(file, array.dtype, "r", shape=(array.size,)).reshape(array.shape)


def misaligned(array):
    view = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), offset=1)
    view[...] = array
    return view


def byte_swapped(array):
    if array.dtype.name == "bfloat16":  # It has no byte-swapped form.
        return array.copy()
    return array.astype(array.dtype.newbyteorder())


WRITEABLE = [sliced, transposed, reversed_view, fortran, misaligned, byte_swapped]
LAYOUTS = [*WRITEABLE, read_only, memory_mapped]
