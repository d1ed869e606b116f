"""One variant of an operator, ready to be scheduled."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.ir.function import Function
from tvmops.ir.graph import Buffer, Node, rewriter, walk
from tvmops.ir.indexing import divided
from tvmops.runtime.call_spec import CallSpec
from tvmops.runtime.dtypes import HALVES
from tvmops.runtime.formulas import Formula, value_name
from tvmops.runtime.parameters import Parameter


@dataclass(frozen=True)
class Program:
    """What a kernel computes, its parameters, and what its caller must know.

    `declared` is the `structure` of the declaration as it was read, before any pass. `rounds` says
    that it rounds some value to fewer bits.
    """

    parameters: tuple[Parameter, ...]
    function: Function
    spec: CallSpec
    declared: str = ""
    rounds: bool = False

    @property
    def identity(self) -> str:
        """What a tuning record calls the declaration. No change to a pass or a rule changes it."""
        return f"te-{self.declared[:16]}"

    @property
    def half(self) -> str | None:
        """The first float input's type, if it has 16 bits. Operands may be rounded to it."""
        types = {read.data.name: read.data.dtype for s in self.function.stages for read in s.loads}
        inputs = (types.get(p.name, "") for p in self.parameters if p.role == "input")
        first = next((dtype for dtype in inputs if "float" in dtype), None)
        return first if first in HALVES else None

    def digest(self) -> str:
        """Hash all that a kernel's code and its errors depend on."""
        parts = (self.parameters, self.spec, structure(self.function))
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def structure(function: Function) -> str:
    """Return a hash that is the same for equal functions, in any process."""
    roots = [node for stage in function.stages for node in (*stage.axes, stage.value)]
    buffers = [stage.buffer for stage in function.stages]
    buffers += [node.data for node in walk(roots) if node.op == "load"]
    places = {buffer: place for place, buffer in enumerate(dict.fromkeys(buffers))}
    sizes = [size for buffer in places for size in buffer.shape]
    numbers = {node: number for number, node in enumerate(walk([*roots, *sizes]))}

    def described(data: object) -> object:
        return places.get(data, data.name) if isinstance(data, Buffer) else data

    parts = (
        [(b.name, b.label, b.dtype, [numbers[size] for size in b.shape]) for b in places],
        [(n.op, n.dtype, [numbers[a] for a in n.args], described(n.data)) for n in numbers],
        [[numbers[node] for node in (*s.axes, s.value)] for s in function.stages],
        [list(map(described, (*c.buffers, *c.gradients))) for c in function.custom_gradients],
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def formula(size: Node) -> Formula:
    """Return a function of the kernel's arguments as data."""
    return formulas([size], share=False)[0][0]


def formulas(sizes: Sequence[Node], share: bool = True) -> tuple[list[Formula], list[Formula]]:
    """Return formulas, and the values that they `share`. As trees they could grow exponentially."""

    def plain(node: Node, args: tuple[Node, ...]) -> Node | None:
        return divided(node.op, *args) if node.op in ("floordiv", "floormod") else None

    roots = list(map(rewriter(plain), sizes))
    uses = Counter(arg for node in walk(roots) for arg in node.args) + Counter(roots)
    done: dict[Node, Formula] = {}
    values: list[Formula] = []
    for node in walk(roots):
        operands = [done[arg] for arg in node.args]
        if node.op == "cast" or not operands:
            done[node] = operands[0] if operands else node.data
        elif share and uses[node] > 1:
            done[node] = value_name(len(values))
            values.append([node.op, *operands])
        else:
            done[node] = [node.op, *operands]
    return [done[root] for root in roots], values
