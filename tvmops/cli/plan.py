"""What a kernel does at one shape, in a few lines: its groups, their rules, and their memory."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tvmops.ir.function import FAULTS, Function, Stage
from tvmops.ir.graph import Buffer, Node, loads, walk
from tvmops.ir.indexing import linear
from tvmops.ir.nest import Nest
from tvmops.ir.printer import names_in, words
from tvmops.ir.program import formula
from tvmops.passes.inline import STORING_COST
from tvmops.passes.memory import Workspace, size_in_bytes
from tvmops.runtime.cuda.launches import H100_SHARED_LIMIT, SHARED_LIMIT
from tvmops.runtime.formulas import evaluate
from tvmops.schedules.choice import Choice
from tvmops.schedules.rows import as_rows


class PlanListing:
    """`scalars` are the call's sizes and options, by their kernel arguments' names."""

    def __init__(self, function: Function, scalars: Mapping[str, Any]) -> None:
        self._function, self._names = function, names_in(function)
        self._scalars = {**scalars, SHARED_LIMIT: H100_SHARED_LIMIT}

    def lines(self, choices: Sequence[Choice[Any]]) -> Iterator[str]:
        workspace, choices = Workspace(), [c for c in choices if self._value(c.nest.when)]
        for number, (nest, offered) in enumerate(_by_nest(choices), 1):
            rule = next((choice.rule for choice in offered if self._value(choice.active)), None)
            methods = (m for c in offered if c.rule == rule for m in c.methods.items())
            method = next((f" ({name})" for name, test in methods if self._value(test)), "")
            yield f"{number}. {self._heading(nest, rule and rule + method, number)}"
            yield from (f"     {line}" for line in self._details(nest, rule))
            for buffer in (*(s.buffer for s in nest.stores), *(n.data for n in loads(nest.values))):
                if buffer.temporary and buffer.name != FAULTS:
                    workspace.use(buffer.memory, number, nest.when)
        if workspace.lives:
            total = _bytes(self._value(workspace.layout()[1]))
            yield f"The stored stages share {total}. Every other map is inlined into its readers."
        else:
            yield "Nothing is stored: every map is inlined into its readers."

    def _value(self, node: Node) -> Any:
        return evaluate(formula(node), self._scalars)

    def _name(self, buffer: Buffer) -> str:
        return "the check of indices" if buffer.name == FAULTS else self._names[buffer.memory]

    def _heading(self, nest: Nest, rule: str | None, number: int) -> str:
        written = ", ".join(self._name(store.buffer) for store in nest.stores)
        if rule is None:
            return f"{written}: computed on the way, in group {number - 1}"
        roots = [node for store in nest.stores for node in (*store.axes, store.value)]
        sizes = [str(self._value(node.extent)) for node in walk(roots) if node.op == "axis"]
        return f"{written}: rule {rule}" + (f", over {' x '.join(sizes)}" if sizes else "")

    def _details(self, nest: Nest, rule: str | None) -> Iterator[str]:
        if nest.local:
            span = "tile" if nest.kind in ("product", "chain") else "row"
            yield f"kept for a {span}: {', '.join(map(self._name, nest.local))}"
        for store in nest.stores:
            stage = self._function.definitions[store.buffer.memory]
            if not stage.is_result and (stage.kind != "scatter" or nest.kind != "loops"):
                size = _bytes(self._value(size_in_bytes(stage.buffer)))
                yield f"stored: {self._name(stage.buffer)}, {size}, {self._why_stored(stage)}"
        if reason := self._why_scalar(nest, rule):
            yield f"scalar: {reason}"

    def _why_stored(self, stage: Stage) -> str:
        stages = self._function.stages
        reads = {
            read for s in stages for read in s.loads if read.data.memory is stage.buffer.memory
        }
        if stage.kind == "scatter":
            return "since its terms arrive in the order of their indices"
        if stage.kind == "map" and len(reads) > 1:
            return (
                f"since it is read at {len(reads)} places, and its copies would cost over "
                f"{STORING_COST} instructions"
            )
        if stage.kind == "map":
            return "since a later group would have to work it out again"
        if reads != {stage.element}:
            return "since it is read at other indices, and a reduction is never repeated"
        return "since a later group reads it, and a reduction is never repeated"

    def _why_scalar(self, nest: Nest, rule: str | None) -> str:
        if rule in ("largest", "radix"):
            return "the best elements are sorted one at a time"
        if rule == "scatter":
            return "terms go one after another, since an index cannot be inverted"
        rows = as_rows(nest) if nest.kind == "loops" else None
        if rule == "fallback" and rows:
            return "at these sizes, neither the rows nor the columns fill a vector"
        if rule == "fallback" and nest.kind == "product":
            return "a stride or group count is not positive, or on CUDA, no tile suits these sizes"
        if rule == "fallback":
            nested = any(node.is_reduction for node in walk(nest.values))
            return "a reduction lies inside another, and no rule tiles that" if nested else ""
        if rule not in ("wide_rows", "huge_rows", "team_rows", "elementwise"):
            return ""
        column = rows.column if rows else nest.stores[0].axes[-1]
        apart = [self._name_of(read) for read in loads(nest.values) if _gathers(read, column)]
        names = ", ".join(dict.fromkeys(apart))
        return names and f"loads of {names}, whose elements along the loop are not neighbours"

    def _name_of(self, read: Node) -> str:
        return words(read, self._names).partition("[")[0]


def _gathers(read: Node, column: Node) -> bool:
    if column not in read.axes:
        return False
    *leading, last = read.args
    spaced = (found := linear(last, column)) and found[0].data not in (0, 1)
    by_data = any(column in node.axes for node in loads([last]))
    return bool(spaced) or by_data or any(index is column for index in leading)


def _by_nest(choices: Sequence[Choice[Any]]) -> Iterator[tuple[Nest, list[Choice[Any]]]]:
    for nest, offered in itertools.groupby(choices, lambda choice: choice.nest):
        yield nest, list(offered)
        following = {id(choice.nest.stores[0].buffer) for choice in choices}
        if nest.across and id(nest.across[0].buffer) not in following:  # No rule is left for it.
            yield Nest(nest.across, "totals"), []


def _bytes(count: int) -> str:
    size, unit = next(
        (count / 2**p, u)
        for p, u in ((30, "GiB"), (20, "MiB"), (10, "KiB"))
        if count >= 2**p or p == 10
    )
    return f"{size:.3g} {unit}" if size < 1000 else f"{size:.0f} {unit}"
