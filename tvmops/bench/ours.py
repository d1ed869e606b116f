"""tvmops itself: the public call, with its allocation."""

from tvmops.bench.task import Call, Task
from tvmops.runtime.threads import set_num_threads


def prepare(task: Task) -> Call:
    set_num_threads(task.threads)
    return Call(task.ours(task.inputs()))
