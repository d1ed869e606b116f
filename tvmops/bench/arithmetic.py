"""Counts the floating-point operations in a call's products."""

from tvmops.bench.task import Task
from tvmops.frontend.declaration import UserOperator
from tvmops.ir.program import formula
from tvmops.passes.fuse import nests
from tvmops.runtime.formulas import evaluate
from tvmops.runtime.plan import scalars_of
from tvmops.runtime.processor import runnable_levels
from tvmops.schedules.contraction import contraction
from tvmops.tune.subjects import call_of


def product_operations(task: Task) -> int:
    """Count 2 for each term. A bundle is timed without TVM, so its products are not known."""
    if task.bundle or not isinstance(task.operator, UserOperator):
        return 0
    call = call_of(task.operator, task.workload, task.wrt, runnable_levels()[0])
    scalars = scalars_of(task.operator._signature, call.request.sizes, call.request.options)
    products = [n for n in nests(call.job(None).program().function) if n.kind == "product"]
    return 2 * sum(evaluate(formula(contraction(nest).terms), scalars) for nest in products)
