"""Draws bench's rows: a panel for each case and direction."""

import math
from collections.abc import Sequence
from pathlib import Path

from opforge.errors import Error
from opforge.quality.bench import COPY, Row

_OURS, _PEER, _FLOOR = "#1f6feb", "#8b949e", "#d0d7de"


def check_plot(path: Path) -> None:
    """Refuse now what would otherwise fail after minutes of timing."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise Error("--plot needs matplotlib", fix="pip install matplotlib") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise Error(f"cannot draw {path}", needs="a name that ends in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise Error(f"cannot draw {path}: there is no folder {path.parent}")


def draw(groups: Sequence[Sequence[Row]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    columns = 2 if len(groups) > 1 else 1
    lines = math.ceil(len(groups) / columns)
    figure = Figure(figsize=(5.5 * columns, 0.4 + 1.9 * lines), layout="constrained")
    figure.suptitle(f"{title}: median time in µs, less is better", parse_math=False)
    for number, rows in enumerate(groups, start=1):
        axes = figure.add_subplot(lines, columns, number)
        colours = [
            _OURS if row.ours else _FLOOR if row.candidate == COPY else _PEER for row in rows
        ]
        bars = axes.barh(
            [row.candidate for row in rows], [row.median_us for row in rows], color=colours
        )
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
        heading = f"{rows[0].op} {rows[0].direction}, {rows[0].case}"
        axes.set_title(heading, fontsize=9, loc="left", parse_math=False)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
