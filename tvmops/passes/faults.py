"""Makes a function report the data that its checks find bad, or answer it with NaN."""

import math
from dataclasses import replace

import numpy as np

from tvmops.ir.axes import anywhere, either, in_memory_order
from tvmops.ir.cutting import cut
from tvmops.ir.function import FAULTS, Check, Function, Stage
from tvmops.ir.graph import Buffer, Node, maximum, reduce, select
from tvmops.runtime.dtypes import BOOL, INDEX
from tvmops.runtime.faults import CHECKS, FIRST


def reported(function: Function) -> Function:
    """Add the first fault as a result, in the form that runtime/faults.py reads."""
    codes: dict[tuple[frozenset[Node], Node], Node] = {}
    for check in function.checks:
        code = select(check.bad, (FIRST - check.number) - check.position * CHECKS, 0)
        key = code.axes, check.possible
        codes[key] = maximum(codes[key], code) if key in codes else code
    first = None
    for (_, possible), code in codes.items():
        for along in reversed(in_memory_order(code.axes, code)):
            code = reduce("amax", code, along)
        code = select(possible, code, 0)
        first = code if first is None else maximum(first, code)
    if first is None:
        return function
    report = Stage(Buffer(FAULTS, INDEX, (), temporary=True), (), first)
    return cut(Function((*function.stages, report)))


def poisoned(function: Function) -> Function:
    """Make each result NaN wherever bad data lies along its axes: a row's, for a bad label."""

    def answered(stage: Stage) -> Stage:
        def found(check: Check) -> Node:
            # Only the outermost axis is kept, so that all of a row's results agree.
            return anywhere(check.bad, check.bad.axes - set(stage.axes[: check.aligned]))

        bad = either(map(found, function.checks))
        return replace(stage, value=select(bad, _poison(stage.buffer.dtype), stage.value))

    return cut(Function(tuple(answered(s) if s.is_result else s for s in function.stages)))


def _poison(dtype: str) -> float:
    """A type with no NaN gives the value that is least likely to be right."""
    if "float" in dtype:
        return math.nan
    return False if dtype == BOOL else np.iinfo(dtype).min or np.iinfo(dtype).max
