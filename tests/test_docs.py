"""The manual's Python examples give the right results, its names exist, and its links lead somewhere."""

import json
import pkgutil
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import REPOSITORY

import roicache
from benchmarks.releases import FORMAT_3
from roicache import Cache, Run, format_results
from roicache.extract.datasets.scenes import COLOURS, HEIGHT, SHAPES, WIDTH

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
LIBRARY = (REPOSITORY / "docs/library.md").read_text()
# Programs that follow the last release's page must keep working. Empty without the history.
RELEASED = subprocess.run(
    ["git", "-C", REPOSITORY, "show", f"{FORMAT_3}:docs/library.md"], capture_output=True, text=True
).stdout
EXAMPLES = {
    f"{name}-{number}": code
    for name, text in ({page.stem: page.read_text() for page in PAGES} | {"released": RELEASED}).items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}
CHECKS = {}
OBJECTS, TRAINING_OBJECTS = 160, 112  # of the 40 scenes
GIVEN_BOXES = [[30, 60, 100, 130], [160, 60, 230, 130]]


def expects(*names):
    """The function gets the example's variables, and `printed`: the arguments of each of its prints."""
    return lambda check: CHECKS.update(dict.fromkeys(names, check))


def annotations():
    return json.loads(Path("demo/data/refcoco/instances.json").read_text())["annotations"]


def stored(tap, name="refcoco"):
    cache = Cache("demo/cache")
    return cache.read(tap, cache.annotations(name).objects.region)


def accuracy(rows, split):
    wanted = split, "annotated", "accuracy"
    return next(r["value"] for r in rows if (r["split"], r["setting"], r["metric"]) == wanted and "baseline" not in r)


def learned_accuracy(found):
    (folder,) = Path("runs").iterdir()
    rows = Run(folder).read_rows()
    assert found.printed == [(format_results(rows),)]
    return accuracy(rows, "testA")


@expects("README-0")
def _a_model_of_looks_beats_chance(found):
    assert learned_accuracy(found) > 40  # chance is 25; the features here come from seeded weights


@expects("own-models-0")
def _a_model_of_places_beats_the_shapes_name(found):
    assert learned_accuracy(found) > 55  # the name alone gives 50


@expects("library-0", "released-0")
def _an_images_boxes(found):
    x, y, width, height = np.array([row["bbox"] for row in annotations() if row["image_id"] == 1]).T
    ((boxes, *shapes),) = found.printed
    np.testing.assert_allclose(boxes, np.column_stack([x, y, x + width, y + height]), atol=1e-3)
    np.testing.assert_array_equal(found.features, stored("c4")[:4])
    channels = found.features.shape[-1]
    assert shapes == [(4, 7, 7, channels), (4, channels)] and found.features.dtype == np.float16


@expects("library-1", "released-1")
def _a_loader_gives_each_training_region_once(found):
    means, rows = stored("c4_mean"), found.batch["object"].numpy()
    assert found.printed == [((TRAINING_OBJECTS, means.shape[1]), (TRAINING_OBJECTS,), (TRAINING_OBJECTS, 4))]
    assert len(set(rows)) == TRAINING_OBJECTS
    np.testing.assert_array_equal(found.batch["c4_mean"], means[rows])


@expects("library-2", "released-2")
def _a_lazy_mean(found):
    cache = Cache("demo/cache")
    values, ((shape, mean),) = cache.read("c3", range(len(cache))), found.printed
    assert shape == values.shape
    np.testing.assert_allclose(mean, values.mean(axis=(0, 1, 2), dtype=float), rtol=1e-3)


@expects("library-3", "released-3")
def _mattnet_trains_on_own_features(found):
    cache = Cache("caches/mine")
    values = cache.read("category_mean", cache.annotations("refcoco").objects.region)
    np.testing.assert_array_equal(values, np.eye(80)[[row["category_id"] - 1 for row in annotations()]])
    run = Run(found.printed[0][0])
    assert run.is_finished and list(run.recipes) == ["category"]


@expects("library-4", "released-5")
def _a_pairs_predicate(found):
    assert sorted(found.relater.predicates) == ["above", "around", "below", "inside", "next to"]
    assert found.chances.shape == (1, 5) and found.chances.min() > 0 and found.chances.sum() == pytest.approx(1, 0.01)
    assert found.printed[0][0] in found.relater.predicates


@expects("released-4")
def _one_of_the_given_boxes(found):
    ((box, weights),) = found.printed
    assert list(box) in GIVEN_BOXES and len(weights) == 3 and sum(weights.values()) == pytest.approx(1, 0.01)


@expects("photos-0")
def _boxes_on_a_photo(found):
    ((x1, y1, x2, y2),), (chosen,) = found.printed
    assert 0 <= x1 < x2 <= WIDTH and 0 <= y1 < y2 <= HEIGHT
    assert len(chosen) == 2 and all(list(box) in GIVEN_BOXES for box in chosen)


@expects("best-relations-0")
def _a_batch_of_pairs_and_a_table(found):
    (shape,), (table,) = found.printed
    assert shape == (8 * 12, 2, stored("roi512_mean", "vg").shape[1])  # every ordered pair of an image's four shapes
    assert re.search(r"test +annotated +R@50", table)


@expects("cache-0")
def _an_images_detections(found):
    assert len(found.boxes) > 0
    np.testing.assert_array_equal(found.boxes, found.cache.annotations("refcoco.detections").objects_of(1).box)


@expects("cache-1")
def _ids_are_the_same_in_another_set(found):
    assert len(set(found.ids)) == 4 and set(found.ids) == set(found.cache.annotations("vg").objects_of(1).region_id)


@expects("cache-2")
def _wide_objects_by_category(found):
    validating = json.loads(Path("demo/data/splits.json").read_text())["val"]
    wide = [row for row in annotations() if row["bbox"][2] > 30 and row["image_id"] not in validating]
    assert found.printed[0][0].to_dict() == Counter(SHAPES[row["category_id"] - 1] for row in wide)


@expects("cache-3")
def _a_tap_of_colours(found):
    assert {"c4", "colour"} <= set(found.printed[0][0])
    colours = stored("colour_mean")
    assert colours.shape == (OBJECTS, 3)
    is_small_square = [SHAPES[row["category_id"] - 1] == "square" and row["bbox"][2] < 40 for row in annotations()]
    misses = np.abs(colours[is_small_square, None] - np.array(list(COLOURS.values()))).max(axis=2).min(axis=1)
    assert np.median(misses) < 45  # a square fills its box, up to a dark outline


@expects("comparing-0")
def _two_rules_compared(found):
    assert found.printed == [(["runs/leftmost", "runs/rightmost"],)]
    first, second = found.comparison.results[:2]
    values = [accuracy(Run(result["run"]).read_rows(), result["split"]) for result in (first, second)]
    assert [first["value"], second["value"], second["difference"]] == pytest.approx([*values, values[1] - values[0]])


@expects("format-0")
def _zarr_alone_finds_a_region(found):
    np.testing.assert_array_equal(found.values[found.row], stored("c4")[0])


@pytest.mark.parametrize("name", sorted(EXAMPLES.keys() | CHECKS.keys()))
def test_example(name, scenes, scene_cache, mattnet_run, sta_run):
    if name.startswith("released") and not RELEASED:
        pytest.skip("needs the git history")
    assert name in EXAMPLES and name in CHECKS, "Each example needs a function that `expects` it, and the reverse."
    for source, target in ((scenes, "data"), (scene_cache, "cache"), (mattnet_run, "mattnet"), (sta_run, "sta")):
        shutil.copytree(source, f"demo/{target}")
    printed = []
    variables = {"__name__": "__main__", "print": lambda *values, **options: printed.append(values)}
    torch.manual_seed(0)
    exec(EXAMPLES[name], variables)
    CHECKS[name](SimpleNamespace(**variables, printed=printed))


def table(page, header):
    """The names in backticks in each cell of the table whose header begins like this."""
    lines = page[page.index(f"| {header}") :].partition("\n\n")[0].splitlines()[2:]
    return [[re.findall(r"`([^`]+)`", cell) for cell in line.strip("|").split("|")] for line in lines]


def test_the_library_page_lists_exactly_the_public_names():
    assert sorted(name for _, names, _ in table(LIBRARY, "For |") for name in names) == sorted(roicache.__all__)
    for (module,), names in table(LIBRARY, "Module"):
        assert all(pkgutil.resolve_name(f"roicache.{module}:{name}") is getattr(roicache, name) for name in names)
    for page in filter(None, (LIBRARY, RELEASED)):
        for _, functions, settings in table(page, "Command"):
            assert all(callable(pkgutil.resolve_name(f"roicache.{path}")) for path in functions + settings)
    assert all(callable(getattr(roicache, name)) for name in roicache.__all__)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", prose(page))
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = page.parent / (file or page.name)
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)) if not leads_somewhere(link)] == []
