"""Exact values for inputs on which other libraries have gone wrong."""

import pytest
from losses import CASES, assert_case

from tvmops import softmax_with_cross_entropy as loss


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_case(case):
    assert_case(loss, case)


def test_a_float16_mean_whose_sum_is_past_the_largest_float16():
    (case,) = (case for case in CASES if "1024 times" in case["case"])
    assert_case(loss, case, repeat=1024)
