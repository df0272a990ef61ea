"""A report's figures as files, for papers."""

from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from kqn_dist.analysis.figures import shortened, text_style
from kqn_dist.analysis.layout import FONT_PIXELS, Layout, colour

_NAMED_ROWS = 150  # with more skills, rows are named by cluster
_MAP_PIXELS, _PIXELS_PER_INCH = (900, 600), 96
_LEGEND_CLUSTERS = 32


def report_figures(layout: Layout, distance: str) -> dict[str, Figure]:
    """By file name."""
    text = text_style("".join(layout.names), required=False)
    return {
        "map.svg": _map(layout, text),
        "heat_map.svg": _heat_map(layout, distance, text),
        "dendrogram.svg": _dendrogram(layout, text),
    }


def _map(layout: Layout, text: dict[str, Any]) -> Figure:
    (width, height), points = _MAP_PIXELS, 72 / _PIXELS_PER_INCH
    figure = Figure((width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[])
    edges = [colour(cluster) for cluster in layout.clusters]
    fills = np.where(layout.doubtful, "#ffffff", edges).tolist()
    x, y = layout.places.T
    axes.scatter(x, y, s=36 if len(edges) <= _NAMED_ROWS else 12, c=fills, edgecolors=edges)
    for label in layout.labels(width, height):
        axes.annotate(
            label.text,
            (x[label.skill], y[label.skill]),
            (label.dx * points, -label.dy * points),
            textcoords="offset points",
            va="center",
            fontsize=FONT_PIXELS * points,
            **text,
        )
    firsts = np.unique(layout.clusters, return_index=True)[1][:_LEGEND_CLUSTERS]
    marks = [Line2D([], [], ls="", marker="o", mec=edges[row], mfc=fills[row]) for row in firsts]
    title = "Cluster" + " (hollow: does not replicate)" * bool(layout.doubtful.any())
    names = [str(layout.clusters[row]) for row in firsts]
    axes.legend(
        marks, names, title=title, ncols=11, loc="upper center", bbox_to_anchor=(0.5, 0), frameon=False
    )
    return figure


def _rows(layout: Layout) -> tuple[list[float], list[str]]:
    """Where the names go, counted in skills, and the names."""
    if (size := len(layout.names)) <= _NAMED_ROWS:
        return [row + 0.5 for row in range(size)], [shortened(name) for name in layout.names]
    clusters, firsts, sizes = np.unique(layout.clusters, return_index=True, return_counts=True)
    roomy = sizes >= size / _NAMED_ROWS
    return (firsts + sizes / 2)[roomy].tolist(), [f"Cluster {cluster}" for cluster in clusters[roomy]]


def _named_axes(
    layout: Layout, width: float | None, side: Literal["left", "right"], text: dict[str, Any]
) -> tuple[Figure, Axes]:
    height = max(3.0, 0.13 * min(len(layout.names), _NAMED_ROWS))
    figure = Figure((width or height, height))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.yaxis.set_ticks_position(side)
    axes.set_yticks(*_rows(layout), fontsize=8, **text)
    return figure, axes


def _heat_map(layout: Layout, distance: str, text: dict[str, Any]) -> Figure:
    figure, axes = _named_axes(layout, None, "left", text)
    size, (low, high) = len(layout.names), layout.heat_range
    image = axes.imshow(layout.heat, vmin=low, vmax=high, extent=(0, size, size, 0), interpolation="none")
    axes.set_xticks(*_rows(layout), fontsize=8, rotation=90, **text)
    figure.colorbar(image, figure.add_axes((1.03, 0.3, 0.025, 0.4)), label=f"{distance} distance")
    return figure


def _dendrogram(layout: Layout, text: dict[str, Any]) -> Figure:
    figure, axes = _named_axes(layout, 5, "right", text)
    for stroke, branches in layout.branches.items():
        lines = [[(x1, y1), (x, y1), (x, y2), (x2, y2)] for x1, y1, x2, y2, x in branches]
        axes.add_collection(LineCollection(lines, colors=stroke, linewidths=1))
    axes.set(xlim=(-0.01, 1), ylim=(len(layout.names), 0), xticks=[], frame_on=False)
    axes.tick_params(axis="y", right=False)
    return figure
