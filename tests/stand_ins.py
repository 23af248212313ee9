"""Small stand-ins for what the examples in `--help` name: datasets, photos, answers, weights and a bucket."""

import contextlib
import json
import shutil

import torch
from PIL import Image

from roicache.extract.datasets import read_dataset
from roicache.extract.datasets.scenes import generate_scenes

SCENES = 20


def write_inputs(folder):
    """Every dataset holds the same scenes, and the answers are the annotations."""
    generate_scenes(refer := folder / "data/refcoco", SCENES)
    for name in ("refcoco+", "refcocog"):
        shutil.copytree(refer / "refcoco", refer / name)
    (refer / "refcocog/refs(unc).p").rename(refer / "refcocog/refs(umd).p")
    for copy in ("data/vg", "datasets/refer"):
        shutil.copytree(refer, folder / copy)
    (folder / "photos").mkdir()
    for number in (1, 2, 3):
        shutil.copy(refer / f"images/{number}.jpg", folder / "photos")
    Image.open(refer / "images/4.jpg").resize((560, 420)).save(folder / "photo.jpg")

    refcoco = read_dataset("refcoco", refer)
    boxes = zip(refcoco.expressions.id, refcoco.objects.box[refcoco.expressions.object].tolist())
    (folder / "answers.jsonl").write_text("\n".join(json.dumps({"sentence_id": int(i), "box": b}) for i, b in boxes))
    _write_vrd(refer, folder / "data/vrd", folder / "mine.json")


def _write_vrd(scenes, root, answers):
    shutil.copytree(scenes / "images", root / "images")
    images = json.loads((scenes / "relationships.json").read_text())
    tested = json.loads((scenes / "splits.json").read_text())["test"]
    rows = [row for image in images for row in image["relationships"]]
    objects, predicates = sorted({r["subject"]["name"] for r in rows}), sorted({r["predicate"] for r in rows})

    def end(shape):
        x, y, width, height = (round(shape[key]) for key in "xywh")
        return {"category": objects.index(shape["name"]), "bbox": [y, y + height - 1, x, x + width - 1]}

    def answer(shape):
        x, y, width, height = (shape[key] for key in "xywh")
        return {"category": shape["name"], "box": [x, y, x + width, y + height]}

    files, mine = {"objects": objects, "predicates": predicates, "annotations_train": {}, "annotations_test": {}}, {}
    for image in images:
        name, rows = f"{image['image_id']}.jpg", image["relationships"]
        split = "test" if image["image_id"] in tested else "train"
        files[f"annotations_{split}"][name] = [
            {"subject": end(r["subject"]), "predicate": predicates.index(r["predicate"]), "object": end(r["object"])}
            for r in rows
        ]
        if split == "test":
            mine[name] = [
                r | {"subject": answer(r["subject"]), "object": answer(r["object"]), "score": 1} for r in rows
            ]
    for name, content in files.items():
        (root / f"{name}.json").write_text(json.dumps(content))
    answers.write_text(json.dumps(mine))


def write_archives(scenes, folder):
    """The downloads of RefCOCO, RefCOCOg and Visual Genome, by their real names."""
    for number in range(1, SCENES + 1):
        for name in ("train2014", "VG_100K" if number <= SCENES // 2 else "VG_100K_2"):
            (folder / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(scenes / f"images/{number}.jpg", folder / name)
    for archive, parent, content in (
        *((name, scenes, name) for name in ("refcoco", "refcocog", "image_data.json")),
        ("relationships_v1_2.json", scenes, "relationships.json"),
        ("train2014", folder, "train2014"),
        ("images", folder, "VG_100K"),
        ("images2", folder, "VG_100K_2"),
    ):
        shutil.make_archive(folder / archive, "zip", parent, content)
    return folder


def write_trunk(checkpoint, path):
    """A detector's backbone alone, which is all that a built-in detector's default weights hold."""
    tensors = torch.load(checkpoint)["state_dict"].items()
    torch.save({name.removeprefix("backbone."): t for name, t in tensors if name.startswith("backbone.")}, path)
    return str(path)


def write_bert(folder):
    from transformers import BertConfig, BertModel

    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{letter}" for letter in letters)]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(pieces), **sizes)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(pieces))
    return str(folder)


@contextlib.contextmanager
def bucket(name, monkeypatch):
    """An S3 server on loopback with this one bucket. Yields its file system."""
    import s3fs
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        credentials = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
        for key, value in {**credentials, "ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}.items():
            monkeypatch.setenv(f"AWS_{key}", value)
        s3fs.S3FileSystem.clear_instance_cache()
        (files := s3fs.S3FileSystem(use_listings_cache=False)).call_s3("create_bucket", Bucket=name)
        yield files
    finally:
        server.stop()
