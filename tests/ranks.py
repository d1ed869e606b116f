"""Real processes of one gloo group on loopback, which start once and then run many functions.

    with Ranks(2) as ranks:
        first, second = ranks.run(function, *args)

`function` stands at the top level of any file, and its arguments and result can be pickled.
"""

import datetime
import faulthandler
import functools
import inspect
import multiprocessing
import os
import pickle
import runpy
import tempfile
import traceback
from multiprocessing.connection import wait

SECONDS = 300  # A function that takes longer, with all that it compiles, has hung.


class Ranks:
    def __init__(self, count):
        self.count, self._processes, self._pipes = count, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def run(self, function, *args, **kwargs):
        """Call a function on every rank, and return the results in the order of the ranks.

        If a rank raises or hangs, so does this. The next call then starts a new group.
        """
        task = pickle.dumps((inspect.getfile(function), function.__name__, args, kwargs))
        if not self._processes:
            self._start()
        results = {}
        try:
            for pipe in self._pipes:
                pipe.send_bytes(task)
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting, SECONDS)
                assert ready, f"ranks {list(map(self._pipes.index, waiting))} hang"
                for pipe in ready:
                    failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert not failure, f"rank {self._pipes.index(pipe)} failed:\n{failure}"
        except BaseException:
            self._stop()
            raise
        return [results[pipe] for pipe in self._pipes]

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory(prefix="tvmops-ranks-")
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            details = theirs, rank, self.count, self._folder.name
            process = context.Process(target=_serve, args=details, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []


def _serve(pipe, rank, count, folder):
    import torch

    faulthandler.enable()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo",
        init_method=f"file://{folder}/rendezvous",
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=SECONDS),
    )
    load = functools.cache(runpy.run_path)  # Pytest's names for test modules cannot be imported.
    while True:
        task = pipe.recv_bytes()
        try:
            path, name, args, kwargs = pickle.loads(task)
            answer = pickle.dumps((None, load(path)[name](*args, **kwargs)))
        except BaseException:  # Pytest's own failures are no Exception.
            answer = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(answer)
