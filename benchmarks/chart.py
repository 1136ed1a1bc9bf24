"""The chart of the performance page: a panel of bars for each workload."""

from pathlib import Path

import matplotlib
from contenders import OURS, TUNED
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

BLUE, GREY, ORANGE = "#1f6fb2", "#9aa0a6", "#e0a030"


def draw(rates: dict[str, dict[str, float]], path: Path) -> None:
    bars = [len(each) for each in rates.values()]
    figure = Figure((8, 0.2 * sum(bars) + 0.45 * len(bars)), layout="constrained")
    panels = figure.subplots(len(bars), squeeze=False, height_ratios=bars)[:, 0]
    for panel, (workload, each) in zip(panels, rates.items(), strict=True):
        names = sorted(each, key=each.get)
        labels = [name.replace("`", "") for name in names]
        drawn = panel.barh(labels, [each[name] for name in names], color=list(map(_colour, names)))
        panel.bar_label(drawn, fmt=EngFormatter(places=1, sep=" "), padding=3, fontsize=8)
        panel.set_title(f"{workload}, rows per second", loc="left", fontsize=10, weight="bold")
        panel.margins(x=0.12, y=0.02)
        panel.tick_params(left=False, labelsize=8)
        panel.xaxis.set_visible(False)
        panel.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "raydata_feed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _colour(name: str) -> str:
    return BLUE if name in OURS else ORANGE if name.startswith(TUNED) else GREY
