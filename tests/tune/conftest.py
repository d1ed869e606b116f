"""A real tracker and servers on loopback, started through the command."""

import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
from processes import PACKAGE, wait_until

from tvmops.tune import directory
from tvmops.tune.addresses import tracker_address


@dataclass
class Service:
    process: subprocess.Popen
    address: str


class Cluster:
    """`address` is the tracker's, as --tracker takes it. Give each test a key of its own."""

    def __init__(self):
        self._processes = []

    def start_tracker(self, port=0):
        self.tracker = self._ready(self._start("tracker", "--port", str(port)))
        self.address = self.tracker.address

    def serve(self, key, count=1, prelude=""):
        """Start CPU servers, and return them once they are listed. `prelude` runs first in each."""
        words = ("serve", "--tracker", self.address, "--key", key, "--device", "cpu")
        started = [self._start(*words, prelude=prelude) for _ in range(count)]
        servers = [self._ready(process) for process in started]
        wait_until(lambda: {server.address for server in servers} <= self.listed(key))
        return servers

    def listed(self, key):
        return {str(server.address) for server in self._listing().under(key)}

    def free(self, key):
        return self._listing().free.get(key, 0)

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()

    def _listing(self):
        return directory.listing("test", tracker_address("test", self.address))

    def _start(self, *words, prelude=""):
        code = f"{prelude}\nfrom tvmops.cli import main; main()"
        process = subprocess.Popen(
            [sys.executable, "-c", code, *words],
            env=os.environ | {"PYTHONPATH": str(PACKAGE.parent), "TVMOPS_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._processes.append(process)
        return process

    def _ready(self, process):
        line = process.stdout.readline()
        assert line, process.stderr.read()
        return Service(process, line.split()[-1])


@pytest.fixture(scope="module")
def cluster():
    """A running tracker, to which `serve` adds servers."""
    cluster = Cluster()
    try:
        cluster.start_tracker()
        yield cluster
    finally:
        cluster.close()
