"""Whatever was run before, every result is what a plain model of the data says, and no file of the user's is lost.

Only documented commands and names are used. ROICACHE_HISTORIES=100 tries more of them.
"""

import contextlib
import errno
import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from PIL import Image
from support import flags

from roicache.cache_schema import Cache, RoicacheError

SPLITS = {1: "train", 2: "train", 3: "train", 4: "train", 5: "val", 6: "val", 7: "val"}
NOTHING_FOUND = 7  # the detections are perfect on every other image
SMALL, MEDIUM, LARGE = [2, 2, 12, 12], [30, 4, 20, 20], [4, 16, 26, 30]
HISTORIES, STEPS = int(os.environ.get("ROICACHE_HISTORIES", "4")), 12
IMAGES, LIMITS = st.sampled_from(sorted(SPLITS)), st.sampled_from([None, 4, 5])


class Scene(NamedTuple):
    """An image's two objects are `target` and MEDIUM. Its sentences are all about the first."""

    photo: int = 0
    target: tuple = tuple(SMALL)
    sentences: int = 1


def write_photo(path, image, version):
    Image.fromarray(np.random.default_rng([image, version]).integers(256, size=(6, 8, 3), dtype=np.uint8)).resize(
        (64, 48)
    ).save(path)


def write_annotations(folder, scenes):
    images = [{"id": n, "file_name": f"p{n}.png", "split": SPLITS.get(n, "train")} for n in scenes]
    objects = [
        {"id": 10 * n + place, "image_id": n, "category_id": 1, "bbox": box}
        for n, scene in scenes.items()
        for place, box in enumerate((scene.target, MEDIUM))
    ]
    content = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "thing"}]}
    (folder / "instances.json").write_text(json.dumps(content))
    lines = [{"annotation_id": 10 * n, "text": "that one"} for n, s in scenes.items() for _ in range(s.sentences)]
    (folder / "expressions.jsonl").write_text("\n".join(map(json.dumps, lines)))


def true_features(cli, detector):
    """Of every photo with every target, from one clean extraction."""
    kinds = dict(enumerate(itertools.product(SPLITS, (0, 1), map(tuple, (SMALL, LARGE))), 100))
    (folder := Path("everything")).mkdir()
    for n, (image, version, _) in kinds.items():
        write_photo(folder / f"p{n}.png", image, version)
    write_annotations(folder, {n: Scene(target=kind[2]) for n, kind in kinds.items()})
    assert cli("extract", *detector, *flags(dataset="custom", data=folder, cache="truth")).code == 0
    cache = Cache("truth")
    dataset = cache.annotations("custom")
    return {
        kind: {tap: cache.read(tap, dataset.objects_of(n).region).astype("f4") for tap in ("c3", "c4")}
        for n, kind in kinds.items()
    }


@contextlib.contextmanager
def disk_full_after(syncs):
    def sync(handle, calls=itertools.count(), real=os.fsync):  # noqa: B008
        if next(calls) >= syncs:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(handle)

    with mock.patch("os.fsync", sync):
        yield


class History(RuleBasedStateMachine):
    def __init__(self, cli, detector, features):
        super().__init__()
        self.cli, self.detector, self.features = cli, detector, features
        self.home = Path(tempfile.mkdtemp(dir="."))
        self.data, self.cache, self.run = (self.home / name for name in ("data", "cache", "run"))
        self.files = dict.fromkeys(SPLITS, Scene())
        self.cached = {}  # what the cache must hold
        self.trained_on = None
        self.notes = []

    def teardown(self):
        shutil.rmtree(self.home)

    def command(self, name, *more, **options):
        return self.cli(name, *flags(cache=self.cache, **{k: v for k, v in options.items() if v is not None}), *more)

    def must(self, name, *more, **options):
        result = self.command(name, *more, **options)
        assert result.code == 0, result.err
        return result

    def stored_images(self):
        return [int(image_id) for image_id in Cache(self.cache).annotations("custom").images.id]

    def expect_extraction(self, limit):
        """A trial never replaces a fuller set. Which images it takes is its own choice."""
        if (count := limit or len(self.files)) >= len(self.cached):
            self.cached = {n: self.files[n] for n in self.stored_images()}
            assert len(self.cached) == count

    def expect_upkeep(self):
        """Training and scoring first bring the set up to date, at the size that it has."""
        self.expect_extraction(len(self.cached))

    @initialize(limit=LIMITS)
    def begin(self, limit):
        self.data.mkdir()
        for image in SPLITS:
            write_photo(self.data / f"p{image}.png", image, 0)
        write_annotations(self.data, self.files)
        self.extract(limit)
        self.notes = [self.cache / "parts/notes.txt", self.cache / "sets/notes.txt", self.run / "notes.txt"]
        for note in self.notes:
            note.parent.mkdir(exist_ok=True)
            note.write_text("mine")

    @rule(limit=LIMITS)
    def extract(self, limit, detections=None):
        self.must("extract", *self.detector, dataset="custom", data=self.data, limit=limit, detections=detections)
        self.expect_extraction(limit)

    @rule(image=IMAGES, box=st.sampled_from([LARGE, SMALL]), sentences=st.integers(1, 3))
    def edit_annotations(self, image, box, sentences):
        self.files[image] = self.files[image]._replace(target=tuple(box), sentences=sentences)
        write_annotations(self.data, self.files)

    @rule(image=IMAGES)
    def replace_photo(self, image):
        self.files[image] = self.files[image]._replace(photo=1 - self.files[image].photo)
        write_photo(self.data / f"p{image}.png", image, self.files[image].photo)

    @rule(limit=LIMITS, keep_file=st.booleans())
    def import_detections(self, limit, keep_file):
        pairs = itertools.product(SPLITS.keys() - {NOTHING_FOUND}, (SMALL, MEDIUM, LARGE))
        path = self.home / "found.json"
        path.write_text(json.dumps([{"image_id": n, "category_id": 1, "bbox": box, "score": 1} for n, box in pairs]))
        self.extract(limit, path)
        if not keep_file:
            path.unlink()

    @rule(syncs=st.integers(0, 60))
    def interrupt_extraction(self, syncs):
        with disk_full_after(syncs):
            result = self.command("extract", *self.detector, dataset="custom", data=self.data)
        if result.code == 0 or not self.holds(self.cached):  # the set is the old one or the new one, whole
            self.expect_extraction(None)

    @rule(shard=st.integers(0, 9), syncs=st.none() | st.integers(0, 12))
    def damage_and_repair(self, shard, syncs):
        self.extract(len(self.cached) if len(self.cached) < len(self.files) else None)  # a repair needs the same photos
        shards = sorted(self.cache.glob("parts/*/c4/c.*"), key=lambda path: path.stat().st_mtime_ns)
        path = shards[shard % len(shards)]
        path.write_bytes(bytes(byte ^ 255 for byte in path.read_bytes()))
        assert self.command("verify").code == 1
        with contextlib.suppress(RoicacheError):  # it may raise, but never give other values
            assert self.holds(self.cached)
        if syncs is not None:
            with disk_full_after(syncs):
                self.command("verify", "--repair")
            assert self.holds(self.cached, ["c3"])
        self.must("verify", "--repair")
        self.must("verify")

    @rule()
    def train(self):
        result = self.must("train-mattnet", "--overwrite", "--json", dataset="custom", run=self.run, steps=1, width=8)
        self.expect_upkeep()
        self.trained_on = self.cached
        self.check_results(json.loads(result.out))

    @precondition(lambda self: self.trained_on)
    @rule(limit=st.sampled_from([None, 3]))
    def score(self, limit):
        metrics = self.run / "metrics.json"
        before = metrics.read_text()
        rows = json.loads(self.must("eval-refcoco", "--json", run=self.run, limit=limit).out)
        self.expect_upkeep()
        if limit:
            assert metrics.read_text() == before
        else:
            self.check_results(rows)

    def check_results(self, rows):
        def counts(setting, metric, baseline=None):
            wanted = (setting, metric, baseline)
            return [(r["hits"], r["total"]) for r in rows if (r["setting"], r["metric"], r.get("baseline")) == wanted]

        def sentences(keep):
            return sum(scene.sentences for n, scene in self.cached.items() if SPLITS[n] == "val" and keep(n, scene))

        right = sentences(lambda n, scene: list(scene.target) == LARGE)
        assert counts("annotated", "accuracy", "largest box") == [(right, sentences(lambda n, scene: True))]
        looked_at = self.detected_on()
        found = sentences(lambda n, scene: n in looked_at - {NOTHING_FOUND})
        total = sentences(lambda n, scene: n in looked_at)
        assert counts("detected", "ceiling") == [(found, total)] * bool(total)
        notes = " ".join(rows[0].get("notes", ()))
        assert ("only a part" in notes) == (len(self.trained_on) < len(self.files))
        assert ("has changed" in notes) == (self.trained_on != self.cached)

    def detected_on(self):
        cache = Cache(self.cache)
        if "custom.detections" not in cache.sets:
            return set()
        ours, theirs = (cache.annotations(name).images for name in ("custom", "custom.detections"))
        return {int(n) for n, _ in set(zip(ours.id, ours.key)) & set(zip(theirs.id, theirs.key))}

    def holds(self, scenes, taps=("c3", "c4")):
        cache = Cache(self.cache)
        dataset = cache.annotations("custom")
        counts = np.bincount(dataset.objects.image[dataset.expressions.object]).tolist()
        if dict(zip(self.stored_images(), counts)) != {n: scene.sentences for n, scene in scenes.items()}:
            return False
        return all(
            np.allclose(cache.read(tap, dataset.objects_of(n).region), self.features[n, *scene[:2]][tap], 0.13, 1e-3)
            for n, scene in scenes.items()
            for tap in taps
        )

    @invariant()
    def the_cache_holds_the_true_features_and_the_users_files_are_there(self):
        assert self.holds(self.cached)
        assert all(note.read_text() == "mine" for note in self.notes)


def test_any_history_gives_the_results_of_its_data(cli, tiny):
    detector = flags(**tiny, precision="fp32")
    features = true_features(cli, detector)
    history = History(cli, detector, features)  # first, one in which every rule comes
    for step, *arguments in [
        (history.begin, 4),
        (history.import_detections, 4, False),
        (history.train,),
        (history.edit_annotations, 5, LARGE, 2),
        (history.interrupt_extraction, 9),
        (history.extract, None),
        (history.extract, 4),
        (history.score, None),
        (history.replace_photo, 6),
        (history.score, 3),
        (history.damage_and_repair, 0, 3),
    ]:
        step(*arguments)
        history.the_cache_holds_the_true_features_and_the_users_files_are_there()
    options = settings(
        max_examples=HISTORIES,
        stateful_step_count=STEPS,
        phases=[Phase.generate],  # a step takes too long for shrinking
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(lambda: History(cli, detector, features)), settings=options)
