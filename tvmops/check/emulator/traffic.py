"""An emulator that counts each launch's bank conflicts, global sectors and matrix instructions.

It sees the traffic of dynamic shared memory, and global loads of several elements at once.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.check.emulator import Emulator
from tvmops.runtime.arrays import address

SECTOR = 32  # Bytes.
_WARP, _BANKS, _BANK_BYTES = 32, 32, 4
_SHARED, _GLOBAL, _MATRIX = range(3)
_ROW = np.dtype([(n, np.int64) for n in ("kind", "epoch", "site", "thread", "address", "bytes")])
_MOST_ACCESSES = 1 << 24


@dataclass(frozen=True)
class Traffic:
    """One launch's. `conflicts` are the extra turns that shared memory would take."""

    kernel: str
    shared_accesses: int
    conflicts: int
    sectors: int
    bytes_used: int  # Of those sectors.
    matrix_instructions: int
    loads: np.ndarray  # The address of each.


class CountingEmulator(Emulator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.launches: list[Traffic] = []

    def launch(
        self,
        kernel: Any,
        blocks: int,
        threads: int,
        shared_bytes: int,
        stream: int,
        words: Sequence[float],
    ) -> None:
        library, entry = kernel
        rows = np.empty(_MOST_ACCESSES, _ROW)
        trace = (ctypes.c_int64 * 3).in_dll(library, "emulator_trace")
        trace[:] = [address(rows), len(rows), 0]
        try:
            super().launch(kernel, blocks, threads, shared_bytes, stream, words)
        finally:
            trace[1] = 0
        assert trace[2] <= len(rows), "the launch is too large to trace"
        self.launches.append(_traffic(entry.__name__.removesuffix("_entry"), rows[: trace[2]]))


def _traffic(kernel: str, rows: np.ndarray) -> Traffic:
    shared, loads = (rows[(rows["kind"] == k) & (rows["bytes"] > 0)] for k in (_SHARED, _GLOBAL))
    instructions = _instructions(rows)[(rows["kind"] == _GLOBAL) & (rows["bytes"] > 0)]
    _, distinct = np.unique(_keys(instructions, loads["address"]), return_index=True)
    return Traffic(
        kernel,
        len(shared),
        _conflicts(shared),
        len(np.unique(_keys(instructions, loads["address"] // SECTOR))),
        int(loads["bytes"][distinct].sum()),
        int((rows["kind"] == _MATRIX).sum()),
        loads["address"],
    )


def _conflicts(rows: np.ndarray) -> int:
    """A turn serves 128 bytes: all lanes, or each half or quarter of a warp if they take more.

    Accesses are aligned, so two of them share all their banks or none.
    """
    size = np.maximum(rows["bytes"], _BANK_BYTES)
    turn = _keys(_instructions(rows), rows["thread"] * size // (_BANKS * _BANK_BYTES))
    word = rows["address"] // _BANK_BYTES
    _, distinct = np.unique(_keys(turn, word), return_index=True)
    bank = _keys(turn, word % _BANKS)[distinct]
    worst = np.zeros(turn.max(initial=-1) + 1, np.int64)
    np.maximum.at(worst, turn[distinct], np.bincount(bank)[bank] - 1)
    return int(worst.sum())


def _instructions(rows: np.ndarray) -> np.ndarray:
    """Number a warp's instructions: its lanes' n-th accesses at one site, since a barrier."""
    site = _keys(rows["kind"], rows["epoch"], rows["site"])
    own = _keys(site, rows["thread"])
    order = np.argsort(own, kind="stable")
    earlier = np.empty(len(rows), np.int64)
    earlier[order] = np.arange(len(rows)) - np.searchsorted(own[order], own[order])
    return _keys(site, rows["thread"] // _WARP, earlier)


def _keys(*columns: np.ndarray) -> np.ndarray:
    """Number the distinct rows of a table from 0."""
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, own = np.unique(column, return_inverse=True)
        key = np.unique(key * len(values) + own, return_inverse=True)[1]
    return key
