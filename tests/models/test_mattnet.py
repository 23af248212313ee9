import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.plain_mattnet import plain_scores
from roicache.cache_schema import Cache, Recipe, write_features
from roicache.extract.datasets import read_dataset
from roicache.extract.datasets.scenes import COLOURS, generate_scenes
from roicache.models.layers import linear
from roicache.models.mattnet import attribute_loss, hinge_loss, softmax_loss
from roicache.pipelines.referring.batches import Pieces
from roicache.pipelines.referring.evaluate import evaluate_refcoco
from roicache.pipelines.referring.grounder import load_grounder
from roicache.pipelines.referring.questions import pose
from roicache.pipelines.referring.train import train_mattnet
from roicache.pipelines.settings import MAttNetSettings, RefCOCOEvalSettings
from roicache.pipelines.training.bank import FeatureBank

SENTENCES = ["red circle", "the star with the square on the left", "zebra"]


def batch_of(grounder, cache, sizes):
    """Every pair of a few sentences and the first `size` detections of an image, for each size."""
    found = cache.annotations("refcoco.detections")
    pools = [rows[:size] for rows, size in zip(found.objects_by_image, sizes)]
    pool, text = np.arange(len(sizes)).repeat(len(SENTENCES)), np.array(SENTENCES * len(sizes), object)
    questions = pose(found, pools, pool, text, grounder.categories)
    pieces = Pieces.whole(questions, np.arange(len(questions)))
    return grounder.reader(SENTENCES)(questions).batch(pieces, FeatureBank(cache, grounder.device))


@torch.no_grad()
def test_the_factored_scorer_equals_a_pair_by_pair_one(mattnet_run, scene_cache):
    grounder = load_grounder(mattnet_run, "cpu")
    batch = batch_of(grounder, Cache(scene_cache), (8, 1, 3))
    scores = grounder.forward(batch).total_P
    assert scores.std() > 0.01
    torch.testing.assert_close(scores, plain_scores(grounder.model, batch), atol=1e-4, rtol=0)
    shared = plain_scores(grounder.model, batch, batch.candidates.grids_RGC, shares_regions=True)
    torch.testing.assert_close(scores, shared, atol=1e-4, rtol=0)


@torch.no_grad()
def test_padded_neighbours_count_for_nothing(mattnet_run, scene_cache):
    grounder = load_grounder(mattnet_run, "cpu")
    batch = batch_of(grounder, Cache(scene_cache), (2,))
    assert len(batch.candidates.edge_ends_E2) == 2  # so batch statistics see real neighbours only
    before = grounder.forward(batch).by_module_PM[:, 2]
    last = grounder.model.phrase["relationship"][-1]
    last.weight.neg_(), last.bias.neg_()
    torch.testing.assert_close(grounder.forward(batch).by_module_PM[:, 2], -before)  # no zero puts a floor under it


def test_losses_by_hand():
    assert hinge_loss(torch.tensor([0.5, 0.2, 0.1, 0.3, 0.45, 0.0])) == pytest.approx((0 + 0.2) / 2 + (0.05 + 0) / 2)
    choices = torch.tensor([[0, 1, -1]])
    assert softmax_loss(torch.zeros(2), choices, torch.tensor([1])) == pytest.approx(np.log(2))
    labels = torch.tensor([[1.0, 0], [0, 0]])  # the second region has no attribute, so it does not count
    assert attribute_loss(torch.tensor([[0.0, 0], [9, 9]]), labels, torch.tensor([1.0, 3])) == pytest.approx(
        2 * np.log(2)
    )


@pytest.fixture(scope="module")
def ideal_cache(tmp_path_factory):
    """Each shape's kind and colour as its only features, so that nothing leaks in from around its box."""
    from PIL import Image

    folder = tmp_path_factory.mktemp("ideal")
    generate_scenes(folder / "data", 200)

    def features(path, objects):
        pixels, found = np.asarray(Image.open(path)), []
        for (x1, y1, x2, y2), category in zip(objects.box.astype(int), objects.category):
            counts = [(np.abs(pixels[y1:y2, x1:x2] - np.array(rgb)).sum(axis=2) < 60).sum() for rgb in COLOURS.values()]
            found.append(np.r_[np.eye(4)[category], np.eye(4)[np.argmax(counts)]])
        return {"c4": np.reshape(found, (-1, 1, 1, 8))}

    write_features(folder / "cache", read_dataset("refcoco", folder / "data"), features, Recipe(taps={"c4": (1, 1, 8)}))
    return str(folder / "cache")


def accuracy_by_need(settings):
    run = train_mattnet(settings)
    evaluate_refcoco(RefCOCOEvalSettings(run=settings.run))
    outcomes = {"subject": [], "location": [], "relation": []}
    for row in run.read_lines("predictions.jsonl"):
        need = "relation" if "with" in row["sentence"] else "location" if " on " in row["sentence"] else "subject"
        outcomes[need].append(row["correct"])
    return {need: np.mean(values) for need, values in outcomes.items()}


def test_each_module_does_its_job(ideal_cache, tmp_path):
    """Two shapes of a scene fit a sentence's noun, so chance is a half."""
    settings = MAttNetSettings(
        cache=ideal_cache,
        precision="fp32",
        run="all",
        width=48,
        steps=450,
        batch_images=8,
        learning_rate=1e-2,
        softmax=True,
    )
    assert min(accuracy_by_need(settings).values()) > 0.85
    without = accuracy_by_need(dataclasses.replace(settings, run="no-relation", relation=False, steps=200))
    assert without["relation"] < 0.68 and min(without["subject"], without["location"]) > 0.85
    # The relationship module sees offsets too, so the sides are hidden only when both are off.
    without = accuracy_by_need(
        dataclasses.replace(settings, run="no-location", relation=False, location=False, steps=200)
    )
    assert without["location"] < 0.68 and without["subject"] > 0.85

    cache = Cache(ideal_cache)
    blind = lambda path, objects: {"c4": np.eye(8)[objects.category][:, None, None]}  # noqa: E731
    write_features(tmp_path / "blind", cache.annotations("refcoco"), blind, cache.recipe)
    without = accuracy_by_need(dataclasses.replace(settings, run="no-colour", cache=str(tmp_path / "blind"), steps=200))
    assert without["subject"] < 0.68 and without["location"] > 0.85


def test_the_hinges_learn_too(ideal_cache):
    found = accuracy_by_need(
        MAttNetSettings(
            cache=ideal_cache, precision="fp32", run="r", width=48, steps=250, batch_images=8, learning_rate=5e-3
        )
    )
    assert min(found["subject"], found["location"]) > 0.85


@given(st.integers(0, 300))
def test_rounding_up_the_rows_of_a_product_changes_nothing(count):
    values, weight = torch.arange(count * 6.0).view(count, 2, 3) % 7, torch.tensor([[1.0, -2, 3]], requires_grad=True)
    with torch.autocast("cpu"):
        found = linear(values, weight)
    assert found.dtype == torch.bfloat16 and torch.equal(found.float(), values @ weight.T)  # small integers are exact
    (gradient,) = torch.autograd.grad(found.sum(), weight)
    torch.testing.assert_close(gradient[0], values.sum(dim=(0, 1)), rtol=0.01, atol=0)


def test_bf16_scores_as_fp32_does(mattnet_run, scene_cache):
    cache = Cache(scene_cache)
    found = cache.annotations("refcoco")

    def scores(precision):
        grounder = load_grounder(mattnet_run, precision=precision)
        asked = (grounder.ask(cache, found, rows, SENTENCES) for rows in found.objects_by_image[:5])
        return np.array([answer.scores for answers in asked for answer in answers])

    exact = scores("fp32")
    assert 0 < np.abs(scores("bf16") - exact).mean() < 0.05 * exact.std()
