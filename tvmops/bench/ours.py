"""tvmops itself: the public call, with its allocation."""

from tvmops.bench.task import Task, TimedCall
from tvmops.runtime.operator import Operator
from tvmops.runtime.threads import set_num_threads


def prepare(task: Task) -> TimedCall:
    return _prepare(task, task.ours())


def built_in(task: Task) -> TimedCall:
    return _prepare(task, task.built_in())


def _prepare(task: Task, operator: Operator[...]) -> TimedCall:
    set_num_threads(task.threads)
    inputs = task.inputs()
    run = task.public_call(operator, inputs, lambda v: task.upstream(v).astype(v.dtype, copy=False))
    reused = sum(inputs[name].nbytes for name in task.workload.outs if name)
    return TimedCall(run, input_bytes=inputs[task.leader].nbytes, reused_bytes=reused)
