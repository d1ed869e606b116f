"""A bundle's manifest.json: what it says, and how it is read and written.

The fields of these classes, and of those that they hold, are the format in docs/formats.md. A new
field needs a default that means what a bundle without it meant.
"""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tvmops.errors import CorruptFileError
from tvmops.runtime import coherence, fields, format_1
from tvmops.runtime.coherence import require
from tvmops.runtime.cuda.gpu import PORTABLE
from tvmops.runtime.derived import BUNDLED, bundled_signature
from tvmops.runtime.signature import Signature
from tvmops.runtime.variant import Variant

FILE_NAME = "manifest.json"
FORMAT = 2
LARGEST_BYTES = 16 << 20


@dataclass(frozen=True)
class Module:
    """A file of code for one target. It holds every kernel of the bundle."""

    target: str
    file: str
    sha256: str


@dataclass(frozen=True)
class Samples:
    """A file of calls with their exact results, for checking an operator without its source."""

    file: str
    sha256: str


@dataclass(frozen=True)
class Entry:
    """An operator's argument rules, and its kernels by symbol.

    Only a user's operator has an `origin`, which names it as a command would: `file.py:name`.
    `derived` has the kernels of its tangents and mapped calls, by the steps that lead to each.
    """

    signature: Signature
    kernels: dict[str, Variant]
    origin: str | None = None
    samples: Samples | None = None
    derived: dict[str, dict[str, Variant]] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    built_by: str
    modules: tuple[Module, ...]
    operators: tuple[Entry, ...]

    @property
    def files(self) -> list[Module | Samples]:
        return [*self.modules, *(entry.samples for entry in self.operators if entry.samples)]

    def to_json(self) -> str:
        data = {"format": FORMAT, **asdict(self)}
        return json.dumps({**data, "sha256": _checksum(data)}, indent=1) + "\n"


def _checksum(data: dict[str, Any]) -> str:
    """Hash the content, not the layout. An altered type or shape would misdirect a kernel."""
    content = {key: value for key, value in data.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class _TooNewError(ValueError):
    """A format that only a later version reads."""


def read(path: Path) -> Manifest:
    """Return the manifest in a file, or raise CorruptFileError."""
    with path.open("rb") as file:
        text = file.read(LARGEST_BYTES + 1)
    try:
        return parse(text)
    except _TooNewError as error:
        raise CorruptFileError(
            f"{path}: the bundle has format {error}, but this version of tvmops reads formats up "
            f"to {FORMAT}. Upgrade tvmops, or build the bundle again."
        ) from None
    except ValueError as error:
        raise CorruptFileError(
            f"{path}: the manifest is damaged ({error}). Copy or build the bundle again."
        ) from None


def parse(text: bytes) -> Manifest:
    """Return a manifest, or raise ValueError with what is wrong."""
    require(len(text) <= LARGEST_BYTES, f"it is larger than {LARGEST_BYTES >> 20} MiB")
    try:
        data = json.loads(text)
        if (version := fields.field(data, "format", int)) > FORMAT:
            raise _TooNewError(version)
        require(version >= 1, f"there is no format {version}")
        found: Manifest = fields.read(Manifest, data, "it")
        found = _from_format_1(found, data) if version == 1 else found
        _check(found)
        intact = fields.field(data, "sha256", str) == _checksum(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    require(intact, "its content does not match its checksum")
    return found


def _from_format_1(found: Manifest, data: Any) -> Manifest:
    entries = []
    for entry, written in zip(found.operators, data["operators"], strict=True):
        coherence.check_signature(entry.signature)
        kernels = {
            symbol: format_1.migrated(entry.signature, variant, written["kernels"][symbol])
            for symbol, variant in entry.kernels.items()
        }
        entries.append(replace(entry, kernels=kernels))
    return replace(found, operators=tuple(entries))


def _check(found: Manifest) -> None:
    targets = [module.target for module in found.modules]
    names = [entry.signature.name for entry in found.operators]
    for kind, listed in ("target", targets), ("operator", names):
        require(0 < len(listed) == len(set(listed)), f"it lists no {kind}, or one twice")
    for module in found.modules:
        _require_inside(module.file, "zip" if module.target.startswith(PORTABLE) else "so")
    for entry in found.operators:
        coherence.check_signature(entry.signature)
        require(entry.kernels, f"{entry.signature.name} has no kernel")
        require(entry.derived.keys() <= set(BUNDLED), f"{entry.signature.name} has unknown steps")
        for path, kernels in {"": entry.kernels, **entry.derived}.items():
            for symbol, variant in kernels.items():
                require(re.fullmatch(r"\w+", symbol, re.ASCII), f"{symbol!r} is not a symbol")
                coherence.check_kernel(bundled_signature(path, entry.signature), variant)
        if entry.samples:
            _require_inside(entry.samples.file, "npz")


def _require_inside(file: str, suffix: str) -> None:
    plain = re.fullmatch(rf"\w[\w.-]{{0,200}}\.{suffix}", file, re.ASCII)
    require(plain, f"{file!r} is not a file in the bundle")
