"""The signatures of the operators that forward mode and batching make of another."""

from collections.abc import Container
from dataclasses import dataclass, replace

from tvmops.runtime.signature import Input, Option, Signature


@dataclass(frozen=True)
class Tangent:
    """After the inputs come optional tangents, one for each that has a gradient.

    The results are the tangents of those that hold floats, and the others as they are.
    """

    def signature(self, base: Signature) -> Signature:
        return replace(base, inputs=(*base.inputs, *self.inputs(base).values()))

    @staticmethod
    def inputs(base: Signature) -> dict[str, Input]:
        """Return the tangents, by their inputs' names."""
        found, taken = {}, set(base.python.parameters)
        for spec in (spec for spec in base.inputs if spec.differentiable):
            taken.add(name := _free(f"tangent_{spec.name}", taken))
            # Soft labels are what has the first input's shape, wherever the class axis is.
            own = Input(name, spec.axes, "labels" if base.has_axis else "float", True, True)
            kind = spec.kind if spec.kind == "mask" else own.kind
            found[spec.name] = replace(own, kind=kind, loose=spec.loose)
        return found


@dataclass(frozen=True)
class Mapped:
    """The `inputs` and all the results have one more axis, which comes first.

    The class axis is last, and a loss's rows are not added up: `reduction`, as a number, only
    scales them. Arrays that broadcast need no such operator.
    """

    inputs: tuple[str, ...]

    def signature(self, base: Signature) -> Signature:
        batch = self.axis(base)

        def plain(spec: Input) -> Input:
            mapped = spec.name in self.inputs
            return replace(spec, axes=(batch, *spec.axes), loose=False) if mapped else spec

        options = (
            Option(o.name, "int", 0) if o.kind in ("axis", "reduction") else o for o in base.options
        )
        return Signature(base.name, base.doc, tuple(map(plain, base.inputs)), tuple(options))

    @staticmethod
    def axis(base: Signature) -> str:
        return _free("mapped", [axis.lstrip("*") for axis in base.axes])


Step = Tangent | Mapped
# What `tvmops build --derivatives` adds, as the steps to each. A Hessian maps twice.
BUNDLED = (
    *("tangent", "mapped", "tangent mapped"),
    *("mapped tangent", "mapped mapped", "mapped tangent mapped"),
)


def bundled_step(name: str, base: Signature) -> Step:
    """A bundle has no choice of mapped inputs: all are, but for the per-class tables."""
    mapped = tuple(spec.name for spec in base.inputs if not spec.neutral)
    return Tangent() if name == "tangent" else Mapped(mapped)


def bundled_signature(path: str, base: Signature) -> Signature:
    for name in path.split():
        base = bundled_step(name, base).signature(base)
    return base


def _free(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name
