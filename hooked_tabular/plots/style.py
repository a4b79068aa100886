"""What all figures share."""

import io
from collections.abc import Iterable
from math import ceil

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
GREY, LIGHT_GREY = "#6b7680", "#c9d0d6"
LONGEST_LABEL = 60
MOST_JOINED = 3
"""The most columns that a published model puts in one token."""


class Picture(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def grid(
    n_panels: int,
    panel: tuple[float, float] = (3.3, 3.1),
    margin: float = 2,
    share_x: bool = False,
    share_y: bool = False,
) -> tuple[Figure, list[Axes]]:
    """Up to three panels to a row. Sizes are in inches, and the margin is for a legend."""
    n_columns = 2 if n_panels == 4 else min(n_panels, 3)
    n_rows = ceil(n_panels / n_columns)
    size = (panel[0] * n_columns + margin, panel[1] * n_rows)
    figure = Picture(figsize=size, layout="constrained")
    axes = figure.subplots(n_rows, n_columns, sharex=share_x, sharey=share_y, squeeze=False).ravel()
    for i, unused in enumerate(axes[n_panels:], start=n_panels):
        axes[i - n_columns].tick_params(labelbottom=True)
        unused.remove()
    return figure, list(axes[:n_panels])


def shortened(label: object) -> str:
    """Without its middle if it is long, as names often differ only at their ends.

    A token's columns are shortened one by one, or the middle one would be cut out.
    """
    text, half = " ".join(str(label).split()), LONGEST_LABEL // 2
    if 1 < len(columns := text.split(" + ")) <= MOST_JOINED:
        return " + ".join(map(shortened, columns))
    return text if len(text) <= LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def legend(figure: Figure, handles: Iterable[Artist], labels: list[str], place: str) -> int:
    """Outside the axes: at "right upper", or "upper" or "lower center". Returns its lines.

    Labels are never mathematics.
    """
    labels = list(map(shortened, labels))
    n_columns = ceil(len(labels) / 13)
    if place != "right upper":
        inches = 0.6 + 0.07 * max(map(len, labels), default=0)
        n_columns = max(1, min(len(labels), int(figure.get_figwidth() / inches)))
    box = figure.legend(
        list(handles),
        labels,
        loc=f"outside {place}",  # type: ignore[call-overload]
        frameon=False,
        ncols=n_columns,
        fontsize=9,
    )
    for text in box.get_texts():
        text.set_parse_math(False)
    return ceil(len(labels) / max(n_columns, 1))


def finish(ax: Axes, title: str) -> None:
    """A title that is never read as mathematics, and a line at zero if zero is in view."""
    limits = ax.get_ylim()
    if limits[0] < 0 < limits[1]:
        ax.axhline(0, color=LIGHT_GREY, linewidth=0.8, zorder=0.5)
    ax.set_title(title, fontsize=10, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
