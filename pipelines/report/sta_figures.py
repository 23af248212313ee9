"""Shuffle-Then-Assemble's Figs. 5 and 3b, on evaluation images."""

from collections.abc import Sequence

import numpy as np

from roicache.cache_schema.annotations import TRAIN, AnnotationSet
from roicache.cache_schema.reader import Cache

from ..relations.analysis import activation_maps, has_maps, nearest_transfers
from ..relations.relater import Relater
from ..training.run import Run
from .album import Album, Picture, heat

_SHOWN_PAIRS = 6


def _spread(rows: np.ndarray) -> np.ndarray:
    return rows[:: max(len(rows) // _SHOWN_PAIRS, 1)][:_SHOWN_PAIRS]


def feature_pictures(album: Album, cache: Cache, run: Run, dataset: AnnotationSet) -> dict[str, list[Picture]]:
    relater, objects, images, rows = Relater.load(run, "cpu"), dataset.objects, dataset.images, dataset.relationships
    usable = (images.split != TRAIN) & (images.key != "")
    ends = np.column_stack([rows.subject, rows.object])[usable[objects.image[rows.subject]]]

    def show(shown: Sequence[int], styles: Sequence[str], caption: str) -> Picture:
        marked = zip(styles, objects.box[list(shown)])
        return album.picture(dataset.name, images.id[objects.image[shown[0]]], marked, caption)

    maps, transfers = [], []
    for pair in _spread(ends) if has_maps(relater, cache) else ():
        activations, scale = activation_maps(relater, cache, images.key[objects.image[pair[0]]])
        for name, values in activations.items():
            maps.append(show(pair, ("run-0", "other"), f"{name} map"))
            maps[-1].overlays.append((heat(values), [0, 0, *(values.shape[::-1] / scale[:2]).tolist()]))
    if relater.model.assembler and len(ends):
        for subject, target in _spread(nearest_transfers(relater, cache, dataset, ends)):
            names = [dataset.categories[objects.category[row]] for row in (subject, target)]
            transfers += [show([subject], ("run-0",), f"{names[0]} →"), show([target], ("other",), f"→ {names[1]}")]
    return {
        "Base and OA feature maps (mean absolute value over channels)": maps,
        "Transfers: a subject, and the object on another image that is nearest to F(subject)": transfers,
    }
