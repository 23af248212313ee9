"""`ground`, `relate` and `Predictor`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hub_models import tiny_clip, tiny_detr, tiny_dinov2, tiny_siglip
from PIL import ExifTags, Image
from simulated import SIM, counting
from support import edited_json, run_extract

from roicache import Cache, Predictor
from roicache.extract.backbones.hub.detector import HubDetector
from roicache.extract.extraction import extract
from roicache.extract.settings import ExtractSettings
from roicache.pipelines.photo import extractor
from roicache.pipelines.referring.train import train_mattnet
from roicache.pipelines.relations.train import train_sta
from roicache.pipelines.settings import MAttNetSettings, STASettings
from roicache.runtime.errors import InputError

BOXES = [(10, 60, 80, 130, "star"), (170, 60, 240, 130, "star"), (90, 10, 160, 80, "square")]


@pytest.fixture
def photos(scenes):
    """Three photos and a file that is none."""
    Path("photos/more").mkdir(parents=True)
    for number, name in enumerate(("a.jpg", "b ü.jpg", "more/c.jpg"), 1):
        shutil.copy(scenes / f"images/{number}.jpg", f"photos/{name}")
    Path("photos/bad.jpg").write_text("no photo")
    return Path("photos")


def tiny_models():
    return {"backbone": tiny_siglip(), "detections": tiny_detr(), "precision": "fp32"}


def tiny_flags():
    return [f"--{name}={value}" for name, value in tiny_models().items()]


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def scores(answer):
    return [candidate["score"] for candidate in answer["candidates"]]


def test_ground_on_a_photo_agrees_with_the_cache(cli, mattnet_run, scene_cache, scenes):
    run = shutil.copytree(mattnet_run, "run")
    assert cli("eval-refcoco", "--run", run).code == 0
    stored = json.loads(Path("run/predictions.jsonl").read_text().splitlines()[0])
    dataset, photo = Cache(scene_cache).annotations("refcoco"), scenes / f"images/{stored['image_id']}.jpg"
    objects = dataset.objects_of(stored["image_id"])
    given = [
        f"--box={','.join(map(str, box))},{dataset.categories[c]}" for box, c in zip(objects.box, objects.category)
    ]
    answer = json.loads(cli("ground", photo, stored["sentence"], "--run", run, *given).out)
    assert answer["box"] == pytest.approx(stored["box"], abs=0.01) and answer["score"] == pytest.approx(
        stored["score"], abs=0.03
    )
    answer = json.loads(cli("ground", photo, r"the $\frac$ star", "--run", run, "--out", "a.png").out)
    assert answer["mask"]["size"] == [192, 256] and Image.open("a.png").width > 1000
    for arguments, message in (
        ([photo, "!"], "no words"),
        (["none.jpg", "a"], "missing"),
        ([photo, "a", "--box=9,9,2,2"], "covers nothing"),
        ([photo, "a", "--box=1,2"], "A box is"),
        ([photo, "a", "--box=.1,.1,.5,.5"], "in pixels"),
        ([photo], "sentence too"),
        ([photo.parent], "Give the sentence"),
        ([photo.parent, "a", "--box=1,1,9,9"], "for one photo"),
    ):
        assert message in cli("ground", *arguments, "--run", run).err


def test_a_run_from_elsewhere_cannot_run_code(cli, mattnet_run, scenes):
    Path("trap.py").write_text("open('ran', 'w')")
    with edited_json(Path(shutil.copytree(mattnet_run, "run"), "config.json")) as config:
        for recipe in config["recipes"].values():
            recipe["source"]["detector"] = "trap.py"
    assert cli("ground", scenes / "images/1.jpg", "star", "--run", "run").code == 0
    with edited_json("run/config.json") as config:
        for recipe in config["recipes"].values():
            recipe["model"]["config"]["neck"] = {"type": "os.mkdir", "path": "ran"}
    assert "os.mkdir" in cli("ground", scenes / "images/1.jpg", "star", "--run", "run").err
    assert not Path("ran").exists()


def test_relate_on_a_photo(cli, sta_run, scenes):
    found = json.loads(
        cli("relate", scenes / "images/1.jpg", "--run", sta_run, "--json", "--top", 2, "--out", "r.png").out
    )
    assert len(found["triplets"]) == 2 and found["triplets"][0]["score"] >= found["triplets"][1]["score"]
    assert (
        "star - "
        in cli(
            "relate",
            scenes / "images/1.jpg",
            "--run",
            sta_run,
            "--box=1,1,50,50,Star",
            "--box=9,9,90,90",
            "--out",
            "r.png",
        ).out
    )
    assert "not of mattnet" in cli("ground", scenes / "images/1.jpg", "a", "--run", sta_run).err


def test_with_no_run_a_photo_is_grounded_by_text_and_place(cli, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "roicache.extract.backbones.rcnn.spec", None)  # no MMDetection
    result = cli("ground", photos / "a.jpg", "the star", *tiny_flags())
    answer = json.loads(result.out)
    assert answer["detector"] == tiny_detr() and Image.open(answer["picture"]).width > 500
    assert "on the CPU" in result.err and "in fp32" in result.err and "Boxes come from" in result.err
    assert answer["box"] == max(answer["candidates"], key=lambda candidate: candidate["score"])["box"]

    # Boxes of one size and a sentence without a place: the scores follow the library's cosines.
    predictor, model = Predictor(**tiny_models()), transformers.AutoModel.from_pretrained(tiny_siglip())
    crops = [Image.open(photos / "a.jpg").crop(box[:4]) for box in BOXES]
    pixels = transformers.AutoImageProcessor.from_pretrained(tiny_siglip())(crops, return_tensors="pt")
    tokens = transformers.AutoTokenizer.from_pretrained(tiny_siglip())(
        ["red star"], padding="max_length", max_length=24
    )
    with torch.no_grad():
        logits = model(torch.tensor(tokens["input_ids"]), **pixels).logits_per_text[0]
    assert (
        np.corrcoef(
            scores(predictor.ground(predictor.photo(photos / "a.jpg", [box[:4] for box in BOXES]), "red star")), logits
        )[0, 1]
        > 0.99
    )

    Image.new("RGB", (256, 192), "grey").save("grey.png")
    grey = predictor.photo("grey.png", np.array([box[:4] for box in BOXES]))
    for word, box in zip(("left", "right", "top"), BOXES):
        assert predictor.ground(grey, f"the one on the {word}")["box"] == list(box[:4])
    twins = predictor.photo("grey.png", [(*BOXES[0][:4], name) for name in ("dog", "Hot Dog", "cat")])
    for sentence, name in (("a cat by the dog", "cat"), ("the hot dog", "hot dog"), ("dog eating a hot dog", "dog")):
        assert predictor.ground(twins, sentence)["category"] == name
    assert "train-sta --dataset vrd" in cli("relate", photos / "a.jpg").err
    with pytest.raises(InputError, match="train-sta --dataset vrd"):
        predictor.relate(grey)


def test_a_photo_is_seen_upright(photos):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Path("turned").mkdir()
    Image.open(photos / "a.jpg").save("turned/plain.png")
    Image.open(photos / "a.jpg").rotate(90, expand=True).save("turned/turned.png", exif=exif)
    predictor = Predictor(**tiny_models())
    alone = predictor.ground("turned/turned.png", "left star")
    for line in predictor.ground_all("turned", "left star"):
        assert line["box"] == pytest.approx(alone["box"], abs=0.05) and scores(line) == pytest.approx(
            scores(alone), abs=0.05
        )


def test_a_folder_and_its_cache(cli, photos, monkeypatch):
    result = cli("ground", ".", "left star", "--pictures", "drawn", *tiny_flags())
    (path,) = Path("answers").glob("*left-star.jsonl")
    lines = lines_of(path)
    assert result.code == 0 and "3 answers" in result.out and "bad.jpg is not an image" in result.out
    assert [Path(line["image"]).name for line in lines] == ["a.jpg", "b ü.jpg", "bad.jpg", "c.jpg"]
    assert ["error" in line for line in lines] == [False, False, True, False]
    assert Image.open(lines[1]["picture"]).width > 500 and lines[1]["detector"] == tiny_detr()

    monkeypatch.delattr(HubDetector, "run")  # later questions compute nothing, and take no drawing for a photo
    assert json.loads(cli("ground", ".", "right star", "--json", *tiny_flags()).out)["answered"] == 3
    (cache,) = Path("caches").iterdir()
    shutil.rmtree(photos)
    assert cli("ground", cache, "left star", "--out=again.jsonl", "--precision=fp32", "--pictures=none").code == 0
    assert [line.get("box") for line in lines_of("again.jsonl")] == [line.get("box") for line in lines]


def test_a_cache_is_given_the_tap_that_it_lacks(cli, scenes, tiny, mattnet_run):
    run_extract(scenes, "cache", tiny, limit=3, taps="c3")
    assert cli("ground", "cache", "left star", "--backbone", tiny_siglip(), "--out", "a.jsonl").code == 0
    cache, lines = Cache("cache"), lines_of("a.jsonl")
    assert set(cache.taps) == {"c3", "siglip"} and len(lines) == 3
    assert (
        lines[0]["box"] in cache.annotations("refcoco").objects_of(lines[0]["id"]).box.astype(float).round(2).tolist()
    )
    assert cli("ground", "cache", "left star", "--backbone", tiny_clip(), "--out", "b.jsonl").code == 0
    assert "siglip1" in Cache("cache").taps and scores(lines_of("b.jsonl")[0]) != scores(lines[0])
    assert "needs the tap c4" in cli("ground", "cache", "star", "--run", mattnet_run).err


def test_a_file_of_questions_resumes(photos, monkeypatch):
    rows = [
        {"image": "a.jpg", "sentence": "left star", "id": 7, "boxes": BOXES},
        {"image": "none.jpg", "text": "star"},
        {"image": "more\\c.jpg"},
        {"image": "a.jpg", "sentence": "right star", "boxes": BOXES},
        {"image": "photos/b ü.jpg", "boxes": [[300, 0, 400, 9]]},
    ]
    (photos / "asked.jsonl").write_text("\r\n".join(map(json.dumps, rows)) + "\r\n\r\n", "utf-8-sig")
    predictor, opened, photo = Predictor(**tiny_models()), [], Predictor.photo
    whole = predictor.ground_all(photos / "asked.jsonl", "a square", out="whole.jsonl")
    assert [line["sentence"] for line in whole] == ["left star", "star", "a square", "right star", "a square"]
    assert whole == lines_of("whole.jsonl") and whole[0]["id"] == 7 and whole[2]["box"]
    assert scores(whole[3]) == scores(predictor.ground(predictor.photo(photos / "a.jpg", BOXES), "right star"))
    assert "missing" in whole[1]["error"] and "covers nothing" in whole[4]["error"]

    def stopping_once(self, image, boxes):
        opened.append(image.name)
        if opened[-1] == "c.jpg" and opened.count("c.jpg") == 1:
            raise KeyboardInterrupt
        return photo(self, image, boxes)

    def stop():
        opened.clear()
        with pytest.raises(KeyboardInterrupt):
            predictor.ground_all(photos / "asked.jsonl", "a square", out="out.jsonl")

    monkeypatch.setattr(Predictor, "photo", stopping_once)
    stop()
    (draft,) = Path().glob(".out*/*.jsonl")
    draft.write_bytes(draft.read_bytes() + b'{"image": "to')
    assert not Path("out.jsonl").exists()
    assert predictor.ground_all(photos / "asked.jsonl", "a square", out="out.jsonl") == whole
    assert opened.count("a.jpg") == 1 and not list(Path().glob(".out*"))
    stop()
    shutil.copy(photos / "more/c.jpg", photos / "a.jpg")  # what was answered about the old photo is not kept
    assert scores(predictor.ground_all(photos / "asked.jsonl", "a square", out="out.jsonl")[0]) != scores(whole[0])
    for source, options, message in (
        (photos / "asked.jsonl", {}, 'line 3 has no "sentence"'),
        (photos / "asked.jsonl", {"sentence": "a", "out": photos / "asked.jsonl"}, "is the input"),
        ("nowhere", {"sentence": "a"}, "no folder, cache or file"),
    ):
        with pytest.raises(InputError, match=message):
            predictor.ground_all(source, **options)


def test_a_best_run_can_say_no_match(cli, photos, scenes):
    taps = {"taps": "siglip", "backbone": (f"siglip={tiny_siglip()}",), "precision": "fp32"}
    extract(ExtractSettings(dataset="refcoco", data=str(scenes), cache="cache", limit=12, **taps))
    run = train_mattnet(MAttNetSettings(cache="cache", run="run", preset="best", steps=1, width=16))
    weights, metadata = run.read_tensors("model.safetensors")
    found, given = {}, [f"--box={x1},{y1},{x2},{y2},{name}" for x1, y1, x2, y2, name in BOXES]
    for bias in (-5.0, 5.0):
        run.write_tensors("model.safetensors", weights | {"calibration_4": torch.tensor([0, 0, 0, bias])}, metadata)
        answer = json.loads(cli("ground", photos / "a.jpg", "a zebra", "--run=run", *given).out)
        found[answer["no_match"] > 0.5] = answer
        assert Image.open(answer["picture"]).width > 500 and len(answer["candidates"]) > 1
    assert (found[True]["answer"], found[True]["box"]) == ("no match", None)
    assert "answer" not in found[False] and found[False]["box"] and found[False]["reasons"]


def test_a_folder_gets_a_run_s_own_features(cli, photos, sta_run):
    assert cli("relate", photos, "--run", sta_run, "--out", "r.jsonl", "--top=3", "--precision=fp32").code == 0
    first, alone = lines_of("r.jsonl")[0]["triplets"], Predictor(sta_run, precision="fp32").relate(photos / "a.jpg", 3)
    assert [triplet["score"] for triplet in first] == pytest.approx([triplet["score"] for triplet in alone], abs=2e-3)


def test_a_photo_of_another_run_is_computed_again(photos, mattnet_run, sta_run):
    grounding, relating = Predictor(mattnet_run), Predictor(sta_run)
    theirs = grounding.photo(photos / "a.jpg", BOXES)
    assert relating.relate(theirs) == relating.relate(relating.photo(photos / "a.jpg", BOXES))
    with pytest.raises(InputError, match="not of sta"):
        grounding.relate(theirs)


def test_runs_on_a_trunk_with_a_hub_tap_and_on_no_tap(cli, photos, scenes, monkeypatch):
    monkeypatch.setattr(extractor, "DEFAULT_DETECTOR", tiny_detr())
    trunk = {"detector": "faster-rcnn-r18-light", "weights": "hf://timm/resnet18.a1_in1k", "short_side": 64}
    taps = {"taps": "c3,dino", "backbone": (f"dino={tiny_dinov2()}",), "grid": 1, "precision": "fp32"}
    extract(ExtractSettings(dataset="refcoco,vg", data=str(scenes), cache="cache", limit=12, **trunk, **taps))
    train_mattnet(MAttNetSettings(cache="cache", run="runs/mattnet", taps="c3,dino", steps=1, width=16))
    train_sta(STASettings(cache="cache", run="runs/sta", taps="none", preset="plus", hidden=16, steps=1))
    result = cli("ground", photos / "a.jpg", "left star")
    assert "only a trunk" in result.err and "Using the run runs/mattnet" in result.err
    assert json.loads(result.out)["picture"] == "runs/mattnet/a-ground.png"
    assert json.loads(cli("relate", photos, "--json").out)["answered"] == 3
    assert len(json.loads(cli("relate", photos / "a.jpg", "--json").out)["triplets"]) == 8


def test_on_an_accelerator(photos, mattnet_run, sta_run, capsys):
    def answers(device):
        options = {"device": device, "precision": "fp32"}
        zero_shot, trained = Predictor(**tiny_models() | options), Predictor(mattnet_run, **options)
        found = [predictor.ground(photos / "a.jpg", "left star") for predictor in (zero_shot, trained)]
        triplets = Predictor(sta_run, **options).relate(photos / "a.jpg")
        return [*found[0]["box"], *scores(found[0]), *scores(found[1]), *(triplet["score"] for triplet in triplets)]

    with counting() as counts:
        ours = answers(SIM)
    assert counts.operations > 1000 and "Answering on sim:0 in fp32" in capsys.readouterr().err
    assert ours == pytest.approx(answers("cpu"), abs=0.03)
