"""`--dataset custom`: exports as labelling tools write them."""

import json

import numpy as np
import pytest
from coco_files import CORNERS, instances, labels, photos
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from roicache.cache_schema import InputError, masks
from roicache.cache_schema.store.sets import digest
from roicache.extract.datasets import read_dataset
from roicache.extract.datasets.scanning import Scanner


def scanned(root):
    return Scanner().scan(read_dataset("custom", root))


def one_photo(root, *changes, **more):
    photos(root, "a.png")
    instances(root / "instances.json", ["a.png"], changes=(*changes, {}, {})[:2], **more)
    return scanned(root)


# Annotation file -> the name that it gives its image, where that image is, and its split.
EXPORTS = {
    "roboflow": {
        f"{folder}/_annotations.coco.json": ("a.png", f"{folder}/a.png", split)
        for folder, split in (("test", "test"), ("train", "train"), ("valid", "val"))
    },
    "cvat": {
        f"annotations/instances_{subset}.json": ("a.png", f"images/{subset}/a.png", split)
        for subset, split in (("Validation", "val"), ("default", "train"))
    },
    "coco": {f"annotations/instances_{s}2017.json": ("1.png", f"{s}2017/1.png", s) for s in ("train", "val")},
    "label studio": {"result.json": ("..\\..\\media\\upload\\3\\a b.png", "images/a b.png", "train")},
    "label studio, local": {"result.json": ("/data/local-files/?d=x/a%20b.png", "images/a b.png", "train")},
    "fiftyone": {f"{s}/labels.json": (f"/home/me/{s}/data/a.png", f"{s}/data/a.png", s) for s in ("test", "train")},
    "lvis": {
        f"lvis_v1_{split}.json": ({"coco_url": f"http://example.org/{folder}/1.png"}, f"{folder}/1.png", split)
        for split, folder in (("train", "val2017"), ("val", "train2017"))
    },
    "stale folder": {"export/instances.json": ("old/photos/a.png", "export/photos/a.png", "train")},
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_an_export_is_read_as_it_lies(tool, tmp_path):
    for file, (written, photo, _) in EXPORTS[tool].items():
        photos(tmp_path, photo)
        instances(tmp_path / file, [written], first_id=0)
    (tmp_path / "labels.json").write_text('["cat", "dog"]')
    dataset = scanned(tmp_path)
    assert list(zip(dataset.images.file, dataset.images.split)) == [entry[1:] for entry in EXPORTS[tool].values()]
    for image_id in dataset.images.id:
        assert dataset.objects_of(image_id).box.tolist() == CORNERS
    alone = scanned(tmp_path / file)
    assert (len(alone.objects), alone.images.error[0], alone.images.split[0]) == (2, "", dataset.images.split[-1])


def test_files_that_share_photos_are_not_merged(tmp_path):
    photos(tmp_path, "a.png")
    for subset in ("train", "minival"):
        instances(tmp_path / f"instances_{subset}.json", ["a.png"])
    with pytest.raises(InputError, match=r"both annotate a\.png"):
        read_dataset("custom", tmp_path)


def test_a_name_never_takes_a_file_that_may_be_another_images(tmp_path):
    photos(tmp_path, "dogs/1.png", "x/2.png", "y/2.png", "z/3.png", "4.png", "masks/5.png")
    names = [
        "dogs/1.png",
        "cats/1.png",
        "/old/2.png",
        "/a/3.png",
        "/b/3.png",
        "4.png",
        "4.jpg",
        "5.jpg",
        "/old/y/2.png",
    ]
    images = read_dataset("custom", instances(tmp_path / "all.json", names)).images
    assert images.file[images.error == ""].tolist() == ["dogs/1.png", "4.png", "y/2.png"]
    assert "could be any of" in images.error[2]


def test_categories_with_one_name_are_one_whatever_their_order(tmp_path):
    assert one_photo(tmp_path, categories={0: "Ball", 2: "bat", 1: "ball"}).categories == ["ball", "bat"]
    assert labels(scanned(tmp_path)) == ["bat", "ball"]


@pytest.mark.parametrize(
    ("change", "box"),
    [
        ({"bbox": [22, 20, -20, -16]}, CORNERS[0]),
        ({"bbox": ["2", "20", "20", "-16"]}, CORNERS[0]),
        ({"bbox": [10, 20, 30, 6], "attributes": {"rotation": 270}}, [22, 8, 28, 38]),
        ({"bbox": [20, 10, 20, 20], "attributes": {"rotation": 45}}, [15.858, 5.858, 44.142, 34.142]),
        ({"bbox": [], "segmentation": [[2, 4, 22, 4, 9, 20]]}, CORNERS[0]),
    ],
)
def test_boxes_as_tools_write_them(tmp_path, change, box):
    np.testing.assert_allclose(one_photo(tmp_path, change).objects.box, [box, CORNERS[1]], atol=1e-3)


@pytest.mark.parametrize(
    ("boxes", "units"),
    [
        ([[0.1, 0.1, 0.3, 0.4], [0, 0, 1, 1]], "normalised"),
        (CORNERS, "x1, y1, x2, y2"),
        ([[30, 80, 310, 330], [470, 200, 375, 625]], "thousandths"),
        ([[900, 80, 310, 330], [2470, 200, 375, 625]], "larger copy"),
    ],
)
def test_boxes_in_other_units_are_refused(tmp_path, boxes, units):
    with pytest.raises(InputError, match=rf"instances\.json .* on image 1, .*{units}"):
        one_photo(tmp_path, *({"bbox": box} for box in boxes))


def test_boxes_that_are_clipped_to_nothing_are_counted(tmp_path):
    assert one_photo(tmp_path, {"bbox": [70, 4, 9, 9]}).notes["remarks"][0].startswith("1 of 2 boxes")


def test_the_exif_frame_that_the_boxes_fit_wins_over_the_stated_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 48)).save(tmp_path / "a.jpg", exif=exif)
    instances(tmp_path / "instances.json", ["a.jpg"], changes=({}, {"bbox": [5, 52, 30, 10]}))
    dataset = scanned(tmp_path)
    assert dataset.images.size.tolist() == [[48, 64]] and dataset.objects.box[1].tolist() == [5, 52, 35, 62]


@pytest.mark.parametrize("mask", [[2, 4, 22, 4, 9, 20], [[2, 4], [22, 4], [9, 20]], [[[2, 4], [22, 4], [9, 20]]]])
def test_a_polygon_in_any_nesting_is_one_polygon(tmp_path, mask):
    assert json.loads(one_photo(tmp_path, {"segmentation": mask}).objects.mask[0]) == [[2, 4, 22, 4, 9, 20]]


@pytest.mark.parametrize("counts", [[5, 500000], [5], [3080, -8], "5PPP1", "P", "é", []])
def test_a_mask_whose_runs_are_wrong_is_named_and_never_drawn(tmp_path, counts):
    mask = {"size": [48, 64], "counts": counts}
    with pytest.raises(InputError, match=r"instances\.json, annotation 2: A mask's RLE counts"):
        one_photo(tmp_path, {}, {"segmentation": mask})
    with pytest.raises(InputError, match="RLE counts"):  # as an old cache may hold it
        masks.overlap(json.dumps(mask), "[[2, 4, 22, 4, 9, 20]]", np.array([64, 48]))


@given(arrays(bool, st.tuples(st.integers(1, 90), st.integers(1, 90))))
def test_every_true_mask_passes_the_check_and_comes_back(pixels):
    stored = masks.clean_mask(masks.encode_mask(pixels))
    np.testing.assert_array_equal(masks.decode_mask(stored, np.array(pixels.shape[::-1])), pixels)


@pytest.mark.parametrize("separator", ",;\t")
def test_tables_as_a_spreadsheet_saves_them(tmp_path, separator):
    one_photo(tmp_path)
    (tmp_path / "expressions.jsonl").write_text('{"annotation_id": 2, "text": "the \\"big\\" one, left; no"}')
    rows = [
        {"subject_id": 2, "predicate": "sees", "object_id": 1},
        {"subject_id": 1, "predicate": "at", "object_id": 2},
    ]
    (tmp_path / "relationships.jsonl").write_text("\n".join(map(json.dumps, rows)))
    clean = digest(scanned(tmp_path))
    tables = {
        "expressions": 'My sentences||\n||\nNote|Annotation ID|Text |split\nx|2.0|"the ""big"" one, left;\nno"|\n||\n',
        "relationships": "sep=|\n\nobject_id|predicate|subject_id|\n2| At|1|\n\n1|sees|2\n",  # in another order
    }
    for name, text in tables.items():
        (tmp_path / f"{name}.jsonl").unlink()
        (tmp_path / f"{name}.csv").write_text(text.replace("|", separator), "utf-8-sig", newline="\r\n")
    assert digest(scanned(tmp_path)) == clean


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"annotation_id,text\n1,left, in red", "line 2 has more cells"),
        (b'annotation_id,text\n1,"left\n2,right', "line 2, is malformed"),
        (b"annotation_id,text\n\none,left", "line 3 is malformed"),
        (b"annotation_id,text\n1,caf\xe9", "line 2, is not UTF-8"),
        (b"id,sentence\n1,left", "no header line with the columns annotation_id, text"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_line(tmp_path, table, message):
    (tmp_path / "expressions.csv").write_bytes(table)
    with pytest.raises(InputError, match=message):
        one_photo(tmp_path)


def test_where_ids_restart_a_row_finds_its_file_by_split_or_by_folder(tmp_path):
    for folder in ("train", "valid"):
        photos(tmp_path, f"{folder}/a.png")
        instances(tmp_path / folder / "_annotations.coco.json", ["a.png"])
    (tmp_path / "expressions.csv").write_text("annotation_id,text,split\n2,dog,valid\n1,cat,train")
    (tmp_path / "valid/expressions.csv").write_text("annotation_id,text\n1,cat")
    sentences = read_dataset("custom", tmp_path).expressions
    assert list(zip(sentences.object, sentences.split)) == [(3, "val"), (0, "train"), (2, "val")]
    (tmp_path / "expressions.csv").write_text("annotation_id,text\n2,dog")
    with pytest.raises(InputError, match="line 2: several files have an annotation 2"):
        read_dataset("custom", tmp_path)


def test_without_pixels_an_absent_photo_is_no_failure(tmp_path):
    instances(tmp_path / "instances.json", ["cats/1.png", {"file_name": "dogs/1.png", "width": None}])
    images = Scanner(needs_pixels=False).scan(read_dataset("custom", tmp_path)).images
    assert not any(images.error) and len(set(images.key)) == 2 and images.size.tolist() == [[64, 48], [54, 40]]
