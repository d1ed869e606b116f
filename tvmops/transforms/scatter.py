"""Carries the adjoint of a load back to the array that was read, in time linear in the work.

An index is inverted where that is possible: one that is linear in an axis, a quotient or remainder
of one, flattened axes, or a choice between such. One that the solved axes fix, such as a row's
label, is compared with each element's own. Any other takes a scatter stage.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tvmops.ir.axes import in_memory_order, rename
from tvmops.ir.cutting import Holder
from tvmops.ir.factors import conjuncts, exactness
from tvmops.ir.function import Stage
from tvmops.ir.graph import (
    TRUE,
    Buffer,
    Node,
    apply,
    axis,
    cast,
    ceil_div,
    const,
    intern,
    is_natural,
    load,
    maximum,
    minimum,
    select,
    walk,
)
from tvmops.ir.indexing import QUOTIENTS, REMAINDERS, canonical, length, linear, radix_pairs
from tvmops.ir.operations import SCATTER
from tvmops.ir.ranges import impossible
from tvmops.transforms.adjoint import Adjoint

_MOST_CHOICES = 4  # In one load's indices. Each doubles the terms.


def scattered(
    read: Node, adjoint: Adjoint, targets: tuple[Node, ...], dtype: str, hold: Holder
) -> list[Adjoint]:
    """Return adjoints over `targets`, whose sum is that over the points that read each element."""
    parts = []
    for indices, case in _cases(read.args, adjoint, hold):
        inversion = _Inversion(dict(zip(targets, indices, strict=True)), case, read.axes, hold)
        if (part := inversion.solved(dtype)) is None:
            return [by_scatter(read, adjoint, targets, dtype, hold)]
        parts.append(part)
    return parts


def _cases(
    indices: tuple[Node, ...], adjoint: Adjoint, hold: Holder
) -> Iterator[tuple[tuple[Node, ...], Adjoint]]:
    """Split on each choice within the indices that the data has no part in, such as a clamp."""
    nodes = walk(indices)
    choices = [n for n in nodes if n.op in ("select", "min", "max") and n.axes]
    if not 0 < len(choices) <= _MOST_CHOICES or any(node.op == "load" for node in nodes):
        yield indices, adjoint
        return
    choice = choices[-1]
    a, b = choice.args[-2:]
    test = choice.args[0] if choice.op == "select" else a <= b if choice.op == "min" else b <= a
    for holds, value in (test, a), (~test, b):
        chosen = adjoint.renamed({choice: value}, hold)
        case = Adjoint(holds & chosen.live, chosen.factors)
        yield from _cases(tuple(rename(index, {choice: value}) for index in indices), case, hold)


def by_scatter(
    read: Node,
    adjoint: Adjoint,
    targets: tuple[Node, ...],
    dtype: str,
    hold: Holder,
    wide: bool = False,
) -> Adjoint:
    """A chain adds in the stage's own type, so its terms must be `wide`. Other rules widen them."""
    term = cast(adjoint.value(dtype), "float64" if wide else dtype)
    value = intern(SCATTER, term.dtype, (term, *read.args))
    buffer = Buffer("stage", term.dtype, read.data.shape, temporary=True)
    hold.stages.append(Stage(buffer, tuple(in_memory_order(read.axes, read)), value))
    return Adjoint.of_total(load(buffer, targets, dtype))


@dataclass
class _Inversion:
    """Solves `indices[target] == target` for the load's axes. Those left `free` are summed over."""

    indices: dict[Node, Node]
    adjoint: Adjoint
    axes: frozenset[Node]
    hold: Holder

    def __post_init__(self) -> None:
        self._taken = {*self.indices, *self.axes}
        same = {target for target, index in self.indices.items() if index is target}
        self.indices = {t: canonical(index) for t, index in self.indices.items() if t not in same}
        self._free: list[Node] = []
        self._stands_for: dict[Node, Node] = {}
        others = sorted(self.axes - same, key=lambda own: own.order)
        self._replace({own: self._new(own.extent) for own in others})

    def solved(self, dtype: str) -> Adjoint | None:
        """Return the adjoint over the targets, or None if that would take a search."""
        steps = [self._plain, self._flattened, self._grouped, self._linear]
        steps += [self._remainder, self._exact, self._quotient]
        while any(step(t, index) for step in steps for t, index in list(self.indices.items())):
            pass
        live = self.adjoint.live
        for target, index in self.indices.items():
            if not index.axes.isdisjoint(self._free):
                return None
            live &= target.equals(index)
        total = Adjoint(live, self.adjoint.factors).summed(self._free, dtype)
        total = total.renamed(self._stands_for, self.hold)
        live = total.live
        for short, target in self._stands_for.items():
            live = (target < short.extent) & live
        return Adjoint(live, total.factors)

    def _plain(self, target: Node, index: Node) -> bool:
        return index in self._free and self._solve(target, index, target, TRUE)

    def _flattened(self, target: Node, index: Node) -> bool:
        """Take `outer * size + inner` for one axis, in an index or under its divisions."""
        while index.op in (*QUOTIENTS, *REMAINDERS):
            index = index.args[0]
        for outer, inner in radix_pairs(index):
            if outer in self._free and inner in self._free:
                both = self._new(outer.extent * inner.extent)
                quotient = apply("floordiv", both, length(inner))
                self._replace({outer: quotient, inner: both - quotient * length(inner)})
                return True
        return False

    def _linear(self, target: Node, index: Node) -> bool:
        found = {own: terms for own in self._free if (terms := linear(index, own))}
        fixed = [own for own in reversed(found) if found[own][0].op == "const"]
        # The others are summed over, so solve for one that grows with the array, not a window's.
        grows = [own for own in found if target.extent in walk([own.extent])]
        if not found or any(a in self._free and a not in found for a in index.axes):
            return False  # A sum along such an axis would visit points that reach no element.
        own = max(
            reversed(found), key=lambda a: (a.extent is target.extent, a in grows, a in fixed)
        )
        step, distance = found[own][0], canonical(target - found[own][1])
        if own in fixed and abs(step.data) == 1:
            return self._solve(target, own, distance * step, TRUE)
        point, exists = (
            apply("floordiv", distance, step),
            apply("floormod", distance, step).equals(0),
        )
        if own not in fixed:  # A step of 0 sends every point to one element.
            point += self._new(select(step.equals(0), own.extent, 1))
            exists &= ~step.equals(0) | distance.equals(0)
        return self._solve(target, own, point, exists)

    def _grouped(self, target: Node, index: Node) -> bool:
        """Solve `outer // run * size + inner`, which is a channel of a grouped convolution."""
        for group in (n for n in walk([index]) if n.op == "floordiv" and n.args[0] in self._free):
            outer, divisor = group.args
            for inner in self._free if not divisor.axes else ():
                if index is canonical(group * (size := length(inner)) + inner):
                    number, run = apply("floordiv", target, size), _run(outer, divisor)
                    self._replace({index: target, inner: target - number * size})
                    point = number * run + self._new(maximum(run, 0))
                    exists = (size > 0) & ((divisor >= 0) | number.equals(0))
                    return self._solve(target, outer, point, exists)
        return False

    def _remainder(self, target: Node, index: Node) -> bool:
        if index.op not in REMAINDERS or not (found := self._counted(index)):
            return False
        (own, offset), divisor = found, index.args[1]
        if not _is_positive(divisor) and divisor is not length(target):
            return False
        if divisor is not length(target):
            target = self._first_of(target, divisor)
        point = apply("floormod", target - offset, divisor)
        if length(own) is not divisor:
            point += self._new(ceil_div(own.extent, maximum(divisor, 1))) * divisor
        return self._solve(target, own, point, TRUE)

    def _exact(self, target: Node, index: Node) -> bool:
        """Solve a quotient that counts only with no remainder, as in a transposed convolution."""
        if index.op != "floordiv" or index.args[1].axes:
            return False
        dividend, divisor = index.args
        if (test := exactness(index, conjuncts(self.adjoint.live))) is None:
            return False
        found = {own: line for own in self._free if (line := linear(dividend, own))}
        own = next((own for own, (step, _) in found.items() if step is const(1)), None)
        if own is None:
            return False
        self._replace({test: TRUE})
        point, exists = target * divisor - found[own][1], TRUE
        if divisor.op != "const" or not divisor.data:  # A divisor of 0 sends every point to 0.
            every = self._new(select(divisor.equals(0), own.extent, 1))
            point = every + select(divisor.equals(0), 0, point)
            exists = ~divisor.equals(0) | target.equals(0)
        return self._solve(target, own, point, exists)

    def _quotient(self, target: Node, index: Node) -> bool:
        if index.op not in QUOTIENTS or not (found := self._counted(index)):
            return False
        (own, offset), divisor = found, index.args[1]
        if _is_positive(divisor):
            if not offset.axes:
                target = self._first_of(target, (own.extent + offset) // divisor + 1)
            return self._solve(target, own, target * divisor + self._new(divisor) - offset, TRUE)
        if offset is not const(0) or index.op != "floordiv":
            return False
        run = _run(own, divisor)
        target = self._first_of(target, ceil_div(own.extent, maximum(run, 1)))
        point = target * run + self._new(maximum(run, 0))
        return self._solve(target, own, point, (divisor >= 0) | target.equals(0))

    def _first_of(self, target: Node, count: Node) -> Node:
        """Return an axis over the only elements that can be read. The others need no sum."""
        short = axis(maximum(minimum(target.extent, count), 0), self._taken)
        self._taken.add(short)
        self._stands_for[short], self.indices[short] = target, self.indices.pop(target)
        return short

    def _counted(self, index: Node) -> tuple[Node, Node] | None:
        """Return the free axis that a dividend counts along, and the rest of it."""
        dividend, divisor = index.args
        floored = index.op.startswith("floor") or is_natural(dividend)
        own = [own for own in self._free if own in dividend.axes]
        found = linear(dividend, own[0]) if floored and len(own) == 1 and not divisor.axes else None
        return (own[0], found[1]) if found and found[0] is const(1) else None

    def _solve(self, target: Node, own: Node, point: Node, exists: Node) -> bool:
        point = canonical(point)
        tests, exists = (exists, point >= 0, point < own.extent), TRUE
        for test in (test for test in tests if not impossible(~test)):
            exists &= test
        index = self.indices.pop(target)
        self._replace({index: target, own: point} if index is not own else {own: point})
        self.adjoint = Adjoint(exists & self.adjoint.live, self.adjoint.factors)
        return True

    def _new(self, extent: Node) -> Node:
        self._free.append(own := axis(extent, self._taken))
        self._taken.add(own)
        return own

    def _replace(self, meanings: Mapping[Node, Node]) -> None:
        self._free = [own for own in self._free if own not in meanings]
        self.adjoint = self.adjoint.renamed(meanings, self.hold)
        self.indices = {
            t: canonical(rename(i, meanings, self.hold)) for t, i in self.indices.items()
        }


def _run(own: Node, divisor: Node) -> Node:
    """Return how many points share a quotient that is not negative.

    A divisor of 0 sends every point to 0. A negative one sends the first there, and no other.
    """
    return select(divisor.equals(0), own.extent, minimum(maximum(divisor, 1), own.extent))


def _is_positive(node: Node) -> bool:
    return node.op == "const" and node.data > 0
