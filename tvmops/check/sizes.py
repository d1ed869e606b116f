"""The shapes to check, chosen around where the rules change and fitted to any shape string."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from tvmops.runtime.backend import Shape
from tvmops.runtime.signature import Signature

# The rows, the columns, and the size of an axis that only other inputs have.
_SIZES = (
    ((0,), 5, 3),
    ((), 1, 1),
    ((3,), 3, 2),
    ((37,), 10, 7),  # A row in each lane, with some left over.
    ((5,), 17, 33),  # Just over a vector.
    ((2, 3), 97, 5),  # Just too wide for a row in each lane.
    ((19,), 65, 18),
    ((17,), 72, 24),  # Whole words, which a GPU copies into its tiles as they lie.
    ((40,), 1003, 9),
    ((8209,), 5, 3),  # Several chunks of a total, and the tallest blocks of a column's sum.
    ((3,), 16411, 4),  # Several chunks, or blocks, for a row that has no reduction.
    ((2,), 65539, 2),  # Threads share a row.
)
# Shapes with a class axis that is not last: under and over a vector after it, and a long one.
_STRIDED = (((70, 3), 0), ((3, 7, 35), 1), ((2, 70, 17), 1))
# The first input's shape, and that of the others.
_BROADCASTS: tuple[tuple[Shape, Shape], ...] = (
    ((), ()),
    ((0, 5), (5,)),
    ((5, 17), (5, 17)),
    ((37, 10), ()),
    ((37, 10), (10,)),
    ((3, 7, 35), (7, 1)),
    ((19, 65), (19, 1)),
    ((5, 1), (17,)),
    ((40, 1003), (1003,)),
    ((8209, 5), (5,)),
    ((3, 16411), (3, 16411)),
    ((3, 16411), ()),
    ((2, 3, 16411), (3, 1)),
)
_MIDDLE = 3  # The size of an axis between the rows and the columns.
# Each of those lesser axes is also long, so that a sum along it takes vectors. A fault in the last
# bit of a sum shows in only some calls, so there are several.
_LONG, _BESIDE_LONG = (67, 100, 131, 200), ((11,), 263, 5)

Sizes = dict[str, Shape]  # The real axes behind each named one.


@dataclass(frozen=True)
class CaseLayout:
    """The arguments of `make_inputs` that give the shapes, and the class axis if there is one."""

    shape: Shape
    others: Mapping[str, Shape] = field(default_factory=dict)
    axis: int | None = None

    @property
    def is_empty(self) -> bool:
        return any(0 in real for real in (self.shape, *self.others.values()))


def layouts(signature: Signature, settle: Callable[[Sizes], Sizes | None]) -> Iterator[CaseLayout]:
    """Yield the shapes for an operator. `settle` moves named axes to sizes that suit it, if any."""
    rest = signature.inputs[1:]
    if signature.broadcasts:
        pairs = _BROADCASTS if rest else dict.fromkeys((shape, ()) for shape, _ in _BROADCASTS)
        yield from (
            CaseLayout(shape, {spec.name: other for spec in rest}) for shape, other in pairs
        )
        return
    wanted = [_named(signature, *three) for three in _SIZES]
    usual = _named(signature, *_BESIDE_LONG)
    minor = (a for a in usual if not a.isdigit() and usual[a] in ((_MIDDLE,), _BESIDE_LONG[2:]))
    wanted += [usual | {axis: (length,)} for axis in minor for length in _LONG]
    yield from (layout_of(signature, sizes) for sizes in map(settle, wanted) if sizes is not None)
    if signature.has_axis:
        yield from (CaseLayout(shape, axis=axis) for shape, axis in _STRIDED)


def layout_of(signature: Signature, sizes: Sizes) -> CaseLayout:
    first = signature.inputs[0]
    shape = tuple(size for axis in first.axes for size in sizes[axis])
    others = {axis.lstrip("*"): real for axis, real in sizes.items() if axis not in first.axes}
    return CaseLayout(shape, others, -1 if signature.has_axis else None)


def _named(signature: Signature, rows: Shape, columns: int, other: int) -> Sizes:
    """Give the rows and columns to the input that has the most axes of any size."""
    free = [[a for a in dict.fromkeys(s.axes) if not a.isdigit()] for s in signature.inputs]
    main = max(free, key=len)
    sizes: dict[str, Shape] = {a: (int(a) if a.isdigit() else other,) for a in signature.axes}
    sizes |= dict.fromkeys(main, (_MIDDLE,))
    if main:
        sizes[main[-1]] = (columns,)
        sizes[main[0]] = rows if len(main) > 1 else (*rows, columns)
    return {a: real if a.startswith("*") else (math.prod(real),) for a, real in sizes.items()}


def halved(sizes: Sizes) -> Sizes | None:
    """Return the sizes with the longest axis about halved, unless none can shrink."""
    lengths = {axis: math.prod(real) for axis, real in sizes.items() if not axis.isdigit()}
    longest = max(lengths, key=lengths.__getitem__, default=None)
    if longest is None or lengths[longest] <= _MIDDLE:
        return None
    return sizes | {longest: (lengths[longest] // 2 + 1,)}
