"""Reads the arguments that several commands share: operators, types, shapes and variants."""

import ast
import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from tvmops.artifacts import logs
from tvmops.bench.shapes import read_shape
from tvmops.check.run import NOT_FOR_LINEAR, NOT_FOR_TRANSFORM
from tvmops.check.suite import declaration_of
from tvmops.codegen.toolchain import check_tvm
from tvmops.errors import InvalidArgumentError
from tvmops.frontend import sources
from tvmops.frontend.declaration import Declared
from tvmops.ops import BUILT_IN
from tvmops.runtime.arrays import MOST_AXES
from tvmops.runtime.bundle import load
from tvmops.runtime.coherence import allowed_types
from tvmops.runtime.dtypes import FLOATS
from tvmops.runtime.operator import Operator
from tvmops.runtime.options import checked
from tvmops.runtime.signature import Signature

T = TypeVar("T")
MOST_ELEMENTS = 10**18  # At eight bytes each, their size still fits in 63 bits.
_WITHOUT_KERNELS = {"transform": NOT_FOR_TRANSFORM, "linear_cross_entropy": NOT_FOR_LINEAR}

Names = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="OP",
        help="Built-in names, file.py:name or package.module:name. The default is all.",
    ),
]
BundleFolder = Annotated[
    Path | None, typer.Option("--bundle", metavar="DIR", help="Use this bundle's kernels.")
]
Device = Annotated[str, typer.Option("--device", metavar="cpu|cuda", help="Where to run.")]
Types = Annotated[
    list[str] | None,
    typer.Option("--dtype", metavar="T", help=f"One of {', '.join(FLOATS)}. May be repeated."),
]
Targets = Annotated[
    list[str] | None,
    typer.Option(
        "--target",
        metavar="T",
        help="cpu (portable, the default), native, a level such as x86-64-v3, cuda, or a chip "
        "such as cuda:sm_90.",
    ),
]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="An option's value, such as axis=1."),
]
Withs = Annotated[
    list[str] | None,
    typer.Option(
        "--with",
        metavar="INPUT[:TYPE]",
        help="An optional input, or an input's type: weight, labels:float32.",
    ),
]
Wrts = Annotated[
    list[str] | None,
    typer.Option(
        "--wrt",
        metavar="INPUT",
        help="An input whose gradient is wanted. May be repeated. The default is all the float "
        "inputs but soft labels.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="512x50257",
        help="The first input's shape, or sizes by axis name, as in rows=512,cols=4096. May be "
        "repeated. The default is the operator's workloads.",
    ),
]
LogFolder = Annotated[
    Path | None,
    typer.Option("--log-dir", metavar="DIR", help="A folder of tuning logs, before your own."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def declared(name: str) -> Declared[...]:
    if ":" in name or name.endswith(".py"):
        check_tvm(name)  # The user's file imports TVM itself, and the wrong one may crash.
        return sources.find(name if ":" in name else f"{name}:")
    if name in _WITHOUT_KERNELS:
        raise InvalidArgumentError(_WITHOUT_KERNELS[name])
    if name not in BUILT_IN:
        raise InvalidArgumentError(
            f"{name}: there is no such operator. The built-in ones are {', '.join(BUILT_IN)}. "
            "Name your own as file.py:name."
        )
    return BUILT_IN[name]


def operators(
    names: Sequence[str] | None, bundle: Path | None
) -> list[tuple[Operator[...], Declared[...] | None]]:
    """Return each operator to run, with the declaration that has its reference and samples.

    A user's operator in a bundle has none. `file.py:name` then stands for the bundle's `name`.
    """
    found: list[Operator[...]]
    if bundle is None:
        found = [declared(name) for name in names or BUILT_IN]
    else:
        loaded = load(bundle)
        found = [getattr(loaded, name.rpartition(":")[2]) for name in names or loaded._operators]
        if not all(isinstance(operator, Operator) for operator in found):
            raise InvalidArgumentError(NOT_FOR_LINEAR)
    return [(operator, declaration_of(operator)) for operator in dict.fromkeys(found)]


def log_folders(first: Path | None) -> list[Path]:
    if first and not first.is_dir():
        raise InvalidArgumentError(f"--log-dir: {first} is not a folder.")
    return logs.folders(first)


def check_device(device: str) -> None:
    if device not in ("cpu", "cuda"):
        raise InvalidArgumentError(f"--device: the value is {device!r}, but must be cpu or cuda.")


def dtypes(names: Sequence[str] | None) -> list[str]:
    for name in names or ():
        if name not in FLOATS:
            raise InvalidArgumentError(
                f"--dtype: the value is {name!r}, but must be one of {', '.join(FLOATS)}."
            )
    return list(dict.fromkeys(names or ()))


def settings(
    operator: Operator[...], texts: Sequence[str] | None, among: Sequence[Operator[...]] = ()
) -> dict[str, Any]:
    """Read and check `--set NAME=VALUE`. One that suits only others `among` these is left out."""
    for text in (text for text in texts or () if "=" not in text):
        raise InvalidArgumentError(f"--set: the value is {text!r}, but must look like axis=1.")
    return _suiting(_setting, operator, texts, among)


def extra_inputs(
    operator: Operator[...], texts: Sequence[str] | None, among: Sequence[Operator[...]] = ()
) -> dict[str, str | None]:
    """Read and check `--with INPUT[:TYPE]`, in the same way."""
    return _suiting(_extra_input, operator, texts, among)


def coverage(
    operators: Sequence[Operator[...]], withs: Sequence[str] | None, sets: Sequence[str] | None
) -> tuple[dict[str, list[str]], dict[str, list[Any]]]:
    """Return all the types that `--with` gives each input, and the values that `--set` gives."""
    types: dict[str, list[str]] = {}
    values: dict[str, list[Any]] = {}
    for operator in operators:
        for text in sets or ():
            for name, value in settings(operator, [text], operators).items():
                values.setdefault(name, []).append(value)
        for text in withs or ():
            for name, dtype in extra_inputs(operator, [text], operators).items():
                types.setdefault(name, []).extend([dtype] if dtype else [])
    return types, values


def gradients(
    operator: Operator[...], texts: Sequence[str] | None, among: Sequence[Operator[...]] = ()
) -> tuple[str, ...]:
    """Read and check `--wrt INPUT`, in the same way. The names come in the inputs' order."""
    named = _suiting(_gradient, operator, texts, among)
    return tuple(name for name in operator._names if name in named)


def shapes(
    operator: Operator[...], texts: Sequence[str] | None, among: Sequence[Operator[...]], axis: int
) -> list[str]:
    """Return each `--shape` that fits an operator, and raise for one that fits none of them."""

    def problem(other: Operator[...], text: str) -> InvalidArgumentError | None:
        try:
            check_shape(other._signature, text, axis)
        except InvalidArgumentError as error:
            return error
        return None

    for text in texts or ():
        if (error := problem(operator, text)) and all(problem(other, text) for other in among):
            raise error
    return [text for text in texts or () if not problem(operator, text)]


def check_shape(signature: Signature, text: str, axis: int) -> None:
    """Raise unless `--shape` fits an operator, and gives arrays that could exist."""
    first, others = read_shape(signature, text, axis)
    for shape in (first, *others.values()):
        if len(shape) > MOST_AXES or math.prod(filter(None, shape)) > MOST_ELEMENTS:
            raise InvalidArgumentError(
                f"{signature.name}: --shape is {text}, but an array may have at most {MOST_AXES} "
                f"axes and {MOST_ELEMENTS:.0e} elements."
            )


class _UnknownNameError(InvalidArgumentError):
    """A flag that names something that an operator lacks."""


def _suiting(
    read: Callable[[Signature, str], tuple[str, T]],
    operator: Operator[...],
    texts: Sequence[str] | None,
    among: Sequence[Operator[...]],
) -> dict[str, T]:
    """Return the flags that suit an operator, and raise for one that suits none of them."""
    found, every = {}, list(dict.fromkeys([operator, *among]))
    for text in texts or ():
        errors: list[InvalidArgumentError] = []
        for other in every:
            try:
                name, value = read(other._signature, text)
            except InvalidArgumentError as error:
                errors.append(error)
                continue
            if other is operator:
                found[name] = value
            break
        else:
            for wrong in (e for e in errors if not isinstance(e, _UnknownNameError)):
                raise wrong
            if len(every) == 1:
                raise errors[0]
            raise InvalidArgumentError(
                f"{text}: none of the operators has an argument of that name. They are "
                f"{', '.join(other.__name__ for other in every)}."
            )
    return found


def _setting(signature: Signature, text: str) -> tuple[str, Any]:
    name, _, written = text.partition("=")
    option = next((option for option in signature.options if option.name == name), None)
    if option is None:
        raise _UnknownNameError(
            f"{signature.name}: there is no argument named {name} for --set. "
            f"The call is {signature.name}{signature.python}."
        )
    value: Any = written
    with contextlib.suppress(ValueError):
        value = float(written)  # Python has no literal for inf.
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(written)
    if option.kind == "str" and not isinstance(value, str | None):
        value = written
    return name, checked(signature.name, option, value)


def _gradient(signature: Signature, name: str) -> tuple[str, None]:
    allowed = [spec.name for spec in signature.inputs if spec.differentiable]
    if name not in allowed:
        known = any(spec.name == name for spec in signature.inputs)
        raise (InvalidArgumentError if known else _UnknownNameError)(
            f"{signature.name}: --wrt names {name!r}, but must name one of {', '.join(allowed)}."
        )
    return name, None


def _extra_input(signature: Signature, text: str) -> tuple[str, str | None]:
    name, _, dtype = text.partition(":")
    specs = {spec.name: spec for spec in signature.inputs if spec is not signature.leader}
    if name not in specs:
        expected = f"must name one of {', '.join(specs)}" if specs else "it has only one input"
        raise _UnknownNameError(f"{signature.name}: --with names {name!r}, but {expected}.")
    if dtype and dtype not in (allowed := allowed_types(specs[name])):
        raise InvalidArgumentError(
            f"{signature.name}: --with gives {name} the type {dtype!r}, but it must be one "
            f"of {', '.join(allowed)}."
        )
    return name, dtype or None
