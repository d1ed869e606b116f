"""`tvmops list`: the operators, with their signatures and gradients."""

from typing import Any

from tvmops.cli import selection
from tvmops.cli.output import print_json
from tvmops.runtime.bundle import BundledOperator
from tvmops.runtime.operator import Operator


def list_operators(
    names: selection.Names = None,
    bundle: selection.BundleFolder = None,
    as_json: selection.AsJson = False,
) -> None:
    """List the built-in operators, those named, or a bundle's with its targets and types."""
    found = [
        {
            "name": operator.__name__,
            "signature": str(operator.__signature__),
            "summary": operator._signature.doc.partition("\n")[0],
            "gradients": _gradients(operator),
            **_contents(operator),
        }
        for operator, _ in selection.operators(names, bundle)
    ]
    if as_json:
        print_json(found)
        return
    for entry in found:
        print(f"{entry['name']}{entry['signature']}")
        gradients = f"Gradients: {', '.join(entry['gradients']) or 'none'}."
        print("    " + f"{entry['summary']} {gradients}".lstrip())
        if entry.get("origin"):
            print(f"    Built from {entry['origin']}.")
        if bundle:
            print(f"    Targets: {', '.join(entry['targets'])}. Built by {entry['built_by']}.")
            print("\n".join(f"    Types: {types}." for types in entry["types"]))


def _gradients(operator: Operator[...]) -> list[str]:
    names = [spec.name for spec in operator._signature.inputs if spec.differentiable]
    if isinstance(operator, BundledOperator):
        return [n for n in names if any(n in v.gradients for v in operator._variants.values())]
    return names


def _contents(operator: Operator[...]) -> dict[str, Any]:
    if not isinstance(operator, BundledOperator):
        return {}
    optional = {spec.name for spec in operator._signature.inputs if spec.optional}
    types = (
        ", ".join(f"{dtype} {name}" for name, dtype in variant.types if name not in optional)
        for variant in operator._variants.values()
    )
    manifest = operator._bundle._manifest
    targets = [module.target for module in manifest.modules]
    return {
        "built_by": manifest.built_by,
        "origin": operator._origin,
        "targets": targets,
        "types": list(dict.fromkeys(types)),
    }
