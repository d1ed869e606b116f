"""Turns the rules' launches into TVM functions, and into the data that says how to launch them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import ir, tirx

from tvmops.ir.graph import Node, argument, rewriter, select, walk
from tvmops.ir.program import formulas
from tvmops.passes.memory import Workspace
from tvmops.runtime.cuda.launches import WORKSPACE, Description, KernelLaunch
from tvmops.schedules.choice import Choice, residual_addresses
from tvmops.schedules.cuda.emitter import BLOCK, CudaEmitter
from tvmops.schedules.cuda.schedule import Launch

BOUND = "most_threads"  # An attribute of each function.


def kernels(
    choices: Sequence[Choice[Launch]], known: Mapping[Node, Node]
) -> tuple[dict[str, Any], Description]:
    """Return each kernel by name, and their description. The `known` sizes are constants."""
    functions, workspace, places = {}, Workspace(), residual_addresses(choices)
    emitted: dict[Launch, tuple[str, list[Node]]] = {}  # Each with its name and parameters.
    for number, choice in enumerate(choices):
        if choice.step not in emitted:
            emit, name = CudaEmitter(), f"{choice.rule}_{number}"
            emit.bind_all(known)
            choice.step.body(emit, BLOCK)
            functions[name] = tirx.PrimFunc(
                list(emit.parameters.values()), emit.body(), ir.PrimType("void")
            ).with_attr(BOUND, choice.step.most_threads)
            emitted[choice.step] = name, list(emit.parameters)
        for node in walk(emitted[choice.step][1]):
            if (
                node.op == "address"
                and node.data.temporary
                and choice.meant(node.data) not in places
            ):
                workspace.use(choice.meant(node.data), number, choice.needs(node.data))
    offsets, total = workspace.layout()
    places |= {buffer: argument(WORKSPACE) + offset for buffer, offset in offsets.items()}

    def on_the_host(choice: Choice[Launch]) -> list[Node]:
        def rule(node: Node, _: tuple[Node, ...]) -> Node | None:
            if node.op == "address" and node.data.temporary:
                return places[choice.meant(node.data)]
            if node.op == "address":
                return argument(node.data.name)
            return plain(node.data) if node.op == "host" else None

        plain, launch = rewriter(rule), choice.step
        sizes = select(choice.active, launch.tasks, 0), launch.threads, launch.shared_bytes
        return [plain(node) for node in (*sizes, *emitted[launch][1])]

    needed = list(map(on_the_host, choices))
    nodes = [total, *itertools.chain(*needed)]
    written, values = formulas(nodes)
    known_as = dict(zip(nodes, written, strict=True))
    steps = []
    for choice, own in zip(choices, needed, strict=True):
        tasks, threads, shared, *given = map(known_as.__getitem__, own)
        name, wanted_by = emitted[choice.step][0], list(choice.nest.wanted_by)
        steps.append(KernelLaunch(name, tasks, threads, shared, given, wanted_by))
    return functions, Description(known_as[total], steps, values)
