"""Checks and times products against cuBLAS, and attention against PyTorch's fused kernels.

python benchmarks/tensor_cores.py --device cuda [--bundle DIR] [NAME...]
"""

import argparse
import functools

import torch
from gallery_sizes import twin_of
from tile_work import WORK
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from twins import Run

from tvmops.runtime.options import check_options


def eager(operator, options):
    """On a GPU, the twin's products go to cuBLAS, and its convolutions to cuDNN."""
    absent = {spec.name: None for spec in operator._signature.inputs if spec.optional}
    return functools.partial(twin_of(operator, torch, **options), **absent)


def flash(operator, options):
    return sdpa_kernel(SDPBackend.FLASH_ATTENTION)(eager(operator, options))


def flex(operator, options):
    """Causal attention, or with a cap and a window, that of `local` in fusion.py."""
    given = check_options(operator._signature, options)
    window, cap = given.get("window"), given.get("cap")
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)

    def seen(batch, head, i, j):
        return (j <= i) & (i - j < window) if window else j <= i

    @functools.cache
    def made(heads, n, m, device):
        slopes = torch.exp2(-8.0 * torch.arange(1, heads + 1, device=device) / heads)

        def score(value, batch, head, i, j):
            return cap * torch.tanh(value / cap) - slopes[head] * (i - j)

        return score if cap else None, create_block_mask(seen, None, None, n, m, device)

    return lambda q, k, v: compiled(q, k, v, *made(*q.shape[1:3], k.shape[2], q.device))


PEERS = {"cuBLAS": eager, "cuDNN": eager, "FlashAttention-2": flash, "FlexAttention": flex}


def measure(run, name, entry):
    operator, work = entry.operator, entry.work
    peers = {peer: PEERS[peer](operator, work.options) for peer in entry.peers}
    targets = {peer: share for peer, share in entry.peers.items() if share and run.device == "cuda"}
    run.compare(
        name,
        operator,
        entry.inputs(),
        peers,
        options=work.options,
        gradient=work.gradient,
        targets=targets,
    )


def main():
    given, run = Run.parsed(argparse.ArgumentParser(description=__doc__), list(WORK))
    for name in given.names or WORK:
        measure(run, name, WORK[name])
    run.end()


if __name__ == "__main__":
    main()
