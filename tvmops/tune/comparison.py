"""Checks candidates against the default kernel and times them beside it, in this process."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tvmops.check.agreement import Expected, rounded_operands
from tvmops.errors import InvalidArgumentError
from tvmops.runtime.arrays import HOST
from tvmops.runtime.backend import Shape
from tvmops.runtime.cuda.backends import DeviceArray
from tvmops.runtime.cuda.driver import RealGpu
from tvmops.runtime.cuda.gpu import Gpu
from tvmops.runtime.cuda.kernel import TileTooLargeError
from tvmops.runtime.library import Run
from tvmops.timing import mean_seconds, no_collection
from tvmops.tune.clocks import KeptWorkspace, gpu_clock
from tvmops.tune.loaded import Loaded, RecordedRun
from tvmops.tune.trials import Compiled, Trial, Work

FEWEST_PAIRS, USUAL_PAIRS = 3, 30
SHORTEST_SAMPLE = 1e-3  # Seconds.
LONGEST_SAMPLES = 4  # How many times as long as planned a sample may be.
# A shorter call is timed without Python's handling of its arguments, which would dilute a gain.
# A longer one is timed whole, because a schedule also decides who faults in the result's pages.
SHORT_CALL = 500e-6
_UPSTREAM_PERIOD = 65521  # A prime, so that rows do not repeat.


class Wrong(Exception):
    """How a candidate's results differ from the default kernel's."""


class _Case:
    """A call's arguments, on the kernels' device, and the default kernel's results for them."""

    def __init__(
        self, work: Work, default: Loaded, inputs: Mapping[str, np.ndarray], gpu: Gpu | None
    ) -> None:
        def placed(array: np.ndarray) -> Any:
            return DeviceArray.upload(gpu, array) if gpu else array

        self.arguments = {name: placed(array) for name, array in inputs.items()} | {**work.options}
        variant = work.default.variant
        if variant.gradients:
            rng, upstreams = np.random.default_rng(0), []
            for result in default.results(self.arguments):
                period = rng.standard_normal(_UPSTREAM_PERIOD).astype(result.upstream_dtype)
                upstreams.append(placed(np.resize(period, result.shape)))
            if variant.spec.is_tuple:
                self.arguments["upstream"] = tuple(upstreams)
            elif upstreams[0].shape:
                self.arguments["upstream"] = upstreams[0]
        results, _ = default.observe(self.arguments)
        found = {name: _here(array) for name, array in results.items()}
        self._expected = functools.cache(lambda name, half: Expected(name, found[name], half))

    def check(self, candidate: Loaded, half: str | None, where: str) -> RecordedRun:
        try:
            results, launch = candidate.observe(self.arguments)
        except InvalidArgumentError:
            raise Wrong(f"{where}, it refused valid inputs") from None
        for name, array in results.items():
            if mismatch := self._expected(name, half).mismatch(_here(array)):
                raise Wrong(f"{where}, {mismatch}")
        return launch


class Comparison:
    """One piece of work, made ready for any number of candidates."""

    def __init__(self, work: Work, gpu: Gpu | None) -> None:
        self._work, self._gpu = work, gpu
        self._default = Loaded(work.signature, work.default, gpu)
        small = {name: np.array(array, order="C") for name, array in work.sample.items()}
        full = {name: _expanded(array, work.shapes[name]) for name, array in small.items()}
        self._small = _Case(work, self._default, small, gpu)
        self._full = _Case(work, self._default, full, gpu)

    def check(self, compiled: Compiled) -> tuple[Loaded, Run]:
        """Return a candidate and its kernel's run at full size, or raise Wrong."""
        candidate = Loaded(self._work.signature, compiled, self._gpu)
        half = rounded_operands(compiled.variant)
        self._small.check(candidate, half, "on the small sample")
        for name, array in self._work.sample.items():
            if _here(self._small.arguments[name]).tobytes() != array.tobytes():
                raise Wrong(f"it overwrote {name}")
        return candidate, self._full.check(candidate, half, "at full size").run

    def trial(self, compiled: Compiled, seconds: float) -> Trial:
        try:
            candidate = self.check(compiled)
        except Wrong as wrong:
            return Trial("wrong", problem=str(wrong))
        except TileTooLargeError as error:
            return Trial("not built", problem=str(error))
        calls = (self._timed(*candidate), self._timed(self._default, self._launch.run))
        sample = max(seconds / (2 * USUAL_PAIRS), SHORTEST_SAMPLE)
        count = max(round(sample / self.call_seconds), 1)
        if count > 1:  # A far slower candidate must not take far longer.
            once = mean_seconds(lambda: self._clock(calls[0], 1))
            count = min(count, math.ceil(LONGEST_SAMPLES * sample / once))
        times: tuple[list[float], list[float]] = ([], [])
        start, pairs, spent = time.perf_counter(), 0, 0.0
        with no_collection():
            while pairs < FEWEST_PAIRS or spent + spent / pairs / 2 < seconds:
                for side in (pairs % 2, 1 - pairs % 2):
                    times[side].append(self._clock(calls[side], count))
                pairs, spent = pairs + 1, time.perf_counter() - start
        return Trial("ok", tuple(times[0]), tuple(times[1]))

    @functools.cached_property
    def call_seconds(self) -> float:
        """The wall time that timing takes for each call of the default kernel."""
        call = self._timed(self._default, self._launch.run)
        return _wall_seconds(functools.partial(self._clock, call))

    @functools.cached_property
    def _clock(self) -> Callable[[Callable[[], object], int], float]:
        if self._gpu is None:
            return mean_seconds
        assert isinstance(self._gpu, RealGpu), "an emulator's times mean nothing"
        return gpu_clock(self._gpu)

    @functools.cached_property
    def _launch(self) -> RecordedRun:
        """All kernels are timed on these arrays, so that none is luckier in its addresses."""
        return self._default.observe(self._full.arguments)[1]

    @functools.cached_property
    def _is_short(self) -> bool:
        call = functools.partial(self._launch.run, HOST, self._launch.words)
        return _wall_seconds(functools.partial(mean_seconds, call)) < SHORT_CALL

    def _timed(self, operator: Loaded, run: Run) -> Callable[[], object]:
        if self._gpu:
            launch = functools.partial(run, KeptWorkspace(self._gpu), self._launch.words)
            launch()  # Allocates the workspace.
            return launch
        if self._is_short:
            return functools.partial(run, HOST, self._launch.words)
        return functools.partial(operator.call, self._full.arguments)


def _wall_seconds(repeat: Callable[[int], object]) -> float:
    """Return the time of one repetition. The least of a few tries is not that of a cold one."""
    once = min(mean_seconds(lambda: repeat(1)) for _ in range(2))
    count = int(SHORTEST_SAMPLE / once)
    return min(once, mean_seconds(lambda: repeat(count)) / count) if count else once


def _expanded(sample: np.ndarray, shape: Shape) -> np.ndarray:
    array = sample
    for axis, (has, needs) in enumerate(zip(sample.shape, shape, strict=True)):
        if has != needs:
            array = array.take(np.arange(needs) % has, axis)
    return array.copy() if array is sample else array


def _here(array: Any) -> np.ndarray:
    return array.download() if isinstance(array, DeviceArray) else np.asarray(array)
