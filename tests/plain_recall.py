"""The two published rules for Recall@K, one triplet at a time, and small random cases to hold the scorer to them."""

import numpy as np

from roicache.cache_schema.annotations import AnnotationSet, Images, Objects, Relationships


def relation_set(objects, rows, predicates=3, classes=2, train=(), name="custom"):
    """From (image, class, box) and (subject, predicate, object). Images are in `test`, but for those of `train`."""
    images = range(max(image for image, _, _ in objects) + 1)
    return AnnotationSet(
        name=name,
        images=Images(id=[f"{i}.jpg" for i in images], split=["train" if i in train else "test" for i in images]),
        objects=Objects.from_rows(("image", "category", "box"), objects),
        relationships=Relationships.from_rows(("subject", "predicate", "object"), rows),
        categories=[f"class {number}" for number in range(classes)],
        predicates=[f"predicate {number}" for number in range(predicates)],
    )


def at(x, width=10):
    return (x, 0, x + width, 10)


def random_set(random, images=6, boxes=5, predicates=3, name="custom"):
    """Few classes and places, so that boxes overlap, rows repeat, and some rows are zero-shot."""
    objects = [(i, random.integers(2), at(2 * random.integers(6))) for i in range(images) for _ in range(boxes)]
    rows = [
        (i * boxes + random.integers(boxes), random.integers(predicates), i * boxes + random.integers(boxes))
        for i in range(images)
        for _ in range(random.integers(1, 9))
    ]
    return relation_set(objects, rows, predicates, train=[0], name=name)


def iou(a, b):
    width, height = (max(min(a[2 + axis], b[2 + axis]) - max(a[axis], b[axis]), 0) for axis in (0, 1))
    return width * height / (sum((c[2] - c[0]) * (c[3] - c[1]) for c in (a, b)) - width * height)


def union(a, b):
    return (min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3]))


def listed(triplets, image):
    rows = np.flatnonzero(triplets.image == image)
    return list(zip(*(c[rows].tolist() for c in (triplets.labels, triplets.subject_box, triplets.object_box)))), rows


def plain_hits(truth, pairs, scores, k, cutoff, one_each, by_union=False):
    """For each true row, whether one of its image's `cutoff` best triplets finds it."""
    hits = [False] * len(truth)
    for image in set(truth.image.tolist()):
        (wanted, rows), (candidates, numbers), guesses = listed(truth, image), listed(pairs, image), []
        for (labels, subject, target), number in zip(candidates, numbers):
            own = scores[number].tolist()
            for predicate in sorted(sorted(range(len(own)), key=lambda p: -own[p])[:k]):
                guesses.append((own[predicate], [labels[0], predicate, labels[2]], subject, target))
        for _, labels, subject, target in sorted(guesses, key=lambda guess: -guess[0])[:cutoff]:
            fits = {
                row: iou(union(subject, target), union(s, o)) if by_union else min(iou(subject, s), iou(target, o))
                for (true, s, o), row in zip(wanted, rows)
                if true == labels and not hits[row]
            }
            fits = {row: overlap for row, overlap in fits.items() if overlap >= 0.5}
            for row in [max(fits, key=fits.get)] if one_each and fits else fits:
                hits[row] = True
    return hits


def plain_recall(hits, image, counted, by_image):
    """In percent, over the rows that count."""
    lists = {}
    for hit, number, counts in zip(hits, image, counted):
        if counts:
            lists.setdefault(number if by_image else 0, []).append(hit)
    return 100 * np.mean([np.mean(found) for found in lists.values()]) if lists else None
