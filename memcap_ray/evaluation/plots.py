"""The report's plots, as PNG files."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_MODEL, _MEMORY, _FAINT = "#3563c9", "#e08a1e", "#8a8f98"


def curves_plot(stage: str, curve: Sequence[Mapping[str, float]]) -> bytes:
    figure = Figure((10, 2.7), layout="constrained")
    shown = {"loss": "loss per token"} if stage == "xe" else {"reward": "sample reward"}
    for axes, (key, title) in zip(
        figure.subplots(1, 2), (shown | {"val_CIDEr": "validation CIDEr"}).items(), strict=True
    ):
        points = [(row["epoch"], row[key]) for row in curve if key in row]
        axes.plot(*zip(*points, strict=True), "o-", color=_MODEL, markersize=3)
        axes.set(title=f"{stage.upper()}: {title}", xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _png(figure)


def scale_plot(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """CIDEr against the bank's size. The band is the paired interval of the gain, placed on the no-memory score."""
    figure = Figure((6, 3.4), layout="constrained")
    axes, sizes, base = figure.subplots(), [row["images"] for row in rows], rows[0]["no_memory"]
    axes.plot(sizes, [row["CIDEr"] for row in rows], "o-", color=_MEMORY, label="with memory, and 95% interval")
    axes.fill_between(
        sizes, *([base + row["interval"][end] for row in rows] for end in (0, 1)), color=_MEMORY, alpha=0.15
    )
    axes.plot(sizes, [row["nearest_images"] for row in rows], "s:", color=_FAINT, label="nearest images' consensus")
    axes.axhline(base, color=_MODEL, linestyle="--", linewidth=1, label="no memory")
    axes.set(xscale="log", xlabel="images in the bank", ylabel="CIDEr")
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    axes.legend(frameon=False)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[:].set_color(_FAINT)
        axes.tick_params(color=_FAINT, labelsize=9)
        axes.grid(axis="y", color=_FAINT, alpha=0.2)
        axes.title.set_fontsize(11)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return file.getvalue()
