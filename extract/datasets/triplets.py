"""Building a set from rows that carry their own two boxes, as VRD's and Visual Genome's do."""

from array import array
from collections.abc import Iterable

import numpy as np

from roicache.cache_schema.annotations import AnnotationSet, Images, Objects, Relationships
from roicache.cache_schema.boxes import BoxLayout, to_xyxy

End = tuple[int, float, float, float, float]  # category, then the box in the dataset's layout
Triplet = tuple[End, int, End]


class TripletCollector:
    """Ends with the same category and box become one object. Columns are packed: VG has two million rows."""

    def __init__(self, layout: BoxLayout) -> None:
        self._layout = layout
        self._images: list[tuple[str, str, tuple[int, int], str]] = []
        self._ends, self._owners, self._rows = array("d"), array("i"), array("i")

    def add_image(
        self, image_id: object, file: str, split: str, triplets: Iterable[Triplet], size: tuple[int, int] = (0, 0)
    ) -> None:
        seen: dict[End, int] = {}

        def object_row(end: End) -> int:
            if end not in seen:
                seen[end] = len(self._owners)
                self._ends.extend(end)
                self._owners.append(len(self._images))
            return seen[end]

        for subject, predicate, target in triplets:
            self._rows.extend((object_row(subject), object_row(target), predicate))
        self._images.append((str(image_id), file, size, split))

    def finish(self, name: str, categories: list[str], predicates: list[str]) -> AnnotationSet:
        ends, rows = np.asarray(self._ends).reshape(-1, 5), np.asarray(self._rows).reshape(-1, 3)
        return AnnotationSet(
            name=name,
            images=Images.from_rows(("id", "file", "size", "split"), self._images),
            objects=Objects(image=self._owners, category=ends[:, 0], box=to_xyxy(ends[:, 1:], self._layout)),
            relationships=Relationships(subject=rows[:, 0], object=rows[:, 1], predicate=rows[:, 2]),
            categories=categories,
            predicates=predicates,
        )
