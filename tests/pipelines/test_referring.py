import json
import pickle
import shutil

import numpy as np
import pytest
from hub_models import tiny_siglip
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLES, needs_samples, run_extract

from roicache import AnnotationSet, Cache, Images, Objects, Recipe, RoicacheError, Run, write_features
from roicache.cache_schema import RecipeError
from roicache.pipelines.referring import answering, geometry, sampling, text
from roicache.pipelines.referring.evaluate import evaluate_refcoco
from roicache.pipelines.referring.grounder import load_grounder
from roicache.pipelines.referring.mattnet import MAttNetDetails
from roicache.pipelines.referring.mattnet_batches import MAttNetLoader
from roicache.pipelines.referring.questions import pose
from roicache.pipelines.referring.train import MAttNetData, train_mattnet
from roicache.pipelines.settings import MAttNetSettings, RefCOCOEvalSettings
from roicache.pipelines.training.bank import FeatureBank

QUICK = {"steps": 2, "width": 8}


def edit_refs(path, change):
    path.write_bytes(pickle.dumps([change(ref) for ref in pickle.loads(path.read_bytes())]))


def find(rows, **wanted):
    (row,) = [row for row in rows if "baseline" not in row and wanted.items() <= row.items()]
    return row


def scenes_of(image, box, category):
    objects = Objects(image=image, box=box, category=category)
    images = Images(id=range(max(image) + 1), size=[(100, 10)] * (max(image) + 1))
    dataset = AnnotationSet(name="made", images=images, objects=objects, categories=list("abc"))
    return pose(dataset, dataset.objects_by_image, np.arange(len(images)), images.id, [])


def test_neighbours_offsets_and_ordinals_by_hand():
    box = [[0, 0, 10, 10], [20, 0, 40, 10], [50, 0, 60, 10], [90, 0, 100, 10]]
    crowd = [[x, 0, x + 5, 5] for x in range(40)]  # another scene, which must not reach the first
    known = geometry.Geometry(scenes_of([0] * 4 + [1] * 40, box + crowd, [0, 0, 0, 1] + [0] * 40))
    plain, mirrored = (known.take(np.arange(44), np.full(44, mirror)) for mirror in (0, 1))
    assert plain.nearby[0].tolist() == [3, 1, 2, -1, -1] and plain.nearby[4].tolist() == [5, 6, 7, 8, 9]
    assert plain.alike_offsets[0, :3].tolist() == [[1.5, -0.5, 3.5, 0.5, 2], [4.5, -0.5, 5.5, 0.5, 1], [0] * 5]
    assert mirrored.alike_offsets[0, 0].tolist() == [-3.5, -0.5, -1.5, 0.5, 2]
    assert plain.place[1] == pytest.approx([0.2, 0, 0.39, 0.9, 0.2])
    assert plain.ordinals[:4, :4].argmax(axis=1).tolist() == [0, 1, 2, 0]
    assert mirrored.ordinals[:4, :4].argmax(axis=1).tolist() == [2, 1, 0, 0]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=2, max_size=4))
def test_a_negative_is_any_other_object_that_the_papers_rule_allows(kinds):
    image, kind = np.array([(number, each) for number, scene in enumerate(kinds) for each in scene]).T
    negatives = sampling._Negatives(scenes_of(image, [[0, 0, 1, 1]] * len(image), kind), np.arange(len(image)))
    for target in range(len(image)):
        drawn = negatives.draw(np.full(2000, target), np.random.default_rng(0))
        here, alike = image == image[target], kind == kind[target]
        same, other = here & alike & (np.arange(len(image)) != target), here & ~alike
        assert set(drawn) == set(np.flatnonzero(same | (other if other.any() else ~here)))
        assert same[drawn].mean() == pytest.approx(0.3 * same.any(), abs=0.04)


def test_a_softmax_over_a_crowd_keeps_each_sentences_own_object(scene_cache, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_CHOICES", 1)
    data = MAttNetData(Cache(scene_cache), MAttNetSettings(softmax=True, mirror=True, device="cpu", **QUICK))
    batch = data.batch(np.arange(len(data)), FeatureBank(data.cache, data.grounder.device))
    assert batch.choices_SK.shape[1] == 3  # the two described shapes, and one of the two others
    right = batch.choices_SK.gather(1, batch.target_S[:, None])[:, 0]
    tokens = batch.sentences.gather_tokens(batch.sentences.words_BL) * ~batch.sentences.is_padding_ST
    read = tokens[batch.pairs.sentence_P[right]].numpy()
    centre = batch.candidates.box_R5[batch.pairs.region_P[right]][:, [0, 2]].mean(dim=1).numpy()
    left, far = (centre[(read == data.grounder.tokenizer.numbers[side]).any(axis=1)] for side in ("left", "right"))
    assert left.max() < 0.5 < far.min()  # mirrored or not, the words and the geometry agree


def test_mirroring_and_attribute_mining():
    assert text.mirrored("Leftmost bright leftover, right of left") == "rightmost bright leftover, left of right"
    sentences = ["man left of the dog", "man on the left of the photo", "left man", "red man"]
    assert [text.wording(sentence) for sentence in sentences] == ["relational", "spatial", "spatial", "plain"]
    assert text.attribute_words("the big striped cat on the blue sofa", {"cat"}) == {"striped"}
    assert text.attribute_words("left woman in a red coat", {"person"}) == {"woman", "red"}
    assert text.choose_attributes([{"red"}] * 4 + [{"old"}]) == (["red", "old"], [1, 10])


def test_words_attributes_and_negatives_come_from_training_data_only(data, tiny):
    edit_refs(
        data / "refcoco/refs(unc).p",
        lambda ref: ref if ref["split"] == "train" else {**ref, "sentences": [{"sent": "secret star"}] * 9},
    )
    run_extract(data, "c", tiny)
    found = MAttNetData(Cache("c"), MAttNetSettings(**QUICK))
    details, dataset, loader = found.grounder.details, found.sets[0], found.sampler.loader
    assert "red" in details.attributes and "secret" not in details.vocabulary + details.attributes
    allowed = dataset.objects.region[(dataset.images.split == "train")[dataset.objects.image]]
    assert "secret star" not in loader.table.texts and np.isin(loader.questions.candidates.region, allowed).all()


def test_no_dataset_is_evaluated_on_images_that_the_run_trained_on(data, tiny, capsys):
    shutil.copytree(data / "refcoco", data / "refcocog")
    (path := data / "refcocog/refs(umd).p").write_bytes((data / "refcoco/refs(unc).p").read_bytes())
    edit_refs(path, lambda ref: {**ref, "split": "val" if ref["image_id"] < 4 else "train"})
    run_extract(data, "c", tiny, "refcoco,refcocog")
    both = train_mattnet(MAttNetSettings(dataset="refcoco,refcocog", cache="c", run="both", **QUICK))
    assert set(both.record.training_images) == {str(n) for n in range(4, 41) if n % 10 < 7}
    assert "Leaving out 15 training images" in capsys.readouterr().err
    train_mattnet(MAttNetSettings(dataset="refcoco", cache="c", run="one", **QUICK))
    assert {row["dataset"] for row in evaluate_refcoco(RefCOCOEvalSettings(run="one"))} == {"refcoco"}
    notes = evaluate_refcoco(RefCOCOEvalSettings(run="one", dataset="refcocog"))[0]["notes"]
    assert "The run was trained on 3 images of refcocog val." in notes


def test_validation_is_carved_from_train_where_there_is_none(data, tiny):
    edit_refs(data / "refcoco/refs(unc).p", lambda ref: {**ref, "split": ref["split"].replace("val", "train")})
    run_extract(data, "c", tiny)
    found = MAttNetData(Cache("c"), MAttNetSettings(**QUICK))
    training, validation = set(found.questions.image_id), set(found.validation().questions.image_id)
    assert (len(training), len(validation)) == (29, 3) and not training & validation


def test_missing_images_and_candidates_are_misses_in_every_setting(data, tiny, mattnet_run, tmp_path):
    (data / "images/7.jpg").unlink()
    truth = json.loads((data / "refcoco/instances.json").read_text())["annotations"]
    (tmp_path / "found.json").write_text(
        json.dumps([{**row, "score": 0.9} for row in truth if row["image_id"] in (17, 27) and row["id"] % 4 == 0])
    )
    run_extract(data, "c", tiny, detections="found.json")
    run = shutil.copytree(mattnet_run, tmp_path / "run")
    rows = [row for row in evaluate_refcoco(RefCOCOEvalSettings(run=str(run), cache="c")) if row["split"] == "val"]
    assert find(rows, setting="annotated")["total"] == 24 and find(rows, setting="annotated")["hits"] <= 18
    assert next(row for row in rows if row.get("baseline") == "chance")["hits"] == 18 / 4
    # One candidate on each of two images, and it is the target of three sentences.
    for setting, metric in (("detected", "accuracy"), ("detected", "ceiling"), ("masks", "Pr@0.9")):
        assert (
            find(rows, setting=setting, metric=metric)["hits"],
            find(rows, setting=setting, metric=metric)["total"],
        ) == (6, 24)
    lines = [json.loads(line) for line in (run / "predictions.jsonl").read_text().splitlines()]
    assert sum(line["split"] == "val" and line["box"] is None for line in lines) == 6 + 12


def test_a_run_refuses_other_features(scenes, tiny, mattnet_run):
    run_extract(scenes, "c", tiny, short_side=64, limit=10)
    with pytest.raises(RecipeError, match=r"resize\.scale"):
        evaluate_refcoco(RefCOCOEvalSettings(run=mattnet_run, cache="c"))


def test_images_that_were_not_detected_on_are_in_no_detected_figure(data, tiny, mattnet_run, tmp_path):
    truth = json.loads((data / "refcoco/instances.json").read_text())["annotations"]
    (tmp_path / "found.json").write_text(json.dumps([{**row, "score": 1} for row in truth if row["image_id"] == 17]))
    run_extract(data, "c", tiny, detections="found.json")
    rows = evaluate_refcoco(RefCOCOEvalSettings(run=str(shutil.copytree(mattnet_run, "run")), cache="c"))
    ceiling, annotated = find(rows, metric="ceiling"), find(rows, setting="annotated", split="val")
    assert (ceiling["split"], ceiling["hits"], ceiling["total"], annotated["total"]) == ("val", 6, 6, 24)
    assert any("3 of 4 images were not detected on" in note for note in ceiling["notes"])
    assert (ceiling["trained_on"], ceiling["boxes"]) == ("unknown", "found.json") and "boxes" not in annotated


def test_a_trial_keeps_the_full_results_and_a_partly_trained_run_says_so(scene_cache):
    run = train_mattnet(MAttNetSettings(cache=scene_cache, run="r", limit=10, **QUICK))
    rows = evaluate_refcoco(RefCOCOEvalSettings(run="r"))
    assert all(any("10 of its 40 images" in note for note in row["notes"]) for row in rows)
    full = [(run.folder / name).read_bytes() for name in ("metrics.json", "predictions.jsonl")]
    assert evaluate_refcoco(RefCOCOEvalSettings(run="r", limit=10))[0]["total"] < rows[0]["total"]
    assert [(run.folder / name).read_bytes() for name in ("metrics.json", "predictions.jsonl")] == full


@pytest.mark.parametrize(
    ("taps", "cells"), [("fine,coarse", (4, 4)), ("coarse,vector", (2, 3)), ("vector", (1, 1)), ("none", (1, 1))]
)
def test_taps_of_any_shapes_train_together(scene_cache, taps, cells):
    shapes, random = {"fine": (4, 4, 6), "coarse": (2, 3, 5), "vector": (1, 1, 7)}, np.random.default_rng(0)

    def features(path, objects):
        return {tap: random.normal(size=(len(objects), *shape)) for tap, shape in shapes.items()}

    write_features("c", Cache(scene_cache).annotations("refcoco"), features, Recipe(taps=shapes))
    run = train_mattnet(MAttNetSettings(cache="c", run="r", taps=taps, **QUICK))
    channels = [shapes[tap][2] for tap in run.record.taps] or [5]
    assert list(run.details(MAttNetDetails).network.channels) == channels and (
        run.record.taps or ["none"]
    ) == taps.split(",")
    assert evaluate_refcoco(RefCOCOEvalSettings(run="r"))[0]["total"] == 24
    assert np.shape(Run("r").read_lines("predictions.jsonl")[0]["cell_attention"]) == cells
    with pytest.raises(RoicacheError, match="Did you mean 'coarse'"):
        train_mattnet(MAttNetSettings(cache="c", run="other", taps="course"))


def test_a_text_aligned_tap_adds_the_zero_shot_baseline(scenes, tiny):
    run_extract(scenes, "c", tiny, taps="c4,aligned", backbone=(f"aligned={tiny_siglip()}",), limit=10)
    train_mattnet(MAttNetSettings(cache="c", run="r", **QUICK))
    rows = [row for row in evaluate_refcoco(RefCOCOEvalSettings(run="r")) if row["split"] == "val"]
    assert [row.get("baseline") for row in rows] == [None, "largest box", "zero-shot", "chance"]
    assert len({row["total"] for row in rows}) == 1
    assert rows[2]["trained_on"] == Cache("c").recipes["aligned"].trained_on


def test_a_cache_without_taps_trains_and_scores(cli, scenes):
    assert cli("extract", "--data", scenes, "--cache", "c", "--taps", "none").code == 0
    done = cli("train-mattnet", "--cache", "c", "--steps", 2, "--width", 8, "--json")
    assert json.loads(done.out)[0]["total"] == 24 and "category stands for its looks" in done.err


def test_answers_do_not_depend_on_batch_limits(mattnet_run, scene_cache, monkeypatch):
    model, cache = load_grounder(mattnet_run, "cpu", "fp32"), Cache(scene_cache)
    found = cache.annotations("refcoco.detections")
    question = (cache, found, found.objects_by_image[0], ["red star", "left circle", "?"])
    whole = model.ask(*question)
    monkeypatch.setattr(answering, "_CPU_VALUES", 1)
    monkeypatch.setattr(MAttNetLoader, "max_candidates", 3)
    for ours, theirs in zip(model.ask(*question), whole, strict=True):
        np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-5)
        assert len(ours.scores) > 3 and ours.candidate == ours.scores.argmax()
        assert ours.explanation()["module_scores"] == pytest.approx(theirs.explanation()["module_scores"], abs=2e-3)


@needs_samples
def test_the_samples_ceiling_and_masks(tiny, mattnet_run, tmp_path):
    run = str(shutil.copytree(mattnet_run, tmp_path / "run"))
    run_extract(SAMPLES / "refcoco-photos", "photos", tiny, detections=str(SAMPLES / "refcoco-photos/detections.json"))
    ceiling = find(
        evaluate_refcoco(RefCOCOEvalSettings(run=run, cache="photos", min_score=0, dataset="refcoco")), metric="ceiling"
    )
    assert (ceiling["hits"], ceiling["total"]) == (551, 561)
    truth = json.loads((SAMPLES / "refcoco-masks/refcoco/instances.json").read_text())["annotations"]
    (tmp_path / "found.json").write_text(json.dumps([{**row, "score": 1} for row in truth]))
    run_extract(SAMPLES / "refcoco-masks", "masks", tiny, detections="found.json")
    rows = evaluate_refcoco(RefCOCOEvalSettings(run=run, cache="masks", min_score=0, dataset="refcoco"))
    for split in {row["split"] for row in rows}:  # the true masks as detections: right exactly where the box is
        assert find(rows, split=split, metric="Pr@0.9")["hits"] == find(rows, split=split, setting="annotated")["hits"]
