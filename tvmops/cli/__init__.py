"""The `tvmops` command. Each subcommand parses, calls the library and prints."""

import signal
import sys
import warnings

import typer

from tvmops.cli import bench, build, cache, check, export, info, listing, serve, show, tracker, tune
from tvmops.errors import Error, InvalidArgumentError

app = typer.Typer(
    help="Build, check, time and tune tvmops' kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("list", short_help="List the operators.")(listing.list_operators)
app.command(short_help="Compile operators into a bundle.")(build.build)
app.command(short_help="Compile operators into one library for C and TVM.")(export.export)
app.command(short_help="Check values and gradients.")(check.check)
app.command(short_help="Time tvmops beside its peers.")(bench.bench)
app.command(short_help="Search for faster schedules.")(tune.tune)
app.command(short_help="Match tuning jobs with servers.")(tracker.tracker)
app.command(short_help="Measure for tuning jobs on this host.")(serve.serve)
app.command(short_help="Print a kernel.")(show.show)
app.command(short_help="Describe this installation and machine.")(info.info)
app.add_typer(cache.app, name="cache")


def main() -> None:
    """Run the command. The exit status is 1 when a check or job fails, and 2 for wrong usage."""
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    # Ending by an exception removes temporary folders and helpers, as after Ctrl-C.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="tvmops")
    except (Error, MemoryError) as error:
        print(str(error) or "tvmops: there is not enough memory.", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidArgumentError) else 1)
    finally:
        signal.signal(signal.SIGTERM, before)
