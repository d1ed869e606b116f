"""Shares out the command's `--shape`, `--set` and `--with` among the operators that they fit."""

import ast
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvmops.bench.shapes import read_shape
from tvmops.errors import InvalidArgumentError
from tvmops.runtime.options import checked
from tvmops.runtime.signature import Option, Signature


@dataclass(frozen=True)
class Request:
    """One operator's share. An option may be left out that a workload then gives."""

    shapes: list[str]
    options: dict[str, Any]
    withs: list[str]


def share_out(
    signatures: Sequence[Signature],
    shapes: Sequence[str],
    sets: Sequence[str],
    withs: Sequence[str],
) -> list[Request]:
    """Return each operator's share. A flag that fits none of them is an error."""
    options = [
        dict(_setting(signature, text) for text in texts)
        for signature, texts in zip(signatures, _fitting(signatures, sets, _option), strict=True)
    ]
    axis = next((given["axis"] for given in options if "axis" in given), -1)
    sized = _fitting(signatures, shapes, functools.partial(read_shape, axis=axis))
    return list(map(Request, sized, options, _fitting(signatures, withs, _check_input)))


def _fitting(
    signatures: Sequence[Signature], texts: Sequence[str], read: Callable[[Signature, str], object]
) -> list[list[str]]:
    shares: list[list[str]] = [[] for _ in signatures]
    for text in texts:
        errors = []
        for signature, share in zip(signatures, shares, strict=True):
            try:
                read(signature, text)
                share.append(text)
            except InvalidArgumentError as error:
                errors.append(error)
        if len(errors) == len(signatures):
            raise errors[0]
    return shares


def _option(signature: Signature, text: str) -> Option:
    name, equals, _ = text.partition("=")
    if not equals:
        raise InvalidArgumentError(f"--set: the value is {text!r}, but must look like axis=1.")
    for option in signature.options:
        if option.name == name:
            return option
    raise InvalidArgumentError(
        f"{signature.name}: --set names {name!r}, but there is no such option. "
        f"The call is {signature.name}{signature.python}."
    )


def _setting(signature: Signature, text: str) -> tuple[str, Any]:
    option = _option(signature, text)
    return option.name, checked(signature.name, option, _literal(text.partition("=")[2]))


def _literal(text: str) -> Any:
    try:
        return float(text) if text in ("inf", "-inf") else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _check_input(signature: Signature, text: str) -> None:
    name = text.partition(":")[0]
    if name not in (spec.name for spec in signature.inputs[1:]):
        raise InvalidArgumentError(
            f"{signature.name}: --with names {name!r}, but must name an input after the first. "
            f"The call is {signature.name}{signature.python}."
        )
