"""Has MetaSchedule propose settings of the rules' knobs.

The rules write their loops themselves, so MetaSchedule's schedules here only sample each knob and
note it on a stand-in function. It draws a population from them, ranks that with the cost model,
mixes in random picks, and never proposes the same one twice.
"""

import contextlib
import logging
import signal
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

from tvmops.runtime.tuning import Settings
from tvmops.schedules.knobs import RULE, Space

POPULATION = 192
RANDOM_SHARE = 0.25
_SHRINKAGE = 0.5  # Keeps a knob's estimated effect small until several trials agree on it.
_FLOOR = 0.5  # Slower candidates, and failed ones, all count as this speed-up.


class Search:
    """Proposes untried settings: `first`, each rule's defaults, then MetaSchedule's."""

    def __init__(
        self,
        space: Space,
        batch: int,
        speedups: Mapping[Settings, float],
        first: Sequence[Settings] = (),
    ) -> None:
        """`speedups` holds what is known so far, with 0 for a failure. The caller adds to it."""
        self._speedups, self._batch = speedups, batch
        self._waiting: list[Settings] = [*first, *(((RULE, rule),) for rule in space)] or [()]
        with _interrupts_deferred():
            self._context = _context(space, batch, speedups) if space else None

    def propose(self) -> list[Settings]:
        """Return the next batch, which is empty once the space is exhausted."""
        while self._context and len(self._untried()) < self._batch:
            with _interrupts_deferred():
                candidates = self._context.generate_measure_candidates()
            if not candidates:
                self._context = None
            self._waiting += [_settings(candidate) for candidate in candidates or ()]
        untried = self._untried()
        self._waiting = untried[self._batch :]
        return untried[: self._batch]

    def _untried(self) -> list[Settings]:
        return [
            settings for settings in dict.fromkeys(self._waiting) if settings not in self._speedups
        ]


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """TVM aborts the process if KeyboardInterrupt is raised in one of its callbacks."""
    caught = []
    previous = signal.signal(signal.SIGINT, lambda *_: caught.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)


def _context(space: Space, batch: int, speedups: Mapping[Settings, float]) -> Any:
    def design_spaces(start: Any) -> list[Any]:
        schedules = []
        for rule, knobs in space.items():
            schedules.append(schedule := start.copy())
            root = schedule.get_sblock("root")
            schedule.annotate(root, RULE, rule)
            for knob, values in knobs.items():
                value = schedule.sample_categorical(list(values), [1 / len(values)] * len(values))
                schedule.annotate(root, f"{rule}.{knob}", value)
        return schedules

    x = te.placeholder((1,))
    stand_in = te.create_prim_func([x, te.compute((1,), lambda i: x[i])])
    quiet = logging.Logger("tvmops.tune", logging.ERROR)
    # A context imports TVM's tensor intrinsics, which takes half a minute. Nothing here uses them.
    intrinsics = "tvm.s_tir.tensor_intrin"
    with mock.patch.dict(
        sys.modules, {intrinsics: sys.modules.get(intrinsics) or types.ModuleType(intrinsics)}
    ):
        context = meta_schedule.TuneContext(
            stand_in,
            target=tvm.target.Target("llvm"),
            space_generator=meta_schedule.space_generator.ScheduleFn(design_spaces, [], [], {}),
            search_strategy=meta_schedule.search_strategy.EvolutionarySearch(
                population_size=POPULATION, genetic_num_iters=0, eps_greedy=RANDOM_SHARE
            ),
            num_threads=1,
            logger=quiet,
        )
    context.pre_tuning(sys.maxsize >> 33, batch, cost_model=_Model(speedups))
    return context


def _settings(candidate: Any) -> Settings:
    noted = candidate.sch.mod["main"].body.block.annotations.items()
    return tuple(sorted((str(k), str(v) if k == RULE else int(v)) for k, v in noted))


def predicted(speedups: Mapping[Settings, float], wanted: Sequence[Settings]) -> np.ndarray:
    """Estimate speed-ups as a product of one effect for each knob's value, by ridge regression."""
    features = sorted({item for settings in speedups for item in settings}, key=repr)

    def matrix(rows: Sequence[Settings]) -> np.ndarray:
        held = [[feature in settings for feature in features] for settings in rows]
        return np.array(held, float).reshape(len(rows), len(features))

    known, gains = matrix(list(speedups)), np.log(np.maximum(list(speedups.values()), _FLOOR))
    effects = np.linalg.solve(known.T @ known + _SHRINKAGE * np.eye(len(features)), known.T @ gains)
    return np.exp(matrix(wanted) @ effects)


@derived_object
class _Model(meta_schedule.cost_model.PyCostModel):  # type: ignore[misc]
    """MetaSchedule's own models read features of loops, which the stand-in does not have."""

    def __init__(self, speedups: Mapping[Settings, float]) -> None:
        self._speedups = speedups

    def predict(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        wanted = [_settings(candidate) for candidate in candidates]
        return predicted(self._speedups, wanted) * [s not in self._speedups for s in wanted]
