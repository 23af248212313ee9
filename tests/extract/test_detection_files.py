"""`--detections FILE`."""

import json
from pathlib import Path

import numpy as np
import pytest
from coco_files import BOXES, CORNERS, instances, labels, photos
from support import SAMPLES, needs_samples

from roicache.cache_schema import InputError
from roicache.cache_schema.masks import encode_mask
from roicache.cache_schema.selection import limit_images, same_images
from roicache.extract.datasets import read_dataset
from roicache.extract.datasets.coco import COCO_CLASSES
from roicache.extract.datasets.detections import read_detections


def dataset_of(*files, **options):
    photos(Path("data"), *(file["file_name"] if isinstance(file, dict) else file for file in files))
    return read_dataset("custom", instances(Path("data/instances.json"), files, **options))


def read(content, dataset, classes=None):
    Path("found.json").write_text(json.dumps(content))
    (found,) = read_detections(Path("found.json"), [dataset], classes)
    return found


def row(image=1, category=1, box=BOXES[0], **more):
    return {"image_id": image, "category_id": category, "bbox": box, "score": 0.5, **more}


def files_hit(rows, dataset):
    found = read(rows, dataset)
    return found.images.file[found.objects.image].tolist()


@pytest.mark.parametrize("key", [8, "8", 8.0, 25, "0025", "0025.png", "0025.JPG", "b/0025.png", "C:\\x\\b\\0025.png"])
def test_a_row_finds_its_image_by_id_name_path_or_stem(key):
    assert files_hit([row(key)], dataset_of("a/x.y.png", "b/0025.png", first_id=7)) == ["b/0025.png"]


def test_ids_and_numbered_files_that_are_out_of_step():
    dataset = dataset_of("1.png", "2.png", "3.png", first_id=0)
    assert files_hit([row(n, file_name=f"{n}.png") for n in (1, 2)], dataset) == ["1.png", "2.png"]
    assert files_hit([row(1), row(3)], dataset) == ["1.png", "3.png"]  # 3 is no id
    assert files_hit([row(0), row(1)], dataset) == ["1.png", "2.png"]  # 0 is no stem
    with pytest.raises(InputError, match=r"found\.json, row 1: '1' fits two images, 1\.png .* and 2\.png"):
        read([row(1), row(2)], dataset)


def test_a_name_in_two_folders_needs_its_folder_and_other_rows_are_counted():
    dataset = dataset_of("cats/a.png", "dogs/a.png", "dogs/b.png")
    with pytest.raises(InputError, match="row 2: 'a' fits two images"):
        read([row("b"), row("a")], dataset)
    assert files_hit([row("c.jpg")], dataset_of("c.jpg.png")) == ["c.jpg.png"]
    found = read([row("dogs/a.png"), row("c.png"), row("dogs/b.png"), row("cats/b.png")], dataset)
    assert found.images.file[found.objects.image].tolist() == ["dogs/a.png", "dogs/b.png"]
    assert found.notes["remarks"] == ["2 of 4 rows of found.json fit no image. The first is row 2, for 'c.png'."]


def test_every_form_of_results_gives_the_same_box_and_class():
    dataset, pixels = dataset_of("a.png"), np.zeros((48, 64), bool)
    pixels[10:40, 30:54] = True
    rle, plain = json.loads(encode_mask(pixels)), row(1, 2, BOXES[1])
    for content in (
        [plain | {"category_id": "2", "image_id": "1"}],
        [{"image_id": 1, "category_id": 2, "segmentation": rle}],
        [plain | {"bbox": [], "segmentation": [30, 10, 54, 10, 54, 40]}],
        [{"image_id": 1, "category_id": 2, "keypoints": [30, 10, 1, 0, 0, 0, 54, 40, 1]}],
        [{"image_id": 1, "category_name": "Dog", "box": BOXES[1], "rle": rle}],
        [{"file_name": "a.png", "category_id": "dog", "bbox": BOXES[1]}],
        {"annotations": [plain]},
        {
            "annotations": [row(9, 1, BOXES[1])],
            "images": [{"id": 9, "file_name": "a.png"}],
            "categories": [{"id": 1, "name": "dog"}],
        },
    ):
        found = read(content, dataset)
        assert (found.objects.box.tolist(), labels(found)) == ([CORNERS[1]], ["dog"]), content
    with pytest.raises(InputError, match="row 2: A mask's RLE counts sum to 9"):
        read([plain, plain | {"segmentation": {"size": [48, 64], "counts": [9]}}], dataset)


@pytest.mark.parametrize("categories", [{1: "cat", 2: "dog"}, {0: "pets", 1: "cat", 2: "dog"}, {17: "cat", 40: "dog"}])
def test_classes_counted_from_zero_are_taken_where_the_annotations_confirm_them(categories):
    found = read([row(1, 0, BOXES[0]), row(1, 1, BOXES[1])], dataset_of("a.png", categories=categories))
    assert labels(found) == ["cat", "dog"] and "counted from 0" in found.notes["remarks"][0]


def test_class_ids_that_are_not_certain_are_asked_for():
    dataset, rows = dataset_of("a.png"), [row(1, 1, [0, 40, 5, 5]), row(1, 0, [9, 40, 5, 5])]
    with pytest.raises(InputError, match=r"row 2, has the class id 0, which custom does not have.*--detection-classes"):
        read(rows, dataset)
    files = {"n.txt": "Cat\ndog\n", "n.json": '{"1": "dog", "0": "cat"}', "n.yaml": "nc: 2\nnames:\n  0: cat\n  1: dog"}
    for name, text in files.items():
        Path(name).write_text(text)
    for classes in ("zero-based", "cat, dog", *files):
        assert labels(read(rows, dataset, classes)) == ["dog", "cat"]
    assert labels(read(rows, dataset, "dataset")) == ["cat", "class 0"]
    with pytest.raises(InputError, match="class id 1, which --detection-classes cat, does not name"):
        read(rows, dataset, "cat,")


def test_cocos_names_on_a_plain_folder():
    photos(Path("data"), "val/a.png")
    folder = read_dataset("images", "data")
    assert labels(read([row("a.png", 18)], folder)) == ["class 18"]
    assert labels(read([row("a.png", 18), row("a", 90)], folder, "coco")) == ["dog", "toothbrush"]
    assert labels(read([row("a.png", 16), row("a", 0)], folder, "coco")) == ["dog", "person"]


@needs_samples
@pytest.mark.parametrize("first", [0, 1])
def test_cocos_classes_by_position_get_their_true_names_on_the_real_sample(first):
    dataset = read_dataset("refcoco", SAMPLES / "refcoco-photos")
    rows = json.loads((SAMPLES / "refcoco-photos/detections.json").read_text())
    position = {number: place for place, number in enumerate(COCO_CLASSES, first)}
    right = labels(read(rows, dataset))
    assert len(right) == 1773
    assert labels(read([each | {"category_id": position[each["category_id"]]} for each in rows], dataset)) == right


def test_the_set_holds_the_images_that_were_detected_on():
    splits = ["train"] * 3 + ["val"] * 3 + ["test"]
    dataset = dataset_of(*({"file_name": f"p{n}.png", "split": split} for n, split in enumerate(splits)))
    found = read([row(1), row(4), row(6)], dataset)
    assert found.images.id.tolist() == ["1", "4", "5", "6"]  # nothing was found on 5
    assert same_images(found, limit_images(dataset, 3)).images.id.tolist() == ["1", "4"]
    listed = {"annotations": [row(1)], "images": [{"id": 1}, {"id": 7}]}
    assert read(listed, dataset).images.id.tolist() == ["1", "7"]
