"""`train-mattnet --preset best`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hub_models import tiny_siglip
from simulated import SIM, counting

from roicache import Cache, Recipe, RoicacheError, Run, write_features
from roicache.extract.datasets import read_dataset
from roicache.extract.datasets.puzzles import generate_puzzles, sentence_kind
from roicache.extract.datasets.scenes import COLOURS
from roicache.extract.extraction import extract
from roicache.extract.settings import ExtractSettings
from roicache.pipelines.referring.best import no_match
from roicache.pipelines.referring.best.train import BestData
from roicache.pipelines.referring.evaluate import evaluate_refcoco
from roicache.pipelines.referring.grounder import load_grounder
from roicache.pipelines.referring.train import train_mattnet
from roicache.pipelines.settings import MAttNetSettings, RefCOCOEvalSettings
from roicache.pipelines.training.bank import FeatureBank
from roicache.pipelines.training.fitting import main_phase
from roicache.runtime.transfers import download

SMALL = {"preset": "best", "width": 16, "batch_images": 4, "steps": 3, "precision": "fp32"}


def lines(run, **settings):
    evaluate_refcoco(RefCOCOEvalSettings(run=str(run), precision="fp32", **settings))
    return Run(run).read_lines("predictions.jsonl")


@pytest.fixture(scope="module")
def aligned_cache(scenes, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("aligned") / "cache")
    extract(ExtractSettings(data=str(scenes), cache=cache, taps="text", backbone=(f"text={tiny_siglip()}",)))
    return cache


@pytest.fixture(scope="module")
def puzzle_run(tmp_path_factory):
    """On features that are a shape and a colour, and without labels."""
    folder = tmp_path_factory.mktemp("puzzles")
    colours = generate_puzzles(folder / "data", 800, pictures=False)

    def ideal(path, objects):
        colour = [list(COLOURS).index(colours[number]) for number in objects.id]
        return {"ideal": np.hstack([np.eye(4)[objects.category], np.eye(4)[colour]])}

    write_features(folder / "cache", read_dataset("refcoco", folder / "data"), ideal, Recipe(taps={"ideal": (8,)}))
    where = {"cache": str(folder / "cache"), "run": str(folder / "run")}
    return train_mattnet(MAttNetSettings(preset="best", width=64, steps=500, mirror=False, **where))


def test_ordinals_and_chains_on_unseen_scenes_and_unseen_combinations_of_words(puzzle_run):
    found = lines(puzzle_run)
    for split in ("testA", "testB"):
        for kind in ("ordinal", "chain"):
            own = [line for line in found if (line["split"], sentence_kind(line["sentence"])) == (split, kind)]
            assert len(own) > 30 and np.mean([line["correct"] for line in own]) >= 0.9, (split, kind)
    chain = next(line for line in found if sentence_kind(line["sentence"]) == "chain" and line["correct"])
    assert max(chain["reasons"], key=chain["reasons"].get) == "relation" and len(chain["context"]) == 1
    assert chain["words"] == chain["sentence"].split()


def test_a_sentence_about_what_is_not_there_has_no_match(puzzle_run):
    cache, grounder = puzzle_run.open_cache(), load_grounder(puzzle_run)
    dataset = cache.annotations("refcoco")
    rows = next(rows for rows in dataset.objects_by_image if len(set(dataset.objects.category[rows])) < 4)
    answers = grounder.ask(cache, dataset, rows, [f"the {name}" for name in dataset.categories])
    is_absent = [number not in dataset.objects.category[rows] for number in range(4)]
    assert [answer.explanation()["no_match"] > 0.5 for answer in answers] == is_absent


def test_the_chance_of_no_match_is_calibrated():
    true, false = (np.random.default_rng(mean).normal(mean, 1, (20_000, 3)).astype(np.float32) for mean in (1, 0))
    # For two unit normals, the log-odds are linear in the evidence.
    expected = [-1, -1, -1, 1.5 + np.log(no_match.BASE_RATE / (1 - no_match.BASE_RATE))]
    np.testing.assert_allclose(no_match.calibrate(true, false), expected, atol=0.06)
    assert no_match.auroc(np.array([1, 2, 3]), np.array([2, 4])) == (1.5 + 3) / 6


def test_training_that_does_harm_leaves_the_untrained_similarity(aligned_cache, monkeypatch):
    scores = iter([50.0, *[0.0] * 9])
    monkeypatch.setattr(BestData, "validate", lambda *_: next(scores))
    train_mattnet(MAttNetSettings(cache=aligned_cache, run="r", **SMALL))
    grounder, cache = load_grounder("r", "cpu", "fp32"), Cache(aligned_cache)
    dataset = cache.annotations("refcoco")
    rows, sentence = dataset.objects_by_image[0], "star on the left"
    (answer,) = grounder.ask(cache, dataset, rows, [sentence])
    assert [answer.explanation()["reasons"][name] for name in ("kind and looks", "relation")] == pytest.approx([0, 0])
    assert answer.explanation()["reasons"]["looks like the sentence"] != 0


def test_labels_are_read_only_on_request(aligned_cache):
    cache = Cache(aligned_cache)
    dataset = cache.annotations("refcoco")
    relabelled = dataset.replace(objects=dataset.objects.replace(category=(dataset.objects.category + 1) % 4))
    for reads in (False, True):
        data = BestData(cache, MAttNetSettings(**SMALL, category_input=reads, device="cpu"))
        for weight in data.grounder.model.eval().what.parameters():
            torch.nn.init.normal_(weight, std=0.1)
        found = [data.grounder.ask(cache, each, np.arange(4), ["a star"])[0].scores for each in (dataset, relabelled)]
        assert np.allclose(*found) != reads


def test_sentences_without_pixels_train_along_but_none_of_an_evaluated_image(aligned_cache, tmp_path):
    generate_puzzles(tmp_path / "other", 60, pictures=False)  # the same image ids, in other splits
    extract(ExtractSettings(data="other", cache="words", taps="none"))
    run = train_mattnet(MAttNetSettings(cache=aligned_cache, extra_cache="words", run="r", **SMALL))
    own, other = (Cache(place).annotations("refcoco") for place in (aligned_cache, "words"))
    trained = set(run.record.training_images)
    assert trained - set(own.images.id) and not trained & (own.evaluation_images() | other.evaluation_images())
    shutil.rmtree("words")
    assert lines("r")
    with pytest.raises(RoicacheError, match="need --preset best"):
        MAttNetSettings(extra_cache="words")


def test_a_relations_run_is_an_input_until_it_changes(scene_cache, sta_run):
    shutil.copytree(sta_run, "sta")
    data = BestData(Cache(scene_cache), MAttNetSettings(**SMALL, taps="c4", relations="sta", mirror=False))
    given = data.batch(np.arange(2), FeatureBank(data.cache, torch.device("cpu"))).scenes.predicates_SNMK
    assert data.taps == ["c4", "roi512"] and given.sum(dim=3).round().sum(dim=2).tolist() == [[3] * 4] * 2
    train_mattnet(MAttNetSettings(cache=scene_cache, run="r", taps="c4", relations="sta", **SMALL))
    assert lines("r")
    Run("sta").write_tensors("model.safetensors", Run("sta").read_tensors("model.safetensors")[0], "other")
    with pytest.raises(RoicacheError, match="trained anew"):
        lines("r")


def test_on_a_new_dataset_it_extracts_the_tap_that_it_needs(cli, data, monkeypatch):
    monkeypatch.setattr("roicache.pipelines.cli.prerequisites.ALIGNED_BACKBONE", tiny_siglip())
    monkeypatch.setattr("roicache.pipelines.cli.prerequisites.ALIGNED_CROP_SIZE", None)
    command = ("train-mattnet", "--preset", "best", "--steps", 1, "--width", 8, "--data", data, "--limit", 10)
    result = cli(*command)
    assert result.code == 0 and "zero-shot" in result.out and list(Cache("caches/refcoco").taps) == ["siglip"]
    shutil.rmtree(data / "images")
    assert "no photos here" in cli(*command, "--cache", "bare", "--run", "bare-run").err
    assert not Cache("bare").taps and Path("bare-run/metrics.json").exists()


def test_a_step_has_the_cpus_loss_and_never_waits(aligned_cache):
    losses = []
    for device in ("cpu", SIM):
        data = BestData(Cache(aligned_cache), MAttNetSettings(device=device, **SMALL))
        model, bank = data.grounder.model, FeatureBank(data.cache, data.grounder.device, data.region_count)
        model.to(bank.device).eval()
        phase = main_phase(model, data.loss, data, bank, data.settings, data.schedule(), data.grounder.forward)
        with counting() as counts:
            logs = [phase.run_step(phase.load(0, np.random.default_rng(0)), 0, "fp32") for _ in range(2)]
        losses += download(torch.stack([each["loss"] for each in logs]))
    assert counts.operations > 100 and counts.waits == counts.downloads == 0, counts
    np.testing.assert_allclose(*losses, rtol=1e-2)
    assert losses[0][1] < losses[0][0]
