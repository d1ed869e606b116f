"""Finds the tuning record that a kernel should use."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tvmops.artifacts import logs
from tvmops.artifacts.records import Record
from tvmops.runtime.tuning import Extent
from tvmops.runtime.variant import Variant

# Names the declaration as it is now, for a variant, or is "" if the operator has no such variant.
# It is asked only if some record might apply.
Identity = Callable[[Variant], str]
# A built-in keeps its loops from one release to the next, so the records of any release apply.
BUILT_IN = "built-in"
# Starts the hash of a user's declaration as it is written, which an upgrade does not change.
AS_WRITTEN = "te-"


def best(
    operator: str,
    identity: Identity,
    target: str,
    variant: Variant,
    extent: Extent,
    folders: Sequence[Path],
) -> Record | None:
    """Return the fastest result for this call, from the first folder that has any.

    A result replaces earlier ones of the same subject on the same hardware.
    """
    for folder in folders:
        latest = {
            (replace(record.subject, declaration=""), repr(record.hardware)): record
            for record in sorted(_results(folder, target, operator), key=lambda r: r.date)
            if record.subject.variant == variant
            and record.tuning.fits(target, extent)
            and _applies(record, identity)
        }
        if latest:
            return max((r for r in latest.values() if r.won), key=lambda r: r.speedup, default=None)
    return None


def stale(
    operator: str, identity: Identity, target: str, variant: Variant, folders: Sequence[Path]
) -> list[Record]:
    """Return the winners for a variant that were measured for another declaration."""
    results = (record for folder in folders for record in _results(folder, target, operator))
    winners = (record for record in results if record.won and record.subject.variant == variant)
    return [record for record in winners if not _applies(record, identity)]


def in_use(
    operator: str,
    identity: Identity,
    target: str,
    folders: Sequence[Path],
) -> list[Record]:
    """Return each record that is the best at its own shape, in the order in which to try them."""
    found = {}
    for folder in folders:
        for record in sorted(_results(folder, target, operator), key=lambda r: -r.speedup):
            variant, extent = record.subject.variant, record.subject.extent
            if record == best(operator, identity, target, variant, extent, folders):
                found[record.name] = record
    return list(found.values())


def _applies(record: Record, identity: Identity) -> bool:
    """Tell whether a record serves the operator as it is now declared.

    The first release hashed a graph that cannot be made again, so its records are taken on trust.
    That risks only speed: any setting gives right results.
    """
    measured, current = record.subject.declaration, identity(record.subject.variant)
    return measured == current if measured.startswith(AS_WRITTEN) else current != ""


def _results(folder: Path, target: str, operator: str) -> Iterator[Record]:
    for record in logs.read(logs.path_in(folder, target, operator)):
        if record.final and record.subject.operator == operator:
            yield record
