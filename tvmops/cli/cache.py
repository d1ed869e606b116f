"""`tvmops cache`: empties the cache of kernels."""

import typer

from tvmops.artifacts import cache_folder
from tvmops.cli import selection
from tvmops.cli.output import print_json

app = typer.Typer(
    help="Manage the kernels that were compiled on first use.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command()
def clear(as_json: selection.AsJson = False) -> None:
    """Delete the cached kernels, and no other file. Each is compiled again when it is needed."""
    folder, modules = cache_folder.location(), cache_folder.modules()
    cache_folder.clear()
    count, size = len(modules), sum(modules.values())
    if as_json:
        print_json({"folder": str(folder), "modules": count, "bytes": size})
    else:
        print(f"Cleared {folder}: {count} module{'' if count == 1 else 's'}, {size / 1e6:.1f} MB.")
