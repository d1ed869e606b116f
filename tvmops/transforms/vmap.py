"""Batching: from a function to one that does the same for each point of a new first axis."""

from collections.abc import Mapping
from dataclasses import replace

from tvmops.ir.function import CustomGradient, Function, Stage, new_stage
from tvmops.ir.graph import Buffer, Node, axes_of, intern, load, make, reduce, rewriter
from tvmops.ir.operations import CARRY, SCATTER


def vmap(function: Function, inputs: Mapping[Buffer, Buffer], batch: Node) -> Function:
    """`inputs` has what replaces each input, which is mapped if it has one more axis.

    Every result gets the axis. A stage that no mapped input reaches is worked out once.
    """
    buffers, stages = dict(inputs), []
    written = {buffer for custom in function.custom_gradients for buffer in custom.buffers}

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op == "load" and (new := buffers.get(node.data)):
            return load(new, (batch, *args)[-len(new.shape) :] if new.shape else (), node.dtype)
        return intern(CARRY, node.dtype, (batch, *args), node.data) if node.op == CARRY else None

    rewrite = rewriter(rule)
    for stage in function.stages:
        value, old = rewrite(stage.value), stage.buffer
        if batch not in value.axes and not stage.is_result and old not in written:
            stages.append(replace(stage, value=value))
            continue
        if value.op == SCATTER:
            value = make(SCATTER, value.dtype, (value.args[0], batch, *value.args[1:]), value.data)
        buffers[old] = replace(old, shape=(batch.extent, *old.shape), interleaved=False)
        stages.append(Stage(buffers[old], (batch, *stage.axes), value))

    def gradient_of(source: Buffer, gradient: Buffer | str) -> Buffer | str:
        """That of an input which all the points share is their sum."""
        if isinstance(gradient, str) or len(buffers[source].shape) > len(source.shape):
            return gradient if isinstance(gradient, str) else buffers[gradient]
        axes = axes_of(source.shape)
        stages.append(
            new_stage(axes, reduce("sum", load(buffers[gradient], (batch, *axes)), batch))
        )
        return stages[-1].buffer

    def mapped(custom: CustomGradient) -> CustomGradient:
        own = custom.inputs, custom.outputs, custom.upstreams
        sources, outputs, upstreams = (tuple(buffers[each] for each in part) for part in own)
        gradients = tuple(map(gradient_of, custom.inputs, custom.gradients))
        return CustomGradient(sources, outputs, upstreams, gradients)

    customs = list(map(mapped, function.custom_gradients))
    return Function((), tuple(customs)).with_stages(stages)
