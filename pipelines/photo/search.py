"""Ranking all regions of all photos, by a sentence or by an example."""

import re
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roicache.cache_schema.boxes import iou
from roicache.cache_schema.pixels import load_pixels
from roicache.runtime.device import announce, choose_device, computing_on, mixed_precision

from ..text.remembered import SentenceVectors
from .collection import aligned_cache
from .extractor import PhotoExtractor
from .records import Box, Hit, PathLike, origin_of, require_words, rounded
from .search_index import SearchIndex

# A blurred speck is near to every sentence. So a region counts by how much better it fits the query than these.
_EVERYDAY_THINGS = """
    man woman child crowd face hand leg hair shirt trousers coat shoe hat bag dog cat bird horse cow fish insect tree
    flower grass leaf rock mountain sky cloud water beach snow field road pavement building house wall window door
    roof fence pole bridge sign car bus train boat plane bicycle wheel room floor table chair sofa bed shelf lamp
    curtain screen phone machine tool box book paper picture toy ball plate glass bottle pot meal bread fruit
    vegetable meat cake drink pattern shadow light blur
""".split()
_TEMPERATURE = 0.015
# The detector's class adds up to this much, fading as its name's cosine with the query falls.
_CLASS_WEIGHT, _CLASS_FADE = 0.12, 0.1
_SAME_OBJECT_IOU = 0.7
_SHORTLIST = 4  # times the hits that are wanted, as duplicates will go


class RegionSearch:
    """Over a cache, or over the photos of the folder `data`, which are first brought into one."""

    def __init__(
        self,
        data: PathLike | None = None,
        cache: PathLike | None = None,
        *,
        backbone: str | None = None,
        detections: str | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
    ) -> None:
        self.device, self._precision = choose_device(device), precision
        self.cache, self.tap = aligned_cache(data, cache, backbone, detections, self.device, precision)
        self._sentences = SentenceVectors(self.cache.recipes[self.tap], self.device, precision)
        announce("Searching", self.device, mixed_precision(self.device, precision))
        self.index = SearchIndex.open(self.cache, self.tap, self._embed, self._baseline)

    def find(self, sentence: str, top: int = 50) -> list[Hit]:
        """The regions that fit the sentence best. A score above 0 beats every everyday thing."""
        require_words(sentence)
        (query,), index = self._embed([sentence]), self.index
        likeness = _CLASS_WEIGHT * np.exp((index.name_vectors @ query.numpy() - 1) / _CLASS_FADE)
        return self._best(query, likeness[index.labels] * index.confidences - index.baselines, top)

    def like(self, image: PathLike, box: Box | None = None, top: int = 50) -> list[Hit]:
        """The regions that look most like a box of a photo, or like all of it. A score is a cosine."""
        pixels = load_pixels(Path(image))
        photo = self._extractor.photo(str(image), pixels, [(0, 0, *pixels.shape[1::-1]) if box is None else box])
        query = _unit(photo.features.read(self.tap, [0]))[0]
        return self._best(query, np.zeros(len(self.index.regions), np.float32), top)

    def _best(self, query: Tensor, offsets: np.ndarray, top: int) -> list[Hit]:
        """One pass over the index in float16 makes a shortlist, which is scored again from the cache itself."""
        index, count = self.index, _SHORTLIST * top
        rough = index.compute_similarities(query).add_(torch.from_numpy(offsets))
        while True:
            rows = rough.topk(min(count, len(rough)), sorted=False).indices.sort().values.numpy()
            scores = (_unit(self.cache.read(self.tap, index.regions["number"][rows])) @ query).numpy() + offsets[rows]
            order = np.argsort(-scores, kind="stable")
            kept = order[_first_of_each_object(index.regions[rows[order]])][:top]
            if len(kept) == top or count >= len(rough):
                return [self._hit(row, score) for row, score in zip(rows[kept].tolist(), scores[kept].tolist())]
            count *= _SHORTLIST

    def _hit(self, row: int, score: float) -> Hit:
        region, (path, key) = self.index.regions[row], self.index.photo(row)
        name = list(self.cache.sets)[region["set"]]
        category = str(self.index.names[self.index.labels[row]]) or None
        found = Hit(
            image=path,
            box=rounded(region["box"]),
            category=category,
            score=round(score, 4),
            image_key=key,
            region_id=int(region["id"]),
        )
        return found | origin_of(name, self.cache.sets[name].notes)

    def _embed(self, texts: list[str]) -> Tensor:
        """[N, C] on the host: the pass over the index is bound by memory, and an upload would cost more."""
        captions = [f"a photo of {'' if re.match(r'(?i)(an?|the) ', text) else 'a '}{text}" for text in texts]
        with computing_on(self.device):
            return torch.from_numpy(self._sentences(captions))

    def _baseline(self, regions: Tensor) -> Tensor:
        return _TEMPERATURE * torch.logsumexp(regions @ self._everyday.T / _TEMPERATURE, dim=1)

    @cached_property
    def _everyday(self) -> Tensor:
        return self._embed(_EVERYDAY_THINGS)

    @cached_property
    def _extractor(self) -> PhotoExtractor:
        return PhotoExtractor({self.tap: self.cache.recipes[self.tap]}, self.device, self._precision)


def _unit(values: np.ndarray) -> Tensor:
    return functional.normalize(torch.from_numpy(values).flatten(1).float(), dim=1)


def _first_of_each_object(regions: np.ndarray) -> np.ndarray:
    """Rows that no earlier box of the same photo nearly covers: detectors often find a thing twice."""
    kept: list[int] = []
    boxes_of: dict[int, list[np.ndarray]] = {}
    for row, (photo, box) in enumerate(zip(regions["photo"].tolist(), regions["box"])):
        others = boxes_of.setdefault(photo, [])
        if not others or iou(box, np.array(others)).max() <= _SAME_OBJECT_IOU:
            others.append(box)
            kept.append(row)
    return np.array(kept, np.int64)
