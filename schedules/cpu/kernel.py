"""Makes a function of each of the rules' steps, and one that picks among them by the sizes.

codegen/launcher.c describes the interface of that one, and calls it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import ir, tirx

from tvmops.ir.axes import either
from tvmops.ir.function import FAULTS
from tvmops.ir.graph import TRUE, Buffer, Node, argument, const, select
from tvmops.ir.program import Program
from tvmops.passes.memory import ALIGNMENT, Workspace
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.choice import Choice, residual_addresses
from tvmops.schedules.cpu.emitter import THREAD, THREADS, CpuEmitter
from tvmops.schedules.cpu.schedule import Step
from tvmops.schedules.tir import flat_buffer, index, pointer_type, sequence

_PLAN, _COUNT = -1, -2  # The same as in codegen/launcher.c.
_BEGIN, _END = argument("@begin"), argument("@end")


class _Function:
    """All have the same parameters. `temporaries` are in the order of their places in the table."""

    def __init__(self, program: Program, known: Mapping[Node, Node]) -> None:
        self._slots = [parameter.name for parameter in program.parameters]
        self._arguments, self._table = flat_buffer("arguments", INDEX), flat_buffer("table", INDEX)
        pointers = [tirx.Var(name, pointer_type(INDEX)) for name in ("argument_data", "table_data")]
        self.body, begin, end, thread = (
            tirx.Var(n, INDEX) for n in ("body", "begin", "end", "thread")
        )
        self.parameters = [*pointers, self.body, begin, end, thread]
        self.temporaries: dict[Buffer, int] = {}
        given = {_BEGIN: begin, _END: end, THREAD: thread, THREADS: thread}
        self.emit = CpuEmitter(given | {n: index(v.data) for n, v in known.items()}, self._word)

    def _word(self, node: Node) -> Any:
        if node.op == "address" and node.data.temporary:
            place = self.temporaries.setdefault(node.data, len(self.temporaries))
            return tirx.BufferLoad(self._table, [index(place)])
        name = node.data.name if node.op == "address" else node.data
        return tirx.BufferLoad(self._arguments, [index(self._slots.index(name))])

    def write(self, words: Sequence[Node]) -> None:
        for place, word in enumerate(words):
            self.emit.add(tirx.BufferStore(self._table, self.emit.expr(word), [index(place)]))

    def finished(self) -> Any:
        statements = [
            tirx.DeclBuffer(self._arguments, data=self.parameters[0]),
            tirx.DeclBuffer(self._table, data=self.parameters[1]),
            self.emit.body(),
            tirx.Return(tirx.IntImm("int32", 0)),
        ]
        return tirx.PrimFunc(self.parameters, sequence(statements), ir.PrimType("int32"))


def functions(
    symbol: str,
    program: Program,
    choices: Sequence[Choice[Step]],
    known: Mapping[Node, Node] | None = None,
) -> dict[str, Any]:
    """Return the kernel's low-level functions by symbol, with the `known` sizes as constants.

    LLVM's time grows faster than a function's length, so each step is a function of its own.
    """
    bodies: dict[Step, _Function] = {}
    for choice in (choice for choice in choices if choice.step not in bodies):
        body = bodies[choice.step] = _Function(program, known or {})
        with body.emit.loop(_END - _BEGIN, choice.rule) as task:
            choice.step.body(body.emit, _BEGIN + task)
    names = {step: f"{symbol}_{number}" for number, step in enumerate(bodies)}
    entry = _Function(program, known or {})
    for number, name in enumerate(names.values()):
        with entry.emit.when(entry.emit.adopt(entry.body, INDEX).equals(number)):
            entry.emit.add(tirx.Evaluate(tirx.call_extern("int32", name, *entry.parameters)))
    addresses, steps, size = _plan(choices, bodies)
    counts = [const(len(addresses)), const(len(choices))]
    for number, words in (_PLAN, [size, *addresses, *steps]), (_COUNT, counts):
        with entry.emit.when(entry.emit.adopt(entry.body, INDEX).equals(number)):
            entry.write(words)
    return {
        **{names[step]: body.finished() for step, body in bodies.items()},
        symbol: entry.finished(),
    }


def _plan(
    choices: Sequence[Choice[Step]], bodies: Mapping[Step, _Function]
) -> tuple[list[Node], list[Node], Node]:
    """Return the offsets of each step's temporaries, the words of the steps, and the bytes."""
    workspace, numbers = Workspace(), {step: number for number, step in enumerate(bodies)}
    table: list[Buffer] = []
    residuals = residual_addresses(choices)
    words: list[Node] = []
    for number, choice in enumerate(choices):
        step, given = choice.step, (~argument(name).equals(0) for name in choice.nest.wanted_by)
        wanted = either(given) if choice.nest.wanted_by else TRUE
        words += [
            select(choice.active & wanted, step.tasks, 0),
            step.elements,
            const(numbers[step]),
            const(len(table)),
        ]
        for buffer in map(choice.meant, bodies[step].temporaries):
            table.append(buffer)
            if buffer.name != FAULTS and buffer not in residuals:
                workspace.use(buffer, number, choice.active)
    offsets, size = workspace.layout()
    # The report of faults comes before all others.
    places = {buffer: offset + ALIGNMENT for buffer, offset in offsets.items()}
    places |= {buffer: -address for buffer, address in residuals.items()}
    return [places.get(buffer, const(0)) for buffer in table], words, size + ALIGNMENT
