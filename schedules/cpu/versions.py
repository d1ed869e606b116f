"""Loop versioning: a copy of a loop's body for each long run over which its tests do not change.

`c < half` and the range of `x[r, c + 1]` are such tests. In a copy, only the branches taken are
computed, and a load needs no test. A vector in which some test changes takes the general body.
"""

from collections.abc import Container, Sequence

from tvmops.ir.graph import FALSE, TRUE, Node, in_range, loads, substitute, walk
from tvmops.ir.indexing import canonical
from tvmops.ir.ranges import impossible
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.cpu.ramps import Ramps

MOST_VERSIONS = 8

Version = tuple[Node, dict[Node, Node]]  # When it runs, and what each test is there.


def versions(roots: Sequence[Node], ramps: Ramps, known: Container[Node]) -> list[Version]:
    """Return versions of one vector's work, of which at most one runs. `known` ones have values."""
    tests = _tests(roots, ramps, known)
    distinct = list(dict.fromkeys(test for test, _ in tests.values()))
    lasts = {ramps.axis: ramps.axis + (ramps.lanes - 1)}
    cases: list[tuple[Node, dict[Node, bool]]] = [(lasts[ramps.axis] < ramps.axis.extent, {})]
    for test in distinct:
        ways = ((whole, chosen, way) for whole, chosen in cases for way in (test, ~test))
        longer = (
            (whole & way & substitute(way, lasts), chosen | {test: way is test})
            for whole, chosen, way in ways
        )
        cases = [case for case in longer if not impossible(case[0])]
        if len(cases) > MOST_VERSIONS:
            return []
    found = []
    for _, chosen in cases if distinct else ():
        runs = TRUE
        for test, holds in chosen.items():
            ramp = ramps.of(test)
            assert ramp
            runs &= ramp.holds & (ramp.first if holds else ~ramp.first)
        found.append(
            (
                runs,
                {
                    node: TRUE if chosen[test] == same else FALSE
                    for node, (test, same) in tests.items()
                },
            )
        )
    return found


def _tests(
    roots: Sequence[Node], ramps: Ramps, known: Container[Node]
) -> dict[Node, tuple[Node, bool]]:
    """Return each test of the axis, with its standard form and whether it is that, or its `not`."""
    nodes = walk(roots, known)
    for read in (node for node in tuple(nodes) if node.op == "load" and not node.data.scratch):
        sized = zip(read.args, read.data.shape, strict=True)
        nodes += walk(in_range(index, size) for index, size in sized if ramps.of(index))
    found = {}
    for node in nodes:
        if (
            node.op not in ("lt", "le")
            or node.args[0].dtype != INDEX
            or ramps.axis not in node.axes
        ):
            continue
        if (
            loads([node])
            or not all(a in known for a in node.axes - {ramps.axis})
            or not ramps.of(node)
        ):
            continue
        below = canonical(node.args[0] - node.args[1] - int(node.op == "le"))
        opposite = canonical(-1 - below)
        plain = all(n.op != "argument" or n.data.startswith("#") for n in walk([node]))
        same = below.order < opposite.order
        # With an option in it, the rearranged sum might wrap where the test's own does not.
        found[node] = ((below if same else opposite) < 0, same) if plain else (node, True)
    return found
