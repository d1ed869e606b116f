"""`linear_log_probs` on one rank's classes: one fused kernel, and four numbers for each row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tvmops.integrations.torch.sharded.shard import Shard, merged_softmax
from tvmops.ops._shards import shard_log_probs
from tvmops.runtime.backend import ArrayBackend
from tvmops.runtime.differentiable import Arrays, Backward, Options, Positions
from tvmops.runtime.dtypes import INDEX
from tvmops.runtime.linear.signature import HIDDEN


@dataclass(frozen=True)
class ShardedLogProbs:
    shard: Shard

    def _forward(
        self, backend: ArrayBackend, arrays: Arrays, options: Options, wrt: Positions
    ) -> tuple[Any, Arrays, Backward]:
        shard, count, scaling = self.shard, len(arrays), dict(options)
        ignore_index = scaling.pop("ignore_index")

        def inputs_of(arrays: Arrays) -> Arrays:
            hidden, matrix, labels, bias = arrays
            labels = backend.readable(labels, np.dtype(INDEX))
            if HIDDEN in wrt:  # Its gradient has its type, and must be summed before rounding.
                hidden = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
            return hidden, matrix, labels - shard.start, bias, labels != ignore_index

        *_, counts = inputs = inputs_of(arrays)
        own, residuals, pullback = shard_log_probs._forward(backend, inputs, scaling, wrt)
        peaks, log_totals, entropies, scores = shard.exchange(*own)
        peak, log_total = merged_softmax(peaks, log_totals)
        log_prob = torch.where(counts, scores.sum(0) - peak - log_total, 0)
        # The entropy is that of the choice of a rank, plus the mean of those within each rank.
        log_shares = peaks - peak + log_totals - log_total
        shares, surprises = log_shares.exp(), entropies - log_shares
        entropy = torch.where(counts & (shares != 0), shares * surprises, 0).sum(0)
        rank, real = shard.group.rank(), own[0].dtype
        slopes = shares[rank].to(real), (shares[rank] * (surprises[rank] - entropy)).to(real)

        def backward(kept: Arrays, upstreams: Any) -> tuple[Any, ...]:
            share, tilt, *residuals = kept[count:]
            d_log_prob, d_entropy = map(backend.dense, upstreams)
            d_log_prob = torch.zeros_like(share) if d_log_prob is None else d_log_prob
            d_log_total = -share * d_log_prob
            if d_entropy is not None:
                d_log_total, d_entropy = d_log_total + tilt * d_entropy, share * d_entropy
            # The kernel skips a masked row. If every rank's is, the label's score carries the NaN.
            given = None, d_log_total, d_entropy, d_log_prob + 0 * share
            gradients = pullback([*inputs_of(kept[:count]), *residuals], given)
            if HIDDEN not in wrt:
                return gradients
            dist.all_reduce(gradients[HIDDEN], group=shard.group)
            return gradients[HIDDEN].to(kept[HIDDEN].dtype), *gradients[1:]

        return (log_prob.to(real), entropy.to(real)), (*slopes, *residuals), backward
