"""A bundle's manifest.json: what it says, and how it is read and written."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tvmops.errors import CorruptFileError
from tvmops.runtime.dtypes import FLOATS, INDEX
from tvmops.runtime.signature import Input, Option, Signature
from tvmops.runtime.tuning import Tuning
from tvmops.runtime.variant import Bound, Outline, Variant

FILE_NAME = "manifest.json"
FORMAT = 1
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
    """

    signature: Signature
    kernels: dict[str, Variant]
    origin: str | None = None
    samples: Samples | None = None


@dataclass(frozen=True)
class Manifest:
    built_by: str
    modules: tuple[Module, ...]
    operators: tuple[Entry, ...]

    def to_json(self) -> str:
        data = {"format": FORMAT, **asdict(self)}
        return json.dumps({**data, "sha256": _checksum(data)}, indent=1) + "\n"


def _checksum(data: dict[str, Any]) -> str:
    """Hash the content, not the layout. An altered type or shape would misdirect a kernel."""
    content = {key: value for key, value in data.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read(path: Path) -> Manifest:
    """Return the manifest in a file, or raise CorruptFileError."""
    try:
        with path.open("rb") as file:
            text = file.read(LARGEST_BYTES + 1)
        _require(len(text) <= LARGEST_BYTES, "it is larger than 16 MiB")
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise CorruptFileError(
                f"{path}: the bundle has format {data['format']}, but this version of tvmops reads "
                f"formats up to {FORMAT}. Upgrade tvmops, or build the bundle again."
            )
        modules = tuple(map(_module, data["modules"]))
        _require(data["sha256"] == _checksum(data), "its content does not match its checksum")
        return Manifest(data["built_by"], modules, tuple(map(_entry, data["operators"])))
    except CorruptFileError:
        raise
    except KeyError as error:
        problem = f"{error} is missing"
    except (TypeError, AttributeError, RecursionError):
        problem = "a field has the wrong form"
    except ValueError as error:
        problem = str(error)
    raise CorruptFileError(f"{path}: the manifest is damaged ({problem}). Build the bundle again.")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _module(data: Any) -> Module:
    module = Module(data["target"].strip(), data["file"], data["sha256"].strip())
    _require_inside(module.file, "so|zip")
    return module


def _require_inside(file: str, suffixes: str) -> None:
    _require(
        re.fullmatch(rf"\w[\w.-]*\.({suffixes})", file), f"{file!r} is not a file in the bundle"
    )


def _entry(data: Any) -> Entry:
    given = data["signature"]
    inputs = tuple(Input(**{**spec, "axes": tuple(spec["axes"])}) for spec in given["inputs"])
    options = tuple(Option(**{**o, "choices": tuple(o["choices"])}) for o in given["options"])
    result = None if given["result"] is None else tuple(given["result"])
    signature = Signature(given["name"], given["doc"], inputs, options, result, given["broadcasts"])
    _require(signature.name.isidentifier(), "an operator has no name")
    _require(any(s.kind == "float" and not s.optional for s in inputs), "an operator has no input")
    _require(signature.python.parameters, "an operator has no parameters")
    kernels = {symbol: read_variant(variant) for symbol, variant in data["kernels"].items()}
    samples = data["samples"] and Samples(**data["samples"])
    if samples:
        _require_inside(samples.file, "npz")
    return Entry(signature, kernels, data["origin"], samples)


def read_variant(data: Any) -> Variant:
    types = tuple((name, dtype) for name, dtype in data["types"])
    _require(types and all(t in (*FLOATS, INDEX) for _, t in types), "a type is unknown")
    outline, tuning = data["outline"], data["tuning"]
    return Variant(
        types,
        tuple(data["given"]),
        tuple(data["gradients"]),
        tuple((name, value) for name, value in data["choices"]),
        tuple(map(tuple, data["pattern"])),
        data["wide_upstream"],
        tuning and _tuning(**tuning),
        outline and Outline(tuple(outline["result"]), tuple(Bound(**b) for b in outline["bounds"])),
    )


def _tuning(rows: Any, settings: Any, **rest: Any) -> Tuning:
    fewest, most = rows
    return Tuning(rows=(fewest, most), settings=tuple((k, v) for k, v in settings), **rest)
