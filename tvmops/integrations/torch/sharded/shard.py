"""One rank's classes of a head, and the collectives with the ranks that have the others."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Shard:
    """This rank has the classes from `start` to before `stop`, of `classes` in all."""

    group: Any
    start: int
    stop: int
    classes: int

    def own(self, table: Any) -> Any:
        """Return this rank's part of a tensor with a number for each class."""
        return table[self.start : self.stop]

    def whole(self, part: Any) -> Any:
        """Return the tensor with a number for each class, from each rank's part."""
        table = part.new_zeros(self.classes)
        self.own(table).copy_(part)
        dist.all_reduce(table, group=self.group)
        return table

    def exchange(self, *statistics: Any) -> Any:
        """Return each of these numbers for each row as (ranks, ...), in float64."""
        return all_gather(torch.stack(statistics), self.group).double().movedim(1, 0)


def shard_of(mesh: Any, dimension: int, classes: int) -> Shard:
    """DTensor splits as `torch.chunk` does, so the last shards may be short or empty."""
    width = -(-classes // mesh.size(dimension))
    start = min(mesh.get_coordinate()[dimension] * width, classes)
    return Shard(mesh.get_group(dimension), start, min(start + width, classes), classes)


def all_gather(tensor: Any, group: Any) -> Any:
    """Return every rank's tensor, along a new first axis."""
    gathered = tensor.new_empty((group.size(), *tensor.shape))
    dist.all_gather(list(gathered), tensor, group)
    return gathered


def merged_softmax(peaks: Any, log_totals: Any) -> tuple[Any, Any]:
    """Return each row's peak over all ranks, and the log of its total below that peak."""
    peak = peaks.amax(0)
    # Unlike logsumexp it uses log1p, which keeps the digits of a loss near 0.
    return peak, (peaks - peak + log_totals).logcumsumexp(0)[-1]
