"""tvmops itself: the public call, with its allocation."""

from tvmops.bench.task import Call, Task
from tvmops.runtime.bundle import load
from tvmops.runtime.threads import set_num_threads


def prepare(task: Task) -> Call:
    set_num_threads(task.threads)
    operator = task.operator
    if task.bundle:
        operator = getattr(load(task.bundle), operator.__name__)
    arguments = {**task.inputs(), **task.workload.options}
    if task.workload.gradient:
        return Call(lambda: operator.value_and_grad(**arguments))
    return Call(lambda: (operator(**arguments),))
