"""Training the built-in relationship models."""

import json

import numpy as np
import pytest
import torch
from hub_models import WIDTH, tiny_siglip
from relation_sets import CATEGORIES, farm, write
from simulated import SIM, counting, memory_limit

from roicache import Cache, Recipe, Relater, RelationData, RoicacheError, evaluate, write_features
from roicache.pipelines.relations import relater as relater_module
from roicache.pipelines.relations import train
from roicache.pipelines.relations.batches import ends_of
from roicache.pipelines.relations.evaluate import evaluate_sta
from roicache.pipelines.settings import STAEvalSettings, STASettings
from roicache.pipelines.training.loop import Trainer
from roicache.pipelines.training.run import Run

SMALL = {"hidden": 32, "batch_size": 16, "text_encoder": "none", "precision": "fp32", "device": "cpu"}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return write(tmp_path_factory.mktemp("farm"), farm())


def trained(cache, run="run", **settings):
    return train.train_sta(STASettings(cache=cache.url, run=str(run), **SMALL | settings))


def scored(run, **settings):
    rows = evaluate_sta(STAEvalSettings(run=str(run.folder), **settings))
    return {(row["setting"], row["metric"]): row["value"] for row in rows if "baseline" not in row}


@pytest.fixture(scope="module")
def best_run(cache, tmp_path_factory):
    return trained(cache, tmp_path_factory.mktemp("best"), preset="best", taps="grid,vector", steps=60)


def test_the_best_validated_weights_are_kept(sta_run):
    best = max(entry.get("validation", 0) for entry in Run(sta_run).read_json("history.json"))
    data = RelationData(Run(sta_run).open_cache(), "vg")
    rows = data.scenes.relationships.rows(data.validation_images)
    predicted = Relater.load(sta_run).predict(data.cache, data.dataset, ends_of(data.dataset, rows)).argmax(axis=1)
    assert 100 * np.mean(predicted == data.dataset.relationships.predicate[rows]) == best


def test_the_heads_leave_the_papers_classifier_as_it_was(cache, monkeypatch):
    def weights(run):
        return trained(cache, run, taps="grid", steps=6, pretrain_steps=2).read_tensors("model.safetensors")[0]

    with_heads = weights("a")
    monkeypatch.setattr(relater_module, "Heads", lambda config: None)
    without = weights("b")
    assert any(name.startswith("heads.") for name in with_heads.keys() - without.keys())
    assert all(torch.equal(tensor, with_heads[name]) for name, tensor in without.items())


def test_taps_of_any_shapes_are_read_together(cache):
    quick = {"variant": "base-oa", "steps": 60, "learning_rate": 3e-3}
    assert scored(trained(cache, "both", taps="small,grid,vector", **quick))["sgcls", "R@20"] == 100
    assert scored(trained(cache, "one", tap="grid", **quick))["annotated", "R@50"] < 90  # only `vector` shows feeding
    with pytest.raises(RoicacheError, match="Did you mean 'grid'"):
        trained(cache, taps="vector,grit")


@pytest.mark.parametrize("preset", ["plus", "best"])
def test_training_without_features(cache, preset):
    found = scored(run := trained(cache, preset=preset, taps="none", steps=40))
    assert found["annotated", "R@50"] > 70 and ("sgcls", "R@20") not in found and run.record.taps == []
    _, chances, related = Relater.load(run).relate(None, cache.annotations("farm"), np.arange(4))
    assert chances.shape == (12, 3) and set(np.argsort(-related)[:2]) == {0, 1}  # man-horse and man-hat
    with pytest.raises(RoicacheError, match="would read nothing"):
        trained(cache, taps="none")


def test_best_without_labels_ignores_them_and_starts_from_the_text_tower(tmp_path):
    source = {"text_tower": tiny_siglip()}
    looks = np.random.default_rng(0).normal(size=(4, 1, 1, WIDTH))
    recipe = Recipe(taps={"aligned": (1, 1, WIDTH)}, source=source)
    cache = write_features("c", farm(), lambda path, objects: {"aligned": looks[objects.category]}, recipe)
    run = trained(cache, preset="best", class_prior=False, variant="sta", pretrain_steps=2, steps=40)
    relater, dataset, ends = Relater.load(run), cache.annotations("farm"), np.array([[0, 1], [0, 2]])
    chances = relater.predict(cache, dataset, ends)
    assert chances[1].argmax() == 1 and relater.model.heads.objects.texts[1:].norm(dim=1).tolist() == pytest.approx(
        [1] * 4
    )
    assert np.array_equal(chances, relater.predict(cache, dataset.replace(categories=CATEGORIES[::-1]), ends))


def test_a_pair_depends_on_its_own_image_and_not_on_its_batch(cache, best_run):
    relater, dataset = Relater.load(best_run, precision="fp32"), cache.annotations("farm")
    objects = dataset.objects
    uneven = dataset.replace(objects=objects.replace(image=np.where(objects.id == 7, 2, objects.image)))
    ends = np.array([[8, 9], [4, 5], [0, 2], [4, 6]])
    together = relater.predict(cache, uneven, ends)
    np.testing.assert_allclose(together, [relater.predict(cache, uneven, pair)[0] for pair in ends], atol=1e-5)
    changed = np.abs(np.log(together) - np.log(relater.predict(cache, dataset, ends))).max(axis=1) > 1e-4
    assert changed.tolist() == [True, True, False, True]
    assert relater.predict(cache, dataset, ends[:0]).shape == (0, 3)
    with pytest.raises(RoicacheError, match="same image"):
        relater.predict(cache, dataset, [[0, 4]])


def test_logit_adjustment_divides_by_the_predicates_frequency(cache, best_run):
    dataset, ends = cache.annotations("farm"), np.array([[0, 1], [3, 2]])
    plain, adjusted = (Relater.load(best_run, logit_adjustment=each).predict(cache, dataset, ends) for each in (0, 1))
    expected = plain / Relater.load(best_run).config.predicate_counts
    np.testing.assert_allclose(adjusted, expected / expected.sum(axis=1, keepdims=True), rtol=1e-4)


def test_new_class_names_reach_the_nearest_label(cache, best_run, monkeypatch):
    meanings = {"person": [0.9, 0, 0, 0.1, 0.3], "pony": [0.1, 0.9, 0, 0, 0.3], "toaster": [0.2, 0, 0, 0, 0.9]}
    meanings |= dict(zip(CATEGORIES, np.eye(5).tolist()))
    monkeypatch.setattr(relater_module, "name_vectors", lambda _, names: torch.tensor([meanings[n] for n in names]))
    found = cache.annotations("farm").replace(categories=["Person", "pony", "hat", "toaster"])
    assert Relater.load(best_run).with_own_labels(found).categories == ["man", "horse", "hat", ""]


def test_a_limited_evaluation_keeps_the_full_one(cache, best_run, cli):
    scored(best_run)
    result = cli("eval-sta", "--run", best_run.folder, "--limit", 8, "--precision", "fp32", "--device", "cpu", "--json")
    assert json.loads(result.out)[0]["total"] == 4 and best_run.read_rows()[0]["total"] == 24
    assert "Scoring on the CPU" in result.err and "in fp32" in result.err


def test_scoring_obeys_the_precision(cache, best_run, monkeypatch):
    seen, call = set(), Relater.__call__
    monkeypatch.setattr(Relater, "__call__", lambda *given: seen.add(torch.is_autocast_enabled("cpu")) or call(*given))
    for precision in ("fp32", "bf16"):
        seen.clear()
        scored(best_run, precision=precision, device="cpu", limit=4)
        assert seen == {precision == "bf16"}


@pytest.mark.parametrize("settings", [{}, {"oa_on": "map", "weak": True}, {"preset": "best", "taps": "c3,roi512"}])
def test_on_an_accelerator_no_step_waits_and_the_results_are_the_cpus(scene_cache, settings, monkeypatch):
    phases, cache, train_all = [], Cache(scene_cache), Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda self, finish: phases.extend(self.phases) or train_all(self, finish))
    settings = {"steps": 2, "pretrain_steps": 2, "hidden": 8, "batch_size": 8, "limit": 12, **settings}
    runs = [trained(cache, device, **settings, device=device) for device in ("cpu", SIM)]
    ours, theirs = (run.read_json("history.json") for run in runs)
    assert [entry["loss"] for entry in ours] == pytest.approx([entry["loss"] for entry in theirs], rel=1e-3)
    on_device = phases[len(phases) // 2 :]
    assert len(on_device) == (2 if "preset" in settings else 3)
    for phase in on_device:
        batches = phase.batches(0, (0, 0), torch.device(SIM))
        with counting() as counts:
            for batch in batches:
                phase.run_step(batch, 0, "fp32")
        assert counts.operations > 0 and counts.waits == counts.downloads == 0, (phase.name, counts)
    assert scored(runs[0], device=SIM, limit=8) == scored(runs[0], device="cpu", precision="fp32", limit=8)


def test_scoring_shrinks_its_batch_when_memory_runs_out(cache):
    sizes = []

    def greedy(batch):
        torch.empty(len(batch.pairs), 10_000, device=batch.geometry.device)
        sizes.append(len(batch.pairs))
        return batch.geometry[:, :3]

    data = RelationData(cache)
    expected = evaluate(greedy, data, device="cpu", precision="fp32")
    largest, sizes = max(sizes), []
    with memory_limit(2_000_000):
        assert evaluate(greedy, data, device=SIM) == expected
    assert max(sizes) < largest / 2
