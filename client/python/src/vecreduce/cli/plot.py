"""Dendrograms and heat maps."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vecreduce._arrays import Array
from vecreduce.cli.console import UsageError, require
from vecreduce.cli.write import check_folder

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS = 80
_INCHES_PER_LABEL = 0.2


def check_plot(path: str) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot {path}: end the name in .png, .svg or .pdf")
    check_folder(path)
    require("--plot", "matplotlib", "scipy")


@contextlib.contextmanager
def _axes(path: str, width: float, height: float, title: str) -> Iterator["Axes"]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):  # labels stay text
        figure = Figure((width, height))
        axes = figure.add_subplot(title=title)
        yield axes
        figure.savefig(path, dpi=130, bbox_inches="tight")


def _shortened(labels: Sequence[str]) -> list[str]:
    lines = (" ".join(label.split()) for label in labels)
    return [line if len(line) <= 40 else line[:37] + "..." for line in lines]


def dendrogram(path: str, merges: Array, labels: Sequence[str], clusters: int, title: str) -> None:
    """Gives each of `clusters` a colour. A large tree shows only its top."""
    from scipy.cluster import hierarchy

    if len(merges) == 0:
        raise UsageError("--plot needs at least two rows")
    shown = min(len(labels), _MOST_LABELS)
    if shown < len(labels):
        title += f"\nthe top {shown} branches; (n) is a branch of n rows"
    heights = merges[:, 2]
    cut = (heights[-clusters] + heights[1 - clusters]) / 2 if 1 < clusters < len(labels) else 0
    with _axes(path, 8, 1.2 + shown * _INCHES_PER_LABEL, title) as axes:
        hierarchy.dendrogram(
            merges,
            p=shown,
            truncate_mode="lastp",
            labels=_shortened(labels),
            orientation="right",
            color_threshold=cut,
            above_threshold_color="0.35",
            leaf_font_size=9,
            ax=axes,
        )
        if cut:
            axes.axvline(cut, color="0.6", linestyle="--", linewidth=0.8)
        axes.set_xlabel("distance")
        axes.spines[["top", "right", "left"]].set_visible(False)


def heat_map(
    path: str, scores: Array, rows: Sequence[str], columns: Sequence[str], metric: str
) -> None:
    """Bright is close, for distances too."""
    if scores.size == 0:
        raise UsageError("--plot has no scores to draw")

    def inches(labels: Sequence[str]) -> float:
        return max(4, len(labels) * _INCHES_PER_LABEL) if len(labels) <= _MOST_LABELS else 8

    name = metric.replace("_", " ")
    with _axes(path, inches(columns) + 1.5, inches(rows), f"Scores by {name}") as axes:
        colours = "viridis_r" if "euclidean" in metric else "viridis"
        axes.figure.colorbar(axes.imshow(scores, cmap=colours, aspect="auto"), label=name)
        if len(rows) <= _MOST_LABELS:
            axes.set_yticks(np.arange(len(rows)), _shortened(rows))
        if len(columns) <= _MOST_LABELS:
            axes.set_xticks(np.arange(len(columns)), _shortened(columns), rotation=90)
        axes.set(xlabel="corpus", ylabel="queries")
