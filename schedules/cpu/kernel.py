"""Makes a function of each of the rules' steps, and one that picks among them by the sizes.

codegen/launcher.c describes the interface of that one, and calls it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import ir, tirx

from tvmops.ir.axes import either
from tvmops.ir.function import FAULTS
from tvmops.ir.graph import TRUE, Buffer, Node, argument, const, rewriter, select
from tvmops.ir.program import Program
from tvmops.passes.memory import ALIGNMENT, Workspace
from tvmops.runtime.dtypes import INDEX
from tvmops.schedules.choice import Choice, residual_addresses
from tvmops.schedules.cpu.emitter import PHASE, PLANNED, THREAD, THREADS, CpuEmitter, Routine
from tvmops.schedules.cpu.schedule import Body, Step
from tvmops.schedules.tir import flat_buffer, index, pointer_type, sequence

_PLAN, _COUNT = -1, -2  # The same as in codegen/launcher.c.
_BEGIN, _END = argument("@begin"), argument("@end")


class _Routines:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._symbols: dict[Routine, str] = {}
        self.functions: dict[str, Any] = {}

    def symbol_of(self, routine: Routine, count: int) -> str:
        if routine not in self._symbols:
            symbol = self._symbols[routine] = f"{self._prefix}_routine{len(self._symbols)}"
            parameters = {argument(f"@{n}"): tirx.Var(f"word{n}", INDEX) for n in range(count)}
            emit = CpuEmitter(parameters, parameters.__getitem__, self.symbol_of)
            routine(emit, *parameters)
            self.functions[symbol] = _function(list(parameters.values()), [emit.body()])
        return self._symbols[routine]


def _function(parameters: list[Any], statements: list[Any]) -> Any:
    body = sequence([*statements, tirx.Return(tirx.IntImm("int32", 0))])
    return tirx.PrimFunc(parameters, body, ir.PrimType("int32"))


class _Function:
    """All have the same parameters. `words` are the addresses and planned integers in its table."""

    def __init__(self, program: Program, known: Mapping[Node, Node], routines: _Routines) -> None:
        self._slots = [parameter.name for parameter in program.parameters]
        self._arguments, self._table = flat_buffer("arguments", INDEX), flat_buffer("table", INDEX)
        pointers = [tirx.Var(name, pointer_type(INDEX)) for name in ("argument_data", "table_data")]
        self.body, begin, end, thread = (
            tirx.Var(n, INDEX) for n in ("body", "begin", "end", "thread")
        )
        self.parameters = [*pointers, self.body, begin, end, thread]
        self.words: dict[Node, int] = {}
        given = {_BEGIN: begin, _END: end, THREAD: thread, THREADS: thread}
        given |= {node: index(value.data) for node, value in known.items()}
        self.emit = CpuEmitter(given, self._word, routines.symbol_of)

    def _word(self, node: Node) -> Any:
        if node.op == PLANNED or (node.op == "address" and node.data.temporary):
            place = self.words.setdefault(node, len(self.words))
            word = tirx.BufferLoad(self._table, [index(place)])
            return tirx.Sub(word, index(1)) if node.op == PLANNED else word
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
        ]
        return _function(self.parameters, statements)


def functions(
    symbol: str,
    program: Program,
    choices: Sequence[Choice[Step]],
    known: Mapping[Node, Node] | None = None,
) -> dict[str, Any]:
    """Return the kernel's low-level functions by symbol, with the `known` sizes as constants.

    LLVM's time grows faster than a function's length, so each step is a function of its own.
    """
    bodies: dict[Body, _Function] = {}
    routines = _Routines(symbol)
    for choice in (choice for choice in choices if choice.step.body not in bodies):
        body = bodies[choice.step.body] = _Function(program, known or {}, routines)
        with body.emit.loop(_END - _BEGIN, choice.rule) as task:
            choice.step.body(body.emit, _BEGIN + task)
    addresses, steps, size = _plan(choices, bodies)
    numbered = dict(enumerate(bodies.values()))
    counts = [const(len(addresses)), const(len(choices))]
    # Not in the entry, where a division by the count of threads could run for thread 0 of a step.
    for number, words in (_PLAN, [size, *addresses, *steps]), (_COUNT, counts):
        numbered[number] = _Function(program, known or {}, routines)
        numbered[number].write(words)
    entry, named = _Function(program, known or {}, routines), {}
    for place, (number, function) in enumerate(numbered.items()):
        named[name := f"{symbol}_{place}"] = function.finished()
        with entry.emit.when(entry.emit.adopt(entry.body, INDEX).equals(number)):
            entry.emit.add(tirx.Evaluate(tirx.call_extern("int32", name, *entry.parameters)))
    return {**routines.functions, **named, symbol: entry.finished()}


def _plan(
    choices: Sequence[Choice[Step]], bodies: Mapping[Body, _Function]
) -> tuple[list[Node], list[Node], Node]:
    """Return each step's table, the words of the steps, and the bytes."""
    workspace, numbers = Workspace(), {step: number for number, step in enumerate(bodies)}
    table: list[Buffer | Node] = []
    residuals = residual_addresses(choices)
    words: list[Node] = []
    for number, choice in enumerate(choices):
        step, given = choice.step, (~argument(name).equals(0) for name in choice.nest.wanted_by)
        wanted = either(given) if choice.nest.wanted_by else TRUE
        words += [
            select(choice.active & wanted, step.tasks, 0),
            step.rounds,
            step.elements,
            const(numbers[step.body]),
            const(len(table)),
        ]
        in_phase = rewriter(done={PHASE: const(step.phase)})
        for word in bodies[step.body].words:
            if word.op == PLANNED:  # Only a negative word is not an offset, so 0 goes as -1.
                table.append(-1 - in_phase(word.args[0]))
                continue
            table.append(buffer := choice.meant(word.data))
            if buffer.name != FAULTS and buffer not in residuals:
                workspace.use(buffer, number, choice.needs(buffer))
    offsets, size = workspace.layout()
    # The report of faults comes before all others.
    places = {buffer: offset + ALIGNMENT for buffer, offset in offsets.items()}
    places |= {buffer: -address for buffer, address in residuals.items()}
    entries = [x if isinstance(x, Node) else places.get(x, const(0)) for x in table]
    return entries, words, size + ALIGNMENT
