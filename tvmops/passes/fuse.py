"""Groups a function's stages into loop nests, and orders those.

Each stage is computed in exactly one nest, so a sum has the same bits for all its readers. A
reduction is local to a reader that loops over the same rows: it then stays in registers, unless a
later nest needs it too. A product is local to the maps over its own axes, which are its epilogue.
A table is worked out again in each chain that reads it. Every other stage is stored.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum

from tvmops.ir.function import FAULTS, Function, Stage
from tvmops.ir.graph import (
    Buffer,
    Node,
    axes_of,
    const,
    load,
    loads,
    rewriter,
    substitute,
    walk,
)
from tvmops.ir.nest import Nest, Store
from tvmops.ir.scans import Scan
from tvmops.passes.chains import adds, chained, one_pass
from tvmops.passes.in_place import in_place
from tvmops.passes.loop_order import LoopOrder
from tvmops.passes.merge import merged_nest
from tvmops.passes.residuals import forward_stages, with_demands, with_idle_checks
from tvmops.passes.tables import Family, unstored


class _Turn(IntEnum):
    """Which of the ready stages go first, so that the most share each pass over memory."""

    ON_THE_WAY = 0  # It can be computed during the last nest.
    NUMBER_THAT_LOOPS_AWAIT = 1
    COLUMNS_THAT_ROWS_AWAIT = 2
    LOOPS = 3
    COLUMNS = 4
    NUMBER = 5
    CHAIN = 6


def nests(function: Function) -> list[Nest]:
    """Return nests that compute the function when they run in order."""
    plans = unstored(function)
    return [replace(n, when=n.when & when) for when, own in plans for n in _nests(function, own)]


def _nests(function: Function, families: Iterable[Family]) -> list[Nest]:
    function, consumers = chained(function, families)
    fusion = _Fusion(_without_copies(function, consumers), consumers)
    found = with_idle_checks(in_place(list(fusion.nests()), fusion.dear))
    return with_demands([nest if nest.across else merged_nest(nest) for nest in found], fusion.dear)


def _without_copies(function: Function, consumers: Container[Stage]) -> Function:
    """Let a reduction write the result that would only copy it."""
    readers, stages = _readers(function), []
    for stage in function.stages:
        source = (
            function.definitions.get(stage.value.data.memory) if stage.value.op == "load" else None
        )
        source = None if source in consumers else source
        if source and source.kind != "map" and readers[source] == [stage]:
            own = axes_of(source.buffer.shape) if source.kind == "scatter" else source.axes
            if stage.axes == own == stage.value.args and stage.buffer.shape == source.buffer.shape:
                stage = replace(stage, axes=source.axes, value=source.value)
        stages.append(stage)
    return function.with_stages(stages)


def _readers(function: Function) -> dict[Stage, list[Stage]]:
    readers: dict[Stage, list[Stage]] = {stage: [] for stage in function.stages}
    for stage in function.stages:
        for buffer in dict.fromkeys(read.data.memory for read in stage.loads):
            if buffer.temporary:
                readers[function.definitions[buffer]].append(stage)
    return readers


class _Fusion:
    def __init__(self, function: Function, consumers: Mapping[Stage, Family]) -> None:
        self._order, self._readers = LoopOrder(function, consumers), _readers(function)
        self._consumers = consumers
        self._pending = dict.fromkeys(function.stages)
        self._forward = forward_stages(function, {*self._order.products, *consumers})
        self.dear: set[Buffer] = set()  # What the nests of forward products have stored.
        self._sources: dict[Stage, list[Stage]] = defaultdict(list)
        self._local: dict[Stage, list[Stage]] = defaultdict(list)  # Those of a stage's sources.
        self._loops: dict[Stage, tuple[Node, ...]] = {}
        self._awaited: set[Stage] = set()
        for stage in reversed(function.stages):
            readers = self._readers[stage]
            local = [reader for reader in readers if self._is_local(stage, reader)]
            if len(local) < len(readers):  # Once it is stored, an inner loop need not repeat it.
                local = [
                    r for r in local if r.kind == "map" or len(self._loops[r]) > len(stage.axes)
                ]
            self._loops[stage] = self._order.loops(stage)
            for reader in readers:
                self._sources[reader].append(stage)
            for reader in local:
                self._local[reader].append(stage)
                if stage.kind != "scan":
                    self._loops[stage] = (*self._loops[reader][: len(stage.axes)], stage.loops[-1])
            if stage.axes or stage.buffer.name == FAULTS or not self._awaited.isdisjoint(readers):
                self._awaited.add(stage)

    def _is_local(self, stage: Stage, reader: Stage) -> bool:
        kinds, loops, count = self._order.kinds, self._loops[reader], len(stage.axes)
        own = (
            read is stage.element
            for read in reader.loads
            if read.data.memory is stage.buffer.memory
        )
        if stage.kind not in ("reduce", "scan") or kinds[reader] != "loops" or not all(own):
            return False
        if (stage in self._forward) != (reader in self._forward) or self._product(reader):
            return False
        if kinds[stage] in ("product", "scan"):
            return reader.kind == "map" and len(loops) == count and not self._local[reader]
        if kinds[stage] != "loops":
            return False
        alone = len(self._readers[stage]) == 1  # Then it is never stored, and any order will do.
        if loops[:count] != stage.axes and not (alone and set(loops[:count]) == set(stage.axes)):
            return False
        column = stage.loops[-1]
        if len(loops) > count:
            return loops[count:] == (column,)
        if reader.kind == "map":
            return all(other.loops[-1] is column for other in self._local[reader])
        return stage not in self._order.along_rows  # Inside a reduction it would be scalar.

    def _product(self, stage: Stage) -> Stage | None:
        """Return the product or the scan that would be computed in this stage's nest, if any."""
        found = (
            s for s in (stage, *self._local[stage]) if self._order.kinds[s] in ("product", "scan")
        )
        return next((product for product in found if product in self._pending), None)

    def nests(self) -> Iterator[Nest]:
        yield from self._nests_of(self._forward)
        yield from self._nests_of(set(self._pending))

    def _nests_of(self, stages: set[Stage]) -> Iterator[Nest]:
        last: Nest | None = None
        while shapes := {s: shape for s, shape in self._ready().items() if s in stages}:
            first = min(shapes, key=lambda stage: (self._turn(stage, last), -len(shapes[stage])))
            if first in self._consumers:
                nest = self._chain(self._consumers[first], shapes, stages)
            else:
                nest = self._nest([stage for stage in shapes if self._joins(stage, first, shapes)])
            if last and self._turn(first, last) is _Turn.ON_THE_WAY:
                last = _with_across(last, nest)
            if last:
                yield last
            for store in nest.stores:
                if nest.pairs and adds(store.value, nest.pairs):
                    yield _zeros(store.buffer)
            last = nest
        if last:
            yield last

    def _chain(self, family: Family, ready: Container[Stage], stages: set[Stage]) -> Nest:
        own = [s for s in self._pending if s in stages and self._consumers.get(s) is family]
        awaited = {
            s: [source for source in self._sources[s] if source in self._pending] for s in own
        }
        waiting = {stage: sources for stage, sources in awaited.items() if sources}
        group, pairs = one_pass([stage for stage in own if stage in ready], waiting, family.pairs)
        return replace(self._nest(group), pairs=pairs, local=tuple(family.tables))

    def _ready(self) -> dict[Stage, tuple[Node, ...]]:
        """Return the stages that can be written now, each with its deepest loops."""
        shapes: dict[Stage, tuple[Node, ...]] = {}
        for stage in self._pending:
            sources = [source for source in self._sources[stage] if source in self._pending]
            if all(source in shapes and source in self._local[stage] for source in sources):
                shapes[stage] = max(
                    [self._loops[stage], *map(shapes.__getitem__, sources)], key=len
                )
        # Bad data leaves results unwritten.
        checking = any(stage.buffer.name == FAULTS for stage in self._pending)
        return {
            stage: shape
            for stage, shape in shapes.items()
            if stage.is_result or any(stage not in self._local[r] for r in self._readers[stage])
            if stage.buffer.temporary or not checking
        }

    def _turn(self, stage: Stage, last: Nest | None) -> _Turn:
        kind = self._order.kinds[stage]
        if kind == "chain":
            return _Turn.CHAIN
        if last and kind in ("totals", "columns") and _crosses(self._loops[stage], last):
            return _Turn.ON_THE_WAY
        if not stage.axes:
            return _Turn.NUMBER_THAT_LOOPS_AWAIT if stage in self._awaited else _Turn.NUMBER
        if kind == "columns":
            by_rows = any(len(reader.loops) > 1 for reader in self._readers[stage])
            return _Turn.COLUMNS_THAT_ROWS_AWAIT if by_rows else _Turn.COLUMNS
        return _Turn.LOOPS

    def _joins(self, stage: Stage, first: Stage, shapes: dict[Stage, tuple[Node, ...]]) -> bool:
        a, b = self._product(stage), self._product(first)
        if a and b and a.kind == b.kind == "scan":
            return Scan.of(a.value) == Scan.of(b.value)
        if a or b:
            return a is b
        kind, shape = self._order.kinds[first], shapes[first]
        if (
            self._order.kinds[stage] != kind
            or kind in ("scatter", "largest")
            or self._finish(stage, first)
        ):
            return stage is first
        of_a_row = kind == "loops" and len(shape) > 1 and shapes[stage] == stage.axes == shape[:-1]
        return of_a_row or shapes[stage] == shape

    def _finish(self, *stages: Stage) -> bool:
        """Tell whether any is a result that a chain might add up in place, if it is alone."""
        sources = ((s, source) for s in stages if s.is_result for source in self._sources[s])
        return any(b in self._consumers and self._readers[b] == [a] for a, b in sources)

    def _nest(self, roots: Sequence[Stage]) -> Nest:
        """Take these stages and their local sources out of those that are pending."""
        members = list(roots)
        kind = self._order.kinds[self._product(roots[0]) or roots[0]]
        for stage in members:
            members += [s for s in self._local[stage] if s in self._pending and s not in members]
        group = [stage for stage in self._pending if stage in members]
        done: dict[Node, Node] = {}
        rewritten, stores = rewriter(done=done), []
        for stage in group:
            value = rewritten(stage.value)
            if stage.is_result or any(reader not in members for reader in self._readers[stage]):
                stores.append(Store(stage.buffer, stage.axes, value))
            if stage.kind in ("reduce", "scan"):
                done[stage.element] = value
            del self._pending[stage]
        written = {store.buffer for store in stores}
        if kind in ("product", "chain") and roots[0] in self._forward:
            self.dear |= {buffer.memory for buffer in written}
        local = tuple(stage.buffer for stage in group if stage.buffer not in written)
        return Nest(tuple(stores), kind, local=local)


def _crosses(loops: tuple[Node, ...], nest: Nest) -> bool:
    """Tell whether a reduction runs along the nest's outermost axis, over the same elements."""
    stored = {store.axes for store in nest.stores}
    inner = {node.args[1] for node in walk(nest.values) if node.is_reduction}
    inner |= {axis for axes in stored for axis in axes[1:]}
    same = stored <= {loops, loops[:1]} and inner == set(loops[1:])
    return same and nest.kind == "loops" and len(loops) <= 2


def _with_across(nest: Nest, after: Nest) -> Nest:
    own = {load(store.buffer, store.axes): store.value for store in nest.stores}
    across = tuple(replace(store, value=substitute(store.value, own)) for store in after.stores)
    waits = not _read_by(across).isdisjoint(store.buffer.memory for store in nest.stores)
    return nest if waits else replace(nest, across=across)


def _zeros(buffer: Buffer) -> Nest:
    return Nest((Store(buffer, axes_of(buffer.shape), const(0, buffer.dtype)),))


def _read_by(stores: Iterable[Store]) -> set[Buffer]:
    return {read.data.memory for read in loads(store.value for store in stores)}


def still_needed(found: Sequence[Nest]) -> dict[Buffer, set[Buffer]]:
    """Return, for each result, the inputs that may be read after an element of it is written.

    An emitter reads the same element of a reusable input before it writes any result there.
    """
    later: set[Buffer] = set()
    result: dict[Buffer, set[Buffer]] = {}
    for nest in reversed(found):
        reads = loads(nest.values)
        for store in nest.stores:
            deepest = all(len(other.axes) <= len(store.axes) for other in nest.stores)
            deepest &= nest.kind not in ("chain", "scatter", "largest")
            unsafe = later | {r.data.memory for r in reads if r.args != store.axes or not deepest}
            result[store.buffer.memory] = unsafe | result.get(store.buffer.memory, set())
        later |= _read_by(nest.stores)
    return result
