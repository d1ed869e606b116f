"""What to do when a bundle lacks a variant: mostly, the command that would build it."""

import shlex
from dataclasses import replace
from pathlib import Path

from tvmops.runtime.broadcasting import places_in
from tvmops.runtime.dtypes import FLOATS, INDEX, INTEGERS
from tvmops.runtime.manifest import Entry, Manifest
from tvmops.runtime.processor import portable_levels
from tvmops.runtime.signature import Signature
from tvmops.runtime.variant import Variant


def for_missing(manifest: Manifest, folder: Path, entry: Entry, wanted: Variant) -> str:
    """Return the message for a call that none of an operator's kernels serves."""
    signature, held = entry.signature, list(entry.kernels.values())
    if all(places_in(wanted.pattern, variant.pattern) is None for variant in held):
        first = signature.inputs[0].name
        return (
            f"{signature.name}: no bundle has a kernel for arrays that broadcast in this way. "
            f"{first} must have the result's shape, in at most eight axes: expand it first, or "
            f"call tvmops.{signature.name}, which compiles what it needs."
        )
    # The bundle would serve narrower integers from int64, so they are not what it lacks.
    wide = tuple((name, INDEX if dtype in INTEGERS else dtype) for name, dtype in wanted.types)
    wanted = replace(wanted, types=wide)
    lack = f"{signature.name}: the bundle has no kernel for {wanted}."
    flags = _flags(signature, wanted)
    if entry.origin and flags <= {flag for variant in held for flag in _flags(signature, variant)}:
        # The build tried this variant, and left it out.
        forward = replace(wanted, gradients=(), wide_upstream=False)
        if any(variant.serves(forward, signature) for variant in held):
            return f"{lack} Its declaration does not provide that gradient."
        return f"{lack} Its declaration refuses these inputs and options together."
    command = _command(manifest, folder, {*flags})
    types = dict.fromkeys(variant.dtype for variant in held)
    if any(set(wanted.types) <= set(variant.types) for variant in held):
        return f"{lack} To include it, run `{command}`."
    return (
        f"{lack} Convert the arrays to {'one' if wanted.dtype in types else 'a'} type that it has "
        f"({', '.join(types)}), or to include "
        f"this one, run `{command}`."
    )


def without_conversion(message: str) -> str:
    """Reword `for_missing`'s message, for a call whose arrays do not set the kernel's type."""
    found, _, advice = message.partition(" Convert the arrays")
    return found + (f" To include it, run {advice[advice.index('`') :]}" if "`" in advice else "")


def build_command(manifest: Manifest, folder: Path, dtype: str) -> str:
    """Return the command that builds a bundle again, with one more type."""
    return _command(manifest, folder, {("--dtype", dtype)})


def for_derivatives(manifest: Manifest, folder: Path, name: str, is_held: bool) -> str:
    """Return the message for a tangent or a mapped call that a bundle lacks."""
    if is_held:
        return (
            f"{name}: the bundle has no kernel for this derivative or mapped call, with these "
            "types. Call the operator that it was built from."
        )
    command = _command(manifest, folder, {("--derivatives",)})
    return (
        f"{name}: the bundle has only values and gradients. For forward mode, second derivatives "
        f"and vmap, run `{command}`."
    )


def _command(manifest: Manifest, folder: Path, more: set[tuple[str, ...]]) -> str:
    flags = more.union(
        *(
            _flags(e.signature, variant)
            for e in manifest.operators
            for variant in e.kernels.values()
        )
    )
    held, portable = {module.target for module in manifest.modules}, set(portable_levels())
    if held != portable:
        targets = held - portable | {"cpu"} if held >= portable else held
        flags |= {("--target", target) for target in targets}
    flags |= {("--derivatives",) for entry in manifest.operators if entry.derived}
    names = [entry.origin or entry.signature.name for entry in manifest.operators]
    words = [word for flag in sorted(flags) for word in flag]
    return shlex.join(["tvmops", "build", *names, "-o", str(folder), *words])


def _flags(signature: Signature, variant: Variant) -> set[tuple[str, str]]:
    """Return the flags with which a build includes a variant."""
    tables = {spec.name for spec in signature.inputs if spec.neutral}
    floats = {n: dtype for n, dtype in variant.types[1:] if dtype in FLOATS and n not in tables}
    # With no flag, the compute type is that of no other input, of the parameters, or of all.
    wide = {spec.name for spec in signature.inputs if signature.is_parameter(spec)}
    mixed = all(
        t == (variant.compute_type if n in wide else variant.dtype) for n, t in floats.items()
    )
    usual = variant.dtype if variant.dtype in floats.values() else variant.compute_type
    flags = {("--dtype", variant.dtype)}
    flags |= {("--with", f"{n}:{t}") for n, t in floats.items() if t != usual and not mixed}
    flags |= {("--with", f"{n}:{t}") for n, t in variant.types if t in INTEGERS and t != INDEX}
    options = {option.name: option for option in signature.options}
    for name, value in variant.choices:
        if options[name].static and repr(value) != repr(options[name].default):
            flags.add(("--set", f"{name}={value!r}"))
        elif isinstance(value, str) and value not in (
            options[name].default,
            *options[name].choices,
        ):
            plain = value.isidentifier() and value != "None"
            flags.add(("--set", f"{name}={value if plain else repr(value)}"))
    return flags
