"""Makes the cases for a declared operator."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvmops.check import choices
from tvmops.check.case import Case, CaseGroup
from tvmops.check.oracles import InterpretedOracle, RefusedError, Upstream, oracle_for
from tvmops.check.samples import make_inputs
from tvmops.check.sizes import CaseLayout, Sizes, layout_of, layouts
from tvmops.check.valid_sizes import SizeSearch
from tvmops.errors import InvalidArgumentError
from tvmops.frontend.declaration import Declared
from tvmops.runtime.backend import Shape
from tvmops.runtime.broadcasting import broadcast
from tvmops.runtime.dtypes import numpy_type
from tvmops.runtime.options import check_options
from tvmops.runtime.variant import Variant, plain_variant

MOST_POINTS = 1 << 19  # Of any one expression, so that a quadratic operator gets shorter rows.
LARGE = 1 << 15  # Such a shape is tried once for each kernel, not with every set of options.
# Finite differences are taken of inputs up to this size, and of the first few shapes in any case.
MOST_DIFFERENCED = 800
FIRST_SHAPES = 4
IGNORED_SHARE = 0.2
# Where normal numbers leave an operator's domain, these are tried in turn.
_DOMAINS: tuple[Callable[[Any], Any], ...] = (
    lambda x: x,
    lambda x: np.abs(x) + 0.125,
    lambda x: 0.5 + 0.4 * np.tanh(x),
    lambda x: np.abs(x) + 1.125,
)


class Cases:
    """An operator's cases, group by group. `held` are the variants of a bundle, if it is in one.

    `shapes`, if there are any, take the place of the usual ones.
    """

    def __init__(
        self,
        declared: Declared[...],
        seed: int,
        settings: Mapping[str, Any],
        held: Sequence[Variant] | None = None,
        most_points: int = MOST_POINTS,
        shapes: Sequence[CaseLayout] = (),
    ) -> None:
        self._declared, self._signature = declared, declared._signature
        self._seed, self._settings, self._held, self._most = seed, settings, held, most_points
        self._oracle = oracle_for(declared)
        self._shapes, self.on_gpu = shapes, self._oracle.on_gpu
        self._layouts: dict[str, list[CaseLayout]] = {}
        self.left_out: list[str] = []  # Why each shape was refused, with none to take its place.
        self._refusals: list[InvalidArgumentError] = []
        every = choices.groups(self._signature, held)
        self.groups = [group for group in every if self._option_sets(group)]
        if not self.groups:
            raise self._refusals[0]

    @property
    def notes(self) -> list[str]:
        if not isinstance(self._oracle, InterpretedOracle):
            return []
        tried = [options for group in self.groups for options in self._option_sets(group)]
        made_up = choices.stand_ins(self._signature, tried)
        made_up = [text for text in made_up if text.partition("=")[0] not in self._settings]
        if not made_up:
            return []
        return [f"For want of a default, it is checked with {', '.join(made_up)}. See --set."]

    def of(self, group: CaseGroup, gpu: bool = False) -> Iterator[Case]:
        rng, kernels = np.random.default_rng(self._seed), set()
        for options in self._option_sets(group):
            variant = self._variant(group, options)
            seen: list[CaseLayout] = []
            for layout in self._layouts_for(group, options):
                repeated = layout in seen or (
                    variant in kernels and math.prod(layout.shape) > LARGE
                )
                if not repeated and (case := self._case(rng, group, options, layout, len(seen))):
                    yield self.on_gpu(case) if gpu else case
                seen.append(layout)
            kernels.add(variant)

    def _variant(self, group: CaseGroup, options: Mapping[str, Any]) -> Variant:
        return plain_variant(self._signature, group.dtype, group.extra, options)

    def _option_sets(self, group: CaseGroup) -> list[dict[str, Any]]:
        """Return the sets of options that the operator's body does not refuse."""
        found = []
        for options in choices.option_sets(self._declared, group, self._settings, self._held):
            try:
                check_options(self._signature, options)
                if isinstance(self._oracle, InterpretedOracle):
                    self._oracle.traced(self._variant(group, options))
                found.append(options)
            except InvalidArgumentError as error:
                self._refusals.append(error)
        return found

    def _layouts_for(self, group: CaseGroup, options: Any) -> list[CaseLayout]:
        signature, oracle = self._signature, self._oracle
        if not isinstance(oracle, InterpretedOracle):
            return list(self._shapes or layouts(signature, lambda sizes: sizes))
        optional = [s.name for s in signature.inputs if s.optional and s.name in group.extra]
        if (key := repr((optional, options))) not in self._layouts:

            def inputs(sizes: Sizes) -> Any:
                rng = np.random.default_rng(self._seed)
                return self._inputs(rng, group, options, layout_of(signature, sizes))

            search = SizeSearch(oracle, self._variant(group, options), options, inputs)
            if self._shapes:
                self._layouts[key] = list(map(search.completed, self._shapes))
            elif "sizes" in self._declared._parts:
                own = self._declared._parts["sizes"]()
                named: list[Sizes] = [{a: (x[a.lstrip("*")],) for a in signature.axes} for x in own]
                small = (sizes for sizes in named if search.points(sizes) <= self._most)
                self._layouts[key] = [layout_of(signature, sizes) for sizes in small]
            else:
                settle = functools.partial(search.settled, most=self._most)
                self._layouts[key] = list(layouts(signature, settle))
            self.left_out += search.left_out
        return self._layouts[key]

    def _case(
        self,
        rng: np.random.Generator,
        group: CaseGroup,
        options: Any,
        layout: CaseLayout,
        number: int,
    ) -> Case | None:
        """Return None if the operator, or its bundle, does not take this shape."""
        signature = self._signature
        if layout.axis is not None:
            options = {"axis": layout.axis} | options
            if not -len(layout.shape) <= options["axis"] < len(layout.shape):
                return None
        # A 16-bit result has a kernel for an upstream of its own type, and one for float32.
        narrow = group.dtype != "float64" and not signature.is_loss and number % 2 == 0
        kind = numpy_type(group.dtype if narrow else "float32")

        def upstream(shape: Shape, place: int, count: int) -> Any:
            if count > 1 and number % 3 == 2 and place == number // 3 % count:
                return None  # Each of several results is unused in some calls.
            return np.asarray(rng.uniform(-2, 2, shape)).astype(kind)

        try:
            inputs = self._inputs(rng, group, options, layout)
            if not self._is_held(group, options, inputs):
                return None
            case = self._most_telling(inputs, options, upstream)
        except RefusedError as error:  # These data are out of range, where others were not.
            self.left_out.append(str(error))
            return None
        except InvalidArgumentError:
            if layout.is_empty:
                return None  # Samples and references need not provide for an empty axis.
            raise
        sizes = [array.size for array in inputs.values()]
        small = all(sizes) and (max(sizes) <= MOST_DIFFERENCED or number < FIRST_SHAPES)
        finite = all(np.isfinite(result.value).all() for result in case.results)
        return replace(case, differenced=case.differenced and small and finite)

    def _inputs(
        self, rng: np.random.Generator, group: CaseGroup, options: Any, layout: CaseLayout
    ) -> Any:
        inputs = make_inputs(
            self._declared, rng, layout.shape, group.dtype, group.extra, options, layout.others
        )
        for spec in self._signature.inputs:
            if spec.kind == "labels" and inputs[spec.name].dtype.kind == "i":
                ignored = rng.random(inputs[spec.name].shape) < IGNORED_SHARE
                inputs[spec.name][ignored] = check_options(self._signature, options)["ignore_index"]
        return inputs

    def _is_held(self, group: CaseGroup, options: Any, inputs: Mapping[str, np.ndarray]) -> bool:
        wanted = self._variant(group, options)
        if self._signature.broadcasts:
            shapes = {name: array.shape for name, array in inputs.items()}
            wanted = replace(wanted, pattern=broadcast(self._signature.name, shapes).pattern)
        return self._held is None or any(v.serves(wanted, self._signature) for v in self._held)

    def _most_telling(self, inputs: Any, options: Any, upstream: Upstream) -> Case:
        """Return the case with the fewest results that are not finite. Own samples are kept."""
        tried = []
        for domain in _DOMAINS[:1] if "samples" in self._declared._parts else _DOMAINS:
            moved = {
                name: a if a.dtype.kind in "biu" else np.asarray(domain(a), a.dtype)
                for name, a in inputs.items()
            }
            case = self._oracle.case(moved, options, upstream)
            lost = sum(np.count_nonzero(~np.isfinite(result.value)) for result in case.results)
            if not lost:
                return case
            tried.append((lost, case))
        return min(tried, key=lambda pair: pair[0])[1]
