"""`extract`: read the datasets, plan what the cache lacks, compute that, and commit the sets."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.recipe import Recipe
from roicache.cache_schema.store.snapshot import Changes, Snapshot
from roicache.cache_schema.store.storage import Storage, open_storage
from roicache.cache_schema.writer import Writer, holding
from roicache.runtime.errors import InputError, RoicacheError
from roicache.runtime.families import FAMILIES, default_cache
from roicache.runtime.terminal import format_bytes

from .computing import Prober, compute, with_failures
from .detected import choose_detectors, known_detections, rcnn_sets, with_proposals
from .inputs import Inputs, dataset_of, read_inputs, scanned, stored_inputs
from .networks import Backbones, is_computable, is_rcnn
from .settings import DataSettings, ExtractSettings
from .summary import Summary, summarise_plan
from .taps import NO_TAPS, choose_taps, detector_recipes, new_recipes
from .wanted import other_sets, taps_by_dataset, wanted_sets
from .workers.cluster import Cluster
from .workers.plan import plan_images


def extract(settings: ExtractSettings, recipes: Mapping[str, Recipe] | None = None) -> Summary:
    """Bring the cache up to date with the datasets. What can be checked is checked before the first write.

    `recipes`, such as a run's, are the taps to make; `detector` and `weights` then only say where their files are now.
    """
    backbones = Backbones()
    if recipes is not None:
        settings = replace(settings, taps=",".join(recipes) or NO_TAPS)
        if any(map(is_rcnn, recipes.values())):
            backbones = Backbones(settings.detector, settings.weights)
            settings = replace(settings, detector=None, weights=None)
    with _opened(settings) as (writer, cluster):
        writer.add((recipes or {}).values())
        return _extract(settings, read_inputs, writer, cluster, backbones)


def add_taps(settings: ExtractSettings) -> Summary:
    """Give taps to the sets that a cache has. It needs their images, but no annotation file."""
    with _opened(settings) as (writer, cluster):
        return _extract(settings, stored_inputs, writer, cluster, Backbones())


def _extract(
    settings: ExtractSettings,
    read: Callable[[ExtractSettings, Snapshot], Inputs],
    writer: Writer,
    cluster: Cluster,
    backbones: Backbones,
) -> Summary:
    # Read: the sets, which taps they want, what finds their boxes, and which photos they are on.
    before = writer.snapshot
    inputs = read(settings, before)
    choice = choose_taps(settings, before, inputs.all_datasets)
    backbones.add(choice.specs)
    detectors = choose_detectors(settings, before, inputs, choice.rcnn, backbones)
    taps = taps_by_dataset(inputs, choice.wanted, before)
    inputs = scanned(inputs, before, needs_pixels=bool(any(taps.values()) or detectors.datasets))
    datasets = inputs.all_datasets

    # Plan: the recipes of new taps, the boxes that are known by now, and the jobs for what is lacking.
    probe = Prober(cluster, datasets[0], settings.grid, detectors.asked)
    writer.add(new_recipes(choice, settings, before, probe))
    writer.add([], detector_recipes(detectors.asked, settings.precision, writer.snapshot, probe))
    found = known_detections(settings, inputs, detectors, writer, cluster)
    detections = [*found, *rcnn_sets(datasets, writer.snapshot, detectors)]
    others, remarks = other_sets(datasets, choice.named if settings.limit is None else (), before)
    groups = plan_images([*wanted_sets([*datasets, *detections], taps, detectors), *others], writer.snapshot)
    summary = summarise_plan(groups, datasets, detections, writer.snapshot)
    summary.remarks += remarks
    if settings.dry_run:
        return summary

    # Compute.
    _require_space(writer.storage, summary.expected_bytes)
    writer.start()
    failures = compute(groups, writer, backbones, cluster, settings.part_images, summary.cached_images)
    datasets, found = with_failures(datasets, failures), with_failures(found, failures)
    detections = [*found, *rcnn_sets(datasets, writer.snapshot, detectors)]
    if any(group.detector for group in groups):  # a box that was found may be an old region that lacks a tap
        compute(plan_images(wanted_sets(detections, taps, detectors), writer.snapshot), writer, backbones, cluster)
    summary.computed_images -= len(failures)
    summary.computed_regions = sum(part.rows for part in writer.snapshot.parts if writer.wrote(part.name))
    summary.note_failures([*datasets, *detections, *with_failures([each.annotations for each in others], failures)])

    # Commit. A set that was only taken from the cache stays as it is.
    fresh = {each.name for each in (*inputs.datasets, *inputs.imported)} | detectors.datasets
    sets = [with_proposals(each, writer.snapshot, detectors.rcnn.get(each.name)) for each in datasets] + detections
    _commit([each for each in sets if {each.name, dataset_of(each)} & fresh], writer, settings.limit, summary)
    return summary


@contextlib.contextmanager
def _opened(settings: ExtractSettings) -> Iterator[tuple[Writer, Cluster]]:
    if settings.detect and settings.detections:
        raise InputError("Use --detect or --detections, not both: a dataset has one set of detections.")
    if settings.compact and settings.mantissa_bits is not None:
        raise InputError("Use --compact or --mantissa-bits, not both: each is a way of rounding.")
    if settings.workers and settings.scheduler:
        raise InputError("Use --workers or --scheduler, not both.")
    first = (settings.dataset or "").split(",")[0].strip().lower()
    location = settings.cache or default_cache(first if first in FAMILIES else DataSettings.dataset)
    unlocked = Writer(open_storage(location), False, Changes()) if settings.dry_run else None
    with (
        contextlib.nullcontext(unlocked) if unlocked else holding(location) as writer,
        Cluster(settings.device, settings.workers, settings.scheduler) as cluster,
    ):
        yield writer, cluster


def _require_space(storage: Storage, needed: int) -> None:
    if needed > (free := storage.free_bytes()):
        raise RoicacheError(
            f"This needs about {format_bytes(needed)}, but the disk of {storage.url} has {format_bytes(free)} free. "
            "Make room, use another --cache, or try --limit."
        )


def _commit(sets: Sequence[AnnotationSet], writer: Writer, limit: int | None, summary: Summary) -> None:
    """A trial never takes the place of a set with more images, unless that is a trial and this is all there is."""
    sizes = {name: stored.counts["images"] for name, stored in writer.snapshot.sets.items()}
    trials = {name for name, stored in writer.snapshot.sets.items() if "limited_from" in stored.notes}
    whole = {each.name for each in sets if each.name == dataset_of(each) and "limited_from" not in each.notes}
    smaller = [each for each in sets if limit is not None and sizes.get(each.name, 0) > len(each.images)]
    kept = [each.name for each in smaller if dataset_of(each) not in trials & whole]
    summary.remarks += [f"{name} keeps its {sizes[name]:,} images: --limit replaces no fuller set." for name in kept]
    summary.changed_sets = writer.commit([each for each in sets if each.name not in kept])
    foreign = [tap for tap, recipe in writer.snapshot.recipes.items() if not is_computable(recipe)]
    summary.remarks += [
        f"Some regions of {name} have no {tap}, which was imported or written by `write_features`."
        for name in summary.changed_sets
        for tap in foreign
        if tap not in writer.snapshot.taps_of(name)
    ]
