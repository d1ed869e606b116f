"""Draws the results: a panel for each workload, with a bar for each contender."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvmops.bench.contenders import COPY, OURS
from tvmops.bench.result import Result, duration
from tvmops.bench.workloads import describe
from tvmops.errors import InvalidArgumentError, UnavailableError

FORMATS = (".png", ".svg", ".pdf")
FEWEST_COLUMNS = 3
PANEL_INCHES = (4.6, 2.6)
TITLE_WIDTH = 42  # The characters that fit over a panel's bars.
_OURS, _FASTEST, _PEER, _COPY = "#0072b2", "#e69f00", "#a0a0a0", "#d9d9d9"


def check_plot(path: Path) -> None:
    """Raise now for what would stop `draw` after minutes of timing."""
    _figure_type()
    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise InvalidArgumentError(
            f"--plot: the value is {str(path)!r}, but must name a file that ends in one of "
            f"{', '.join(FORMATS)}."
        )
    if not path.parent.is_dir():
        raise InvalidArgumentError(f"--plot: the folder {path.parent} does not exist.")


def draw(results: Sequence[Result], subtitle: str, path: Path) -> None:
    """Write the chart. It is about as wide as it is tall, however many panels it has."""
    columns = min(len(results), max(FEWEST_COLUMNS, round(math.sqrt(len(results) / 2))))
    rows = -(-len(results) // columns)
    size = (max(columns, 1.6) * PANEL_INCHES[0], rows * PANEL_INCHES[1] + 0.6)
    figure = _figure_type()(figsize=size, layout="constrained")
    figure.suptitle(f"Median time of a call (shorter is better)\n{subtitle}")
    bars = max(len(result.seconds) for result in results)
    for index, result in enumerate(results, 1):
        _panel(figure.add_subplot(rows, columns, index), result, bars)
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise UnavailableError(f"--plot: {path} cannot be written ({error.strerror}).") from None


def _panel(axes: Any, result: Result, most_bars: int) -> None:
    names, times = list(result.seconds), list(result.seconds.values())
    colours = {OURS.name: _OURS, result.fastest_peer: _FASTEST, COPY.name: _COPY}
    bars = axes.barh(names, times, color=[colours.get(name, _PEER) for name in names])
    labels = [
        duration(seconds) + (" (disagrees)" if name in result.disagreeing else "")
        for name, seconds in result.seconds.items()
    ]
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set(xlim=(0, 1.25 * max(times)), xticks=[], ylim=(most_bars - 0.5, -0.5))
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    verdict = (
        f"\n{result.speedup:.2f}x the speed of {result.fastest_peer}" if result.speedup else ""
    )
    title = f"{result.operator}\n{textwrap.fill(describe(result.workload), TITLE_WIDTH)}{verdict}"
    axes.set_title(title, fontsize=10, loc="left")


def _figure_type() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UnavailableError(
            "--plot: matplotlib is needed, but is not installed. Run `pip install matplotlib`."
        ) from None
    return Figure
