"""The colors and legend style that all of a result's panels share."""

from typing import Any

lazy from matplotlib.axes import Axes

DATA_COLOR, MODEL_COLOR, HOLDOUT_COLOR, SECONDARY_COLOR = "0.25", "C0", "C1", "0.6"
# Names come from users: a $ in one must not start a formula.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_LEGEND_WIDTH = 90  # In characters. Each entry's marker takes about six.


def add_legend(axes: Axes, entries: dict[str, Any]) -> None:
    """Add a legend of `entries` in a row above `axes`, where it covers no data."""
    if not entries:
        return
    legend = axes.legend(
        list(entries.values()),
        list(entries),
        loc="lower right",
        bbox_to_anchor=(1, 1),
        borderaxespad=0,
        ncols=max(1, min(6, _LEGEND_WIDTH // (6 + max(map(len, entries))))),
        columnspacing=1,
        fontsize="small",
        frameon=False,
    )
    for text in legend.get_texts():
        text.set(**LITERAL_TEXT)
