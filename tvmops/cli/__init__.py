"""The `tvmops` command. Each subcommand parses, calls the library and prints."""

import sys
import warnings

import typer

from tvmops.cli import bench, build, cache, check, info, listing, serve, show, tracker, tune
from tvmops.errors import Error, InvalidArgumentError

app = typer.Typer(
    help="Build, check, time and tune tvmops' kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("list")(listing.list_operators)
app.command()(build.build)
app.command()(check.check)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(tracker.tracker)
app.command()(serve.serve)
app.command()(show.show)
app.command()(info.info)
app.add_typer(cache.app, name="cache")


def main() -> None:
    """Run the command. The exit status is 1 when a check or job fails, and 2 for wrong usage."""
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    try:
        app(prog_name="tvmops")
    except (Error, MemoryError) as error:
        print(str(error) or "tvmops: there is not enough memory.", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidArgumentError) else 1)
