"""`python -m benchmarks.commands CACHE`: each command's time and memory on a cache, and on one ten times its size."""

import tempfile
from pathlib import Path

import click
import numpy as np

from roicache.cache_schema import Cache
from roicache.cache_schema.annotations import TABLES
from roicache.cache_schema.recipe import MAP_TAP, merged
from roicache.cache_schema.store.encoding import ImageFeatures
from roicache.cache_schema.writer import writing
from roicache.pipelines.results.metrics import format_table
from roicache.pipelines.training.cached_sets import suitable_sets

from .timing import ROICACHE, run

_STEPS = 20


def _repeated(dataset, suffixes):
    images, objects = len(dataset.images), len(dataset.objects)
    steps = {"image": images, "subject": objects, "object": objects}

    def copy(name, number, suffix):
        table = getattr(dataset, name)
        if name == "images":
            return table.replace(id=table.id + suffix, key=np.where(table.key == "", "", table.key + suffix))
        moved = {column: rows + number * steps[column] for column, rows in table.columns() if column in steps}
        return table.replace(**moved)

    return dataset.replace(
        **{name: kind.concatenate([copy(name, *each) for each in enumerate(suffixes)]) for name, kind in TABLES.items()}
    )


def multiply_cache(cache, location, times):
    """Every image of the sets `times` times, each copy under a key of its own and stored again."""
    suffixes, sets = ["", *(f"-{number}" for number in range(1, times))], list(map(cache.annotations, cache.sets))
    objects = {}
    for dataset in sets:
        for key, rows in zip(dataset.images.key, dataset.objects_by_image):
            if key and len(rows):
                objects.setdefault(key, {}).update(zip(dataset.objects.region[rows], dataset.objects.box[rows]))

    def copies(recipe):
        for key, boxes in objects.items():
            taps = {tap: cache.read(tap, list(boxes)) for tap in recipe.region_taps}
            whole = cache.read_map(key) if MAP_TAP in recipe.taps else None
            for suffix in suffixes:
                yield ImageFeatures(key=key + suffix, boxes=np.array([*boxes.values()]), taps=dict(taps), map=whole)

    with writing(location, cache.recipes.values()) as writer:
        for recipe in merged(cache.recipes.values()):
            writer.write(copies(recipe), recipe)
        writer.commit([_repeated(dataset, suffixes) for dataset in sets])


def _photo_arguments(dataset):
    image = next(image for image, rows in enumerate(dataset.objects_by_image) if len(rows) > 2)
    boxes = (",".join(map(str, box)) for box in dataset.objects.box[dataset.objects_by_image[image]])
    return [Path(dataset.root, dataset.images.file[image]), *(f"--box={box}" for box in boxes)]


def time_commands(location, folder):
    cache, make = Cache(location), ("make", "-s", "-C", Path(__file__).parent.parent)
    found = {
        "--help": run(*ROICACHE, "--help"),
        "info": run(*ROICACHE, "info", cache=location),
        "make info": run(*make, "info", f"CACHE={Path(location).absolute()}"),
        "verify": run(*ROICACHE, "verify", cache=location),
    }
    for task, train, evaluate, photo, options in (
        ("expressions", "train-mattnet", "eval-refcoco", ["ground", "the left one"], {}),
        ("relationships", "train-sta", "eval-sta", ["relate"], {"pretrain_steps": _STEPS}),
    ):
        for name in suitable_sets(cache, task)[:1]:
            place = {"run": folder / task}
            training = {"cache": location, "dataset": name, "steps": _STEPS, **options, **place}
            image, *boxes = _photo_arguments(cache.annotations(name))
            found[f"{train}, {_STEPS} steps"] = run(*ROICACHE, train, "--overwrite", **training)
            found[evaluate] = run(*ROICACHE, evaluate, dataset=name, **place)
            found[f"report of {train}"] = run(*ROICACHE, "report", **place)
            found[photo[0]] = run(*ROICACHE, photo[0], image, *photo[1:], *boxes, **place)
    return found


@click.command()
@click.argument("cache")
@click.option("--times", default=10, show_default=True, help="The temporary folder must hold this many copies.")
def main(cache, times):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        results = [time_commands(cache, folder)]
        if times > 1:
            multiply_cache(Cache(cache), folder / "larger", times)
            results.append(time_commands(folder / "larger", folder))
    header = ["command", "as given", f"{times} times"][: 1 + len(results)]
    lines = [[name, *("{:.2f} s, {:.2f} GB".format(*each[name]) for each in results)] for name in results[0]]
    click.echo(format_table([header, *lines]))


if __name__ == "__main__":
    main()
