"""Stages and functions: what every transformation and pass takes and returns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, cast

from tvmops.ir.factors import unnested
from tvmops.ir.graph import TRUE, Buffer, Node, load, loads
from tvmops.ir.operations import WHOLE_STAGES
from tvmops.ir.scans import Scan
from tvmops.runtime.call_spec import Bound

FAULTS = "@faults"  # The temporary that reports bad data.


@dataclass(frozen=True, eq=False)
class Stage:
    """A tensor, by its value at each point of `axes`.

    A map holds no reduction, and a reduction is the whole of its stage. Only a product, in the last
    passes, runs along several axes, as a sum of sums. A scatter adds a term for each point into
    zeros, so its axes are not its tensor's. A scan, and top-k's indices, are whole stages too.
    """

    buffer: Buffer
    axes: tuple[Node, ...]
    value: Node

    @property
    def kind(self) -> Literal["map", "reduce", "scatter", "scan", "largest"]:
        if self.value.op in WHOLE_STAGES:
            return cast(Literal["scatter", "scan", "largest"], self.value.op)
        return "reduce" if self.value.is_reduction else "map"

    @property
    def loops(self) -> tuple[Node, ...]:
        if self.kind == "scan":
            return Scan.of(self.value).axes
        if self.kind == "largest":
            return (*self.axes[:-1], self.value.args[1])
        if self.value.op == "sum":
            return self.axes + unnested(self.value)[1]
        return self.axes + self.value.args[1:] if self.kind == "reduce" else self.axes

    @property
    def is_result(self) -> bool:
        return not self.buffer.temporary or self.buffer.name == FAULTS

    @cached_property
    def loads(self) -> list[Node]:
        return loads([self.value])

    @property
    def element(self) -> Node:
        """The read of this stage at its own axes."""
        return load(self.buffer, self.axes)


@dataclass(frozen=True)
class CustomGradient:
    """A gradient that is written by hand, from `outputs` back to `inputs`.

    `upstreams` are stages that reverse mode defines, one for each output. `gradients` are stages
    that read them, one for each input, or else the error for asking for one.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    upstreams: tuple[Buffer, ...] = ()
    gradients: tuple[Buffer | str, ...] = ()

    @property
    def buffers(self) -> list[Buffer]:
        written = [gradient for gradient in self.gradients if isinstance(gradient, Buffer)]
        return [*self.inputs, *self.outputs, *self.upstreams, *written]


@dataclass(frozen=True)
class Check:
    """Where data is bad, and what runtime/faults.py needs to find the element at fault.

    Unless it is `aligned`, its axes are those of a stage that results read at other indices.
    `possible` is a test of sizes and options, without which no data is bad.
    """

    bad: Node
    position: Node
    number: int
    bound: Bound | None = None
    aligned: bool = True
    possible: Node = TRUE


@dataclass(frozen=True)
class Function:
    """Stages, each after those that it reads. A buffer that no stage defines is an input."""

    stages: tuple[Stage, ...]
    custom_gradients: tuple[CustomGradient, ...] = ()
    checks: tuple[Check, ...] = ()
    levels: frozenset[Buffer] = (
        frozenset()
    )  # Maxima that are known to cancel, and pass no gradient.

    @property
    def results(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.is_result]

    @cached_property
    def definitions(self) -> dict[Buffer, Stage]:
        return {stage.buffer.memory: stage for stage in self.stages}

    def rewritten(self, rewrite: Callable[[Node], Node]) -> "Function":
        stages = tuple(replace(stage, value=rewrite(stage.value)) for stage in self.stages)
        checks = (replace(c, bad=rewrite(c.bad), position=rewrite(c.position)) for c in self.checks)
        return replace(self, stages=stages, checks=tuple(checks))

    def with_stages(self, stages: Iterable[Stage]) -> "Function":
        """Return the function of these stages, in order, and without those that nothing needs."""
        given = replace(self, stages=tuple(stages))
        customs = {out: custom for custom in self.custom_gradients for out in custom.outputs}

        def needs(buffer: Buffer) -> Sequence[Buffer]:
            first = customs[buffer].inputs if buffer in customs else ()
            return [*first, *(node.data.memory for node in given.definitions[buffer].loads)]

        ordered: dict[Buffer, Stage] = {}

        def add(roots: Iterable[Buffer]) -> None:
            path: list[tuple[Buffer | None, Iterator[Buffer]]] = [(None, iter(roots))]
            while path:
                parent, children = path[-1]
                new = (b for b in children if b in given.definitions and b not in ordered)
                if (child := next(new, None)) is not None:
                    path.append((child, iter(needs(child))))
                elif path.pop() and parent:
                    ordered[parent] = given.definitions[parent]

        add(stage.buffer.memory for stage in given.results)
        add(n.data for check in self.checks for n in loads([check.bad, check.position]))
        used = []
        for custom in reversed(self.custom_gradients):  # A call comes after the calls inside it.
            if any(output in ordered for output in custom.outputs):
                used.append(custom)
                add(custom.buffers)
        return replace(self, stages=tuple(ordered.values()), custom_gradients=tuple(used[::-1]))


def new_stage(axes: Sequence[Node], value: Node, label: str = "") -> Stage:
    """Return an intermediate stage."""
    shape = tuple(axis.extent for axis in axes)
    return Stage(
        Buffer("stage", value.dtype, shape, temporary=True, label=label), tuple(axes), value
    )
