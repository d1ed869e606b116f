"""The IR's contract, which is checked after every pass."""

from collections.abc import Iterator

from tvmops.ir.function import Function, Stage
from tvmops.ir.graph import Buffer, Node, walk
from tvmops.ir.operations import CARRY, OPERATIONS, SCATTER, WHOLE_STAGES, WITHIN
from tvmops.runtime.dtypes import BOOL, INDEX

_FLOATS = ("float32", "float64")
_ALLOWED = {
    "number": (*_FLOATS, INDEX),
    "float": _FLOATS,
    "integer": (INDEX,),
    "bits": (INDEX, BOOL),
}


def verify(function: Function, after: str) -> None:
    """Raise AssertionError for a fault of the pass named `after`. No declaration causes one."""
    defined: set[Buffer] = set()
    for number, stage in enumerate(function.stages):
        for problem in _problems(stage, defined):
            name = stage.buffer.label or stage.buffer.name
            raise AssertionError(f"After {after}, stage {number} ({name}) {problem}.")
        defined |= set() if stage.is_result else {stage.buffer.memory}


def _problems(stage: Stage, defined: set[Buffer]) -> Iterator[str]:
    if stage.buffer.memory in defined:
        yield "is defined twice"
    if len(set(stage.loops)) < len(stage.loops) or any(a.op != "axis" for a in stage.loops):
        yield "does not loop over distinct axes"
    if not stage.value.axes <= set(stage.axes):
        yield "uses an axis that is not its own"
    if stage.kind != "scatter" and tuple(a.extent for a in stage.axes) != stage.buffer.shape:
        yield "does not have its buffer's shape"
    outer = [stage.value]
    while outer[-1].op == "sum" and outer[-1].args[0].op == "sum":
        outer.append(outer[-1].args[0])
    for node in walk([stage.value]):
        if node.op not in OPERATIONS:
            yield f"holds {node.op}, which is not an operation"
        elif OPERATIONS[node.op].operands not in (None, len(node.args)) or not _typed(node):
            yield f"holds {node.dtype} {node.op} of {[arg.dtype for arg in node.args]}"
        if (node.is_reduction or node.op in WHOLE_STAGES) and node not in outer:
            yield f"holds {node.op} inside an expression"
        if node.op == CARRY and (stage.kind != "scan" or node not in stage.value.args):
            yield "holds the state of a scan that is not its own"
        if node.op == "load" and node.data.temporary and node.data.memory not in defined:
            yield "reads a stage that does not come before it"


def _typed(node: Node) -> bool:
    kind, types = OPERATIONS[node.op].types, [arg.dtype for arg in node.args]
    if kind == "test":
        return node.dtype == BOOL and len(set(types)) == 1
    if kind != "own":
        return node.dtype in _ALLOWED[kind] and set(types) == {node.dtype}
    if node.op == "load":
        return types == [INDEX] * len(node.data.shape)
    if node.op == "select":
        return types == [BOOL, node.dtype, node.dtype]
    if node.is_reduction:
        return types[0] == node.dtype and node.args[1].op == "axis"
    if node.op in (SCATTER, WITHIN):
        return types[0] == node.dtype and set(types[1:]) <= {INDEX}
    return node.dtype in (*_FLOATS, INDEX, BOOL)
