"""Draws slowdown against the card's size, one panel for each link."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_STYLES = {
    "mtflms": {"color": "#0969da", "marker": "o", "linewidth": 2.5, "zorder": 3},
    "recompute_grads": {"color": "#bc4c00", "marker": "^"},
    "Grappler's swapping": {"color": "#1a7f37", "marker": "x", "markersize": 9, "zorder": 4},
}


def write(points: Mapping[tuple[int, str], Mapping[str, float | None]], stock_mib: float, path: Path) -> None:
    """`points` holds each contender's slowdown, or None where it fails, by card and link."""
    links = list(dict.fromkeys(link for _, link in points))
    cards = sorted({card for card, _ in points})
    drawn = [1.0, *(slowdown for own in points.values() for slowdown in own.values() if slowdown)]
    bottom, top = min(drawn) - 0.1, max(drawn) + 0.1
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(links), sharey=True)
    for panel, link in zip(panels, links, strict=True):
        for name, style in _STYLES.items():
            trained = [(card, slowdown) for card in cards if (slowdown := points[card, link][name])]
            panel.plot([card for card, _ in trained], [slowdown for _, slowdown in trained], label=name, **style)
        panel.axvline(stock_mib, color="#d0d7de", zorder=0)
        panel.text(stock_mib * 0.97, top - 0.01, "stock's peak", ha="right", va="top", color="#57606a", fontsize=8)
        panel.set(title=f"{link} link", xscale="log", xlabel="card, MiB", ylim=(bottom, top))
        panel.set_xticks(cards, map(str, cards))
        panel.minorticks_off()
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("step time over stock's (emulated)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(_STYLES), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "mtflms"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
