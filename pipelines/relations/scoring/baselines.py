"""Predictors that never look at a pixel. Each maps pairs to [P, K] predicate scores."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from roicache.cache_schema import boxes
from roicache.cache_schema.annotations import TRAIN, AnnotationSet

from ..geometry import pair_features
from .ranking import UNLISTED
from .recall import Triplets, ordered_pairs, spans

Predictor = Callable[[Triplets], np.ndarray]
FREQUENCY = "frequency"
_GEOMETRY_STEPS, _GEOMETRY_BATCH = 400, 256
_IMAGES_PER_COUNT = 500


def baselines(dataset: AnnotationSet, triplets: Triplets) -> dict[str, Predictor]:
    """Fitted on the dataset's training rows; none if it has no such rows."""
    training = triplets.take((dataset.images.split == TRAIN)[triplets.image])
    if not len(training):
        return {}
    counts = _Counts(dataset, training)
    return {
        "majority": lambda pairs: np.broadcast_to(counts.overall, (len(pairs), len(counts.overall))),
        "class-pair counts": counts.shares,
        "geometry only": _geometry_only(dataset, triplets, training),
        FREQUENCY: counts.frequency,
    }


class _Counts:
    """How often each predicate was annotated between two classes. Only what occurs is stored."""

    def __init__(self, dataset: AnnotationSet, training: Triplets) -> None:
        self.dataset, self.images, predicates = dataset, np.unique(training.image), len(dataset.predicates)
        self.overall = np.bincount(training.labels[:, 1], minlength=predicates) / len(training)
        codes = self._codes(training.labels[:, 0], training.labels[:, 2]) * predicates + training.labels[:, 1]
        kinds, self.counts = np.unique(codes, return_counts=True)
        self.predicate = kinds % predicates
        self.known, self.starts, self.lengths = np.unique(kinds // predicates, return_index=True, return_counts=True)
        self.rows = np.add.reduceat(self.counts, self.starts)

    def _codes(self, subject: np.ndarray, target: np.ndarray) -> np.ndarray:
        return (subject.astype(np.int64) + 1) * (len(self.dataset.categories) + 1) + target + 1

    def _find(self, subject: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these pairs of classes are known, and their places among the known."""
        codes = self._codes(subject, target)
        place = self.known.searchsorted(codes).clip(max=len(self.known) - 1)
        found = np.flatnonzero(self.known[place] == codes)
        return found, place[found]

    def _scores(self, pairs: Triplets, totals: np.ndarray, absent: float, unknown: np.ndarray | float) -> np.ndarray:
        pair, place = self._find(pairs.labels[:, 0], pairs.labels[:, 2])
        scores = np.full((len(pairs), len(self.overall)), unknown)
        scores[pair] = absent
        entry = spans(self.starts[place], lengths := self.lengths[place])
        scores[pair.repeat(lengths), self.predicate[entry]] = self.counts[entry] / totals[place].repeat(lengths)
        return scores

    def shares(self, pairs: Triplets) -> np.ndarray:
        """The predicates' shares for the pair's two classes; the overall shares for classes never seen together."""
        return self._scores(pairs, self.rows, 0, self.overall)

    def frequency(self, pairs: Triplets) -> np.ndarray:
        """Neural Motifs' FREQ: every pair of boxes with these classes, and one more, counts as "no relation"."""
        return self._scores(pairs, self.rows + self._box_pairs + 1, UNLISTED, UNLISTED)

    @cached_property
    def _box_pairs(self) -> np.ndarray:
        objects, counts = self.dataset.objects, np.zeros(len(self.known), np.int64)
        for start in range(0, len(self.images), _IMAGES_PER_COUNT):
            rows = np.concatenate([self.dataset.objects_by_image[i] for i in self.images[start:][:_IMAGES_PER_COUNT]])
            classes = objects.category[ordered_pairs(rows, objects.image[rows])]
            counts += np.bincount(self._find(*classes.T)[1], minlength=len(counts))
        return counts


def _geometry_only(dataset: AnnotationSet, triplets: Triplets, training: Triplets) -> Predictor:
    """A small MLP on the two boxes. Where an image's size is not known, its boxes' extent stands in."""
    import torch

    from roicache.models.sta import PairContext

    extent = np.zeros((len(dataset.images), 2))
    np.maximum.at(extent, triplets.image, boxes.enclosing(triplets.subject_box, triplets.object_box)[:, 2:])
    sizes = np.where(dataset.images.size > 0, dataset.images.size, extent)

    def inputs(pairs: Triplets) -> tuple[torch.Tensor, torch.Tensor]:
        features = torch.from_numpy(pair_features(pairs.subject_box, pairs.object_box, sizes[pairs.image]))
        return features, torch.zeros(len(pairs), 2, dtype=torch.long)

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        model = PairContext(len(dataset.predicates), geometry=True, width=128)
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        (features, classes), labels = inputs(training), torch.from_numpy(training.labels[:, 1])
        for rows in torch.randint(len(training), (_GEOMETRY_STEPS, _GEOMETRY_BATCH)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(features[rows], classes[rows]), labels[rows]).backward()
            optimizer.step()
    model.eval().requires_grad_(False)
    return lambda pairs: model(*inputs(pairs)).softmax(dim=1).numpy()
