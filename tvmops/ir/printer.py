"""Expressions and functions as text."""

from collections import Counter
from collections.abc import Mapping

from tvmops.ir.function import Function
from tvmops.ir.graph import Buffer, Node, walk
from tvmops.ir.operations import CARRY, INSIDE, MAX_SHIFTED, OPERATIONS, SCAN, SCATTER
from tvmops.ir.scans import Scan

Names = Mapping[Node | Buffer, str]
_LONGEST_REPEATED = 24  # Characters. A longer expression that is used twice gets a line of its own.


def words(node: Node, names: Names | None = None, enclosed: bool = False) -> str:
    """Write out a node, down to those that have `names`."""
    names = names or {}
    if node in names:
        return names[node]
    if node.op == "const":
        return f"{node.data:.9g}" if "float" in node.dtype else str(node.data)
    if not node.args and node.op != "load":
        return str(node.data).lstrip("@#")
    if node.op in (MAX_SHIFTED, INSIDE):
        return words(node.args[0], names, enclosed)
    if node.op == "not":
        return f"not {words(node.args[0], names, True)}"
    if sign := node.op in OPERATIONS and OPERATIONS[node.op].sign:
        a, b = node.args
        text = f"{words(a, names, a.op != node.op)} {sign} {words(b, names, True)}"
        return f"({text})" if enclosed else text
    if node.op == CARRY:
        return f"state{node.data or ''}"
    if node.op == SCAN:
        scan = Scan.of(node)
        steps, inits = (", ".join(words(x, names) for x in own) for own in (scan.steps, scan.inits))
        way = f"{'down ' * scan.reverse}{words(scan.along, names)}"
        return f"{node.data[1]} state{node.data[0] or ''} of scan({steps} for {way}, from {inits})"
    args = [words(arg, names) for arg in node.args]
    if node.op == "load":
        name = names.get(node.data.memory, node.data.name.lstrip("@"))
        return f"{name}[{', '.join(args)}]" if args else name
    if node.is_reduction:
        return f"{node.op.removeprefix('a')}({args[0]} for {args[1]})"
    return f"{node.dtype if node.op == 'cast' else node.op}({', '.join(args)})"


def names_in(function: Function) -> dict[Node | Buffer, str]:
    """Give each stage and axis a short name of its own, from the declaration's where it has one."""
    names: dict[Node | Buffer, str] = {}
    nodes = walk(node for stage in function.stages for node in (*stage.axes, stage.value))
    taken = {n.data.name for n in nodes if n.op == "load" and not n.data.temporary}
    taken |= {n.data.lstrip("#") for n in nodes if n.op == "argument"}
    counts: Counter[str] = Counter()

    def fresh(stem: str) -> str:
        while (name := f"{stem}{counts[stem] + 1 if counts[stem] else ''}") in taken:
            counts[stem] += 1
        taken.add(name)
        return name

    for stage in function.stages:
        label = stage.buffer.label if stage.buffer.label.isidentifier() else "compute"
        usual = stage.value.op.removeprefix("a") if stage.kind != "map" else "stage"
        stem = label if label != "compute" else usual
        names[stage.buffer.memory] = (
            stage.buffer.name.lstrip("@") if stage.is_result else fresh(stem)
        )
    for node in (node for node in nodes if node.op == "axis"):
        size = node.extent
        names[node] = fresh(size.data.lstrip("#")[0] if size.op == "argument" else "i")
    return names


def formulas(function: Function) -> list[str]:
    """Return a line for the axes, and for each stage and each long expression that is shared."""
    names = names_in(function)
    stages = function.stages
    nodes = walk(node for stage in stages for node in (*stage.axes, stage.value))
    axes = [node for node in nodes if node.op == "axis"]
    lines = [", ".join(f"{names[axis]} < {words(axis.extent)}" for axis in axes)] if axes else []
    uses = Counter([arg for node in nodes for arg in node.args] + [s.value for s in stages])
    seen: set[Node] = set()
    for stage in stages:
        for node in walk([stage.value], seen):
            seen.add(node)
            shared = uses[node] > 1 and node.op != "load" and node not in names
            if shared and len(text := words(node, names)) > _LONGEST_REPEATED:
                indices = ", ".join(names[axis] for axis in axes if axis in node.axes)
                names[node] = f"t{len(lines)}" + (f"[{indices}]" if indices else "")
                lines.append(f"{names[node]} = {text}")
        term, *point = stage.value.args if stage.value.op == SCATTER else (stage.value, *stage.axes)
        at = f"[{', '.join(words(index, names) for index in point)}]" if point else ""
        sign = "+=" if stage.kind == "scatter" else "="
        lines.append(f"{names[stage.buffer.memory]}{at} {sign} {words(term, names)}")
    return lines
