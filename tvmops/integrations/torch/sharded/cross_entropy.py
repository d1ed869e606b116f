"""`linear_cross_entropy` on one rank's classes, with four numbers for each row between products."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from tvmops.integrations.torch.sharded.shard import Shard, all_gather, merged_softmax
from tvmops.ops._shards import shard_gradient, shard_statistics
from tvmops.ops.softmax_with_cross_entropy import softmax_with_cross_entropy
from tvmops.runtime.backend import ArrayBackend
from tvmops.runtime.differentiable import Arrays, Options, Positions
from tvmops.runtime.linear.batch import batch_of
from tvmops.runtime.linear.chunks import ChunkedPass
from tvmops.runtime.linear.operator import LinearCrossEntropy, linear_of
from tvmops.runtime.linear.products import Products
from tvmops.runtime.linear.signature import HIDDEN, WEIGHT, LinearCall


class ShardedCrossEntropy(LinearCrossEntropy):
    """It takes this rank's part of the matrix and the bias, and the other inputs whole."""

    def __init__(self, shard: Shard) -> None:
        super().__init__(softmax_with_cross_entropy)
        self._shard, self._kernels = shard, linear_of(self._loss)._kernels

    def _prepare(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, wrt: Positions
    ) -> tuple[LinearCall, Products]:
        return super()._prepare(backend, (*arrays[:WEIGHT], None, None), options, wrt)

    def _pass(
        self, products: Products, call: LinearCall, arrays: Arrays, wrt: Positions
    ) -> ChunkedPass:
        batch = batch_of(products, replace(call, classes=self._shard.classes), arrays)
        return _ShardedPass(self._shard, self._loss, products, call, batch, arrays, wrt)


class _ShardedPass(ChunkedPass):
    def __init__(self, shard: Shard, *details: Any) -> None:
        self._shard = shard
        super().__init__(*details)
        (weight, prior), smoothing = self._tables, self._options["label_smoothing"]
        uniform = 1 / max(shard.classes, 1)
        spread = self._backend.full((shard.classes,), smoothing * uniform, self._call.real)
        spread = spread if prior is None else smoothing * prior.reshape(-1)
        self._spread = shard.own(spread if weight is None else _times(spread, weight))

    def run(self, upstream: Any) -> tuple[Any, list[Any]]:
        value, sums = super().run(upstream)
        if HIDDEN in self._wrt:
            dist.all_reduce(sums[HIDDEN], group=self._shard.group)
        return value, sums

    def _losses(self, logits: Any, labels: Any, upstream: Any) -> Any:
        shard, backend, options = self._shard, self._backend, self._options
        cap, z_loss = options["softcap"], options["z_loss"]
        counts, hit = labels != options["ignore_index"], self._hits(labels)
        inputs = logits, labels - shard.start, hit, self._spread
        own = shard_statistics._evaluate(backend, inputs, {"softcap": cap})
        largest, log_totals, pulls, masses = shard.exchange(*own, hit + self._spread.sum())
        peaks = largest
        if cap is not None:  # A mask is not capped.
            peaks = torch.where(largest.isinf(), largest, cap * torch.tanh(largest / cap))
        peak, log_total = merged_softmax(peaks, log_totals)
        mass, lse = masses.sum(0), peak + log_total
        entropy = mass * log_total + (_times(masses, peak - peaks) - pulls).sum(0)
        if self._wrt:
            factor = backend.full((len(logits),), upstream, self._call.real)
            push = factor * (mass + 2 * z_loss * lse) / log_total.exp()
            rows = counts, largest.amax(0).to(logits.dtype), push.to(logits.dtype), factor
            shard_gradient._evaluate(backend, (*inputs, *rows), {"softcap": cap}, logits)
        return torch.where(counts, entropy + z_loss * lse * lse, 0).to(logits.dtype)

    def _hits(self, labels: Any) -> Any:
        """Return the target's mass on each label, or 0 if another rank has that class."""
        shard, weight = self._shard, self._batch.weight
        here = (labels >= shard.start) & (labels < shard.stop)
        hit = here.to(self._spread.dtype) * (1 - self._options["label_smoothing"])
        return hit if weight is None or not shard.classes else _times(hit, weight[labels * here])

    def _default_budget(self, classes: int) -> int:
        return super()._default_budget(self._shard.classes) // self._shard.group.size()

    def _sizes(self) -> tuple[int, int]:
        """Shards differ in size and layout, but all must take the same rows at a time."""
        rows, tile = super()._sizes()
        own = torch.tensor(rows, device=self._arrays[HIDDEN].device)
        return int(all_gather(own, self._shard.group).min()), tile


def _times(mass: Any, value: Any) -> Any:
    """Multiply, where a mass of 0 gives 0 even on an infinite value."""
    return torch.where(mass == 0, 0, mass * value)
