"""Gives a reduction over part of its axis only that part's work: a scan, or a band."""

from dataclasses import replace

from tvmops.ir.cutting import Holder
from tvmops.ir.factors import sides, unmasked
from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import Node, identity
from tvmops.ir.prefixes import as_band, as_scan
from tvmops.passes.inline import inlined
from tvmops.passes.tables import members


def with_partial_reductions(function: Function) -> Function:
    """A prefix along several axes takes a round for each."""
    hold, chained = Holder(function), members(function)

    def shorter(stage: Stage) -> Node | None:
        if (scan := as_scan(stage.value, hold)) is not None:
            return scan
        term = unmasked(stage.value.args[0], identity(stage.value).data)[1]
        tiled = stage.buffer in chained or sides(term, stage.axes)
        return None if tiled else as_band(stage.value, stage.loops)

    reductions = (stage for stage in function.stages if stage.kind == "reduce")
    found = {stage: new for stage in reductions if (new := shorter(stage)) is not None}
    if not found:
        return function
    stages = (replace(s, value=found[s]) if s in found else s for s in function.stages)
    return with_partial_reductions(inlined(function.with_stages([*stages, *hold.stages])))
