import pytest

import tvmops
from tvmops.bench.workloads import check_size, choose
from tvmops.compiler.declaration import Workload

OP = tvmops.softmax_with_cross_entropy
OWN = [work for work in OP._parts["workloads"]() if work.device == "cpu"]


def test_the_default_is_the_operators_own_workloads_by_type():
    assert choose(OP, OP, [], [], {}, {}) == OWN
    assert [work.dtype for work in choose(OP, OP, [], ["bfloat16"], {}, {})] == ["bfloat16"]
    with pytest.raises(tvmops.InvalidArgumentError, match=r"float64.*--shape"):
        choose(OP, OP, [], ["float64"], {}, {})


def test_only_the_operators_own_work_has_a_target():
    chosen = choose(OP, OP, [(512, 50257), (3, 4)], [], {}, {})
    assert [work.target for work in chosen] == [2.0, None]
    assert not any(work.target for work in choose(OP, OP, [], [], {}, {"z_loss": 0.1}))


def test_a_bundle_keeps_the_workloads_that_it_has_kernels_for(bundle_folder):
    bundled = tvmops.load(bundle_folder).softmax_with_cross_entropy
    assert choose(bundled, OP, [], [], {}, {}) == OWN
    bundled._variants = {s: v for s, v in bundled._variants.items() if v.dtype == "float32"}
    bundled._cached_plan.cache_clear()
    assert choose(bundled, OP, [], [], {}, {}) == [w for w in OWN if w.dtype == "float32"]


@pytest.mark.parametrize(("shape", "message"), [((0, 5), "no elements"), ((10**8, 10**8), "GiB")])
def test_empty_and_oversized_work_is_refused(shape, message):
    with pytest.raises(tvmops.InvalidArgumentError, match=message):
        check_size(Workload(shape), 8)
