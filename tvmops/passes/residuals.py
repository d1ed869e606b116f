"""Lets one kernel serve both passes of training, with no product computed twice.

A call that asks only for results skips the nests that only gradients need, and the other way
round. What a forward product stores for the gradients is a residual, which the caller may keep.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from tvmops.ir.axes import either
from tvmops.ir.factors import is_masked
from tvmops.ir.function import FAULTS, Function, Stage
from tvmops.ir.graph import FALSE, TRUE, Buffer, Node, loads
from tvmops.ir.nest import Nest
from tvmops.runtime.parameters import COMPUTES_RESIDUALS
from tvmops.runtime.signature import GRADIENT, UPSTREAM


def forward_stages(function: Function, products: Container[Stage]) -> set[Stage]:
    """Return the stages that must share no nest with the gradients: none, without a product."""
    others = [stage for stage in function.stages if not stage.buffer.name.startswith(GRADIENT)]
    forward = function.with_stages(others).stages
    waits = any(read.data.name.startswith(UPSTREAM) for stage in forward for read in stage.loads)
    gains = len(others) < len(function.stages) and any(stage in products for stage in forward)
    return set(forward) if gains and not waits else set()


def with_demands(nests: Sequence[Nest], dear: Container[Buffer]) -> list[Nest]:
    """Give each nest its `residuals` and `wanted_by`. The forward products' nests store `dear`."""
    needs: dict[Buffer, set[str]] = defaultdict(set)
    found = []
    for nest in reversed(nests):
        stores, wanted, residuals = (*nest.stores, *nest.across), set(), []
        for buffer in (store.buffer.memory for store in stores):
            if not buffer.temporary or buffer.name == FAULTS:
                wanted.add(buffer.name)
            elif buffer in dear and any(name.startswith(GRADIENT) for name in needs[buffer]):
                wanted.add(COMPUTES_RESIDUALS)
                residuals.append(buffer)
            else:
                wanted |= needs[buffer]
        for read in loads(store.value for store in stores):
            needs[read.data.memory] |= wanted
        names = () if FAULTS in wanted else tuple(sorted(wanted))
        found.append(replace(nest, wanted_by=names, residuals=tuple(residuals)))
    return found[::-1]


def with_idle_checks(nests: Sequence[Nest]) -> list[Nest]:
    """Skip the nests that only a check needs, at the sizes at which it cannot fail."""
    needs: dict[Buffer, Node] = defaultdict(lambda: FALSE)
    found = []
    for nest in reversed(nests):
        stores = (*nest.stores, *nest.across)
        own = (store.buffer.memory for store in stores)
        when = either(needs[b] if b.temporary and b.name != FAULTS else TRUE for b in own)
        for store in stores:
            for test, part in (
                _codes(store.value) if store.buffer.name == FAULTS else [(when, store.value)]
            ):
                for read in loads([part]):
                    needs[read.data.memory] |= test
        found.append(replace(nest, when=nest.when & when))
    return found[::-1]


def _codes(report: Node) -> Iterator[tuple[Node, Node]]:
    if report.op == "max":
        for arg in report.args:
            yield from _codes(arg)
    elif is_masked(report) and not loads(report.args[:1]):
        yield report.args[0], report.args[1]
    else:
        yield TRUE, report


def residuals_of(nests: Sequence[Nest]) -> dict[Buffer, Node]:
    """Return the residuals in the order of their parameters, each with the sizes that need it."""
    found = {buffer: FALSE for nest in nests for buffer in nest.residuals}
    for nest in nests:
        for buffer in found.keys() & {store.buffer.memory for store in nest.stores}:
            found[buffer] |= nest.when
    return found
