"""What the class ids of a detections file mean."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from roicache.cache_schema.annotations import AnnotationSet, Objects
from roicache.cache_schema.boxes import iou
from roicache.cache_schema.labels import clean_label
from roicache.cache_schema.tables import group_rows
from roicache.runtime.errors import InputError

from .coco import COCO_CLASSES, CocoCategory
from .files import read_json, read_text

Names = Mapping[int, str]
_MEANINGS = {
    "coco": "COCO's ids, 1 to 90",
    "coco80": "COCO's 80 classes counted from 0",
    "zero-based": "the dataset's classes counted from 0",
    "one-based": "the dataset's classes counted from 1",
    "dataset": "the dataset's own ids",
}
_ADVICE = f"Say what they mean with --detection-classes: {', '.join(_MEANINGS)}, a file of names, or NAME,NAME,..."
_SAME_OBJECT_IOU = 0.5
_ENOUGH_VOTES = 2000
_VOTES_TO_OVERRULE = 10


class _Listed(msgspec.Struct):
    categories: list[CocoCategory]


def class_names(found: Objects, dataset: AnnotationSet, given: str | None, path: Path) -> tuple[Names, str]:
    """A name for each class id in `found.id`, and a remark if the user should know how they were read."""
    ids = set(found.id.tolist())
    readings = _readings(dataset)
    if given is None:
        chosen = _certain_reading(ids, found, dataset, readings, path)
    else:
        chosen = given.strip().lower()
        if chosen == "coco" and not ids <= COCO_CLASSES.keys() and ids <= readings["coco80"].keys():
            chosen = "coco80"
    names = readings[chosen] if chosen in readings else listed_names(given or "")
    if (unknown := sorted(ids - names.keys())) and chosen != "dataset":
        raise InputError(f"{_first_use(found, unknown[0], path)}, which --detection-classes {given} does not name.")
    remark = ""
    if unknown:
        remark = f"{len(unknown):,} class ids of {path.name} have no name, and are kept as `class N`."
        remark += f" {_ADVICE}" * (given is None)
    elif given is None and chosen != "dataset":
        remark = f"The class ids of {path.name} are not {dataset.name}'s; they were read as {_MEANINGS[chosen]}."
    return {number: names.get(number, f"class {number}") for number in ids}, remark


def _first_use(found: Objects, number: int, path: Path) -> str:
    return f"{path}, row {found.region[found.id == number][0] + 1}, has the class id {number}"


def _readings(dataset: AnnotationSet) -> dict[str, Names]:
    listed = dataset.notes.get("category_names") or dict(enumerate(dataset.categories if len(dataset.objects) else ()))
    own = {int(number): name for number, name in listed.items()}
    used = {dataset.categories[category] for category in np.unique(dataset.objects.category)}
    # Roboflow lists the project's name as a spare category 0, and counts its classes without it.
    is_spare = (
        "category_names" in dataset.notes and 0 in own and (own[0] not in used or [*own.values()].count(own[0]) > 1)
    )
    classes = [own[number] for number in sorted(own) if number or not is_spare]
    return {
        "coco": COCO_CLASSES,
        "coco80": dict(enumerate(COCO_CLASSES.values())),
        "zero-based": dict(enumerate(classes)),
        "one-based": dict(enumerate(classes, 1)),
        "dataset": own,
    }


def _certain_reading(
    ids: set[int], found: Objects, dataset: AnnotationSet, readings: dict[str, Names], path: Path
) -> str:
    """Detections that lie on annotated objects show which reading names them rightly."""
    own = readings["dataset"]
    if not own:
        return "dataset"
    votes = _votes(found, dataset)
    agreed = {
        reading: sum(names.get(number) == label for number, label in votes)
        for reading, names in readings.items()
        if ids <= names.keys() or reading == "dataset"
    }
    best = max(agreed, key=agreed.__getitem__)
    lead = agreed[best] - agreed["dataset"]
    uses_spare = 0 in ids and len(readings["zero-based"]) < len(own)
    if ids <= own.keys() and lead < (1 if uses_spare else max(_VOTES_TO_OVERRULE, len(votes) / 5)):
        return "dataset"
    rivals = (r for r in agreed if any(readings[r].get(n, readings[best].get(n)) != readings[best].get(n) for n in ids))
    if agreed[best] >= 2 * len(votes) / 3 and agreed[best] >= 2 + max(map(agreed.__getitem__, rivals), default=0):
        return best
    if own == COCO_CLASSES and 0 in ids and "coco80" in agreed and agreed["coco80"] == agreed[best]:
        return "coco80"
    if unknown := sorted(ids - own.keys()):
        raise InputError(f"{_first_use(found, unknown[0], path)}, which {dataset.name} does not have. {_ADVICE}")
    raise InputError(f"The class ids of {path} do not match the objects of {dataset.name} under its boxes. {_ADVICE}")


def _votes(found: Objects, dataset: AnnotationSet) -> list[tuple[int, str]]:
    """For annotated objects: the class id of the surest detection on each, and its true name."""
    votes: list[tuple[int, str]] = []
    for truth, rows in zip(dataset.objects_by_image, group_rows(found.image, len(dataset.images))):
        if len(truth) and len(rows) and len(votes) < _ENOUGH_VOTES:
            rows = rows[np.argsort(-found.score[rows], kind="stable")]
            hits = iou(dataset.objects.box[truth, None], found.box[rows]) >= _SAME_OBJECT_IOU
            is_hit = hits.any(axis=1)
            pairs = zip(found.id[rows[hits[is_hit].argmax(axis=1)]].tolist(), dataset.objects.category[truth[is_hit]])
            votes += [(number, dataset.categories[category]) for number, category in pairs]
    return votes


def listed_names(given: str) -> Names:
    """Names with commas, or a file: one name a line, a JSON list or table, a COCO file, or YOLO's data.yaml."""
    path = Path(given).expanduser()
    names: Sequence[str] | Names
    if path.suffix.lower() not in (".txt", ".names", ".json", ".yaml", ".yml") and ("," in given or not path.is_file()):
        if "," not in given:
            raise InputError(f"--detection-classes {given} is not a file. {_ADVICE} (one name needs a comma after it)")
        names = given.split(",")
    elif path.suffix.lower() == ".json":
        content = read_json(path, list[str] | dict[str, msgspec.Raw])  # type: ignore[arg-type]
        if isinstance(content, dict) and "categories" in content:
            names = {category.id: str(category.name) for category in read_json(path, _Listed).categories}
        else:
            names = content if isinstance(content, list) else read_json(path, dict[int, str])
    elif path.suffix.lower() in (".yaml", ".yml"):
        try:
            table = msgspec.yaml.decode(read_text(path), type=dict[str, object]).get("names")
            names = msgspec.convert(table, list[str] | dict[int, str], strict=False)
        except msgspec.DecodeError as error:
            raise InputError(f"{path} has no `names` as in YOLO's data.yaml: {error}.") from None
    else:
        names = read_text(path).strip().splitlines()
    numbered = names.items() if isinstance(names, Mapping) else enumerate(names)
    return {number: label for number, name in numbered if (label := clean_label(name))}
