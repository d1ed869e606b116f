"""The gallery's operators, with the sizes at which they are timed. The first axis may grow."""

from pathlib import Path

import tvmops
from tvmops.check.samples import inputs_for
from tvmops.codegen import toolchain
from tvmops.frontend import sources
from tvmops.frontend.workload import Workload
from tvmops.runtime.options import check_options

FOLDER = Path(__file__).resolve().parents[1] / "examples" / "gallery"
ROWS, IMAGES, MIDDLE = (2048, 2048), (16, 64, 64, 64), (16, 512, 512)

# The first input's shape, and the axes that only others have.
SIZES = {
    "algebra:matmul": ((1024, 1024), {"n": 1024}),
    "algebra:matvec": ((2048, 4096), {}),
    "algebra:triangular_matmul": ((1024, 1024), {}),
    "algebra:conv1d": ((16, 64, 1024), {"filters": 64, "taps": 5}),
    "algebra:depthwise_conv2d": (IMAGES, {}),
    "algebra:symmetrise": (ROWS, {}),
    "norms:mish": (ROWS, {}),
    "norms:channel_softmax": ((16, 64, 4096), {}),
    "norms:batch_norm": (IMAGES, {}),
    "norms:instance_norm": (IMAGES, {}),
    "norms:frobenius_norm": (ROWS, {}),
    "norms:dropout_add_norm": (ROWS, {}),
    "norms:huber_loss": (ROWS, {}),
    "norms:triplet_loss": (ROWS, {}),
    "reductions:middle_sum": (MIDDLE, {}),
    "reductions:middle_max": (MIDDLE, {}),
    "reductions:argmax": (ROWS, {}),
    "reductions:compound_growth": (ROWS, {}),
    "reductions:max_pool2d": (IMAGES, {}),
    "reductions:avg_pool2d": (IMAGES, {}),
    "reductions:adaptive_avg_pool2d": (IMAGES, {}),
    "scans:cumsum": (ROWS, {}),
    "scans:cumprod": (ROWS, {}),
    "scans:logcumsumexp": ((1024, 1024), {}),
    "scans:masked_suffix_sum": (MIDDLE, {}),
    "scans:gated_recurrence": ((8, 2048, 512), {}),
    "scans:selective_scan": ((2, 1024, 512), {"states": 16}),
    "scans:advantages": ((1024, 1024), {}),
    "routing:embedding_bag": ((50000, 128), {"bags": 4096, "size": 32}),
    "routing:message_passing": ((32768, 64), {"edges": 262144}),
    "routing:router": ((65536, 64), {}),
    "routing:fake_int8": ((65536, 64), {}),
}
STEPS = ("reductions:argmax", "routing:fake_int8")  # Finite differences find no slope in these.
RANDOM = ("norms:dropout_add_norm",)  # Their twins draw other numbers.
LOOPING = ("scans:gated_recurrence", "scans:selective_scan", "scans:advantages")


def without_tvm():
    """Let files of declarations be read for their twins and inputs, where TVM is not installed."""
    tvmops.te = toolchain.te


def operator_of(entry):
    file, _, name = entry.partition(":")
    return sources.find(f"{FOLDER / file}.py:{name}")


def inputs_of(operator, shape, others, dtype="float32", bundle=None):
    """The range of an index comes from a trace, which needs TVM, or else from the `bundle`."""
    if bundle and any(spec.kind == "int" for spec in operator._signature.inputs):
        operator = getattr(tvmops.load(bundle), operator.__name__)
    named = {axis: (size,) for axis, size in others.items()}
    return inputs_for(operator, Workload(shape, dtype=dtype, others=named))


def small_inputs(entry):
    """Return a few elements in float64, for finite differences."""
    operator, (shape, others) = operator_of(entry), SIZES[entry]
    axes, small = operator._signature.leader.axes, (2, 3, 9, 8)[-len(shape) :]
    if len(axes) == len(small):
        small = tuple(small[axes.index(axis)] for axis in axes)
    small = (*small[:-1], int(axes[-1])) if axes[-1].isdigit() else small
    return inputs_of(operator, small, {axis: min(n, 9) for axis, n in others.items()}, "float64")


def twin_of(operator, library, name="torch", **options):
    """Return the peer, as a function of the inputs by name."""
    given = check_options(operator._signature, options)
    return lambda **arrays: operator._parts[name](library, **arrays, **given)
