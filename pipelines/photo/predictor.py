"""Asking about one's own photos, with a trained run or with none."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from roicache.cache_schema.annotations import Objects
from roicache.cache_schema.pixels import load_pixels
from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import Recipe
from roicache.extract.datasets.files import file_stamp
from roicache.runtime.device import announce, choose_device, mixed_precision
from roicache.runtime.errors import InputError

from ..referring.grounder import Grounder, load_grounder
from ..referring.questions import select_detections
from ..referring.zero_shot import ZeroShot
from ..relations.relater import Relater
from ..settings import RefCOCOEvalSettings, STAEvalSettings
from ..settings.common import ALIGNED_TAP
from ..text.aligned import aligned_tap
from ..training.record import Task
from ..training.run import MODEL, Run
from .answer_file import Answers, Line, answer_all, default_path
from .collection import aligned_cache, is_cache
from .extractor import PhotoExtractor, aligned_recipe
from .questions import Question, cache_questions, file_questions
from .records import (
    NO_RELATION_RUN,
    Box,
    Candidate,
    Grounding,
    PathLike,
    Photo,
    PhotoError,
    Triplet,
    as_line,
    require_words,
)

_RELATE_MIN_SCORE, _MAX_RELATED = 0.3, 300
_NO_MATCH = 0.5
_NOTHING_FOUND = "The detector found {} in this photo. Give candidates with --box."


class Predictor:
    """A finished run with the networks that made its features. Without a run it grounds with a text-aligned model.

    `detector` and `weights` say where a run's R-CNN is now. `detections` names a hub detector for the boxes, and
    `backbone` the text-aligned model to use without a run.
    """

    def __init__(
        self,
        run: PathLike | None = None,
        detector: str | None = None,
        weights: str | None = None,
        *,
        backbone: str | None = None,
        detections: str | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
    ) -> None:
        self.run = None if run is None else Run(run)
        if self.run and not self.run.is_finished:
            raise InputError(
                f"{self.run.folder} holds no finished run. `roicache train-mattnet` and `train-sta` make one."
            )
        if self.run and backbone:
            raise InputError("A run brings its own backbones. Give --backbone with --run none.")
        self.device, self._precision, self._backbone = choose_device(device), precision, backbone
        self._detectors = (detections, detector, weights)
        self._zero_shot: dict[str, Grounder] = {}  # by the fingerprint of a tap's recipe
        announce("Answering", self.device, mixed_precision(self.device, precision))

    def photo(self, image: PathLike, boxes: Sequence[Box] | None = None) -> Photo:
        """The given boxes, or else a detector's, with their features."""
        pixels = load_pixels(Path(image).expanduser())
        return self._extractor.photo(str(image), pixels, () if boxes is None else boxes, self._choose)

    def ground(self, photo: Photo | PathLike, sentence: str) -> Grounding:
        """The candidate that the sentence means, and why."""
        self._require("expressions", sentence)
        return self._ground(self._own(photo), [sentence])[0]

    def relate(self, photo: Photo | PathLike, top: int = 10) -> list[Triplet]:
        """The photo's best triplets, one predicate a pair, scored by subject x predicate x object."""
        self._require("relationships")
        return self._relate(self._own(photo), top)

    def ground_all(
        self,
        source: PathLike,
        sentence: str | None = None,
        *,
        out: PathLike | None = None,
        pictures: PathLike | None = None,
        cache: PathLike | None = None,
        dataset: str | None = None,
    ) -> Answers:
        """An answer for each photo of a folder or cache, or for each row of a file; also written to `out`."""
        self._require("expressions", sentence)
        path = Path(out or default_path(source, sentence or "ground", ".jsonl"))

        def answer(photo: Photo, sentences: list[str]) -> list[Line]:
            return [as_line(found) for found in self._ground(photo, sentences)]

        return self._answer_all(source, cache, dataset, sentence, answer, path, pictures, ())

    def relate_all(
        self,
        source: PathLike,
        top: int = 10,
        *,
        out: PathLike | None = None,
        pictures: PathLike | None = None,
        cache: PathLike | None = None,
        dataset: str | None = None,
    ) -> Answers:
        """The triplets of each photo of a folder, cache or file; also written to `out`."""
        self._require("relationships")
        path = Path(out or default_path(source, "relate", ".jsonl"))

        def answer(photo: Photo, sentences: list[str]) -> list[Line]:
            return [{"triplets": self._relate(photo, top)}] * len(sentences)

        return self._answer_all(source, cache, dataset, None, answer, path, pictures, (top,))

    def _answer_all(
        self,
        source: PathLike,
        cache: PathLike | None,
        dataset: str | None,
        sentence: str | None,
        answer: Callable[[Photo, list[str]], list[Line]],
        out: Path,
        pictures: PathLike | None,
        options: tuple[object, ...],
    ) -> Answers:
        if out.is_dir() or (out.exists() and Path(source).is_file() and out.samefile(source)):
            raise InputError(f"{out} is {'a folder' if out.is_dir() else 'the input'}. Give --out another file.")
        questions = self._questions(source, cache, dataset, sentence)
        run = self.run and (self.run.folder, file_stamp(self.run.folder / MODEL))
        job = (run, self._backbone, self._detectors, self._precision, options)
        return answer_all(questions, answer, out, Path(pictures) if pictures else None, job)

    def _questions(
        self, source: PathLike, cache: PathLike | None, dataset: str | None, sentence: str | None
    ) -> list[Question]:
        if (path := Path(source).expanduser()).is_file():
            return file_questions(path, sentence, not self._relates, self.photo)
        if not path.is_dir() and not is_cache(source):
            raise InputError(f"There is no folder, cache or file {source}.")
        if not self._relates and sentence is None:
            raise InputError("Give the sentence to look for in these photos.")
        if self.run is None:
            stored, tap = aligned_cache(source, cache, self._backbone, self._detectors[0], self.device, self._precision)
            recipes = {tap: stored.recipes[tap]}
        else:
            stored = Cache(source) if is_cache(source) else self._extractor.cache_of(path, cache)
            self.run.require_features(recipes := stored.recipes, f"the cache {stored.url}")
        return cache_questions(stored, recipes, dataset if is_cache(source) else "images", sentence, self._choose)

    def _ground(self, photo: Photo, sentences: Sequence[str]) -> list[Grounding]:
        if not len(photo.rows):
            raise PhotoError(_NOTHING_FOUND.format("nothing") if photo.origin else "This photo has no boxes.")
        masks, groundings = photo.annotations.objects.mask, []
        answers = self._grounder(photo.recipes).ask(photo.features, photo.annotations, photo.rows, sentences)
        for sentence, answer in zip(sentences, answers):
            found = Grounding(sentence=sentence, box=None, category=None, mask=None, candidates=[])
            if answer.explanation().get("no_match", 0) <= _NO_MATCH:
                chosen = photo.rows[answer.candidate]
                found.update({**photo.describe(chosen), "mask": masks[chosen] or None})
            else:
                found["answer"] = "no match"
            found.update(answer.explanation())
            found["candidates"] = [
                Candidate(**photo.describe(row), score=round(score, 4))
                for row, score in zip(photo.rows, answer.scores.tolist())
            ]
            groundings.append(found)
        return groundings

    def _relate(self, photo: Photo, top: int) -> list[Triplet]:
        if photo.origin and len(photo.rows) < 2:
            raise PhotoError(_NOTHING_FOUND.format("one object" if len(photo.rows) else "nothing"))
        if not 2 <= len(photo.rows) <= _MAX_RELATED:
            raise PhotoError(f"Relating takes 2 to {_MAX_RELATED} boxes, but there are {len(photo.rows)}.")
        relater = self._relater
        found = relater.relate(photo.features, relater.with_own_labels(photo.annotations), photo.rows)
        scores = found.chances.max(axis=1) * found.related * photo.annotations.objects.score[found.ends].prod(axis=1)
        return [
            Triplet(
                subject=photo.describe(found.ends[pair, 0]),
                predicate=relater.predicates[found.chances[pair].argmax()],
                object=photo.describe(found.ends[pair, 1]),
                score=round(float(scores[pair]), 4),
            )
            for pair in np.argsort(-scores, kind="stable")[:top]
        ]

    def _choose(self, objects: Objects, rows: np.ndarray) -> np.ndarray:
        """The candidates among a photo's detections."""
        if not self._relates:
            return select_detections(objects, rows, RefCOCOEvalSettings.min_score)
        rows = rows[np.argsort(-objects.score[rows], kind="stable")]
        return rows[: min(max((objects.score[rows] >= _RELATE_MIN_SCORE).sum(), 2), STAEvalSettings.max_detections)]

    def _own(self, photo: Photo | PathLike) -> Photo:
        return self._extractor.adopted(photo) if isinstance(photo, Photo) else self.photo(photo)

    def _require(self, task: Task, sentence: str | None = None) -> None:
        if self.run:
            self.run.require_finished(task)
        elif task == "relationships":
            raise InputError(NO_RELATION_RUN)
        if sentence is not None:
            require_words(sentence)

    def _grounder(self, recipes: Mapping[str, Recipe]) -> Grounder:
        if self.run:
            return self._trained_grounder
        tap = str(aligned_tap(recipes))
        if (key := recipes[tap].fingerprint) not in self._zero_shot:
            self._zero_shot[key] = ZeroShot(recipes[tap], tap, self.device, self._precision)
        return self._zero_shot[key]

    @property
    def _relates(self) -> bool:
        return self.run is not None and self.run.record.task == "relationships"

    @cached_property
    def _trained_grounder(self) -> Grounder:
        assert self.run
        return load_grounder(self.run, self.device, self._precision)

    @cached_property
    def _relater(self) -> Relater:
        assert self.run
        return Relater.load(self.run, self.device, self._precision)

    @cached_property
    def _extractor(self) -> PhotoExtractor:
        recipes = (
            self.run.recipes
            if self.run
            else {ALIGNED_TAP: aligned_recipe(ALIGNED_TAP, self._backbone, self.device, self._precision)}
        )
        return PhotoExtractor(recipes, self.device, self._precision, *self._detectors)
