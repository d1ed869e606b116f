"""Proposes settings of the rules' knobs: mostly those that a model of the trials so far expects
to be fastest, and some at random, so that the model meets every value."""

import itertools
import random
from collections.abc import Mapping, Sequence

import numpy as np

from tvmops.runtime.tuning import Settings
from tvmops.schedules.knobs import RULE, Space

RANDOM_SHARE = 0.25
_SHRINKAGE = 0.5  # Keeps a knob's estimated effect small until several trials agree on it.
_FLOOR = 0.5  # Slower candidates, and failed ones, all count as this speed-up.


class Search:
    """Proposes untried settings: `first`, each rule's defaults, and then its own picks."""

    def __init__(
        self,
        space: Space,
        batch: int,
        speedups: Mapping[Settings, float],
        first: Sequence[Settings] = (),
    ) -> None:
        """`speedups` holds what is known so far, with 0 for a failure. The caller adds to it."""
        self._speedups, self._batch = speedups, batch
        self._first: list[Settings] = [*first, *(((RULE, rule),) for rule in space)] or [()]
        self._rest = every_setting(space)
        random.shuffle(self._rest)

    def propose(self) -> list[Settings]:
        """Return the next batch, which is empty once the space is exhausted."""
        rest = [settings for settings in self._rest if settings not in self._speedups]
        expected = predicted(self._speedups, rest)
        ranked = [rest[i] for i in np.argsort(-expected, kind="stable")]
        wanted = [*self._first, *rest[: round(RANDOM_SHARE * self._batch)], *ranked]
        batch = [s for s in dict.fromkeys(wanted) if s not in self._speedups][: self._batch]
        self._first = [settings for settings in self._first if settings not in batch]
        self._rest = [settings for settings in rest if settings not in batch]
        return batch


def every_setting(space: Space) -> list[Settings]:
    """List each rule with each combination of its knobs' values. They are a few thousand."""
    return [
        tuple(sorted([(RULE, rule), *zip((f"{rule}.{k}" for k in knobs), values, strict=True)]))
        for rule, knobs in space.items()
        for values in itertools.product(*knobs.values())
    ]


def predicted(speedups: Mapping[Settings, float], wanted: Sequence[Settings]) -> np.ndarray:
    """Estimate speed-ups as a product of one effect for each knob's value, by ridge regression."""
    features = sorted({item for settings in speedups for item in settings}, key=repr)

    def matrix(rows: Sequence[Settings]) -> np.ndarray:
        held = [[feature in settings for feature in features] for settings in rows]
        return np.array(held, float).reshape(len(rows), len(features))

    known, gains = matrix(list(speedups)), np.log(np.maximum(list(speedups.values()), _FLOOR))
    effects = np.linalg.solve(known.T @ known + _SHRINKAGE * np.eye(len(features)), known.T @ gains)
    return np.exp(matrix(wanted) @ effects)
