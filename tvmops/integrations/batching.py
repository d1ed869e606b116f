"""Turns a mapped call into one call on arrays that have the batch as their first axis."""

import math
from collections.abc import Sequence
from typing import Any

from tvmops.runtime.derived import Mapped
from tvmops.runtime.differentiable import Arrays, Differentiable, Options, Positions
from tvmops.runtime.options import check_options
from tvmops.runtime.shapes import class_axis
from tvmops.runtime.signature import REDUCTIONS, Input

Places = Sequence[int | None]  # Where each array has the batch, if it does.


class Batch:
    """That call's `operator`, `inputs` and `options`. Each input in `wrt` gets the batch too.

    `library` has `moveaxis` and `broadcast_to`, so that its own autograd sees every step.
    """

    def __init__(
        self,
        library: Any,
        operator: Differentiable[...],
        options: Options,
        arrays: Arrays,
        places: Places,
        size: int,
        wrt: Positions = (),
    ) -> None:
        signature = self._signature = operator._signature
        self._library, self._size = library, size
        if signature.broadcasts and signature.inputs[-1].optional:
            # Those are tangents, which must broadcast as their inputs do.
            wrt = tuple(n for n, array in enumerate(arrays) if array is not None)
        wrt += operator._always_mapped(arrays)
        self._mapped = [n in wrt or place is not None for n, place in enumerate(places)]
        given = zip(arrays, places, self._mapped, strict=True)
        self._given = [self._in_front(x, place) if own else x for x, place, own in given]
        pairs = zip(self._given, self._mapped, strict=True)
        self._ranks = [0 if array is None else array.ndim - own for array, own in pairs]
        self.operator, self.options, self._axis, self._is_total = operator, options, -1, False
        if signature.has_axis:
            self.options = check_options(signature, options)
            shape = tuple(self._given[0].shape[self._mapped[0] :])
            self._axis = class_axis(signature, shape, self.options["axis"]) - len(shape)
        if signature.has_axis and signature.is_loss:
            self.options["reduction"] = REDUCTIONS.index(self.options["reduction"])
            self._is_total = bool(self.options["reduction"])
        if not signature.broadcasts:
            names = (name for name, own in zip(operator._names, self._mapped, strict=True) if own)
            self.operator = operator._derive(Mapped(tuple(names)))
        self.inputs = [self._input(place, spec) for place, spec in enumerate(signature.inputs)]

    def _in_front(self, array: Any, place: int | None) -> Any:
        if place is None:
            return self._library.broadcast_to(array, (self._size, *array.shape))
        return self._library.moveaxis(array, place, 0)

    def _has_classes(self, place: int) -> bool:
        two = len(self._signature.inputs[place].axes) == 2
        return self._signature.has_axis and two and self._ranks[place] == self._ranks[0]

    def _input(self, place: int, spec: Input) -> Any:
        array, rank, start = self._given[place], self._ranks[place], int(self._mapped[place])
        if array is None:
            return None
        if self._has_classes(place):
            array = self._library.moveaxis(array, self._axis, -1)
            is_column = "float" not in str(array.dtype) and array.shape[-1] == 1
            return array[..., 0] if is_column else array
        own = tuple(array.shape[start:])
        if spec.loose and rank == 2 and 1 in own:
            own = (math.prod(own),)
        elif self._signature.broadcasts or spec.kind == "mask":  # Its first axes were left out.
            own = (1,) * ((len(spec.axes) or max(self._ranks)) - rank) + own
        return array.reshape((*array.shape[:start], *own))

    def results(self, values: Arrays) -> Arrays:
        if self._is_total:
            return [values[0].reshape(self._size, math.prod(values[0].shape[1:])).sum(1)]
        moved = self._signature.has_axis and not self._signature.is_loss
        return [self._library.moveaxis(values[0], -1, self._axis)] if moved else values

    def upstreams(self, upstreams: Arrays, places: Places) -> Arrays:
        pairs = zip(upstreams, places, strict=True)
        found: Arrays = [None if x is None else self._in_front(x, place) for x, place in pairs]
        if self._is_total:
            rows = self.inputs[0].shape[self._mapped[0] : -1]
            column = found[0].reshape(self._size, *[1] * len(rows))
            return [self._library.broadcast_to(column, (self._size, *rows))]
        moved = self._signature.has_axis and not self._signature.is_loss
        return [self._library.moveaxis(found[0], self._axis, -1)] if moved else found

    def gradient(self, place: int, found: Any) -> Any:
        found = self._library.moveaxis(found, -1, self._axis) if self._has_classes(place) else found
        return found.reshape(self._given[place].shape)
