"""Bounds a reduction's extent that depends on outer indices, as in adaptive pooling."""

from tvmops.ir.graph import Node, apply, const, is_natural, loads, maximum, minimum, substitute
from tvmops.ir.indexing import canonical, node_of, polynomial
from tvmops.ir.intervals import interval

_MOST_SPLITS = 6


def greatest(extent: Node, splits: int = _MOST_SPLITS) -> Node | None:
    """Return a size that the extent never passes, or None if the data decides."""
    terms = polynomial(extent)
    if not (extent := node_of(terms)).axes:
        return None if loads([extent]) else extent
    atoms = {m[0]: count for m, count in terms.items() if len(m) == 1 and m[0].axes}
    for atom, count in atoms.items() if splits else ():
        if atom.op in ("select", "min", "max"):
            cases = [greatest(substitute(extent, {atom: x}), splits - 1) for x in atom.args[-2:]]
            known = [case for case in cases if case is not None]
            if atom.op == ("min" if count > 0 else "max") and known:
                return minimum(known[0], known[-1])
            return maximum(*known) if len(known) == 2 else None
        for other in (o for o, n in atoms.items() if (count, n) == (1, -1) and _alike(atom, o)):
            by, gap = atom.args[1], canonical(atom.args[0] - other.args[0])
            apart = greatest(gap, splits - 1) if is_natural(by) or not gap.axes else None
            rest = greatest(extent - atom + other, splits - 1)
            if apart is not None and rest is not None:
                return rest - apply("floordiv", -apart, by)
    ends = interval(extent, {along: (const(0), along.extent - 1) for along in extent.axes})
    return None if ends is None or loads(ends) else ends[1]


def _alike(a: Node, b: Node) -> bool:
    """Tell whether two nodes are quotients by one size."""
    return a.op == b.op == "floordiv" and a.args[1] is b.args[1] and not a.args[1].axes
