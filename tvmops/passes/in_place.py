"""Lets a chain or a scan use a result's own memory for what a later nest finishes there."""

from collections.abc import Container, Sequence
from dataclasses import replace

from tvmops.ir.function import FAULTS
from tvmops.ir.graph import Buffer, load, loads, substitute
from tvmops.ir.nest import Nest
from tvmops.runtime.signature import GRADIENT


def in_place(nests: Sequence[Nest], dear: Container[Buffer]) -> list[Nest]:
    """`dear` are the forward pass's. A gradient's memory is not there to hold one."""
    found, checked = list(nests), 0
    for number, nest in enumerate(nests):  # Bad data must leave results unwritten.
        checked = number if any(store.buffer.name == FAULTS for store in nest.stores) else checked
    writers = (nest for nest in nests[checked:] if nest.kind in ("chain", "scan"))
    for own in (s.buffer for nest in writers for s in nest.stores if s.buffer.temporary):
        readers = [n for n in found if any(r.data.memory is own for r in loads(n.values))]
        if len(readers) != 1 or len(readers[0].stores) != 1 or readers[0].across:
            continue
        (last,), (store,) = readers, readers[0].stores
        target, read = store.buffer, load(own, store.axes)
        reads = [r for r in loads([store.value]) if r.data.memory is own]
        alike = (target.shape, target.dtype) == (own.shape, own.dtype) and not target.interleaved
        taken = any(s.buffer is target for n in found if n is not last for s in n.stores)
        early = own in dear and target.name.startswith(GRADIENT)
        if (
            target.temporary
            or last.kind not in ("loops", "scan")
            or reads != [read]
            or not alike
            or taken
            or early
        ):
            continue
        value = substitute(store.value, {read: load(target, store.axes)})
        finish = (
            [] if store.value is read else [replace(last, stores=(replace(store, value=value),))]
        )
        found = [
            new
            for nest in found
            for new in (finish if nest is last else [_writing(nest, own, target)])
        ]
    return found


def _writing(nest: Nest, old: Buffer, new: Buffer) -> Nest:
    stores = (replace(store, buffer=new) if store.buffer is old else store for store in nest.stores)
    return replace(nest, stores=tuple(stores))
