"""Runs that have results: reading them, grouping the seeds of one setting, and pairing their predictions."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open

from roicache.runtime.errors import InputError

from ..settings import TrainSettings
from ..training.record import CUSTOM
from ..training.run import Run
from ..training.run_files import CONFIG, LIMITED, METRICS, MODEL, PREDICTIONS
from .metrics import Row, read_rows
from .predictions import Grounding, Predictions, Relation, read_predictions
from .tallies import Annotated, Tally, annotated_of, grounding_tally, ranking_of, ranks_of, recall_tally

Location = str | os.PathLike[str]
_SEED_IN_NAME = re.compile(r"seed[-_=]?(\d+)$")


@dataclass(frozen=True)
class Key:
    """One result. A weakly supervised run is scored as any other, so `weak` counts as `annotated`."""

    dataset: str
    split: str
    setting: str
    metric: str

    @classmethod
    def of(cls, row: Row) -> "Key":
        return cls(row["dataset"], row["split"], row["setting"].replace("weak", "annotated"), row["metric"])

    def __str__(self) -> str:
        return f"{self.dataset} {self.split} {self.setting} {self.metric}"


def identity(line: Grounding | Relation) -> tuple[object, ...]:
    """What was asked, apart from its boxes: those differ a little between a cache, which clips them, and the files."""
    if "sentence" in line:
        return line["image_id"], line["sentence"]  # type: ignore[typeddict-item]
    return line["image_id"], line["subject"], line["annotated"], line["object"]


def true_boxes(line: Grounding | Relation) -> list[float]:
    return line["target_box"] if "sentence" in line else line["subject_box"] + line["object_box"]  # type: ignore[typeddict-item]


class ScoredRun:
    def __init__(self, location: Location) -> None:
        self.run, self.name = Run(location), os.path.normpath(location)
        self.rows = read_rows(self.run.folder / METRICS) if self.run.has(METRICS) else []
        self.results = {Key.of(row): row for row in self.rows if "baseline" not in row}
        self._groundings: dict[tuple[str, ...], list[Grounding]] = {}
        self._relations: dict[tuple[str, ...], tuple[list[Relation], Annotated]] = {}

    @cached_property
    def predictions(self) -> Predictions:
        return read_predictions(self.run.folder / PREDICTIONS)

    def groundings(self, key: Key) -> list[Grounding]:
        """The lines behind a result, in an order that does not depend on the dataset's."""
        if (where := (key.dataset, key.split, key.setting)) not in self._groundings:
            lines = [line for line in self.predictions.groundings if (line["dataset"], line["split"]) == where[:2]]
            if key.setting == "masks":
                lines = [line for line in lines if "mask_overlap" in line]
            else:
                lines = [line for line in lines if line["setting"] == key.setting]
            self._groundings[where] = sorted(lines, key=lambda line: (identity(line), true_boxes(line)))
        return self._groundings[where]

    def relations(self, key: Key) -> tuple[list[Relation], Annotated]:
        if (where := (key.dataset, key.split)) not in self._relations:
            lines = [line for line in self.predictions.relations if (line["dataset"], line["split"]) == where]
            lines.sort(key=lambda line: (identity(line), true_boxes(line)))
            self._relations[where] = lines, annotated_of(lines)
        return self._relations[where]

    def tally(self, key: Key) -> tuple[Tally, Sequence[Grounding | Relation]]:
        """A result's items, and each one's line. Empty if the predictions do not tell how each item fared."""
        lines: Sequence[Grounding | Relation]
        if "R@" in key.metric:
            relations, truth = self.relations(key)
            ranks = ranks_of(relations, ranking_of(key.setting, key.metric))
            tally, lines = recall_tally(key.setting, key.metric, truth, ranks), relations
        else:
            tally, lines = grounding_tally(key.metric, self.groundings(key)), self.groundings(key)
        return tally, [lines[item] for item in tally.item.tolist()]

    @cached_property
    def seed(self) -> object:
        """Of a run that was only scored here, the one in its name, if it ends like `seed-2`."""
        if self.run.is_finished:
            return self.run.record.settings.get("seed")
        return int(stated[1]) if (stated := _SEED_IN_NAME.search(self.name)) else None

    @cached_property
    def setting(self) -> object:
        """All that is known of a run, but its seed. Users' code is not known, so their runs' names must agree too."""
        if not self.run.is_finished:
            return _SEED_IN_NAME.sub("", self.name)
        record, unimportant = self.run.record, ("seed", *TrainSettings.INCIDENTAL)
        try:
            with safe_open(self.run.folder / MODEL, "numpy") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in list(file.keys())}
        except SafetensorError:
            return self.name
        settings = {name: value for name, value in record.settings.items() if name not in unimportant}
        features = {tap: recipe.fingerprint for tap, recipe in self.run.recipes.items()}
        name = re.sub(r"\d+", "", self.name) if record.model == CUSTOM else ""
        return name, record.model, settings, record.datasets, features, shapes


def find_runs(locations: Iterable[Location]) -> list[ScoredRun]:
    """A folder that is no run stands for the runs below it, as a sweep's does."""
    found: list[Location] = []
    for location in locations:
        folder = Path(location).expanduser()
        if (folder / METRICS).exists():
            found.append(location)
        elif (folder / CONFIG).exists():
            raise InputError(f"{folder} has no results yet. Evaluate it first.")
        elif below := sorted(path.parent for path in folder.rglob(METRICS) if path.parent.name != LIMITED):
            found += below
        else:
            raise InputError(f"{folder} holds no run with results.")
    return [ScoredRun(location) for location in found]


def group_seeds(runs: Sequence[ScoredRun], each: bool = False) -> dict[str, list[ScoredRun]]:
    """Runs that differ in their seed alone, by a name for them. With `each`, every run stays by itself."""
    groups: list[list[ScoredRun]] = []
    for run in runs:
        for group in groups if not each and run.seed is not None else ():
            seeds = [other.seed for other in group]
            if None not in seeds and run.seed not in seeds and run.setting == group[0].setting:
                group.append(run)
                break
        else:
            groups.append([run])
    named: dict[str, list[ScoredRun]] = {}
    for group in groups:
        shared = os.path.commonprefix([run.name for run in group])  # noqa: RUF071 (runs/a-0 and runs/a-1 are runs/a)
        name = re.sub(r"[/_-]*(seed)?[_-]?$", "", shared)
        if len(group) == 1 or not name or any(run.name.startswith(name + "/") for run in runs if run not in group):
            name = group[0].name + ", ..." * (len(group) > 1)
        while name in named:
            name += " (again)"
        named[name] = group
    return named
