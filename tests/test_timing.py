"""The timing loops that the benchmark, the tuner and the scripts share."""

import gc
import itertools

import pytest

from tvmops.timing import in_turns, median_seconds, medians


@pytest.mark.parametrize(("alternate", "order"), [(False, "ab.ab.ab."), (True, "ab.ba.ab.")])
def test_each_round_measures_everyone_once(alternate, order):
    seen, clock = [], itertools.count()

    def measure(letter):
        seen.append(letter)
        return next(clock)

    contenders = {"first": "a", "second": "b"}
    times = in_turns(
        contenders, measure, 3, alternate=alternate, round_done=lambda: seen.append(".")
    )
    assert "".join(seen) == order
    assert medians(times) == {"first": 2 + alternate, "second": 3 - alternate}


def test_a_turn_of_no_time_has_a_warm_call_and_a_timed_one_with_no_collection():
    collecting = []
    assert median_seconds(lambda: collecting.append(gc.isenabled()), 0) > 0
    assert collecting == [False, False] and gc.isenabled()


def test_a_call_that_fails_leaves_the_collector_on():
    with pytest.raises(ZeroDivisionError):
        median_seconds(lambda: 1 / 0, 0)
    assert gc.isenabled()
