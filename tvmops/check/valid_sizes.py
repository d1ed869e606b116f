"""Finds sizes that a user's operator takes, and that are small enough to interpret."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tvmops.check.nearby import nearby
from tvmops.check.oracles import Arrays, InterpretedOracle, RefusedError
from tvmops.check.samples import real_axes
from tvmops.check.sizes import CaseLayout, Sizes, halved, layout_of
from tvmops.errors import InvalidArgumentError
from tvmops.runtime.variant import Variant

MOST_TRIES = 80  # For each shape, so that an operator that refuses all is soon given up.
LAST_RESORT = 16  # Times the usual points, for an operator whose least valid sizes are large.
MOST_ASKED = 1 << 25  # Points, for a shape that the user gives. Each takes some hundred bytes.


@dataclass
class SizeSearch:
    """The search for one variant and its options. `inputs` makes arrays of some sizes."""

    oracle: InterpretedOracle
    variant: Variant
    options: Mapping[str, Any]
    inputs: Callable[[Sizes], Arrays]
    left_out: list[str] = field(default_factory=list)

    def settled(self, sizes: Sizes, most: int) -> Sizes | None:
        """Return these sizes or valid ones near them, shrunk until they have `most` points."""
        while self.points(sizes) > most and (smaller := halved(sizes)):
            sizes = smaller
        try:
            return self._valid(sizes, most)
        except RefusedError as error:
            if not layout_of(self.oracle.signature, sizes).is_empty:
                self.left_out.append(str(error))
            return None

    def completed(self, layout: CaseLayout) -> CaseLayout:
        """Return a shape that the user gave, with valid sizes for the axes that it leaves open."""
        signature = self.oracle.signature
        first = signature.inputs[0]
        sizes = real_axes(signature, layout.shape, layout.others)
        if (points := self.points(sizes)) > MOST_ASKED:
            raise InvalidArgumentError(
                f"{signature.name}: with {first.name} of shape {layout.shape}, an expression has "
                f"{points:,} elements, but a check takes at most {MOST_ASKED:,}."
            )
        fixed = [a for a in sizes if a in first.axes or a.lstrip("*") in layout.others]
        return layout_of(signature, self._valid(sizes, MOST_ASKED, fixed))

    def _valid(self, sizes: Sizes, most: int, fixed: Collection[str] = ()) -> Sizes:
        """Raise the refusal of these sizes, unless they or some near them are valid."""
        try:
            self._check(sizes)
            return sizes
        except RefusedError as error:
            refusal = error
        except InvalidArgumentError:  # Making the case tells whether its samples may refuse these.
            return sizes
        numbers, tries = self.oracle.numbers(self.variant, self.options), 0
        around: Sizes | None = sizes
        while around and tries < MOST_TRIES:
            smaller = None if fixed else halved(around)
            limit = most if smaller or fixed else most * LAST_RESORT
            for other in nearby(around, numbers, fixed):
                if tries < MOST_TRIES and self.points(other) <= limit:
                    tries += 1
                    if self._is_valid(other):
                        return other
            around = smaller
        raise refusal

    def _check(self, sizes: Sizes) -> None:
        # Sizes come first, since the operator's samples may rely on what it requires.
        self.oracle.check_sizes(self.variant, sizes, self.options)
        self.oracle.check_valid(self.inputs(sizes), self.options)

    def _is_valid(self, sizes: Sizes) -> bool:
        try:
            self._check(sizes)
        except InvalidArgumentError:
            return False
        return True

    def points(self, sizes: Sizes) -> int:
        inputs = (spec.axes for spec in self.oracle.signature.inputs)
        largest = max(math.prod(n for axis in axes for n in sizes[axis]) for axes in inputs)
        return max(largest, self.oracle.points(self.variant, sizes, self.options))
