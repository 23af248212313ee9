"""A user's own grounding model on `ReferringData`."""

import runpy

import numpy as np
import pytest
import torch
from support import REPOSITORY, SAMPLES, needs_samples
from torch.utils.data import DataLoader

from roicache import Cache, Recipe, ReferringData, RoicacheError, Run, evaluate, referring_loss, write_features
from roicache.extract.datasets import read_dataset

EXAMPLE = REPOSITORY / "examples/grounding.py"


def accuracy(rows, baseline=None, setting="annotated"):
    wanted = {"split": "val", "setting": setting, "metric": "accuracy"}
    (row,) = [row for row in rows if wanted.items() <= row.items() and row.get("baseline") == baseline]
    return row["value"]


def one_hot_cache(location, dataset, tap="category"):
    eye = np.eye(len(dataset.categories))
    recipe = Recipe(taps={tap: (1, 1, len(eye))})
    return write_features(location, dataset, lambda path, objects: {tap: eye[objects.category][:, None, None]}, recipe)


def test_a_stock_data_loader_gives_each_sentence_its_images_candidates(scene_cache):
    data, cache = ReferringData(scene_cache, split="val", taps=["c4", "c4_mean"]), Cache(scene_cache)
    dataset = cache.annotations("refcoco")
    val = dataset.expressions.take(dataset.expressions.split == "val")
    (batch,) = DataLoader(data, batch_size=100, collate_fn=data.collate)
    assert batch.text == val.text.tolist() == [data.sentences[number] for number in batch.sentence]
    assert [data.vocabulary[token] for token in batch.tokens[0] if token] == batch.text[0].split()
    targets, right = dataset.objects.take(val.object), (np.arange(len(val)), batch.target)
    np.testing.assert_allclose(batch.boxes[right] * batch.image_size.tile(2), targets.box, rtol=1e-6)
    assert [data.categories[c - 1] for c in batch.categories[right]] == [
        dataset.categories[c] for c in targets.category
    ]
    for tap in data.taps:
        np.testing.assert_array_equal(batch.features[tap][right], cache.read(tap, targets.region))


def test_detected_candidates_are_padded_and_padding_counts_for_nothing(scene_cache):
    data = ReferringData(scene_cache, taps="c4_mean", boxes="detected")
    batch = data.collate(list(data))
    assert not batch.mask.all() and not batch.features["c4_mean"][~batch.mask].any()
    scores, has_target = torch.where(batch.mask, 0.0, 50.0), batch.target >= 0
    even = batch.mask.sum(dim=1)[has_target].log().sum() / max(has_target.sum(), 1)
    assert referring_loss(scores, batch) == pytest.approx(even)


def test_any_callable_is_scored_beside_the_baselines(scene_cache):
    def largest(batch):
        return (batch.boxes[..., 2:] - batch.boxes[..., :2]).prod(dim=2).masked_fill(~batch.mask, 9)

    data = ReferringData(scene_cache)
    rows = evaluate(largest, data, "largest")
    for setting in ("annotated", "detected"):
        assert accuracy(rows, None, setting) == accuracy(rows, "largest box", setting)
    assert Run("largest").read_rows() == rows and accuracy(rows, "chance") == 25
    assert (
        accuracy(evaluate(lambda batch: torch.eye(batch.mask.shape[1])[batch.target.cpu().clamp_min(0)], data)) == 100
    )
    with pytest.raises(RoicacheError, match=r"\[24, 4\], not \[24\]"):
        evaluate(lambda batch: batch.target, data)
    with pytest.raises(RoicacheError, match="NaN"):
        evaluate(lambda batch: batch.confidence * torch.nan, data)


def test_another_cache_adds_sentences_but_no_image_that_is_evaluated_on(scene_cache):
    other = Cache(scene_cache).annotations("refcoco")
    # Every image trains there. Those with an even id are known by other names, but are the same photos.
    names = [name if int(name) % 2 else f"copy{name}" for name in other.images.id]
    other = other.replace(
        images=other.images.replace(id=names, split=["train"] * len(names)),
        expressions=other.expressions.replace(split=["train"] * len(other.expressions), text=["elsewhere"] * 240),
    )
    data = ReferringData(scene_cache, taps=["c4_mean"], extra=[(one_hot_cache("other", other), None)])
    added = data.questions.image_id[data.questions.cache == 1]
    assert {int(name.removeprefix("copy")) for name in added} == {n for n in range(1, 41) if n % 10 < 7}
    batch = data.collate(list(data))
    has = batch.has_features["c4_mean"]
    assert has.tolist() == [text != "elsewhere" for text in batch.text] and 2 * has.sum() == len(data)
    assert batch.features["c4_mean"].flatten(1).any(dim=1).tolist() == has.tolist()
    with pytest.raises(RoicacheError, match="cannot be mixed"):
        ReferringData(scene_cache, taps=["c4"], extra=[(one_hot_cache("clash", other, "c4"), None)])


def test_the_example_is_short_and_runs(scene_cache):
    assert len(EXAMPLE.read_text().splitlines()) <= 40
    rows = runpy.run_path(str(EXAMPLE))["main"](scene_cache, "run")
    assert accuracy(rows) > accuracy(rows, "largest box")


@needs_samples
def test_the_example_beats_the_largest_box_on_real_sentences():
    one_hot_cache("cache", read_dataset("refcoco", SAMPLES / "refcoco-photos"))
    rows = runpy.run_path(str(EXAMPLE))["main"]("cache", "run", "category")
    assert accuracy(rows) > accuracy(rows, "largest box") + 15
