"""A cache over time: ids and numbers, more taps, removal, and what belongs to the user."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from support import committed_parts, random_cache, snapshot

from roicache.cache_schema import (
    AnnotationSet,
    Cache,
    Images,
    InputError,
    Objects,
    Recipe,
    RecipeError,
    RoicacheError,
    gc,
    region_ids,
    remove,
    verify,
    write_features,
)
from roicache.cache_schema.detections import detections_of
from roicache.cache_schema.store.storage import LocalStorage
from roicache.pipelines.torch_data import RegionDataset

SHAPES = {"grid": (2, 2, 64), "vector": (64,)}


def boxes_set(name, spots, root=""):
    """A box for each (image, corner)."""
    image, corner = np.array(spots).T
    images = Images(id=range(4), file=[f"{number}.jpg" for number in range(4)], size=[(99, 99)] * 4)
    objects = Objects(image=image, box=corner[:, None] + np.array([0, 0, 9, 9]))
    return AnnotationSet(name=name, images=images, objects=objects, root=root)


def values_of(ids, tap):
    """They depend on the region alone, and do not compress."""
    rows = [np.random.default_rng([region, len(tap)]).normal(size=SHAPES[tap]) for region in ids]
    return np.float16(rows)


def write(cache, annotations, tap):
    recipe = Recipe(taps={tap: SHAPES[tap]}, model={"name": tap})
    return write_features(cache, annotations, lambda _, objects: {tap: values_of(objects.region_id, tap)}, recipe)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(steps):
    """From some write on, nothing more reaches the disk: not even the cleaning up."""

    def counted(method):
        def call(*arguments):
            nonlocal steps
            if (steps := steps - 1) < 0:
                raise Killed
            return method(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("publish", "remove"):
            patch.setattr(LocalStorage, name, counted(getattr(LocalStorage, name)))
        yield


names, taps = st.sampled_from("ab"), st.sampled_from(list(SHAPES))
spots = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=6)
steps = st.tuples(
    st.sampled_from(["write"] * 4 + ["set", "tap", "gc"]), names, taps, spots, st.sampled_from([99, 99, 0, 1, 2, 3])
)


@settings(max_examples=10)
@given(st.lists(steps, min_size=4, max_size=8))
def test_a_number_never_reads_another_region_whatever_happens(history):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda handle: None)
        cache, seen = write(folder, boxes_set("a", [(0, 0), (1, 1)]), "grid"), {}
        for action, name, tap, chosen, patience in history:
            with killed_after(patience):
                if action == "write":
                    assert tap in write(folder, boxes_set(name, chosen), tap).taps_of(name)
                else:
                    remove(
                        folder,
                        {name} & cache.sets.keys() if action == "set" else (),
                        {tap} & cache.taps.keys() if action == "tap" else (),
                    )
            before, cache = cache, Cache(folder)
            assert not verify(folder).damaged
            for name in cache.sets:
                objects = cache.annotations(name).objects
                assert all(seen.setdefault(n, i) == i for n, i in zip(objects.region, objects.region_id))
                assert cache.numbers(objects.region_id).tolist() == objects.region.tolist()
                if name in before.sets and before.sets[name].folder == cache.sets[name].folder:
                    assert set(cache.taps_of(name)) >= before.taps.keys() & cache.taps.keys() & set(
                        before.taps_of(name)
                    )
            for tap in cache.taps:
                kept = [number for number in seen if cache.has(tap, [number])[0]]
                expected = values_of([seen[number] for number in kept], tap)
                np.testing.assert_array_equal(cache.read(tap, kept).ravel(), expected.ravel())
            for name in cache.sets:  # so that `before` has read what it is compared by
                cache.taps_of(name)


def test_ids_are_the_same_in_every_cache_and_accepted_everywhere():
    spots = [(0, 0), (0, 1), (2, 0)]
    write("one", boxes_set("other", [(3, 3)]), "grid")
    one, two = write("one", boxes_set("a", spots), "grid"), write("two", boxes_set("b", spots[::-1]), "grid")
    dataset = one.annotations("a")
    ids = dataset.objects.region_id
    assert ids.tolist() == two.annotations("b").objects.region_id[::-1].tolist()
    assert (
        ids[2] == region_ids(dataset.images.key[2], [0, 0, 9, 9]) == region_ids(dataset.images.key[2], [-0.0, 0, 9, 9])
    )
    assert region_ids("key", [1, 2, 3, 4]).tolist() == [5622364878507656751]  # users store them
    for found in (
        two.read("grid", ids),
        next(two.batches(["grid"], [ids.tolist()]))["grid"],
        two.to_dask("grid", ids).compute(scheduler="sync"),
    ):
        np.testing.assert_array_equal(found, values_of(ids, "grid"))
    assert RegionDataset(one, "a", ["grid"])[1]["region_id"] == ids[1] == one.ids(dataset.objects.region)[1]
    with pytest.raises(InputError, match="no region with the id"):
        two.read("grid", one.annotations("other").objects.region_id)
    with pytest.raises(InputError, match="became floats"):
        two.read("grid", ids.astype(float))


def test_a_vector_tap_is_added_once_and_stock_readers_see_it():
    dataset = boxes_set("a", [(0, 0), (1, 1), (1, 2)])
    write("c", dataset, "grid")
    before, parts = snapshot("c"), committed_parts("c")
    cache = write("c", dataset, "vector")
    assert snapshot("c").items() > before.items() and (len(cache), cache.taps["vector"]) == (3, (1, 1, 64))
    (name,) = committed_parts("c") - parts
    assert not Path("c/parts", name, "vector_mean").exists()
    expected = values_of(cache.annotations("a").objects.region_id, "vector")
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(Path("c/parts", name, "vector").absolute())}}
    stock = zarr.open_group("c", mode="r")[f"parts/{name}/vector"][...], tensorstore.open(spec).result().read().result()
    for found in (*stock, cache.read("vector", range(3)), cache.read("vector_mean", range(3))):
        np.testing.assert_array_equal(found.reshape(3, 64), expected)
    with pytest.raises(RecipeError, match="The tap vector"):
        write_features("c", dataset, None, Recipe(taps={"vector": (64,)}))
    with pytest.raises(InputError, match="cannot be called boxes"):
        write_features("c", dataset, None, Recipe(taps={"boxes": (4,)}))


@pytest.mark.parametrize("place", ["file", "root", "name"])
def test_absent_files_do_not_share_their_values(place):
    for number, kind in enumerate(["cats", "dogs"]):
        file = {"file": f"{kind}/1.jpg", "root": "1.jpg", "name": ""}[place]
        images, objects = Images(id=[1], file=[file], size=[(9, 9)]), Objects(image=[0], box=[(0, 0, 5, 5)])
        dataset = AnnotationSet(name=kind, images=images, objects=objects, root=kind * (place == "root"))
        cache = write_features("c", dataset, lambda *_, n=number: {"v": [[n]]}, Recipe(taps={"v": (1,)}))
    assert [cache.read("v_mean", cache.annotations(kind).objects.region).item() for kind in ("cats", "dogs")] == [0, 1]
    cache = write_features("c", dataset.replace(name="dogs.detections"), None, cache.recipes["v"])
    assert detections_of(cache, cache.annotations("dogs")).detected_on.all()


def test_an_open_cache_is_a_snapshot_until_gc():
    reader = write("c", boxes_set("a", [(0, 0), (1, 1)]), "grid")
    late = Cache("c")
    write("c", boxes_set("a", [(2, 2)]), "grid")
    objects = reader.annotations("a").objects
    np.testing.assert_array_equal(reader.read("grid", objects.region), values_of(objects.region_id, "grid"))
    gc("c")
    for stale in (lambda: late.annotations("a"), lambda: late.read("grid", [0])):
        with pytest.raises(RoicacheError, match="Open it again"):
            stale()
    with pytest.raises(InputError, match="Region 0 was removed"):
        write("c", boxes_set("b", [(3, 3)]), "grid").read("grid", [0])


def test_a_users_files_are_kept_by_everything():
    write("c", boxes_set("a", [(0, 0)]), "grid")
    part, version = min(committed_parts("c")), Cache("c").sets["a"].folder
    shutil.copytree(f"c/parts/{part}", "c/parts/backup")
    shutil.copytree("c/sets/a", "c/sets/a.backup")
    zarr.create_array("c/sets/mine", data=np.arange(3))
    for folder in (
        "",
        "parts",
        "parts/mine",
        f"parts/{part}",
        "parts/part-00000000",
        "sets",
        "sets/x",
        "sets/a",
        version,
        "catalog",
    ):
        Path("c", folder).mkdir(exist_ok=True)
        Path("c", folder, "notes.txt").write_text("mine")
    theirs = {
        path: digest
        for path, digest in snapshot("c").items()
        if any(w in str(path) for w in ("notes", "backup", "mine"))
    }
    write("c", boxes_set("a", [(1, 1)]), "grid")
    found = verify("c")
    assert (found.damaged, found.unfinished) == ({}, [])
    assert remove("c", ["a"], ["grid"]).is_done and not gc("c").items
    assert snapshot("c").items() > theirs.items() and not (Cache("c").sets or len(Cache("c").regions()))


def test_a_lost_part_is_written_again_under_its_old_numbers():
    dataset = boxes_set("a", [(0, 0), (1, 1)])
    write("c", dataset, "grid")
    shutil.rmtree(Path("c/parts", min(committed_parts("c"))))
    cache = write("c", dataset, "grid")
    assert (len(cache), verify("c").damaged) == (2, {})
    np.testing.assert_array_equal(cache.read("grid", [0, 1]), values_of(cache.ids([0, 1]), "grid"))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_or_folder_syncs(monkeypatch, code):
    def lacking(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", lacking)
    monkeypatch.setattr(os, "fsync", lambda handle: stat.S_ISDIR(os.fstat(handle).st_mode) and lacking())
    cache, values = random_cache("c")
    np.testing.assert_array_equal(cache.read("grid", range(12)), np.float16(values))


def test_short_summaries_and_pandas(scene_cache):
    cache = Cache(scene_cache)
    dataset = cache.annotations("vg")
    for text in (repr(cache), cache._repr_html_(), repr(dataset), repr(dataset.objects)):
        assert len(text) < 500 and ("160 objects" in text or "160 rows" in text)
    frames = dataset.to_pandas()
    objects = frames["objects"]
    assert objects[["x1", "y1", "x2", "y2"]].to_numpy().tolist() == dataset.objects.box.tolist()
    assert objects.category_name[5] == dataset.categories[dataset.objects.category[5]]
    np.testing.assert_array_equal(cache.read("c4", objects.region_id), cache.read("c4", dataset.objects.region))
    validating = set(np.flatnonzero(frames["images"].validates))
    training = RegionDataset(cache, "vg", [], split="train", validates=False)
    assert validating and not validating & set(dataset.objects.image[training.rows]) and len(training)
