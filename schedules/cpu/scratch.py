"""Memory that each thread has to itself."""

from tvmops.ir.graph import Buffer, Node
from tvmops.runtime.dtypes import item_size

# A prefetcher that follows a walk down rows goes on for many rows past the last. If those are
# another core's, the two take the lines from each other.
_GAP_BYTES = 32 * 1024


def shares(name: str, dtype: str, owners: Node, size: Node) -> Buffer:
    """Return a buffer with a row for each owner: `size` elements, and a gap that is not used."""
    shape = owners, size + _GAP_BYTES // item_size(dtype)
    return Buffer(name, dtype, shape, temporary=True, scratch=True)
