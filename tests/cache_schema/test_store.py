import itertools
import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import blosc2
import dask.array
import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given
from hypothesis import strategies as st
from support import committed_parts, random_cache, snapshot

from roicache.cache_schema import (
    Cache,
    DamagedCacheError,
    InputError,
    Objects,
    Recipe,
    RecipeError,
    verify,
    write_features,
)
from roicache.cache_schema.store import zarr_format
from roicache.cache_schema.store.catalog import FORMAT_VERSION
from roicache.cache_schema.store.encoding import to_stored
from roicache.cache_schema.summary import summarise
from roicache.runtime.threads import bounded_map


def read_everything(location):
    cache = Cache(location)
    for name in cache.sets:
        for array in cache.recipe.arrays:
            cache.read(array, cache.annotations(name).objects.region)
    return cache.snapshot.ids


@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 5)), min_size=1, max_size=3), st.randoms(use_true_random=False)
)
def test_any_regions_in_any_order_read_back(shapes, random):
    with tempfile.TemporaryDirectory() as folder:
        written = [
            random_cache(folder, *shape, seed=n, name=f"s{n}", dtype="float32")[1] for n, shape in enumerate(shapes)
        ]
        cache, values = Cache(folder), np.concatenate(written)
        regions = np.concatenate([cache.annotations(f"s{n}").objects.region for n in range(len(shapes))])
        rows = random.choices(range(len(values)), k=random.randrange(30))
        np.testing.assert_array_equal(cache.read("grid", regions[rows]), values[rows])
        np.testing.assert_allclose(cache.read("grid_mean", regions[rows]), values[rows].mean(axis=(1, 2)), atol=1e-6)


@given(st.floats(-3e4, 3e4, width=32), st.integers(1, 10))
def test_rounding_keeps_the_stated_bits(value, bits):
    stored = to_stored(np.float32([value]), Recipe(taps={}, mantissa_bits=bits), "tap")
    assert abs(float(stored[0]) - value) <= max(abs(value), 2**-14) * (2 ** -(bits + 1) + 2**-11)
    assert stored.view(np.uint16)[0] % (1 << (10 - bits)) == 0


@given(st.integers(0, 99), st.sampled_from([0.01, 1, 1000]), st.sampled_from([0.1, 0.5, 1]))
def test_even_steps_keep_each_cell_as_exact_whatever_its_size(seed, scale, density):
    random = np.random.default_rng(seed)
    cells = np.float32(random.normal(size=(3, 512)) * (random.random((3, 512)) < density) * [[0], [scale], [1]])
    stored = to_stored(cells, Recipe(taps={}, cell_step=0.09), "tap")
    assert (np.linalg.norm(stored - cells, axis=1) <= 0.045 * np.linalg.norm(cells, axis=1)).all()
    assert max(len(np.unique(cell)) for cell in stored) < 128
    np.testing.assert_array_equal(to_stored(cells, Recipe(taps={}, cell_step=0.09), "tap_mean"), np.float16(cells))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rounding", [{"mantissa_bits": 4}, {"cell_step": 0.09}])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e6, 65500])
def test_values_that_cannot_be_stored_are_an_error(value, rounding):
    with pytest.raises(InputError, match="NaN, infinite or too large"):
        to_stored(np.float32([1, value]), Recipe(taps={}, **rounding), "tap")


def test_large_reads_use_threads_and_prefetch_in_order(tmp_path):
    cache, values = random_cache(tmp_path, images=20, boxes=10, shape=(7, 7, 256))
    batches = [np.random.default_rng(seed).permutation(200) for seed in range(4)]
    for rows, batch in zip(batches, cache.batches(["grid"], batches), strict=True):
        np.testing.assert_array_equal(batch["grid"], values[rows].astype(np.float16))
    assert not blosc2.set_releasegil(False)  # as it was before


def test_a_queue_never_runs_far_ahead_of_its_consumer():
    drawn = []
    with ThreadPoolExecutor(2) as pool:
        for item in bounded_map(lambda x: x, (drawn.append(x) or x for x in range(50)), pool, depth=3):
            assert len(drawn) <= item + 4


@pytest.mark.filterwarnings("error")
def test_stock_readers_see_the_same_values(scene_cache):
    cache, root = Cache(scene_cache), zarr.open_group(scene_cache, mode="r")
    arrays = {name: node[...] for name, node in root.members(max_depth=None) if isinstance(node, zarr.Array)}
    assert len(arrays) > 50
    for part, tap in itertools.product(cache.snapshot.parts, cache.region_taps):
        path, ours = f"{scene_cache}/parts/{part.name}/{tap}", cache.read(tap, part.ids)
        np.testing.assert_array_equal(arrays[f"parts/{part.name}/{tap}"], ours)
        np.testing.assert_array_equal(dask.array.from_zarr(path).compute(scheduler="sync"), ours)
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": path}}
        np.testing.assert_array_equal(tensorstore.open(spec).result().read().result(), ours)
    np.testing.assert_array_equal(cache.to_dask("c3")[5:9].compute(scheduler="sync"), cache.read("c3", range(5, 9)))


@pytest.mark.parametrize("codec", ["blosc", "zstd"])
def test_dense_and_sparse_chunks_read_back_with_any_reader(tmp_path, codec):
    values = np.random.default_rng(0).random((4, 7, 7, 256)).astype(np.float16)
    values[1] *= values[1] > 0.95
    values[2] = 0
    annotations = random_cache(tmp_path / "boxes", images=1)[0].annotations("mine")
    recipe = Recipe(taps={"grid": values.shape[1:]}, codec=codec)
    cache = write_features(tmp_path / "c", annotations, lambda path, objects: {"grid": values[objects.id]}, recipe)
    path = str(shard(tmp_path / "c").parent)
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": path}}
    for found in (
        cache.read("grid", range(4)),
        cache.read("grid", [0, 1, 2, 3] * 25)[-4:],
        zarr.open(path)[...],
        tensorstore.open(spec).result().read().result(),
    ):
        np.testing.assert_array_equal(found, values)
    assert len(zarr_format.encode_chunk(values[1], codec)) < 0.12 * values[1].nbytes


def test_a_cache_keeps_its_codec(tmp_path):
    random_cache(tmp_path, codec="zstd")
    cache, values = random_cache(tmp_path, seed=1, name="more")
    assert [part.record.taps["grid"].codec for part in cache.snapshot.parts] == ["zstd", "zstd"]
    np.testing.assert_array_equal(cache.read("grid", cache.annotations("more").objects.region), np.float16(values))
    with pytest.raises(InputError, match="blosc or zstd"):
        Recipe(taps={}, codec="gzip")


def shard(folder, index=0, array="grid"):
    return sorted(Path(folder).glob(f"parts/*/{array}/c.*"))[index]


def swap(a, b):
    first = a.read_bytes()
    a.write_bytes(b.read_bytes())
    b.write_bytes(first)


DAMAGE = {
    "truncated shard": lambda c: shard(c).write_bytes(shard(c).read_bytes()[:-9]),
    "empty shard": lambda c: shard(c).write_bytes(b""),
    "deleted shard": lambda c: shard(c).unlink(),
    "swapped shards": lambda c: swap(shard(c, 0), shard(c, 1)),
    "swapped checksums": lambda c: swap(shard(c, 0, "checksums_grid"), shard(c, 1, "checksums_grid")),
    "swapped records": lambda c: swap(*(shard(c, index).parents[1] / "zarr.json" for index in (0, 1))),
    "deleted record": lambda c: (shard(c).parents[1] / "zarr.json").unlink(),
    "missing part": lambda c: shutil.rmtree(shard(c).parents[1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_by_reading_and_by_verify(tmp_path, damage):
    for seed in range(2):
        random_cache(tmp_path, seed=seed, name=f"s{seed}")
    assert shard(tmp_path, 0).stat().st_size == shard(tmp_path, 1).stat().st_size  # so the size gives no swap away
    parts = committed_parts(tmp_path)
    DAMAGE[damage](tmp_path)
    with pytest.raises(DamagedCacheError, match="|".join(parts)):
        read_everything(tmp_path)
    assert f"parts/{min(parts)}" in verify(tmp_path).damaged


def test_every_flipped_byte_of_a_shard_or_record_is_noticed(tmp_path):
    random_cache(tmp_path, images=1, boxes=2)
    for path, step in (
        (shard(tmp_path), 1),
        (shard(tmp_path).parents[1] / "zarr.json", 23),
        (tmp_path / "zarr.json", 5),
    ):
        whole = path.read_bytes()
        for at in range(0, len(whole), step):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(DamagedCacheError):
                read_everything(tmp_path)
        path.write_bytes(whole)


def test_verify_notices_a_flipped_byte_in_any_file(tmp_path):
    random_cache(tmp_path)
    for path in (path for path in tmp_path.glob("*/*/**/*") if path.is_file()):
        whole = path.read_bytes()
        path.write_bytes(bytes([whole[0] ^ 1]) + whole[1:])
        assert verify(tmp_path).damaged, path
        path.write_bytes(whole)
    assert not verify(tmp_path).damaged


def test_an_unfinished_part_is_invisible_and_cleared(tmp_path):
    cache, _ = random_cache(tmp_path)
    torn = shutil.copytree(shard(tmp_path).parents[1], tmp_path / "parts" / "part-0123abcd")
    (torn / "zarr.json").unlink()
    assert len(Cache(tmp_path)) == len(cache)
    assert verify(tmp_path).unfinished == ["parts/part-0123abcd"]
    random_cache(tmp_path)
    assert not torn.exists()


def test_writing_again_changes_nothing_and_another_recipe_is_refused(tmp_path):
    random_cache(tmp_path, model={"net": "a"})
    before = snapshot(tmp_path)
    random_cache(tmp_path, model={"net": "a"})
    with pytest.raises(RecipeError, match=r"model\.net is a there and b here"):
        random_cache(tmp_path, model={"net": "b"})
    assert snapshot(tmp_path) == before


def test_own_features_need_no_image_file(tmp_path):
    annotations = random_cache(tmp_path / "boxes")[0].annotations("mine")
    annotations.images = annotations.images.replace(error=["the file is missing"] * 3)  # as a dataset's reader says
    cache = write_features(
        tmp_path / "c", annotations, lambda *_: {"grid": np.ones((4, 1, 1, 2))}, Recipe(taps={"grid": (1, 1, 2)})
    )
    assert (len(cache), summarise(cache)["sets"]["mine"]["failed_images"]) == (12, 0)


def test_a_failing_feature_function_leaves_no_part(tmp_path):
    cache, _ = random_cache(tmp_path)
    annotations, before = cache.annotations("mine"), snapshot(tmp_path)
    annotations.objects.box += 20
    with pytest.raises(InputError, match="Image mine0 of mine: Tap grid needs shape"):
        write_features(tmp_path, annotations, lambda path, objects: {"grid": np.zeros((1, 1))}, cache.recipe)
    assert snapshot(tmp_path) == before


def test_other_folders_and_newer_formats_are_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="not a cache"):
        random_cache(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    random_cache(tmp_path / "c")
    record = json.loads((tmp_path / "c/zarr.json").read_text())["attributes"]["roicache"]
    (tmp_path / "c/zarr.json").write_bytes(zarr_format.group_metadata({**record, "format": FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="upgrade"):
        Cache(tmp_path / "c")


def test_wrong_requests_are_named(tmp_path):
    cache, _ = random_cache(tmp_path)
    with pytest.raises(InputError, match="no region -1"):
        cache.read("grid", [0, -1])
    with pytest.raises(InputError, match="Did you mean 'grid'"):
        cache.read("gird", [0])
    with pytest.raises(InputError, match="shape"):
        Objects(image=[0, 0], box=[[0, 0, 1, 1]])
