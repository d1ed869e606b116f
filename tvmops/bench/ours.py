"""tvmops itself: the public call, with its allocation."""

from tvmops.bench.task import Call, Task
from tvmops.runtime.operator import Operator
from tvmops.runtime.threads import set_num_threads


def prepare(task: Task) -> Call:
    return _prepare(task, task.ours())


def built_in(task: Task) -> Call:
    return _prepare(task, task.built_in())


def _prepare(task: Task, operator: Operator[...]) -> Call:
    set_num_threads(task.threads)
    inputs = task.inputs()
    run = task.public_call(operator, inputs, lambda v: task.upstream(v).astype(v.dtype, copy=False))
    return Call(run, input_bytes=inputs[task.leader].nbytes)
