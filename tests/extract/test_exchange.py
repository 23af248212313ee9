"""`export` and `import`. The readers and writers here follow those of the tools that the layouts are named after."""

import base64
import csv
import json
import os
import pickle
import sys
from pathlib import Path

import h5py
import lmdb
import msgspec
import numpy as np
import pytest
from support import flags, snapshot

from roicache.cache_schema import AnnotationSet, Cache, Images, Objects, Recipe, write_features
from roicache.extract.exchange import export, writers

BOTTOM_UP = ["image_id", "image_w", "image_h", "num_boxes", "boxes", "features"]
LXMERT = ["img_id", "img_h", "img_w", "objects_id", "objects_conf", "attrs_id", "attrs_conf", *BOTTOM_UP[3:]]
LAYOUTS = [(kind, layout) for kind, layouts in writers.WRITERS.items() for layout in layouts]
SIZE, CHANNELS = (640, 481), 6


def cached(location, name, counts, ids=None, scores=None, seed=0):
    """Each image's boxes, features and classes, by id."""
    random, total = np.random.default_rng(seed), sum(counts)
    start, values = random.uniform(0, 300, (total, 2)), random.normal(size=(total, CHANNELS)).astype("f2")
    objects = Objects(
        image=np.arange(len(counts)).repeat(counts),
        box=np.hstack([start, start + random.uniform(2, 99, (total, 2))]),
        category=random.integers(3, size=total),
        score=scores,
        id=range(total),
    )
    images = Images(id=ids or range(10, 10 + len(counts)), size=[SIZE] * len(counts))
    dataset = AnnotationSet(name=name, images=images, objects=objects, categories=["a", "b", "c"])
    write_features(location, dataset, lambda path, rows: {"v": values[rows.id]}, Recipe(taps={"v": (CHANNELS,)}))
    return contents(location, name, "v")


def contents(location, name, tap="imported"):
    cache = Cache(location)
    dataset = cache.annotations(name)
    objects = {image_id: dataset.objects_of(image_id) for image_id in dataset.images.id}
    return {i: (o.box, cache.read(f"{tap}_mean", o.region), o.category) for i, o in objects.items()}


def assert_same(ours, theirs, fields=3):
    np.testing.assert_equal(*({name: each[:fields] for name, each in side.items()} for side in (ours, theirs)))


def read_as_its_tool_does(kind, layout, path):
    """Each image's boxes, features and classes."""
    if kind == "tsv":
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file, LXMERT if layout == "lxmert" else BOTTOM_UP, delimiter="\t"))
        assert all(tuple(int(r.get(f"img_{s}") or r[f"image_{s}"]) for s in "wh") == SIZE for r in rows)

        def array(row, name, dtype, *shape):
            return np.frombuffer(base64.b64decode(row[name]), dtype).reshape(int(row["num_boxes"]), *shape)

        return {
            row.get("img_id") or row["image_id"]: (array(row, "boxes", "f4", 4), array(row, "features", "f4", -1))
            + ((array(row, "objects_id", "i8"),) if layout == "lxmert" else ())
            for row in rows
        }
    if kind == "hdf5":
        index = pickle.loads(path.with_name(f"{path.stem}_imgid2idx.pkl").read_bytes())
        with h5py.File(path) as file:
            rows = {str(i): slice(*file["pos_boxes"][n]) if "pos_boxes" in file else n for i, n in index.items()}
            np.testing.assert_allclose(file["spatial_features"][..., :4] * (SIZE * 2), file["image_bb"], rtol=1e-6)
            return {
                i: tuple(file[key][n] for key in ("image_bb", "image_features", "objects_id")) for i, n in rows.items()
            }
    if kind == "npz":
        items = {file.stem: dict(np.load(file)) for file in path.glob("*.npz")}
    else:
        with lmdb.open(str(path / "feat_numbb100" if layout == "uniter" else path), readonly=True, lock=False) as env:
            stored = dict(env.begin().cursor())
        if layout == "mmf":
            items = {key.decode(): pickle.loads(stored[key]) for key in pickle.loads(stored[b"keys"])}
            assert all((item["image_width"], item["image_height"]) == SIZE for item in items.values())
            return {name: (item["bbox"], item["features"], item["objects"]) for name, item in items.items()}
        packed = {name[:-4]: msgspec.msgpack.decode(stored[name.encode()]) for name in json.loads(stored[b"__keys__"])}
        items = {
            name: {key: np.ndarray(a[b"shape"], a[b"type"], a[b"data"]) for key, a in arrays.items() if a[b"nd"]}
            for name, arrays in packed.items()
        }
    for item in items.values():
        assert all(values.ndim in (1, 2) and len(values) == len(item["conf"]) for values in item.values())
        np.testing.assert_allclose(item["norm_bb"][:, 4:] * SIZE, item["bbox"][:, 2:] - item["bbox"][:, :2], atol=1e-3)
    return {name: (item["bbox"], item["features"], item["objects_id"]) for name, item in items.items()}


@pytest.mark.parametrize("counts", [(3, 3, 3, 3), (2, 5, 1, 3)])
@pytest.mark.parametrize(("kind", "layout"), LAYOUTS)
def test_an_interrupted_export_goes_on_is_read_by_its_tool_and_comes_back(cli, kind, layout, counts, monkeypatch):
    def write(self, records, *place):
        reached = whole_write(self, records, *place)
        written.append(records[0].name)
        if len(written) == 3:  # its bytes are there, but not the record of them
            raise KeyboardInterrupt
        return reached

    expected, out, written = cached("ours", "mine", counts), Path(f"out.{kind}"), []
    whole_write = writers.WRITERS[kind][layout].write
    monkeypatch.setattr(writers.WRITERS[kind][layout], "write", write)
    monkeypatch.setattr(export, "_BLOCK_VALUES", 1)
    command = ["export", *flags(cache="ours", format=kind, layout=layout, out=out)]
    assert cli(*command).code == 130 and [path.name for path in Path().glob("out*")] == [f"{out}.partial"]
    assert cli(*command).code == 0 and written == ["10", "11", "12", "12", "13"] and not any(Path().glob("*.partial"))
    fields = 2 if (kind, layout) == ("tsv", "bottom-up") else 3
    assert_same(read_as_its_tool_does(kind, layout, out), expected, fields)
    assert cli("import", out, "--cache", "back").code == 0
    assert_same(contents("back", "out"), expected, fields)
    assert (Cache("back").annotations("out").images.size == SIZE).all()


def test_boxes_are_chosen_by_bottom_up_attentions_rule(cli):
    cached("ours", "mine", (1, 1, 1), seed=1)
    assert "has none" in cli("export", *flags(cache="ours", boxes=2)).err
    scores = [0.1, 0.9, 0.15, 0.05, *[0.3, 0.2, 0.19, 0.8], *[0.5, 0.6, 0.7, 0.8, 0.9], 0.4]
    found = cached("ours", "mine.detections", (4, 4, 5, 1), scores=scores)
    for boxes, rows in {"2-4": [[1, 2], [3, 0, 1], [4, 3, 2, 1], [0]], "2": [[1, 2], [3, 0], [4, 3], [0]]}.items():
        assert "1 images have fewer than 2" in cli("export", *flags(cache="ours", boxes=boxes, out=boxes)).out
        chosen = {name: tuple(values[each] for values in found[name]) for name, each in zip(found, rows)}
        assert_same(read_as_its_tool_does("tsv", "lxmert", Path(boxes)), chosen)
    assert cli("import", "2", "--cache", "back").code == 0
    assert Cache("back").annotations("2").objects_of(10).score.tolist() == pytest.approx([0.9, 0.15])


@pytest.mark.parametrize("kind", writers.WRITERS)
def test_only_what_an_export_writes_is_replaced_and_only_when_asked(cli, kind):
    cached("ours", "mine", (2, 2), ids=["../up", 'a "b"'])
    command = ["export", *flags(cache="ours", format=kind, out="sub/out")]
    assert cli(*command).code == 0 and "--overwrite" in cli(*command).err and cli(*command, "--overwrite").code == 0
    assert cli("import", "sub/out", "--cache", "back").code == 0 and set(contents("back", "out")) == {"../up", 'a "b"'}
    for folder in ("mine", "other.partial"):
        Path(folder).mkdir()
        Path(folder, "notes.npz").write_text("mine")
    before = snapshot(".")
    for out in ("mine", "other"):
        assert "in the way" in cli(*command, "--out", out, "--overwrite").err
    assert snapshot(".") == before


def write_tsv(path, images, encode=lambda values: base64.b64encode(values).decode()):
    with Path(path).open("w", newline="") as file:
        for name, (boxes, features, *_) in images:
            cells = [encode(np.asarray(values, "f4").tobytes()) for values in (boxes, features)]
            csv.writer(file, delimiter="\t").writerow([name, *SIZE, len(boxes), *cells])


@pytest.mark.parametrize("cut", [3, 18, 34, 60, 150])
def test_a_dump_with_repeats_and_a_torn_last_row(cli, cut):
    boxes = np.float32([[0, 0, 0, 0], [-3, 1, 700, 9.1], [0, 0, 0, 0]])  # as they are: not clipped
    images = {str(n): (boxes, np.float32([[n] * 4, [1, 2, 3, 4], [n] * 4])) for n in range(3)}
    write_tsv("a.tsv", [*images.items(), ("1", images["1"]), ("9", images["1"])], base64.b64encode)
    os.truncate("a.tsv", Path("a.tsv").stat().st_size - cut)
    result = cli("import", "a.tsv")
    assert result.code == 0 and "1 entries repeat" in result.out and ("line 5" in result.out or cut == 150)
    assert_same(contents("caches/imported", "a"), images, 2)
    assert len(Cache("caches/imported")) == 6


def test_a_damaged_row_in_the_middle_is_named(cli):
    write_tsv("a.tsv", cached("ours", "mine", (2, 2, 2)).items())
    lines = Path("a.tsv").read_text().splitlines()
    Path("a.tsv").write_text("\n".join([lines[0], lines[1][:-32], lines[2]]))
    assert "a.tsv, line 2, has features of (3,), not of (6,)" in cli("import", "a.tsv").err
    assert cli("import", "a.tsv", "--skip-damaged").code == 0 and list(contents("caches/imported", "a")) == ["10", "12"]


def test_a_dump_joins_the_images_of_a_dataset_and_never_reads_as_another(cli):
    images = cached("ours", "mine", (2, 3))
    for file, factor in (("a.tsv", 2), ("b.tsv", 4)):
        write_tsv(
            file, [(n, (boxes, factor * values)) for n, (boxes, values, _) in [*images.items(), ("7", images["10"])]]
        )
    command = ["import", "--cache", "ours", "--dataset", "mine"]
    for _ in range(2):
        assert "1 entries fit no readable image" in cli(*command, "a.tsv").out and len(Cache("ours")) == 5
    np.testing.assert_array_equal(contents("ours", "mine")["11"][1], 2 * images["11"][1])
    assert "already has a set mine.detections" in cli(*command, "b.tsv").err
    assert "holds other features of image 10" in cli(*command, "b.tsv", "--overwrite").err


@pytest.mark.parametrize("protocol", [2, 5])
def test_dumps_of_other_tools_with_pickled_values(cli, protocol):
    boxes, values, classes = (images := cached("ours", "mine", (3,)))["10"]
    chances, sizes = np.eye(4)[classes + 1], {"image_width": np.int64(SIZE[0]), "image_height": SIZE[1]}
    for folder in ("mmf", "milvlg", "uniter"):
        Path(folder).mkdir()
    np.save("mmf/10.npy", np.asfortranarray(values, ">f4"))
    np.save("mmf/10_info.npy", {"bbox": boxes, "cls_prob": chances, **sizes})
    np.savez_compressed("milvlg/10", x=values, bbox=boxes, image_w=640, image_h=481, info={"objects_id": classes})
    np.savez("uniter/10", features=values, norm_bb=boxes / np.float32(SIZE * 2), soft_labels=chances)
    with lmdb.open("old", subdir=False) as env, env.begin(write=True) as transaction:
        item = {"features": values, "bbox": boxes, "objects": classes, "note": b"", **sizes}
        transaction.put(b"10", pickle.dumps(item, protocol))
    with h5py.File("vqa.hdf5", "w") as file:
        file.update(
            image_features=[values], image_bb=[boxes], spatial_features=[boxes / (SIZE * 2)], objects_id=[classes]
        )
    Path("vqa_imgid2idx.pkl").write_bytes(pickle.dumps({10: 0}, protocol))
    for dump in ("mmf", "milvlg", "old", "vqa.hdf5"):
        assert cli("import", dump, "--set", "s", "--overwrite", "--classes", "a,b,c").code == 0
        assert_same(contents("caches/imported", "s"), images)
        assert Cache("caches/imported").annotations("s").images.size.tolist() == [list(SIZE)]
    assert cli("import", "uniter", "--cache", "ours", "--dataset", "mine").code == 0
    np.testing.assert_allclose(contents("ours", "mine.detections")["10"][0], boxes, rtol=1e-6)


def test_a_pickled_value_cannot_run_code_or_forge_pointers(cli):
    class Trap:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    rebuild = np.float32(0).__reduce__()[0]
    for trap in (Trap(os.mkdir, ("ran",)), Trap(rebuild, (np.dtype(object), b"\x01" * 8)), Trap(sys.exit, ())):
        np.savez("a.npz", x=np.ones((1, 2)), bbox=np.ones((1, 4)), info={"objects_id": trap})
        assert "a.npz cannot be read" in cli("import", "a.npz").err and not Path("ran").exists()
    assert not Path("caches").exists()
