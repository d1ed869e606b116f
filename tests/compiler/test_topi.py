"""TVM's operator library inside a body, as the interpreter works it out, against PyTorch."""

import pytest
from declaring import assert_like_torch
from topi_cases import CASES, arrays_of, operator_of

from tvmops import UnsupportedError
from tvmops.check.oracles import Unscheduled

REFUSED = {
    **dict.fromkeys(("sort", "argsort", "topk"), r"Write te\.topk"),
    "scatter_elements": r"Write te\.scatter",
    "searchsorted": r"with te\.sum",
    "nn.lstm": r"write te\.recurrence",
}
NEED_FIXED_SIZES = ("gather_nd", "slice_scatter", "nn.prelu")


class Interpreted:
    def __init__(self, operator):
        self._oracle, self._names = Unscheduled(operator), operator._names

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
        with pytest.raises(UnsupportedError, match="needs fixed sizes"):
            operator_of(name, False)(*arrays)
    assert_like_torch(Interpreted(operator_of(name, fixed)), CASES[name][1], *arrays)


@pytest.mark.parametrize(("name", "advice"), REFUSED.items())
def test_the_rest_say_what_to_write(name, advice):
    with pytest.raises(UnsupportedError, match=advice):
        operator_of(name, True)(*arrays_of(name))
