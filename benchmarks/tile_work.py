"""The products and chains that are timed and tuned on a GPU, with their targets."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tvmops.check.samples import inputs_for
from tvmops.frontend import sources
from tvmops.frontend.workload import Workload
from tvmops.ops import BUILT_IN

FOLDER = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Entry:
    """`peers` are named in tensor_cores.py, each with the share of its speed to reach, or None.

    `candidates` are settings of the `rule`'s knobs, which the GPU kit has compiled beforehand.
    """

    reference: str
    work: Workload
    peers: dict
    rule: str = ""
    candidates: tuple = field(default=())

    @property
    def operator(self):
        return BUILT_IN.get(self.reference) or sources.find(f"{FOLDER}/{self.reference}")

    def inputs(self):
        arrays = inputs_for(self.operator, self.work)
        # Unscaled, sums of thousands of terms would leave every activation saturated.
        scaled = (name for name in ("weight", "matrix") if name in arrays)
        return arrays | {
            n: (arrays[n] / np.sqrt(arrays[n][0].size * arrays[n].astype(float).var())).astype(
                arrays[n].dtype
            )
            for n in scaled
        }


def work(shape, dtype="bfloat16", gradient=True, options=None, **others):
    sizes = {axis: (size,) for axis, size in others.items()}
    return Workload(shape, None, dtype, {}, options or {}, sizes, gradient, device="cuda")


def tiles(*settings):
    return "product", tuple(
        dict(zip(("rows", "columns", "depth", "warps", "stages"), s, strict=True)) for s in settings
    )


def chains(*settings):
    return "chain", tuple(dict(zip(("rows", "columns", "warps"), s, strict=True)) for s in settings)


# The tiles of CUTLASS's, Triton's and FlashAttention-2's kernels.
TILES = tiles(
    (128, 256, 64, 8, 3),
    (256, 128, 64, 8, 3),
    (128, 256, 32, 8, 4),
    (128, 128, 64, 4, 3),
    (128, 128, 64, 8, 3),
    (128, 128, 32, 4, 5),
    (128, 128, 32, 8, 4),
    (64, 256, 32, 4, 4),
)
CHAINS = chains((128, 64, 4), (128, 128, 8), (64, 64, 4), (128, 32, 4))
PRODUCT, LINEAR = "products.py:product", "../examples/linear_gelu.py:linear_gelu"
FLASH = {"FlashAttention-2": 0.7, "FlexAttention": None}
SIDE, NARROW, WIDE = 4096, (2, 16, 4096, 64), (2, 16, 4096, 128)
CAUSAL = {"causal": True}

# The most telling come first.
WORK = {
    "product": Entry(
        PRODUCT, work((SIDE, SIDE), gradient=False, p=SIDE, q=SIDE), {"cuBLAS": 0.6}, *TILES
    ),
    "causal_64": Entry("fusion.py:causal", work(NARROW, m=SIDE, e=64), FLASH, *CHAINS),
    "causal_128": Entry("fusion.py:causal", work(WIDE, m=SIDE, e=128), FLASH, *CHAINS),
    "linear_gelu": Entry(LINEAR, work((SIDE, SIDE), outputs=SIDE), {"cuBLAS": 0.6}, *TILES),
    "local": Entry("fusion.py:local", work(NARROW, m=SIDE, e=64), {"FlexAttention": 0.8}),
    "built_in": Entry(
        "attention",
        work(WIDE, options=CAUSAL, groups=16, keys=SIDE, value_width=128),
        {"FlashAttention-2": 0.7},
    ),
    "ragged": Entry(PRODUCT, work((4000, 3999), gradient=False, p=3999, q=4001), {"cuBLAS": None}),
    "long_sum": Entry(PRODUCT, work((64, 2**18), gradient=False, p=2**18, q=64), {"cuBLAS": None}),
    "one_row": Entry(PRODUCT, work((1, 8192), gradient=False, p=8192, q=8192), {"cuBLAS": None}),
    "float32": Entry(
        PRODUCT, work((SIDE, SIDE), "float32", False, p=SIDE, q=SIDE), {"cuBLAS": None}
    ),
    "conv2d": Entry(
        "../examples/conv2d.py:conv2d",
        work((32, 64, 56, 56), filters=64, share=64, high=3, wide=3),
        {"cuDNN": None},
    ),
    "focal_head": Entry("fusion.py:focal_head", work((SIDE, 768), classes=50257), {"cuBLAS": None}),
}
