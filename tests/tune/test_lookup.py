"""Which record a call, a build and `show` use."""

import json
from dataclasses import replace

import numpy as np
import pytest
from made_up_records import LEVEL, record, write
from operators import EXAMPLES
from processes import NO_TVM, run_python
from tvm import te

import tvmops
from tvmops import softmax_with_cross_entropy as loss
from tvmops.artifacts import logs, lookup
from tvmops.cli.selection import declared
from tvmops.ops import BUILT_IN
from tvmops.runtime.arrays import HOST
from tvmops.runtime.tuning import Extent

WINNER = record()
VARIANT = WINNER.subject.variant
RELEASED, BEFORE_EDIT, AFTER_EDIT = "926809985afe6279", "te-0123456789abcdef", "te-fedcba9876543210"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMOPS_TUNING_LOGS", str(tmp_path / "logs"))
    monkeypatch.setattr(tvmops.softmax, "_plans", {})
    return tmp_path / "logs"


def best(*folders, extent=WINNER.subject.extent, variant=VARIANT):
    return lookup.best(loss.__name__, loss._identity, LEVEL, variant, extent, folders)


def best_and_stale(folder, identity):
    asked = loss.__name__, lambda _: identity, LEVEL, VARIANT
    return lookup.best(*asked, WINNER.subject.extent, [folder]), lookup.stale(*asked, [folder])


def used(operator, *arrays):
    arrays += (None,) * (len(operator._names) - len(arrays))
    tuning = operator._plan(HOST, arrays, (0,), {}).variant.tuning
    return tuning and tuning.record


def test_what_a_record_matches(folder):
    write(folder, WINNER)
    assert best(folder, extent=Extent(20, 77)) == best(folder, extent=Extent(80, 77)) == WINNER
    for extent in (Extent(19, 77), Extent(81, 77), Extent(40, 78), Extent(40, 77, True)):
        assert best(folder, extent=extent) is None
    assert best(folder, variant=replace(VARIANT, gradients=())) is None
    assert (
        best(folder, variant=replace(VARIANT, types=(("logits", "float64"), VARIANT.types[1])))
        is None
    )


@pytest.mark.parametrize(
    "other",
    [
        record(subject={"target": "x86-64-v9"}),
        record(subject={"operator": "softmax"}),
        record(final=False, won=False),
        record(won=False),
    ],
)
def test_a_record_that_is_never_applied(folder, other):
    logs.append(logs.path_in(folder, LEVEL, loss.__name__), [other])
    assert best(folder) is None


def test_the_fastest_host_wins_and_a_later_job_overrules_its_own(folder, tmp_path):
    faster = record(speedup=3.0, hardware={"threads": 64})
    write(folder, faster, WINNER)
    assert best(folder) == faster
    write(folder, replace(faster, won=False, date="2026-02-02"))
    assert best(folder) == WINNER
    write(tmp_path / "first", record(won=False))
    assert best(tmp_path / "none", folder) == WINNER and best(tmp_path / "first", folder) is None


def test_a_call_a_bundle_and_show_use_it(folder, tmp_path, command):
    write(folder, winner := record(tvmops.softmax))
    x, upstream = np.random.default_rng(0).standard_normal((2, 100, 77), np.float32)
    flags = ("--target", "native", "--dtype", "float32", "--log-dir", folder)
    assert command("build", "softmax", "-o", tmp_path / "kernels", *flags)[0] == 0
    assert winner.name in (tmp_path / "kernels/manifest.json").read_text()
    exact = tvmops.softmax.value_and_grad(x, upstream=upstream)[1]
    for operator in (tvmops.softmax, tvmops.load(tmp_path / "kernels").softmax):
        assert used(operator, x[:33]) == winner.name and used(operator, x) is None
        found = operator.value_and_grad(x[:33], upstream=upstream[:33])[1]
        np.testing.assert_allclose(found, exact[:33], rtol=1e-5, atol=1e-7)
    assert f"uses tuning record {winner.name}" in command("show", "softmax", "--shape", "50x77")[1]
    assert "uses the default" in command("show", "softmax", "--shape", "500x77")[1]
    assert f"With --shape 40x77: tuning record {winner.name}" in command("show", "softmax")[1]
    status, output, _ = command("check", "--bundle", tmp_path / "kernels")
    assert status == 0 and "tuned kernel" in output

    call = "import numpy as np, tvmops; x = np.zeros((33, 77), np.float32)"
    run_python(NO_TVM, call, "tvmops.softmax.value_and_grad(x)")


def test_a_built_in_uses_an_earlier_releases_record_until_a_later_job_overrules_it(folder):
    write(folder, earlier := record(subject={"declaration": RELEASED}))
    assert best(folder) == earlier
    write(folder, record(won=False, date="2026-02-02"))
    assert best(folder) is None


@pytest.mark.parametrize(
    ("declaration", "identity", "applies"),
    [
        (RELEASED, AFTER_EDIT, True),
        (RELEASED, lookup.BUILT_IN, True),
        (RELEASED, "", False),
        (lookup.BUILT_IN, lookup.BUILT_IN, True),
        (lookup.BUILT_IN, "", False),
        (BEFORE_EDIT, BEFORE_EDIT, True),
        (BEFORE_EDIT, AFTER_EDIT, False),
        (BEFORE_EDIT, lookup.BUILT_IN, False),
        (BEFORE_EDIT, "", False),
    ],
)
def test_a_record_applies_or_is_stale(folder, declaration, identity, applies):
    write(folder, made := record(subject={"declaration": declaration}))
    assert best_and_stale(folder, identity) == ((made, []) if applies else (None, [made]))


@pytest.mark.parametrize("won", [True, False])
def test_a_newer_result_replaces_the_first_releases_while_it_matches(folder, won):
    old = record(subject={"declaration": RELEASED}, speedup=3.0)
    new = record(subject={"declaration": BEFORE_EDIT}, won=won, date="2026-02-02")
    write(folder, new, old)
    assert best_and_stale(folder, BEFORE_EDIT) == (new if won else None, [])
    assert best_and_stale(folder, AFTER_EDIT) == (old, [new] if won else [])


def test_show_names_a_stale_record(folder, command):
    name = EXAMPLES["rms_norm"]
    write(folder, old := record(declared(name), subject={"declaration": BEFORE_EDIT}))
    shown = command("show", name, "--shape", "50x77", "--wrt", "x")[1]
    assert f"Record {old.name} is stale" in shown


def test_a_users_record_ends_with_its_declaration(folder):
    factor = [2.0]

    @tvmops.operator(x="*rows cols")
    def scaled(x):
        return te.compute(x.shape, lambda r, c: x[r, c] * factor[0])

    write(folder, made := record(scaled))
    x = np.ones((40, 77), np.float32)
    assert used(scaled, x) == made.name
    factor[0] = 3.0
    assert used(scaled, x) is None and (scaled(x) == 3).all()


def test_shipped_records_are_winners_and_apply():
    paths = list(logs.SHIPPED.glob("*/*.jsonl"))
    assert paths
    for path in paths:
        found = logs.read(path)
        assert [r.name for r in found] == [json.loads(line)["record"] for line in path.open()]
        for shipped in found:
            subject = shipped.subject
            assert shipped.won and path == logs.path_in(
                logs.SHIPPED, subject.target, subject.operator
            )
            identity, kernel = (
                BUILT_IN[subject.operator]._identity,
                (subject.variant, subject.extent),
            )
            used = lookup.best(subject.operator, identity, subject.target, *kernel, [logs.SHIPPED])
            assert used == shipped
