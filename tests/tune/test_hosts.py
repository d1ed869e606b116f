"""Measuring through a tracker and its servers."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from processes import PACKAGE, children, is_running, run_python, wait_until
from stand_ins import stand_in, trials, work
from typer.testing import CliRunner

from tvmops import InvalidArgumentError, UnavailableError
from tvmops.cli import app, listening
from tvmops.runtime.processor import runnable_levels
from tvmops.tune import addresses, directory, fleet, link
from tvmops.tune.runners import open_runner

LEVEL = runnable_levels()[0]


@pytest.fixture(scope="module")
def steady(cluster):
    """A server that no test harms."""
    (server,) = cluster.serve("steady")
    return server


def command(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


def port_of(service):
    return int(service.address.rpartition(":")[2])


def test_a_killed_or_silent_server_only_slows_the_job(cluster, monkeypatch):
    monkeypatch.setattr(link, "SILENT_SECONDS", 3)
    (killed,) = cluster.serve("three")
    with open_runner(cluster.address, "three", None) as runner:
        assert runner.host.target == LEVEL
        stopped, last = cluster.serve("three", 2)  # These join a job that has begun.
        wait_until(lambda: cluster.free("three") == 0)

        def both_have_measured():
            trials(runner, ["right"] * 3, seconds=0.2)
            return children(killed.process.pid) and children(stopped.process.pid)

        wait_until(both_have_measured, 120)
        workers, names = children(killed.process.pid), ["right"] * 4 + ["wrong", "crashing"]
        killed.process.kill()
        stopped.process.send_signal(signal.SIGSTOP)
        with pytest.warns(UserWarning) as warned:
            found = trials(runner, names, seconds=0.2)
        assert sorted(trial.status for _, trial in found) == ["crashed", *["ok"] * 4, "wrong"]
        assert all(trial.hardware["threads"] == 1 for _, trial in found)
        assert {str(warning.message) for warning in warned} == {
            f"tune: the server {killed.address} closed its connection.",
            f"tune: the server {stopped.address} was silent for 3 seconds.",
        }
        assert not any(map(is_running, workers))

        assert trials(runner, ["hanging"], within=0.5) == []

        monkeypatch.setattr(fleet, "RETURN_SECONDS", 0.5)
        last.process.terminate()
        with pytest.warns(UserWarning), pytest.raises(UnavailableError, match="no working server"):
            trials(runner, ["right"])
    assert (last.process.wait(5), last.process.stderr.read()) == (0, "")


def test_a_killed_job_frees_its_busy_server(cluster, steady, monkeypatch):
    code = (
        "from stand_ins import trials; from tvmops.tune.runners import open_runner\n"
        f"with open_runner({cluster.address!r}, 'steady', 'cpu') as there:\n"
        "    trials(there, ['hanging'], 30)"
    )
    path = f"{PACKAGE.parent}{os.pathsep}{Path(__file__).parents[1]}"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}) as p:
        try:
            wait_until(lambda: children(steady.process.pid))
            monkeypatch.setattr(fleet, "BUSY_SECONDS", 0)
            with pytest.raises(UnavailableError, match="'steady', but all are busy"):
                open_runner(cluster.address, "steady", None)
        finally:
            p.kill()
    wait_until(lambda: cluster.free("steady") == 1, 5)
    assert children(steady.process.pid) == []


@pytest.mark.thorough
def test_other_targets_and_versions_are_left_out_and_stay_free(cluster):
    old = "import tvmops.version as v; v.VERSION = '0.0.1'"
    other = "import tvmops.tune.measurer as m; m.runnable_levels = lambda: ['riscv64']"
    cluster.serve("mixed", prelude=old)
    with pytest.raises(UnavailableError, match=r"no usable server.*runs tvmops 0\.0\.1"):
        open_runner(cluster.address, "mixed", None)
    cluster.serve("mixed")
    cluster.serve("mixed", prelude=other)
    with open_runner(cluster.address, "mixed", None) as runner:
        with pytest.warns(UserWarning, match="so it is left out") as warned:
            assert trials(runner, ["right"])[0][1].status == "ok"
        assert "runs tvmops 0.0.1, but this is" in str(warned[0].message)
        assert f"is riscv64, but the job is for {LEVEL}" in str(warned[1].message)
        assert cluster.free("mixed") == 2
        with pytest.raises(UnavailableError, match="default kernel"):
            list(runner.measure(work("crashing"), [stand_in("right")], 0.01, float("inf")))


def test_info_lists_the_servers(cluster, steady):
    report = json.loads(command("info", "--tracker", cluster.address, "--json"))
    (entry,) = [server for server in report["servers"] if server["key"] == "steady"]
    assert (entry["address"], entry["target"]) == (steady.address, LEVEL)
    wait_until(lambda: cluster.free("steady"))
    text = command("info", "--tracker", cluster.address)
    assert steady.address in text and "steady: 1 of 1 free" in text


def test_an_unknown_key_or_device_names_what_there_is(cluster, steady):
    with pytest.raises(UnavailableError, match=r"key 'h100'\. Its keys are: .*steady"):
        open_runner(cluster.address, "h100", None)
    with pytest.raises(UnavailableError, match="serves cpu, but the job is for cuda"):
        open_runner(cluster.address, "steady", "cuda")


def test_a_closed_silent_or_foreign_port_is_named(steady, monkeypatch):
    monkeypatch.setattr(directory, "ANSWER_SECONDS", 0.3)
    monkeypatch.setattr(listening, "end_on_signals", lambda: None)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=f"tune: the tracker at {address} cannot be"):
            open_runner(address, "key", None)
        with pytest.raises(UnavailableError, match=f"serve: the tracker at {address} cannot be"):
            command("serve", "--tracker", address, "--key", "key")
        ours.listen()
        for wrong in (address, steady.address):
            with pytest.raises(UnavailableError, match=f"{wrong} accepts connections, but"):
                open_runner(wrong, "key", None)


@pytest.mark.parametrize("text", ["", "9190", "host", ":9190", "a:0", "a:70000", "http://a:1"])
def test_a_bad_address_is_wrong_usage(text):
    with pytest.raises(InvalidArgumentError, match="must be HOST:PORT"):
        addresses.tracker_address("tune", text)


def test_bad_flags_and_a_busy_port(cluster, monkeypatch):
    monkeypatch.setattr(listening, "end_on_signals", lambda: None)
    with pytest.raises(UnavailableError, match=r"already in use\. Choose another --port"):
        command("tracker", "--port", str(port_of(cluster.tracker)))
    with pytest.raises(InvalidArgumentError, match="--key is 'a b'"):
        command("serve", "--tracker", cluster.address, "--key", "a b")
    with pytest.raises(InvalidArgumentError, match="--device is 'tpu'"):
        command("serve", "--tracker", cluster.address, "--key", "a", "--device", "tpu")
    with pytest.raises(InvalidArgumentError, match="--tracker is given without --key"):
        open_runner(cluster.address, None, None)


def test_only_loopback_listens_by_default(cluster, steady):
    rows = []
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError):
            rows += map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
    listeners = {f"socket:[{row[9]}]": row[1] for row in rows if row[3] == "0A"}
    for service in (cluster.tracker, steady):
        opened = {os.path.realpath(p) for p in Path(f"/proc/{service.process.pid}/fd").iterdir()}
        found = [listeners[Path(p).name] for p in opened if Path(p).name in listeners]
        assert found == [f"0100007F:{port_of(service):04X}"]


def test_any_other_host_is_warned_of(monkeypatch, capsys):
    with socket.socket() as unbound:
        monkeypatch.setattr(addresses, "listen", lambda *_: unbound)
        for host in ("127.0.0.1", "localhost", "::1"):
            listening.listen("serve", host, 0)
            assert capsys.readouterr().err == ""
        for host in ("0.0.0.0", "::", "192.0.2.1", "gpu-host"):
            listening.listen("serve", host, 0)
            assert f"--host {host} is not a loopback address" in capsys.readouterr().err


def test_servers_return_to_a_restarted_tracker_and_ctrl_c_ends_both(cluster):
    (server,) = cluster.serve("patient")
    tracker = cluster.tracker
    tracker.process.send_signal(signal.SIGINT)
    assert (tracker.process.wait(5), tracker.process.stderr.read()) == (0, "")
    assert "is lost" in server.process.stdout.readline()
    cluster.start_tracker(port_of(tracker))
    wait_until(lambda: cluster.free("patient"))
    with open_runner(cluster.address, "patient", None) as runner:
        trials(runner, ["right"])
        (worker,) = children(server.process.pid)
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(5), server.process.stderr.read()) == (0, "")
        wait_until(lambda: not is_running(worker))


def test_the_commands_and_a_job_import_neither_tvm_nor_tornado():
    code = "import sys, tvmops.cli, tvmops.tune.runners, tvmops.tune.worker; print(*sys.modules)"
    assert not {"tvm", "tvm_ffi", "tornado"} & set(run_python(code).split())
