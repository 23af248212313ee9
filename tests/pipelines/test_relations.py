import json
import shutil

import numpy as np
import pytest
import torch
from support import run_extract

from roicache.cache_schema import Cache, boxes
from roicache.pipelines.relations import data as relation_data
from roicache.pipelines.relations import train
from roicache.pipelines.relations.evaluate import evaluate_sta
from roicache.pipelines.relations.geometry import sample_rois
from roicache.pipelines.relations.relater import Relater
from roicache.pipelines.settings import STAEvalSettings, STASettings
from roicache.pipelines.training.phases import DivergedError

QUICK = {"steps": 4, "pretrain_steps": 3, "hidden": 16, "batch_size": 16}


def weights_after(monkeypatch, run, cache, change, prefixes="", **settings):
    """The trained weights when `change` has altered the relationships of every image."""
    dataset = Cache(cache).annotations("vg")
    rows, random = dataset.relationships.take(np.arange(len(dataset.relationships))), np.random.default_rng(0)
    for own in dataset.relationships_by_image:
        for column in change:
            getattr(rows, column)[own] = random.permutation(getattr(rows, column)[own])
    monkeypatch.setattr(relation_data, "load_set", lambda *_: dataset.replace(relationships=rows))
    tensors, _ = train.train_sta(STASettings(cache=cache, run=run, **QUICK, **settings)).read_tensors(
        "model.safetensors"
    )
    return torch.cat([tensor.flatten() for name, tensor in tensors.items() if name.startswith(prefixes)])


def test_pretraining_never_sees_which_subject_goes_with_which_object(scene_cache, monkeypatch):
    def pretrained(run, change, prefixes):
        return weights_after(monkeypatch, run, scene_cache, change, prefixes, variant="no-ft")

    assert torch.equal(pretrained("a", [], ("oa", "assembler")), pretrained("b", ["object"], ("oa", "assembler")))
    assert not torch.equal(pretrained("a", [], "classifier"), pretrained("b", ["object"], "classifier"))


def test_weak_training_never_sees_a_pairs_label(scene_cache, monkeypatch):
    def trained(run, change, **settings):
        return weights_after(monkeypatch, run, scene_cache, change, **settings)

    assert torch.equal(trained("a", [], weak=True), trained("b", ["predicate", "subject", "object"], weak=True))
    assert not torch.equal(trained("c", []), trained("d", ["predicate"]))


def test_sampled_rois_overlap_their_box_and_prefer_proposals():
    box, proposals = np.float32([10, 10, 60, 90]), np.float32([[11, 10, 60, 90], [10, 12, 60, 90]])
    both, sizes = np.stack([box / 2, box]), np.array([[62, 100]] * 2)
    others, rois = sample_rois(both, proposals, np.array([1, 1]), sizes, np.random.default_rng(0))
    assert (boxes.iou(others, box / 2) > 0.7).all()
    assert len(np.unique(rois, axis=0)) == 10 and (boxes.iou(rois, box) > 0.7).all() and rois[:, 2].max() <= 62
    assert sorted(rois[:2].tolist()) == sorted(proposals.tolist())


def test_a_collapse_or_a_nan_stops_the_run(scene_cache, monkeypatch):
    with pytest.raises(DivergedError, match="diverged"):
        train.train_sta(STASettings(cache=scene_cache, run="nan", learning_rate=1e30, variant="base-oa", **QUICK))
    embed, calls = Relater.embed, []
    monkeypatch.setattr(Relater, "embed", lambda *given: calls.append(0) or embed(*given) * (len(calls) < 5))
    with pytest.raises(DivergedError, match="collapsed at step 2"):
        train.train_sta(STASettings(cache=scene_cache, run="flat", **QUICK))


def test_the_oa_layer_on_the_map_is_close_to_the_one_on_regions(sta_run, scene_cache):
    relater, cache = Relater.load(sta_run), Cache(scene_cache)
    dataset, ends = cache.annotations("vg"), np.array([[9, 8], [0, 1], [5, 4], [1, 0]])
    relater.model.oa.weight.data.abs_().div_(3)  # with no negative input the activation commutes with pooling
    relater.model.oa.bias.data.zero_()
    on_regions = relater.predict(cache, dataset, ends)
    relater.on_map = True
    assert on_regions.std(axis=0).max() > 0.002
    np.testing.assert_allclose(relater.predict(cache, dataset, ends), on_regions, atol=on_regions.std(axis=0).max() / 2)


@pytest.mark.parametrize("settings", [{"oa_on": "map"}, {"preset": "plus"}, {"weak": True, "precision": "bf16"}])
def test_other_settings_train_and_evaluate(scene_cache, settings):
    run = train.train_sta(STASettings(cache=scene_cache, run="r", **QUICK, **settings))
    assert {"oa_variance", "cycle", "adversarial", "discriminator"} <= run.read_json("history.json")[0].keys()
    assert list(run.folder.glob("tensorboard/events.*"))
    rows = evaluate_sta(STAEvalSettings(run="r"))
    assert rows[0]["setting"] == ("weak" if "weak" in settings else "annotated")
    assert {row.get("baseline") for row in rows} == {
        None,
        "majority",
        "class-pair counts",
        "geometry only",
        "frequency",
    }


def test_perfect_detections_score_as_annotated_pairs_and_unread_images_miss(data, tiny, sta_run, scene_cache, tmp_path):
    (data / "images/8.jpg").unlink()
    dataset = Cache(scene_cache).annotations("vg")
    columns = (
        dataset.images.id[dataset.objects.image],
        boxes.to_xywh(dataset.objects.box).tolist(),
        dataset.objects.category.tolist(),
    )
    found = [
        {"image_id": image, "bbox": box, "category_id": category, "score": 1} for image, box, category in zip(*columns)
    ]
    (tmp_path / "found.json").write_text(json.dumps(found))
    run_extract(data, "c", tiny, "vg", detections="found.json")
    rows = evaluate_sta(STAEvalSettings(run=str(shutil.copytree(sta_run, tmp_path / "run")), cache="c"))
    for baseline in (None, "geometry only"):
        ours = {
            (r["setting"], r["metric"]): (r["hits"], r["total"])
            for r in rows
            if r["split"] == "test" and r.get("baseline") == baseline
        }
        hits, _ = ours["annotated", "R@50"]  # the unread image was never detected on
        assert (hits, 28) == ours["detected", "R@50"] == ours["detected", "R@50 (all pairs)"]
        assert ours["annotated", "R@50 (all predicates)"] == (28, 32)


def test_one_command_prints_the_papers_tables(cli, scene_cache):
    result = cli(
        "ablate-sta",
        "--cache",
        scene_cache,
        "--seeds",
        1,
        "--steps",
        1,
        "--pretrain-steps",
        1,
        "--hidden",
        4,
        "--batch-size",
        8,
        "--limit",
        10,
    )
    assert result.code == 0
    for text in (
        "Table 2",
        "Base+OA",
        "STA w/o FT",
        "STA w/o Res",
        "class-pair counts",
        "vg test weak R@50",
        "Detector weights",
    ):
        assert text in result.out
