"""`tvmops list`."""

from tvmops.cli import selection
from tvmops.cli.output import print_json


def list_operators(
    bundle: selection.BundleFolder = None, as_json: selection.AsJson = False
) -> None:
    """List the built-in operators, or a bundle's."""
    found = [
        {
            "name": operator.__name__,
            "signature": str(operator.__signature__),
            "summary": operator._signature.doc.partition("\n")[0],
            "gradients": [spec.name for spec in operator._signature.inputs if spec.differentiable],
        }
        for operator, _ in selection.operators(None, bundle)
    ]
    if as_json:
        print_json(found)
        return
    for entry in found:
        print(f"{entry['name']}{entry['signature']}")
        print(f"    {entry['summary']} Gradients: {', '.join(entry['gradients'])}.")
