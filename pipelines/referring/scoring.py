"""From a split's answers to rows of metrics.json and lines of predictions.jsonl."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from roicache.cache_schema import boxes, masks
from roicache.cache_schema.annotations import Objects

from ..results.metrics import Row, rate
from ..results.predictions import Explanation, Grounding
from .questions import MIN_IOU, NO_TARGET, Questions
from .splits import Split

MASK_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)
MISS = -1


@dataclass(frozen=True)
class Choices:
    """One answerer's choice for each sentence of a split. A sentence without one is a miss."""

    split: Split
    setting: str
    objects: Objects
    row: np.ndarray  # [S] of `objects`, or MISS

    @classmethod
    def of(cls, split: Split, setting: str, objects: Objects, questions: Questions, chosen: np.ndarray) -> "Choices":
        rows = questions.candidates.object[questions.start[questions.scene] + chosen]
        return cls(split, setting, objects, _for_all(split, questions, rows, MISS))

    def hits(self) -> np.ndarray:
        hits, given = np.zeros(len(self.row), bool), self.row != MISS
        if self.setting == "annotated":
            return np.equal(self.row, self.split.sentences.object)
        hits[given] = boxes.iou(self.objects.box[self.row[given]], self.split.targets.box[given]) >= MIN_IOU
        return hits

    def accuracy(self, baseline: str | None = None) -> Row:
        image = self.split.targets.image
        return rate("accuracy", self.hits().astype(float), image, setting=self.setting, baseline=baseline)

    def mask_overlaps(self) -> np.ndarray | None:
        """[S, 2] pixels of intersection and union, if both sides have masks."""
        targets = self.split.targets
        if self.setting == "annotated" or not ((self.objects.mask != "").any() and (targets.mask != "").any()):
            return None
        sizes = self.split.dataset.images.size[targets.image].clip(min=1)
        predicted = np.where(self.row == MISS, "", self.objects.mask[self.row])
        return np.array([masks.overlap(*each) for each in zip(predicted, targets.mask, sizes)])

    def lines(self, explanations: Mapping[int, Explanation], overlaps: np.ndarray | None) -> Iterator[Grounding]:
        dataset, sentences, targets = self.split.dataset, self.split.sentences, self.split.targets
        for number, (row, hit) in enumerate(zip(self.row.tolist(), self.hits().tolist())):
            line = Grounding(
                dataset=dataset.name,
                split=self.split.name,
                setting=self.setting,
                image_id=dataset.images.id[targets.image[number]],
                sentence_id=int(sentences.id[number]),
                sentence=sentences.text[number],
                category=dataset.categories[targets.category[number]],
                target_box=targets.box[number].tolist(),
                correct=hit,
                box=None if row == MISS else self.objects.box[row].tolist(),
            )
            if number in explanations:
                line["object"] = row
                line.update(explanations[number])
            if overlaps is not None:
                line["mask_overlap"] = overlaps[number].tolist()
            yield line


def score_setting(
    split: Split,
    setting: str,
    objects: Objects,
    questions: Questions,
    chosen: np.ndarray,
    explanations: Sequence[Explanation],
    baselines: Mapping[str, np.ndarray],
    ceilings: Mapping[str, Questions],
) -> tuple[list[Row], Iterator[Grounding]]:
    """A model's rows beside its baselines'. `chosen` and the baselines count candidates within each scene."""
    largest = questions.best(boxes.areas(questions.candidates.box)[questions.pairs()[1]])
    answerers: dict[str | None, np.ndarray] = {None: chosen, "largest box": largest}
    answerers.update(baselines.items())
    choices = {name: Choices.of(split, setting, objects, questions, picks) for name, picks in answerers.items()}
    rows, image = [each.accuracy(name) for name, each in choices.items()], split.targets.image
    right: np.ndarray = np.ones(len(questions))
    if setting != "annotated":
        right = np.bincount(questions.pairs()[0], split.overlaps(questions) >= MIN_IOU, len(questions))
    chance = _for_all(split, questions, right / questions.count, 0)
    rows.append(rate("accuracy", chance, image, setting=setting, baseline="chance"))
    for metric, offered in ceilings.items():
        rows.append(rate(metric, _for_all(split, offered, offered.target != NO_TARGET, 0), image, setting=setting))
    overlaps = {name: each.mask_overlaps() for name, each in choices.items()}
    rows += [row for name, found in overlaps.items() if found is not None for row in mask_rows(found, image, name)]
    return rows, choices[None].lines(dict(zip(questions.asked.tolist(), explanations)), overlaps[None])


def mask_rows(overlaps: np.ndarray, image: np.ndarray, baseline: str | None = None) -> list[Row]:
    """Pr@X and overall IoU, from each sentence's [S, 2] pixels of intersection and union."""
    shared, union = overlaps.T
    iou = shared / np.maximum(union, 1)
    rows = [rate(f"Pr@{least}", iou >= least, image, setting="masks", baseline=baseline) for least in MASK_THRESHOLDS]
    return [*rows, rate("oIoU", shared, image, union, setting="masks", baseline=baseline)]


def _for_all(split: Split, questions: Questions, values: np.ndarray, otherwise: int) -> np.ndarray:
    """The questions' values for all of the split's sentences, those without candidates too."""
    spread = np.full(len(split), otherwise, values.dtype)
    spread[questions.asked] = values
    return spread
