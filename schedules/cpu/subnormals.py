"""Gives the small probabilities of a float32 softmax without multiplying subnormal numbers.

Intel's processors take over a hundred cycles for each product that reads or gives one, and logits
that lie 90 apart put some in most vectors. So exp(gap) is held times 2**RAISE, where it is normal,
and a product that would be subnormal is rounded to its bits by an addition. Vectors with no such
probability branch around that work.
"""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from tvmops.ir.graph import Node, apply, bits_as, const, intern, make, select, walk
from tvmops.ir.nest import Nest, Store
from tvmops.ir.operations import MAX_SHIFTED
from tvmops.schedules.emitter import Emitter, Variable

RAISED_EXP = "raised_exp"
RAISE = 64
# (raised exponential, *operands). Its data says which operands multiply, and which divide.
LOWERED_PRODUCT = "lowered_product"

_SMALL = 2.0 ** (RAISE - 90)  # A larger probability stays normal times any usual factor.
_SMALLEST = -149  # The exponent of the least subnormal number.
_ROUNDER = 2.0**23  # From here to its double, a float32's lowest bits count whole numbers.
_ZERO = const(0, "float32")
_TESTED_LANES = 8  # One AVX2 register: a wider mask takes more steps to test.


def without_subnormal_products(nest: Nest) -> Nest:
    """Return the nest with the same values, but for the rounding of the subnormal ones."""
    done: dict[Node, Node] = {}
    raised: dict[Node, Node] = {}  # The nodes that are known times 2**RAISE.
    roots = [store.value for store in (*nest.stores, *nest.across)]
    for node in walk(roots):
        args = tuple(done[arg] for arg in node.args)
        done[node] = make(node.op, node.dtype, args, node.data)
        if node.op == "exp" and node.dtype == "float32" and node.args[0].op == MAX_SHIFTED:
            raised[node] = apply(RAISED_EXP, *args)
            done[node] = intern(LOWERED_PRODUCT, node.dtype, (raised[node],), ())
        elif node.op in ("mul", "div"):
            first, other = args[::-1] if node.op == "mul" and _is_product(args[1]) else args
            if _is_product(first) and first.axes == node.axes:
                steps = (*first.data, node.op)
                done[node] = intern(LOWERED_PRODUCT, node.dtype, (*first.args, other), steps)
        elif node.op == "select" and {*node.args[1:]} - raised.keys() <= {_ZERO}:
            raised[node] = select(args[0], *(raised.get(arg, _ZERO) for arg in node.args[1:]))
        elif node.op == "sum" and node.args[0] in raised and node not in roots:  # Rules need those.
            done[node] = make("sum", node.dtype, (raised[node.args[0]], args[1])) * 2.0**-RAISE

    def rewritten(stores: tuple[Store, ...]) -> tuple[Store, ...]:
        return tuple(replace(store, value=done[store.value]) for store in stores)

    return replace(nest, stores=rewritten(nest.stores), across=rewritten(nest.across))


def _is_product(node: Node) -> bool:
    return node.op == LOWERED_PRODUCT


def lowered_product(emit: Emitter, node: Node) -> Node:
    """Emit both ways to a product, and return its value."""
    (raised, *operands), lanes = node.args, max(map(emit.lanes, node.args))
    any_small = intern("any", "bool", (emit.fold("lesser", raised, _TESTED_LANES) < _SMALL,))
    result = Variable(emit, _ZERO, lanes)
    with emit.when(~any_small):
        # This keeps LLVM from doing so short a branch's work before the test.
        emit.add(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.sideeffect")))
        result.set(_chained(raised * 2.0**-RAISE, node.data, operands))
    with emit.when(any_small):
        result.set(_careful(raised, node.data, operands))
    return result.get()


def _chained(value: Node, ops: Sequence[str], operands: Sequence[Node]) -> Node:
    for op, operand in zip(ops, operands, strict=True):
        value = apply(op, value, operand)
    return value


def _careful(raised: Node, ops: Sequence[str], operands: Sequence[Node]) -> Node:
    to_steps = _chained(const(2.0 ** (-_SMALLEST - RAISE), raised.dtype), ops, operands)
    steps = apply("fma", raised, apply("abs", to_steps), _ROUNDER)
    # With the first test, a lane's bits do not depend on the others in its vector.
    tiny = (raised < _SMALL) & (steps < 2 * _ROUNDER)
    # Where it is tiny, this gives the sign. With no fence, LLVM multiplies before it selects.
    plain = _chained(apply("fence", select(tiny, 0, raised)) * 2.0**-RAISE, ops, operands)
    fraction = bits_as(steps, "int32") & int(_ROUNDER - 1)
    return bits_as(bits_as(plain, "int32") | select(tiny, fraction, 0), "float32")
