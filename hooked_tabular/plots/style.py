"""What all figures share."""

from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
GREY, LIGHT_GREY = "#6b7680", "#c9d0d6"


def finish(ax: Axes, title: str) -> None:
    """A title that is never read as mathematics, and a line at zero if zero is in view."""
    limits = ax.get_ylim()
    if limits[0] < 0 < limits[1]:
        ax.axhline(0, color=LIGHT_GREY, linewidth=0.8, zorder=0.5)
    ax.set_title(title, fontsize=10, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
