"""What the cache should have for each set."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX, AnnotationSet
from roicache.cache_schema.store.snapshot import Snapshot

from .detected import Detectors
from .inputs import Inputs, dataset_of, has_no_file
from .networks import is_computable
from .workers.plan import WantedSet

_ANY_DETECTOR = "?"  # in a dry run, stands for a hub detector
_FILES_TRIED = 20


def taps_by_dataset(inputs: Inputs, wanted: Sequence[str], snapshot: Snapshot) -> dict[str, list[str]]:
    """A set that grows keeps the taps that it has, whichever ones are named."""
    unnamed = [tap for tap, recipe in snapshot.recipes.items() if is_computable(recipe) and tap not in wanted]
    taps = {dataset_of(dataset): list(wanted) for dataset in inputs.all_datasets}
    for dataset in inputs.datasets:
        if unnamed and dataset.name in snapshot.sets:
            taps[dataset.name] += [tap for tap in snapshot.taps_of(dataset.name) if tap in unnamed]
    return taps


def wanted_sets(
    sets: Sequence[AnnotationSet], taps: Mapping[str, Sequence[str]], detectors: Detectors
) -> list[WantedSet]:
    """`sets` are datasets and their detections."""
    names = {each.name for each in sets}
    asked = detectors.rcnn | {name: _ANY_DETECTOR for name in detectors.hub if name + DETECTIONS_SUFFIX not in names}
    return [WantedSet(each, taps[dataset_of(each)], asked.get(each.name, "")) for each in sets]


def other_sets(
    datasets: Sequence[AnnotationSet], named: Sequence[str], snapshot: Snapshot
) -> tuple[list[WantedSet], list[str]]:
    """The cache's other sets get the taps that were named too, where their images can be found. Also gives remarks."""
    moved = {snapshot.sets[each.name].root: each.root for each in datasets if each.name in snapshot.sets}
    own, wanted, remarks = set(map(dataset_of, datasets)), [], []
    for name in (name for name in snapshot.sets if named and name.removesuffix(DETECTIONS_SUFFIX) not in own):
        present = snapshot.taps_of(name)
        if lacking := [tap for tap in named if tap not in present]:
            other = snapshot.annotations(name)
            other = other.replace(root=moved.get(other.root, other.root))
            files = itertools.islice(other.images.file[other.images.key != ""], _FILES_TRIED)
            if not has_no_file(other).any() and any(Path(other.root, file).is_file() for file in files):
                wanted.append(WantedSet(other, lacking))
            else:
                remarks.append(f"{name} does not get {', '.join(lacking)}: give its --dataset and --data for that.")
    return wanted, remarks
