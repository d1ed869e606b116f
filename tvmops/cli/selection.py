"""Reads the arguments that several commands share: operators, types, shapes and variants."""

import ast
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tvmops.compiler import sources
from tvmops.compiler.declaration import Declared
from tvmops.errors import InvalidArgumentError
from tvmops.ops import BUILT_IN
from tvmops.runtime.bundle import load
from tvmops.runtime.dtypes import FLOATS, INDEX
from tvmops.runtime.operator import Operator
from tvmops.runtime.options import check_options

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
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def declared(name: str) -> Declared[...]:
    if ":" in name:
        return sources.find(name)
    if name not in BUILT_IN:
        raise InvalidArgumentError(
            f"{name}: there is no such operator. The built-in ones are {', '.join(BUILT_IN)}. "
            "Name your own as file.py:name."
        )
    return BUILT_IN[name]


def operators(
    names: Sequence[str] | None, bundle: Path | None
) -> list[tuple[Operator[...], Declared[...]]]:
    """Return each operator to run, with the declaration that has its reference and samples."""
    if bundle is None:
        return [(declared(name), declared(name)) for name in names or BUILT_IN]
    loaded = load(bundle)
    return [(getattr(loaded, name), declared(name)) for name in names or loaded._operators]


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


def shape(operator: Declared[...], text: str) -> tuple[int, ...]:
    """Read `512x50257`, or sizes by axis name, as in `rows=512,classes=50257`."""
    if re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18})*", text):
        return tuple(map(int, text.split("x")))
    axes = [axis.lstrip("*") for axis in operator._signature.inputs[0].axes]
    sizes = dict(part.strip().partition("=")[::2] for part in text.split(","))
    if sizes.keys() == set(axes) and all(re.fullmatch("[0-9]{1,18}", n) for n in sizes.values()):
        return tuple(int(sizes[axis]) for axis in axes)
    raise InvalidArgumentError(
        f"--shape: the value is {text!r}, but must look like 512x50257 or "
        f"{','.join(f'{axis}=N' for axis in axes)}."
    )


def settings(operator: Declared[...], texts: Sequence[str] | None) -> dict[str, Any]:
    """Read and check `--set NAME=VALUE`."""
    given = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise InvalidArgumentError(f"--set: the value is {text!r}, but must look like axis=1.")
        try:
            given[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            given[name] = value
    check_options(operator._signature, given)
    return given


def extra_inputs(operator: Declared[...], texts: Sequence[str] | None) -> dict[str, str | None]:
    """Read and check `--with INPUT[:TYPE]`."""
    specs = {spec.name: spec for spec in operator._signature.inputs[1:]}
    extra = {}
    for text in texts or ():
        name, _, dtype = text.partition(":")
        if name not in specs:
            raise InvalidArgumentError(
                f"{operator.__name__}: --with names {name!r}, but must name one of "
                f"{', '.join(specs)}."
            )
        allowed = {"float": FLOATS, "int": (INDEX,), "labels": (INDEX, *FLOATS)}[specs[name].kind]
        if dtype and dtype not in allowed:
            raise InvalidArgumentError(
                f"{operator.__name__}: --with gives {name} the type {dtype!r}, but it must be one "
                f"of {', '.join(allowed)}."
            )
        extra[name] = dtype or None
    return extra
