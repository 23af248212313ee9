"""`train-detector`: an MMDetection R-CNN, trained on a dataset's training images only."""

import dataclasses
import json
import pprint
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from roicache.cache_schema.annotations import TRAIN, AnnotationSet
from roicache.cache_schema.recipe import fingerprint
from roicache.cache_schema.selection import limit_images
from roicache.cache_schema.store.sets import digest
from roicache.runtime.device import choose_device
from roicache.runtime.errors import InputError, RoicacheError
from roicache.runtime.files import locked, write_atomically
from roicache.runtime.terminal import say

from ..backbones.rcnn.spec import DetectorSpec, resolve
from ..backbones.rcnn.weights import read_checkpoint
from ..datasets import read_dataset
from ..datasets.files import MissingDataError
from ..datasets.refcoco import VARIANTS
from ..inputs import Inputs, read_datasets, scanned
from ..settings import DetectorSettings
from ..taps import default_detector
from .loop import has_masks, resize_step, save, saved_job, train_model
from .scoring import Precision, average_precision
from .settings import DetectorTrainingSettings

CONFIG_FILE, WEIGHTS_FILE, METRICS_FILE = "detector.py", "detector.pth", "metrics.json"
CHECKPOINT_FILE = "detector-unfinished.pth"
_REFCOCO_FAMILY = ("refcoco", "refcoco+", "refcocog")
_META_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")


def train_detector(settings: DetectorTrainingSettings) -> list[Precision]:
    """Writes detector.py, detector.pth and metrics.json into the run's folder, and returns the rows of the last."""
    run, device = Path(settings.run).expanduser().absolute(), choose_device(settings.device)
    _require_room(run, settings.overwrite)
    whole = read_datasets(settings)
    held_out = _held_out_images(whole)
    datasets = scanned(Inputs([limit_images(dataset, settings.limit) for dataset in whole])).datasets
    if any(dataset.categories != datasets[0].categories for dataset in datasets):
        raise InputError("These datasets have different categories. Train a detector for each.")
    training = _training_images(datasets, set().union(*held_out.values()))
    start = resolve(settings, default_detector(datasets))
    spec = _with_classes(start, datasets[0].categories)
    if has_masks(spec) and not all((dataset.objects.mask != "").all() for dataset in training):
        raise InputError(
            f"{start.source['detector']} is a Mask R-CNN, but some objects have no mask. Use a Faster R-CNN."
        )
    schedule = [
        getattr(settings, n) for n in ("epochs", "steps", "batch_images", "learning_rate", "freeze_trunk", "seed")
    ]
    job = fingerprint([spec.identity, schedule, [digest(dataset) for dataset in training]])
    with locked(run):
        if saved_job(run / CHECKPOINT_FILE) not in (None, job) and not settings.overwrite:
            raise InputError(
                f"{run} holds an unfinished training with other settings or data. Repeat its command to finish it, "
                "or use another --run, or --overwrite."
            )
        weights = train_model(spec, training, settings, device, run / CHECKPOINT_FILE, job)
        covered = [name for name in held_out if name in (start.source["held_out"] or held_out)]
        meta = {
            "dataset_meta": {"classes": tuple(spec.class_names)},
            "cfg": f"style={spec.model['backbone'].get('style')!r}",
            "roicache": {"trained_on": start.trained_on, "held_out": covered},
        }
        (run / METRICS_FILE).unlink(missing_ok=True)  # an earlier detector's
        save({"state_dict": weights, "meta": meta}, run / WEIGHTS_FILE)
        write_atomically(run / CONFIG_FILE, _config_text(spec).encode())
        trained = resolve(DetectorSettings(detector=str(run / CONFIG_FILE), weights=str(run / WEIGHTS_FILE)))
        scored = _evaluation_splits(datasets) + [(d, TRAIN) for d in training if settings.score_training_images]
        rows = average_precision(trained, scored, device)
        write_atomically(run / METRICS_FILE, json.dumps(rows, indent=1).encode())
        (run / CHECKPOINT_FILE).unlink(missing_ok=True)
    say(f"Extract with: --detector {run / CONFIG_FILE} --weights {run / WEIGHTS_FILE}")
    return rows


def _require_room(run: Path, overwrite: bool) -> None:
    """Only files that this command wrote are ever replaced. Its weights say so, and are written first."""
    results = [run / name for name in (WEIGHTS_FILE, CONFIG_FILE, METRICS_FILE) if (run / name).exists()]
    foreign = [] if _is_trained_here(run / WEIGHTS_FILE) else results
    if (is_unfinished := (run / CHECKPOINT_FILE).exists()) and saved_job(run / CHECKPOINT_FILE) is None:
        foreign = [run / CHECKPOINT_FILE]
    if foreign:
        raise InputError(f"{foreign[0]} was not written by train-detector, and is left alone. Use another --run.")
    if results and not overwrite and not is_unfinished:
        raise InputError(f"{run} already holds a detector. Use another --run, or --overwrite.")


def _is_trained_here(weights: Path) -> bool:
    try:
        return weights.is_file() and "roicache" in read_checkpoint(weights, names_only=True)[1]
    except RoicacheError:
        return False


def _held_out_images(datasets: Sequence[AnnotationSet]) -> dict[str, set[str]]:
    """Each dataset's evaluation images. The three RefCOCO sets share COCO's photos, so one brings in the others."""
    held_out = {dataset.name: dataset.evaluation_images() for dataset in datasets}
    for root in {dataset.root for dataset in datasets if dataset.name in VARIANTS}:
        for name in (name for name in _REFCOCO_FAMILY if name not in held_out):
            try:
                held_out[name] = read_dataset(name, root).evaluation_images()
            except MissingDataError:
                say(f"{name} is not in {root}, so this detector will not count as leak-free for it.")
    return held_out


def _training_images(datasets: Sequence[AnnotationSet], held_out: set[str]) -> list[AnnotationSet]:
    """Each usable training image once."""
    taken: set[str] = set()
    kept, left_out = [], set()
    for dataset in datasets:
        images = dataset.images
        usable = (images.split == TRAIN) & (images.key != "") & _has_single_objects(dataset)
        left_out |= held_out.intersection(images.id[usable])
        usable &= np.array([image_id not in held_out and image_id not in taken for image_id in images.id])
        taken.update(images.id[usable])
        kept += [dataset.keep_images(usable)] * bool(usable.any())
    crowds = np.concatenate([d.objects.crowd[(d.images.split == TRAIN)[d.objects.image]] for d in datasets])
    if len(crowds) and crowds.all():
        raise InputError(
            f"All {len(crowds):,} training objects have iscrowd 1, and a detector ignores crowds, so nothing could be "
            "learned. Set iscrowd to 0 for single objects: CVAT writes 1 for every mask that was painted."
        )
    if not taken:
        raise InputError("No training image with boxes is left.")
    say(f"Training on {len(taken):,} images. {len(left_out):,} more are left out because a dataset evaluates on them.")
    return kept


def _has_single_objects(dataset: AnnotationSet) -> np.ndarray:
    """[images] booleans. Crowds are neither learned from nor scored."""
    return np.bincount(dataset.objects.image[~dataset.objects.crowd], minlength=len(dataset.images)) > 0


def _evaluation_splits(datasets: Sequence[AnnotationSet]) -> list[tuple[AnnotationSet, str]]:
    splits = []
    for dataset in datasets:
        for split in sorted(set(dataset.images.split) - {TRAIN}):
            if _has_single_objects(images := dataset.keep_images(dataset.images.split == split)).any():
                splits.append((images, split))
            else:
                say(f"{dataset.name} {split} is not scored: it has no object with iscrowd 0.")
    return splits


def _with_classes(spec: DetectorSpec, classes: list[str]) -> DetectorSpec:
    model = json.loads(json.dumps(spec.model))
    for name in ("bbox_head", "mask_head"):
        heads = model["roi_head"].get(name) or []
        for head in heads if isinstance(heads, list) else [heads]:
            head["num_classes"] = len(classes)
    return dataclasses.replace(spec, model=model, classes=classes)


def _config_text(spec: DetectorSpec) -> str:
    """A config for inference, which stock MMDetection loads too."""
    pipeline = [{"type": "LoadImageFromFile"}, resize_step(spec), {"type": "PackDetInputs", "meta_keys": _META_KEYS}]
    dataset = {"type": "CocoDataset", "metainfo": {"classes": tuple(spec.class_names)}, "pipeline": pipeline}
    config = {"default_scope": "mmdet", "model": spec.model, "test_dataloader": {"dataset": dataset}}
    config |= {"custom_imports": {"imports": spec.imports}} if spec.imports else {}
    # Through `repr`, so that a class name stays a string whatever it holds.
    return "".join(f"{key} = {pprint.pformat(value, width=100, sort_dicts=False)}\n" for key, value in config.items())
