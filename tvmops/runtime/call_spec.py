"""What tracing a user's declaration tells a caller: its results, and what a call must check."""

from dataclasses import dataclass

from tvmops.runtime.formulas import Formula


@dataclass(frozen=True)
class ResultSpec:
    """A result's axes and type. An axis is an input's by name, or a formula of the arguments.

    The kernel gives the same values if this result is written over one of the dense inputs in
    `overwrites`, whichever of theirs the other results are written over.
    """

    axes: tuple[Formula, ...]
    dtype: str
    overwrites: tuple[str, ...] = ()


@dataclass(frozen=True)
class Bound:
    """An index that a kernel checks: into `axis` of `target`, and worked out from `source`.

    The source is an integer input, if there is one, and the index is its value if `direct`.
    The axis of an input goes by its name, and that of a stage by the formula of its size.
    """

    target: str
    axis: Formula
    source: str | None = None
    direct: bool = False


@dataclass(frozen=True)
class StageSize:
    """The size of one of a stage's axes, which some calls would make negative."""

    stage: str
    size: Formula


@dataclass(frozen=True)
class Requirement:
    """A test of sizes and options from `te.require`. Its formula may hold floats and bools."""

    test: Formula
    message: str


@dataclass(frozen=True)
class CallSpec:
    """`is_tuple` says that the body returns its results as a tuple, even if there is only one.

    `residuals` are the products that gradients need of the forward pass. Their axes are formulas.
    """

    results: tuple[ResultSpec, ...]
    is_tuple: bool = False
    bounds: tuple[Bound, ...] = ()
    extents: tuple[StageSize, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    residuals: tuple[ResultSpec, ...] = ()
