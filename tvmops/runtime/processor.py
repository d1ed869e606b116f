"""The instruction-set levels that CPU code is built for, and those that this processor runs."""

import contextlib
import functools
import platform
from pathlib import Path

# NumPy asks the processor itself and checks that the system saves the wide registers. Model
# names are no guide, because virtual machines misreport them.
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

_V2 = ("SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT", "CX16", "LAHF")
_V3 = (*_V2, "AVX", "AVX2", "FMA3", "F16C", "BMI", "BMI2", "LZCNT", "MOVBE")
_V4 = (*_V3, "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL")
X86_LEVELS = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2, "x86-64": ()}


@functools.cache
def runnable_levels() -> tuple[str, ...]:
    """Return the levels that this processor runs, best first. Others have one, by their name."""
    machine = platform.machine().lower()
    if machine not in ("x86_64", "amd64"):
        return (machine,)
    # Older releases of NumPy do not ask about the scalar features, which come with the others.
    lacking = {name for name, present in __cpu_features__.items() if not present}
    return tuple(level for level, needs in X86_LEVELS.items() if lacking.isdisjoint(needs))


def has_bfloat16() -> bool:
    """Tell whether it multiplies bfloat16 numbers itself. Every processor with AMX does."""
    return bool(__cpu_features__.get("AVX512BF16"))


def portable_levels() -> tuple[str, ...]:
    """Return the levels that a portable bundle for this kind of processor holds."""
    baseline = runnable_levels()[-1]
    return (
        tuple(level for level in X86_LEVELS if X86_LEVELS[level])
        if baseline in X86_LEVELS
        else (baseline,)
    )


def model_name() -> str:
    """Return the processor's name, for reports."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
