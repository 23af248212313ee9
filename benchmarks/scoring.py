"""Scoring a test set's predictions under PredCls, against a plain loop over its images."""

import numpy as np

from roicache.cache_schema.annotations import AnnotationSet, Images, Objects, Relationships
from roicache.pipelines.relations.scoring.recall import ordered_pairs, pairs_of
from roicache.pipelines.relations.scoring.scorer import Benchmark, SplitScorer

from .timing import compare, median_seconds

_CLASSES, _PREDICATES, _CUTOFFS = 150, 50, (20, 50, 100)
_TRAINING_IMAGES = 1000


def _scene_graphs(images, random):
    """Of VG150's shape: about 12 boxes and 7 relationships an image, and labels with long tails."""

    def labels(kinds, count):
        chances = 1 / np.arange(1, kinds + 1)
        return random.choice(kinds, count, p=chances / chances.sum())

    total = images + _TRAINING_IMAGES
    boxes, rows = (
        random.negative_binomial(n, n / (n + mean), total) + least for n, mean, least in ((4, 10, 2), (2, 6, 1))
    )
    corner, image = random.uniform(0, 500, (boxes.sum(), 2)), np.arange(total).repeat(rows)
    first, subject = (np.cumsum(boxes) - boxes)[image], random.integers(boxes[image])
    target = (subject + random.integers(1, boxes[image])) % boxes[image]
    return AnnotationSet(
        name="vg150",
        images=Images(id=range(total), split=["test"] * images + ["train"] * _TRAINING_IMAGES),
        objects=Objects(
            image=np.arange(total).repeat(boxes),
            box=np.hstack([corner, corner + random.uniform(20, 400, corner.shape)]),
            category=labels(_CLASSES, boxes.sum()),
        ),
        relationships=Relationships(
            subject=first + subject, object=first + target, predicate=labels(_PREDICATES, len(image))
        ),
        categories=list(map(str, range(_CLASSES))),
        predicates=list(map(str, range(_PREDICATES))),
    )


def _iou(box, others):
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(min=0).prod(axis=1)
    return shared / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared)


def _plain_loop(dataset, images, ends, scores, bounds):
    """The same 18 figures in NumPy, an image at a time."""
    objects, rows = dataset.objects, dataset.relationships
    labels = np.column_stack([objects.category[rows.subject], rows.predicate, objects.category[rows.object]])
    seen, found = set(map(tuple, labels[objects.image[rows.subject] >= images].tolist())), {}
    for image in range(images):
        pairs, chances = ends[bounds[image] : bounds[image + 1]], scores[bounds[image] : bounds[image + 1]]
        own, best = dataset.relationships_by_image[image], np.argsort(-chances.max(axis=1))[:100]
        lists = {
            "": (best, chances.argmax(axis=1)[best]),
            " (no graph constraint)": np.divmod(np.argsort(-chances, axis=None)[:100], _PREDICATES),
        }
        unseen = np.array([tuple(row) not in seen for row in labels[own].tolist()])
        for suffix, (pair, predicate) in lists.items():
            subject, target = pairs[pair].T
            guesses = np.column_stack([objects.category[subject], predicate, objects.category[target]])
            ranks = np.full(len(own), np.inf)
            for number, row in enumerate(own):
                if len(same := np.flatnonzero((guesses == labels[row]).all(axis=1))):
                    fits = _iou(objects.box[rows.subject[row]], objects.box[subject[same]]) >= 0.5
                    fits &= _iou(objects.box[rows.object[row]], objects.box[target[same]]) >= 0.5
                    ranks[number] = same[fits][0] + 1 if fits.any() else np.inf
            for cutoff in _CUTOFFS:
                hits = ranks <= cutoff
                found.setdefault((f"R@{cutoff}{suffix}", 0), []).append(hits.mean())
                if unseen.any():
                    found.setdefault((f"zR@{cutoff}{suffix}", 0), []).append(hits[unseen].mean())
                for label in set(labels[own, 1].tolist()):
                    found.setdefault((f"mR@{cutoff}{suffix}", label), []).append(hits[labels[own, 1] == label].mean())
    values = {}
    for (metric, _), recalls in found.items():
        values[metric] = values.get(metric, 0) + 100 * np.mean(recalls) / (_PREDICATES if "mR" in metric else 1)
    return values


def _ours(dataset, ends, scores, bounds):
    scorer = SplitScorer(Benchmark(dataset), "test", baselines=False)
    for images in scorer.chunks("PredCls", np.diff(bounds)):
        part = slice(bounds[images[0]], bounds[images[-1] + 1])
        scorer.add("predcls", pairs_of(dataset.objects, ends[part]), scores[part])
    return {row["metric"]: row["value"] for row in scorer.rows()}


def bench_predcls(images=26_000):
    """R, mR and zR at 20, 50 and 100, with and without the graph constraint. Both sides must agree on all of them."""
    random = np.random.default_rng(0)
    dataset = _scene_graphs(images, random)
    objects, rows = dataset.objects, dataset.relationships
    tested = np.flatnonzero(objects.image < images)
    ends = ordered_pairs(tested, objects.image[tested])
    bounds = objects.image[ends[:, 0]].searchsorted(np.arange(images + 1))
    # A model that is often right: noise, with the true triplets raised.
    scores = random.standard_normal((len(ends), _PREDICATES), np.float32)
    true = rows.take(rows.subject < len(tested))
    scores[
        (ends @ (len(objects), 1)).searchsorted(true.subject * np.int64(len(objects)) + true.object), true.predicate
    ] += 3
    np.exp(scores, out=scores)
    found = {}
    ours, theirs = median_seconds(
        lambda: found.update(ours=_ours(dataset, ends, scores, bounds)),
        lambda: found.update(theirs=_plain_loop(dataset, images, ends, scores, bounds)),
    )
    np.testing.assert_allclose(
        [found["ours"][name] for name in found["theirs"]], [*found["theirs"].values()], atol=0.01
    )
    return [compare("score-predcls", "a plain NumPy loop over images", images / ours, images / theirs, "images/s")]
