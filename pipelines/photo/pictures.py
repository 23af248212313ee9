"""The pictures of `ground` and `relate`."""

import json
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from PIL import Image

from roicache.cache_schema.masks import decode_mask
from roicache.runtime.files import replacing

from .records import Grounding, Triplet, phrase

CHOSEN, OTHER = "#e8590c", "#1c7ed6"
_MAX_SIDE = 1600
_MAX_PANELS = 12
_TINT = np.array([116, 44, 6], np.uint8)


def _show_photo(axes: Axes, pixels: np.ndarray) -> None:
    smaller = Image.fromarray(pixels).reduce(-(-max(pixels.shape) // _MAX_SIDE))
    axes.imshow(smaller, extent=(0, pixels.shape[1], pixels.shape[0], 0))
    axes.set_axis_off()


def _outline(axes: Axes, box: Sequence[float], colour: str, width: float = 2.5) -> None:
    corner, sides = (box[0], box[1]), (box[2] - box[0], box[3] - box[1])
    halo = [withStroke(linewidth=width + 2.5, foreground="white")] * (colour != "white")  # shows on any colour
    axes.add_patch(Rectangle(corner, *sides, fill=False, ec=colour, lw=width, clip_on=False, path_effects=halo))


def _save(figure: Figure, path: Path) -> None:
    # The font has no glyphs for some scripts, which is no reason to warn.
    with replacing(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=100)


def draw_line(pixels: np.ndarray, line: Mapping[str, object], path: Path) -> None:
    """An answer of either command, as it is printed."""
    if "triplets" in line:
        draw_relations(pixels, cast(list[Triplet], line["triplets"]), path)
    else:
        draw_grounding(pixels, cast(Grounding, {**line, "mask": line["mask"] and json.dumps(line["mask"])}), path)


def draw_grounding(pixels: np.ndarray, answer: Grounding, path: Path) -> None:
    """The candidates in white and the answer in orange; for MAttNet, also what its modules attended to."""
    box, is_explained = answer["box"], "cell_attention" in answer
    if is_explained:
        figure = Figure(figsize=(12, 5.5), layout="constrained")
        panels = figure.subplot_mosaic("PWW;PCA", width_ratios=(2.2, 1, 1))
        _draw_reasons(panels["W"], panels["C"], panels["A"], pixels, answer)
    else:
        shape = float(np.clip(pixels.shape[0] / pixels.shape[1], 0.3, 1.5))
        figure = Figure(figsize=(7, 7 * shape + 0.4), layout="constrained")
        panels = figure.subplot_mosaic("P")
    # Users' words are never TeX, whatever dollar signs they hold.
    title = textwrap.shorten(answer["sentence"], 120 if is_explained else 70) + ("" if box else " (no match)")
    figure.suptitle(title, parse_math=False)
    if answer["mask"]:
        inside = decode_mask(answer["mask"], np.array(pixels.shape[1::-1]))
        pixels = np.where(inside[..., None], pixels // 2 + _TINT, pixels)
    _show_photo(panels["P"], pixels)
    for candidate in answer["candidates"]:
        _outline(panels["P"], candidate["box"], "white", 0.8)
    if box:
        _outline(panels["P"], box, CHOSEN)
    _save(figure, path)


def _draw_reasons(words: Axes, cells: Axes, bars: Axes, pixels: np.ndarray, answer: Grounding) -> None:
    weights, attributes = answer["module_weights"], answer["attributes"]
    words.imshow(list(answer["word_attention"].values()), cmap="Oranges", vmin=0, vmax=1, aspect="auto")
    words.set_xticks(range(len(answer["words"])), answer["words"], rotation=30, ha="right", parse_math=False)
    words.set_yticks(range(len(weights)), [f"{name} {weight:.2f}" for name, weight in weights.items()])
    words.set_title("Module weights and word attention")

    _show_photo(cells, pixels)
    x1, y1, x2, y2 = answer["box"] or (0, 0, *pixels.shape[1::-1])
    attention = np.array(answer["cell_attention"])
    cells.imshow(attention, cmap="inferno", vmin=0, alpha=0.5, extent=(x1, x2, y2, y1), interpolation="bilinear")
    cells.set(xlim=(x1, x2), ylim=(y2, y1), title="In-box attention")

    bars.barh(range(len(attributes)), list(attributes.values()), color=OTHER)
    bars.set_yticks(range(len(attributes)), list(attributes), parse_math=False)
    bars.set(xlim=(0, 1), title="Predicted attributes")
    bars.invert_yaxis()


def draw_relations(pixels: np.ndarray, triplets: Sequence[Triplet], path: Path) -> None:
    """One panel for each of the best triplets: the subject in orange, the object in blue."""
    triplets = triplets[:_MAX_PANELS]
    columns = min(len(triplets), 4)
    rows = -(-len(triplets) // columns)
    figure = Figure(figsize=(3.6 * columns, 3.2 * rows), layout="constrained")
    for number, triplet in enumerate(triplets, 1):
        axes = figure.add_subplot(rows, columns, number)
        _show_photo(axes, pixels)
        _outline(axes, triplet["subject"]["box"], CHOSEN)
        _outline(axes, triplet["object"]["box"], OTHER)
        title = f"{textwrap.shorten(phrase(triplet), 40)} ({triplet['score']:.2f})"
        axes.set_title(title, fontsize=10, parse_math=False)
    _save(figure, path)
