"""What both targets' rules for a scatter share. Each element's terms are added in a fixed order."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.ir.graph import Buffer, Node, cast, const, times
from tvmops.ir.nest import Nest
from tvmops.runtime.dtypes import INDEX


@dataclass(frozen=True)
class Scatter:
    """`buffer[indices] += term` at each point of `axes`. An index is outside only under a guard."""

    buffer: Buffer
    axes: tuple[Node, ...]
    term: Node
    indices: tuple[Node, ...]

    @staticmethod
    def of(nest: Nest) -> "Scatter":
        (store,) = nest.stores
        return Scatter(store.buffer, store.axes, store.value.args[0], store.value.args[1:])

    @property
    def direct(self) -> dict[int, Node]:
        """The places at which an axis of its own runs through the whole destination."""
        sized = enumerate(zip(self.indices, self.buffer.shape, strict=True))
        whole = ((n, at) for n, (at, size) in sized if at in self.axes and at.extent is size)
        return {place: at for place, at in whole if self.indices.count(at) == 1}

    @property
    def apart(self) -> list[Node]:
        """The axes whose different points never meet."""
        return list(self.direct.values())

    @property
    def wide(self) -> str:
        """The type of the sums, since any number of terms may meet in one element."""
        return "float64" if "float" in self.term.dtype else INDEX

    @property
    def wide_term(self) -> Node:
        return cast(self.term, self.wide)

    @property
    def key(self) -> Node:
        """The destination's number, among those for one point of the axes that are apart."""
        return self.number([n for n in range(len(self.indices)) if n not in self.direct])[0]

    def number(self, places: Sequence[int]) -> tuple[Node, Node]:
        """Return the row-major number of the indices at these places, and how many there are."""
        found = const(0)
        for place in places:
            found = found * self.buffer.shape[place] + self.indices[place]
        return found, times(self.buffer.shape[place] for place in places)
