"""A head on one rank and on two: each rank's peak memory, and the time of a step.

python benchmarks/sharded.py
"""

import os
import statistics
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import tvmops
from tvmops.bench.memory import extra_bytes
from tvmops.timing import mean_seconds

TOKENS, FEATURES, CLASSES = 2048, 576, 49152
TARGET = 0.6  # Of one rank's memory, on each of two.
HEADS = tvmops.linear_cross_entropy, tvmops.linear_log_probs


def measure(head, hidden, matrix, labels):
    """Return the bytes of the rank's classes and of all that a step adds, and a step's seconds."""

    def step():
        found = head(hidden, matrix, labels)
        (sum(map(torch.sum, found)) if isinstance(found, tuple) else found).backward()
        hidden.grad = matrix.grad = None
        return []

    step()
    own = matrix.to_local() if dist.get_world_size() > 1 else matrix
    peak = own.nbytes + extra_bytes(step)
    return peak, statistics.median(mean_seconds(step) for _ in range(3))


def work(rank, count, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=count)
    torch.manual_seed(0)
    hidden, labels = torch.randn(TOKENS, FEATURES), torch.randint(CLASSES, (TOKENS,))
    matrix = torch.randn(CLASSES, FEATURES) / FEATURES**0.5
    if count > 1:
        matrix = distribute_tensor(matrix, init_device_mesh("cpu", (count,)), [Shard(0)])
    inputs = hidden.requires_grad_(), matrix.requires_grad_(), labels
    figures = torch.tensor([measure(head, *inputs) for head in HEADS], dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    if rank == 0:
        torch.save(figures, f"{folder}/figures")
    dist.destroy_process_group()


def on_ranks(count):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (count, folder), count)
        return torch.load(f"{folder}/figures").tolist()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print(f"{TOKENS} tokens, {FEATURES} features, {CLASSES} classes, float32, a thread each rank")
    for head, one, two in zip(HEADS, on_ranks(1), on_ranks(2), strict=True):
        share = two[0] / one[0]
        print(
            f"{head.__name__}: {one[0] / 1e6:.0f} MB and {one[1]:.2f} s on one rank, "
            f"{two[0] / 1e6:.0f} MB and {two[1]:.2f} s on each of two. That is {share:.2f}x the "
            f"memory, which {'meets' if share <= TARGET else 'misses'} the target of {TARGET}x."
        )
