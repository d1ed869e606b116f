"""TVM's operator library inside a body, as the interpreter works it out, against PyTorch."""

import pytest
from declaring import assert_like_torch, declared, normal
from topi_cases import CASES, arrays_of, operator_of
from tvm import topi

from tvmops import InvalidArgumentError, UnsupportedError
from tvmops.check.oracles import InterpretedOracle

REFUSED = {
    **dict.fromkeys(("sort", "argsort", "topk"), r"Write te\.topk"),
    **dict.fromkeys(("scatter_elements", "scatter_nd", "index_put"), r"Write te\.scatter"),
    **dict.fromkeys(("dft", "nn.fifo_buffer", "nn.conv2d_winograd_nchw"), r"with te\.compute"),
    "reinterpret": "Write it with arithmetic",
    "searchsorted": r"with te\.sum",
    "nn.lstm": r"write te\.recurrence",
}
NEED_FIXED_SIZES = (
    *("gather_nd", "slice_scatter", "unravel_index", "sparse_to_dense", "nn.prelu"),
    "nn.binarize_pack",
    *("nn.space_to_batch_nd", "nn.batch_to_space_nd", "nn.group_conv2d_transpose_nchw"),
)


class Interpreted:
    def __init__(self, operator):
        self._oracle, self._names = InterpretedOracle(operator), operator._names

    def _case(self, arrays, upstream):
        return self._oracle.case(
            dict(zip(self._names, arrays, strict=True)), {}, lambda *_: upstream
        )

    def __call__(self, *arrays):
        return self._case(arrays, None).value.value

    def value_and_grad(self, *arrays, wrt, upstream):
        case = self._case(arrays, upstream)
        return case.value.value, [case.gradients[self._names[n]].value for n in wrt]


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSED])
def test_value_and_gradients(name):
    arrays, fixed = arrays_of(name), name in NEED_FIXED_SIZES
    if fixed:
        with pytest.raises(UnsupportedError, match="Fix the sizes"):
            operator_of(name, False)(*arrays)
    assert_like_torch(Interpreted(operator_of(name, fixed)), CASES[name][1], *arrays)


@pytest.mark.parametrize(("name", "advice"), REFUSED.items())
def test_the_rest_say_what_to_write(name, advice):
    with pytest.raises(UnsupportedError, match=advice):
        operator_of(name, True)(*arrays_of(name))


def test_squeeze_drops_no_data():
    with pytest.raises(InvalidArgumentError, match="squeeze needs an axis of size 1"):
        declared(lambda x: topi.squeeze(x, [1]), x="n m")(normal(2, 3))
