import json
import os
import pickle
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image
from support import SAMPLES, edited_json, needs_samples

from roicache.cache_schema import InputError
from roicache.cache_schema.selection import limit_images, split_images, validation_mask
from roicache.cache_schema.store.sets import digest
from roicache.extract.datasets import annotations_changed, read_dataset, visual_genome
from roicache.extract.datasets.scanning import Scanner


def triplets(dataset):
    names, rows = np.array(dataset.categories)[dataset.objects.category], dataset.relationships
    return [(names[s], dataset.predicates[p], names[o]) for s, p, o in zip(rows.subject, rows.predicate, rows.object)]


def vg_row(subject, predicate, target):
    box = {"x": 1, "y": 2, "w": 3, "h": 4}
    return {"subject": {**box, "name": subject}, "predicate": predicate, "object": {**box, "names": [target]}}


@needs_samples
def test_the_samples_have_their_stated_counts():
    for name, folder, split, count in [
        ("refcoco", "refcoco-photos", "val", 561),
        ("refcoco+", "refcoco-photos", "val", 555),
        ("refcocog", "refcoco-photos", "train", 581),
    ]:
        assert (read_dataset(name, SAMPLES / folder).expressions.split == split).sum() == count
    assert len(read_dataset("refcoco", SAMPLES / "refcoco-masks").expressions)  # Python 2 pickles
    assert len(read_dataset("vg", SAMPLES / "vg-native", 0, 0).relationships) == 1650
    assert len(read_dataset("vg", SAMPLES / "vg-photos", 0, 0).relationships) == 2923 + 1475
    vrd = read_dataset("vrd", SAMPLES / "vrd-photos")
    assert len(vrd.relationships) == 752 and not any(vrd.images.error)


def test_files_as_users_save_them_read_like_clean_ones(data):
    clean = [digest(read_dataset(name, data)) for name in ("refcoco", "vg")]
    with edited_json(data / "relationships.json") as images:
        for row in images[0]["relationships"]:
            row["predicate"] = f" {row['predicate'].upper().replace(' ', '  ')}\t"
            row["subject"]["names"] = ["", row["subject"].pop("name").title()]
        images[1]["relationships"].append(vg_row("circle", " ", ""))
        images[2]["image_id"] = str(images[2]["image_id"])
    with edited_json(data / "refcoco/instances.json") as coco:
        coco["categories"][0]["name"] = "Circle "
        coco["images"][0]["file_name"] = "1.JPG"
    for path in data.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    refs = pickle.loads((data / "refcoco/refs(unc).p").read_bytes())
    refs[0]["sentences"].append({"sent": " ", "tokens": []})
    (data / "refcoco/refs(unc).p").write_bytes(pickle.dumps([{**ref, "split": ref["split"].upper()} for ref in refs]))
    assert [digest(read_dataset(name, data)) for name in ("refcoco", "vg")] == clean
    assert read_dataset("refcoco", data).images.file[0] == "images/1.jpg"


@pytest.mark.parametrize("folder", ["images/mscoco/images/train2014", "train2014", "coco/train2014"])
def test_refcoco_layouts_and_the_google_split(data, folder):
    shutil.move(data / "images", data / "moved")
    shutil.copytree(data / "moved", data / folder)
    shutil.move(data / "refcoco", data / "refcocog")
    shutil.move(data / "refcocog/refs(unc).p", data / "refcocog/refs(google).p")
    assert read_dataset("refcocog-google", data).images.file[0] == f"{folder}/1.jpg"


def test_raw_vg_takes_split_and_vocabulary_from_training_images_only(tmp_path):
    rows = {
        1: [vg_row("man", "on", "horse")] * 2 + [vg_row("man", "by", "horse")],
        2: [vg_row("man", "by", "horse")] * 9,
    }
    rows[2] += [vg_row("cat", "on", "horse"), vg_row("horse", "on", "man")]
    (tmp_path / "relationships.json").write_text(
        json.dumps([{"image_id": i, "relationships": r} for i, r in rows.items()])
    )
    (tmp_path / "splits.json").write_text('{"train": [1], "test": [2]}')
    assert triplets(read_dataset("vg", tmp_path, 200, 1)) == [("man", "on", "horse")] * 2 + [("horse", "on", "man")]
    (tmp_path / "splits.json").unlink()
    (tmp_path / "relationships.json").write_text(json.dumps([{"id": i, "relationships": []} for i in range(5000)]))
    assert (read_dataset("vg", tmp_path).images.split == "train").mean() == pytest.approx(0.74, abs=0.02)


def test_vrd_boxes_and_a_gif_listed_as_jpg(tmp_path):
    row = {
        "predicate": 0,
        "subject": {"category": 1, "bbox": [10, 19, 30, 49]},
        "object": {"category": 0, "bbox": [0, 5, 0, 5]},
    }
    files = {
        "annotations_train": {"a.jpg": []},
        "annotations_test": {"b.jpg": [row]},
        "objects": ["Sky", "kite"],
        "predicates": ["in"],
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    (tmp_path / "sg_test_images").mkdir()
    (tmp_path / "sg_test_images/b.gif").touch()
    dataset = read_dataset("vrd", tmp_path)
    assert triplets(dataset) == [("kite", "in", "sky")]
    assert dataset.objects.box[0].tolist() == [30, 10, 50, 20]
    assert dataset.images.file.tolist() == ["a.jpg", "sg_test_images/b.gif"]


def test_the_papers_vg_split(tmp_path):
    with h5py.File(tmp_path / "vg1_2_meta.h5", "w") as file:
        for kind, names in (("cls", ["__background__", "man", "horse"]), ("pre", ["on", "ride"])):
            for index, name in enumerate(names):
                file[f"meta/{kind}/idx2name/{index}"] = name
        columns = {"sub_boxes": [[1, 2, 30, 40]], "obj_boxes": [[5, 6, 70, 80]], "rlp_labels": [[1, 1, 2]]}
        for name, values in columns.items():
            file[f"gt/test/7/{name}"], file[f"gt/train/8/{name}"] = np.int16(values), np.int16([])
    dataset = read_dataset("vg-vtranse", tmp_path)
    assert triplets(dataset) == [("man", "ride", "horse")]
    assert dataset.objects_of(7).box.tolist() == [[1, 2, 30, 40], [5, 6, 70, 80]]
    assert dataset.images.split.tolist() == ["train", "test"]


def test_vg150_skips_the_corrupt_images_and_rescales_boxes(tmp_path):
    listed = [{"image_id": image_id, "width": 512, "height": 256} for image_id in (1, 1592, 2000)]
    (tmp_path / "image_data.json").write_text(json.dumps(listed))
    (tmp_path / "VG-SGG-dicts.json").write_text(
        '{"idx_to_label": {"2": "man", "1": "hat"}, "idx_to_predicate": {"1": "has"}}'
    )
    with h5py.File(tmp_path / "VG-SGG.h5", "w") as file:
        file.update(split=[0, 2], img_to_first_box=[-1, 0], img_to_last_box=[-1, 1], labels=[[1], [2]])
        file.update(boxes_1024=[[100, 100, 40, 20], [200, 200, 100, 100]], relationships=[[1, 0]], predicates=[[1]])
    dataset = read_dataset("vg150", tmp_path)
    assert triplets(dataset) == [("man", "has", "hat")]
    assert dataset.objects_of(2000).box[0].tolist() == [40, 45, 60, 55]


def test_vg150_follows_the_photos_keeps_unrelated_objects_and_validates_on_the_first_related(tmp_path, monkeypatch):
    monkeypatch.setattr(visual_genome, "_VG150_VALIDATION_IMAGES", 2)
    (tmp_path / "image_data.json").write_text(json.dumps([{"id": n, "width": 99, "height": 50} for n in range(5)]))
    (tmp_path / "VG-SGG-dicts.json").write_text('{"idx_to_label": {"1": "hat"}, "idx_to_predicate": {"1": "on"}}')
    for number in range(5):
        Image.new("RGB", (64, 32)).save(tmp_path / f"{number}.jpg")
    first = np.arange(5) * 3
    with h5py.File(tmp_path / "VG-SGG.h5", "w") as file:
        file.update(split=[0, 0, 2, 0, 0], img_to_first_box=first, img_to_last_box=first + 2, labels=[[1]] * 15)
        file.update(boxes_1024=[[512, 256, 256, 128]] * 15, predicates=[[1]] * 4)
        file.update(relationships=np.stack([first, first + 1], axis=1)[1:])
    dataset = Scanner().scan(read_dataset("vg150", tmp_path))
    assert dataset.objects.box.tolist() == [[24, 12, 40, 20]] * 15 and dataset.notes["wrong_stated_sizes"] == 5
    assert dataset.images.split.tolist() == ["train", "val", "test", "val", "train"]


@pytest.mark.parametrize("name", ["relationship_alias.txt", "predicate_alias.txt"])
def test_raw_vg_applies_its_alias_lists(tmp_path, name):
    rows = [vg_row("Bikes", "are on", "road"), vg_row("bike", "On a", "roads"), vg_row("bike", "atop", "road")]
    (tmp_path / "relationships.json").write_text(json.dumps([{"id": 1, "relationships": rows}]))
    before = read_dataset("vg", tmp_path, 0, 0)
    assert len(before.predicates) == 3 and "alias" in before.notes["remarks"][0]
    (tmp_path / name).write_text("on,are on,on a\r\n\r\non a,atop\r\n")
    (tmp_path / "object_alias.txt").write_text("bike,bikes\nroad,roads")
    assert triplets(read_dataset("vg", tmp_path, 0, 0)) == [("bike", "on", "road")] * 3
    assert annotations_changed(before.notes)


@pytest.mark.parametrize("folder", ["refcoco/annotations", "annotations/refcoco", "annotations"])
def test_refcoco_under_annotations(data, folder):
    clean = digest(read_dataset("refcoco", data))
    shutil.move(data / "refcoco", data / "moved")
    shutil.copytree(data / "moved", data / folder)
    assert digest(read_dataset("refcoco", data)) == clean
    with pytest.raises(InputError, match="is missing"):  # its files have the same names
        read_dataset("refcoco+", data)


def test_mdetrs_files_give_the_sentences_and_cocos_instances_the_other_objects(data):
    clean = read_dataset("refcoco", data)
    sentences = clean.expressions
    (data / "mdetr_annotations").mkdir()
    for split in set(sentences.split):
        rows = list(enumerate(np.flatnonzero(sentences.split == split)))
        content = {
            "images": [{"id": n, "caption": sentences.text[row]} for n, row in rows],
            "annotations": [
                {"image_id": n, "original_id": int(clean.objects.id[sentences.object[r]])} for n, r in rows
            ],
        }
        (data / f"mdetr_annotations/finetune_refcoco_{split}.json").write_text(json.dumps(content))
    shutil.move(data / "refcoco", data.parent)
    with pytest.raises(InputError, match=r"MDETR's layout.*instances_train2014\.json"):
        read_dataset("refcoco", data)
    (data / "annotations").mkdir()
    shutil.move(data.parent / "refcoco/instances.json", data / "annotations/instances_train2014.json")
    found = read_dataset("refcoco", data)
    ours, theirs = (sorted(zip(s.object, s.text, s.split)) for s in (found.expressions, sentences))
    assert ours == theirs and len(found.objects) == len(clean.objects) and len(set(found.expressions.id)) == len(ours)


def test_an_edited_annotation_file_is_noticed_but_not_data_that_is_gone(data):
    notes = read_dataset("refcoco", data).notes
    (data / "unrelated.json").write_text("[]")
    assert not annotations_changed(notes)
    with edited_json(data / "refcoco/instances.json") as coco:
        coco["annotations"][0]["bbox"][0] += 100
    assert annotations_changed(notes)
    shutil.rmtree(data)
    assert not annotations_changed(notes)


def test_the_images_that_validate_are_marked_and_never_train(data):
    (data / "splits.json").write_text(json.dumps({"train": list(range(1, 31)), "test": list(range(31, 41))}))
    dataset = Scanner().scan(read_dataset("vg", data))
    training, validation = split_images(dataset, "relationships")
    assert (len(training), len(validation)) == (27, 3) and sorted([*training, *validation]) == list(range(30))
    assert np.flatnonzero(validation_mask(dataset)).tolist() == validation.tolist()


def test_own_data(data):
    shutil.copy(data / "refcoco/instances.json", data)
    (data / "expressions.jsonl").write_text(
        '\n{"annotation_id": 4, "text": " the  one ", "split": "Val"}\r\n', "utf-8-sig"
    )
    (data / "relationships.jsonl").write_text(
        '{"subject_id": 8, "predicate": "Beside", "object_id": 9, "split": "test"}'
    )
    dataset = read_dataset("custom", data)
    assert (dataset.expressions.text[0], dataset.predicates) == ("the one", ["beside"])
    assert dataset.images.split[:3].tolist() == ["val", "test", "train"]
    (data / "expressions.jsonl").write_text('{"annotation_id": 4, "text": "a"}\n{"annotation_id": 1, "text": "b"}')
    with pytest.raises(InputError, match=r"line 2: instances\.json has no annotation 1"):
        read_dataset("custom", data)


@pytest.mark.parametrize("name", ["../secret.jpg", "sub/../../secret.jpg", "..\\secret.jpg", "{root}/secret.jpg"])
def test_a_file_name_cannot_leave_the_root(data, name):
    shutil.copy(data / "images/1.jpg", data.parent / "secret.jpg")
    with edited_json(data / "refcoco/instances.json") as coco:
        coco["images"][0]["file_name"] = name.format(root=data.parent)
    images = read_dataset("refcoco", data).images
    assert images.file[0] == "" and "outside" in images.error[0]


def test_a_pickle_cannot_run_code(data):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(data / "ran"),)

    (data / "refcoco/refs(unc).p").write_bytes(pickle.dumps([Trap()]))
    with pytest.raises(InputError, match="only plain data"):
        read_dataset("refcoco", data)
    assert not (data / "ran").exists()


def test_a_limit_keeps_every_split(scenes):
    limited = limit_images(whole := read_dataset("refcoco", scenes), 10)
    kept = [whole.image_rows[image_id] for image_id in limited.images.id]
    assert len(limited.images) == 10 and set(limited.expressions.split) == {"train", "val", "testA"}
    assert len(limited.expressions) == np.isin(whole.objects.image[whole.expressions.object], kept).sum()
