"""Loop nests: the groups of stages that share loops, as the rules take them."""

from dataclasses import dataclass
from typing import Literal

from tvmops.ir.graph import TRUE, Buffer, Node

# Each store of "totals" is one reduction to a number, and each of "columns" one down the columns,
# all along the same axis. A "scatter" has one store, which adds into its buffer. The stores of a
# "product" are maps of one sum, over its own axes. Those of a "chain" reduce or scatter tables,
# which are marked as `TABLE` inside them. Those of a "scan" are maps of its states.
NestKind = Literal["loops", "totals", "columns", "scatter", "product", "chain", "scan", "largest"]
TABLE = "table"


@dataclass(frozen=True)
class Pairs:
    """The axes of a table. A chain's loop over `inner` lies inside that over `outer`."""

    batch: tuple[Node, ...]
    outer: Node
    inner: Node

    @property
    def axes(self) -> tuple[Node, ...]:
        return *self.batch, self.outer, self.inner

    @property
    def swapped(self) -> "Pairs":
        return Pairs(self.batch, self.inner, self.outer)


@dataclass(frozen=True, eq=False)
class Store:
    """`buffer[axes] = value`, at every point of the axes."""

    buffer: Buffer
    axes: tuple[Node, ...]
    value: Node


@dataclass(frozen=True)
class Nest:
    """Stores that share their outermost loop.

    A reduction in a nest varies along exactly the loops around it. A rule must give it the same
    bits wherever the nest uses it.

    `across` are the stores of the next nest, if those reduce along this one's outermost axis, as a
    parameter's gradient does. A rule may compute them on its way.

    It is skipped if it is `wanted_by` some arguments, and a call gives 0 for them all.
    """

    stores: tuple[Store, ...]
    kind: NestKind = "loops"
    across: tuple[Store, ...] = ()
    local: tuple[Buffer, ...] = ()  # The stages that it computes and does not store.
    residuals: tuple[Buffer, ...] = ()  # Those of its temporaries that are the caller's arrays.
    wanted_by: tuple[str, ...] = ()
    when: Node = TRUE  # The sizes at which it runs.
    pairs: Pairs | None = None  # A chain's.
    unmerged: tuple[Store, ...] = ()  # Its stores as they were, if their axes have been merged.

    @property
    def values(self) -> list[Node]:
        return [store.value for store in self.stores]


def temporary(name: str, axes: tuple[Node, ...], value: Node) -> Store:
    """Return a store of `value` into a rule's own working memory."""
    shape = tuple(axis.extent for axis in axes)
    return Store(Buffer(name, value.dtype, shape, temporary=True, scratch=True), axes, value)
