"""The report's plots, as data URLs. Users' words are never TeX, whatever dollar signs they hold."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from ..training.record import HistoryEntry

if TYPE_CHECKING:
    from ..relations.analysis import PredicateRecall

RUN_COLOURS = ("#e8590c", "#7048e8", "#0c8599", "#d6336c", "#a67c00", "#495057")
_BARS = "#1c7ed6"
_PANELS_ACROSS = 4


def _png(figure: Figure) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # tables have them
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def plot_histories(histories: Mapping[str, Sequence[HistoryEntry]]) -> str:
    """A panel for each thing that was logged, with a curve for each run."""
    panels: dict[str, dict[int, list[tuple[float, float]]]] = {}
    for run, history in enumerate(histories.values()):
        for entry in history:
            for name in (name for name in entry if name not in ("phase", "step", "data_wait")):
                point = float(entry["step"]), float(entry[name])
                panels.setdefault(f"{entry['phase']}: {name}", {}).setdefault(run, []).append(point)
    rows = max(-(-len(panels) // _PANELS_ACROSS), 1)
    figure = Figure(figsize=(12, 2.5 * rows), layout="constrained")
    for number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, _PANELS_ACROSS, number, xlabel="step")
        for run, points in curves.items():
            axes.plot(*zip(*points), color=RUN_COLOURS[run % len(RUN_COLOURS)], marker="." if len(points) < 20 else "")
        axes.set_title(title, fontsize=10, parse_math=False)
    return _png(figure)


def plot_bias(predicates: Sequence["PredicateRecall"]) -> str:
    """Shuffle-Then-Assemble's Fig. 8, for the 60 predicates with the most evaluated rows."""
    ordered = sorted(predicates[:60], key=lambda row: row["bias"])
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    axes = figure.add_subplot(ylabel="R@100", ylim=(0, 100), xlabel="predicates, from the least to the most biased")
    axes.bar(range(len(ordered)), [100 * row["hits"] / row["total"] for row in ordered], color=_BARS)
    names = [row["predicate"][:24] for row in ordered]
    axes.set_xticks(range(len(ordered)), names, rotation=60, ha="right", fontsize=8, parse_math=False)
    return _png(figure)
