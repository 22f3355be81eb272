"""The plot for the performance page."""

import matplotlib
from matplotlib.figure import Figure

from .contenders import XNORM_OUT

COLOURS = {"rows": "#2a6fb0", "layouts": "#2f9e6e", "fused": "#d9822b", "widths": "#7d5bb5"}


def draw(outcomes, title, path):
    """Each case's ratio to its peers, beside its multiple of the memory floor."""
    figure = Figure(figsize=(11, 1.3 + 0.27 * len(outcomes)), layout="constrained")
    figure.suptitle(title, fontsize=11)
    panels = {
        "Speed over the closest peer (more is better)": [o.ratio() or 0 for o in outcomes],
        "Time over the memory floor (less is better)": [
            outcome.seconds[XNORM_OUT] / outcome.floor for outcome in outcomes
        ],
    }
    positions = range(len(outcomes))
    colours = [COLOURS[outcome.case.set] for outcome in outcomes]
    both_axes = figure.subplots(1, 2, sharey=True)
    for axes, (label, values) in zip(both_axes, panels.items(), strict=True):
        bars = axes.barh(positions, values, color=colours)
        axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set_xlabel(label, fontsize=9)
        axes.margins(x=0.15, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    both_axes[0].set_yticks(positions, [outcome.case.name for outcome in outcomes], fontsize=8)
    both_axes[0].invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
