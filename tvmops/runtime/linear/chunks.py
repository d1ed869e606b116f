"""One pass through the rows: for each chunk the logits, their loss, and the gradients' products."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tvmops.errors import UnavailableError
from tvmops.runtime.advice import without_conversion
from tvmops.runtime.differentiable import Arrays, Positions
from tvmops.runtime.linear.batch import Batch
from tvmops.runtime.linear.products import Products
from tvmops.runtime.linear.signature import BIAS, HIDDEN, LABELS, MATRIX, NAME, PRIOR, LinearCall
from tvmops.runtime.operator import Operator

# Some hundreds of rows of a 50,000-word vocabulary: enough for the products to run at full speed.
# Each chunk reads the whole matrix, so the default grows with a larger one.
CHUNK_BYTES = 96 << 20
CHUNK_BYTES_FOR_EACH_WEIGHT = 2
# A matrix that must be converted, or added to through a temporary, goes by tiles of classes.
TILE_SHARE = 1 / 16
FEWEST_IN_A_TILE = 64
# Lifts small probabilities into float16's range, and leaves room for a gradient of 64.
FLOAT16_BOOST = 1024.0


class ChunkedPass:
    """Works out the loss, and the gradients for `wrt` in the compute type."""

    def __init__(
        self,
        loss: Operator[...],
        products: Products,
        call: LinearCall,
        batch: Batch,
        arrays: Arrays,
        wrt: Positions,
    ) -> None:
        self._loss, self._products, self._call, self._arrays = loss, products, call, arrays
        self._backend, self._batch, self._wrt = products.backend, batch, wrt
        self._bias, prior = (
            None if arrays[i] is None else self._backend.readable(arrays[i], call.real)
            for i in (BIAS, PRIOR)
        )
        self._tables = self._batch.weight, prior
        self._options = {k: v for k, v in call.options.items() if k != "chunk_bytes"}
        self._options["reduction"] = "none"
        self._chunk_rows, self._tile = self._sizes()

    def run(self, upstream: Any) -> tuple[Any, list[Any]]:
        """`upstream` is flat, with a number for each row, or None for ones."""
        backend, call, batch, xp = self._backend, self._call, self._batch, self._products.library
        count, kept = math.prod(call.rows), len(batch.rows)
        shapes = {HIDDEN: (count, call.features), MATRIX: (call.classes, call.features)}
        sums = {i: backend.empty(shapes.get(i, (call.classes,)), call.real) for i in self._wrt}
        for position, array in sums.items():
            if position != MATRIX or not kept:  # The first chunk overwrites the matrix's.
                array[...] = 0
        value = backend.full(call.rows, 0.0, call.real)  # Autograd lets nobody change a view.
        losses = value.reshape(count)
        boost = self._boost() if upstream is None else None
        uniform = batch.scale if boost is None else boost
        logits = backend.empty((self._chunk_rows, call.classes), call.real)
        for start in range(0, kept, self._chunk_rows):
            rows = batch.rows[start : start + self._chunk_rows]
            pull = uniform if upstream is None else upstream[rows]
            losses[rows] = self._chunk(rows, logits[: len(rows)], pull, sums, start > 0)
        if boost is not None:
            for array in sums.values():
                array *= batch.scale / boost
        if call.options["reduction"] != "none":
            value = backend.full((), xp.sum(losses, dtype=xp.float64) * batch.scale, call.real)
        return value, [sums[i].reshape(self._arrays[i].shape) for i in self._wrt]

    def _chunk(self, rows: Any, logits: Any, upstream: Any, sums: dict[int, Any], add: bool) -> Any:
        """Add some rows' gradients to `sums`, and return their losses."""
        products, backend, call = self._products, self._backend, self._call
        hidden = products.cast(self._gather(self._arrays[HIDDEN], rows))
        labels = self._batch.labels[rows] if call.hard else self._gather(self._arrays[LABELS], rows)
        if call.hard and backend.gpu:  # An ignored row may hold NaN, which no zero would cancel.
            hidden.masked_fill_((labels == call.options["ignore_index"])[:, None], 0)
        for tile, part in self._parts_of_matrix():
            products.multiply(logits[:, tile], hidden, part.T, False)
        if self._bias is not None:
            logits += self._bias
        losses = self._losses(logits, labels, upstream)
        if not sums:
            return losses

        if BIAS in sums:
            sums[BIAS] += logits.sum(0)
        d_logits = products.cast(logits)
        if HIDDEN in sums:
            d_hidden = backend.empty((len(rows), call.features), call.real)
            for tile, part in self._parts_of_matrix():
                products.multiply(d_hidden, d_logits[:, tile], part, tile.start > 0)
            sums[HIDDEN][rows] = d_hidden
        if MATRIX in sums:
            for tile in self._tiles(copied=add and not products.adds_in_place):
                products.multiply(sums[MATRIX][tile], d_logits[:, tile].T, hidden, add)
        return losses

    def _losses(self, logits: Any, labels: Any, upstream: Any) -> Any:
        """Return each row's loss. If any gradient is wanted, that of the logits replaces them."""
        call = self._backend, (logits, labels, *self._tables), self._options
        try:
            if self._wrt:
                return self._loss._value_and_grad(*call, (0,), upstream, logits)[0]
            return self._loss._evaluate(*call)
        except UnavailableError as error:
            raise UnavailableError(
                f"{NAME}: the logits are {self._call.real}. {without_conversion(str(error))}"
            ) from None

    def _gather(self, array: Any, rows: Any) -> Any:
        """Copy some rows out of an array of any layout, which a reshape would copy whole."""
        index = []
        for size in reversed(self._call.rows):
            index.append(rows % size)
            rows = rows // size
        return array[tuple(reversed(index))] if index else array[None][rows]

    def _parts_of_matrix(self) -> Iterator[tuple[slice, Any]]:
        """Yield each tile of classes, with its rows of the matrix as an operand."""
        matrix = self._arrays[MATRIX]
        copied = not self._products.takes(matrix)
        for tile in self._tiles(copied):
            yield tile, self._products.cast(matrix[tile]) if copied else matrix[tile]

    def _tiles(self, copied: bool) -> list[slice]:
        classes = max(self._call.classes, 1)
        width = min(self._products.strip, self._tile if copied else classes)
        return [slice(start, start + width) for start in range(0, classes, width)]

    def _boost(self) -> Any:
        """Return what stands for the reduction's scale while gradients pass through float16."""
        if self._products.operand != np.float16:
            return None
        weight, boost = self._batch.weight, FLOAT16_BOOST / (1 + 100 * self._options["z_loss"])
        if weight is None or not self._call.classes:
            return boost
        return boost / abs(weight).max().clamp(min=1)

    def _default_budget(self, classes: int) -> int:
        return max(CHUNK_BYTES, CHUNK_BYTES_FOR_EACH_WEIGHT * classes * self._call.features)

    def _sizes(self) -> tuple[int, int]:
        """Return the rows in a chunk and the classes in a tile."""
        call, products, size = self._call, self._products, self._call.real.itemsize
        budget = call.options["chunk_bytes"] or self._default_budget(call.classes)
        tile = max(int(budget * TILE_SHARE) // max(call.features * size, 1), FEWEST_IN_A_TILE)
        if not (products.adds_in_place and products.takes(self._arrays[MATRIX])):
            budget -= 2 * min(tile, call.classes) * call.features * size
        for_each_class = size + (products.operand.itemsize if products.operand != call.real else 0)
        if not call.hard:
            for_each_class += self._backend.layout(self._arrays[LABELS])[1].itemsize
        row = call.classes * for_each_class + 3 * call.features * size + 64
        kept = max(len(self._batch.rows), 1)
        chunks = -(-kept // max(budget // row, 1))
        return -(-kept // chunks), tile
