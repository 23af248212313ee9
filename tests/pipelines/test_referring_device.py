"""Grounding on the simulated accelerator."""

import shutil

import numpy as np
import pytest
import torch
from simulated import SIM, counting, memory_limit

from roicache import Cache, ReferringData, Run, evaluate, fit, referring_loss
from roicache.pipelines.referring.evaluate import evaluate_refcoco
from roicache.pipelines.referring.mattnet import MAttNetGrounder
from roicache.pipelines.referring.train import MAttNetData, train_mattnet
from roicache.pipelines.settings import MAttNetSettings, RefCOCOEvalSettings
from roicache.pipelines.training.bank import FeatureBank
from roicache.pipelines.training.fitting import inference, main_phase
from roicache.runtime.transfers import download, upload

SMALL = {"width": 16, "batch_images": 4, "steps": 2, "precision": "fp32"}


def untrained(cache, device, **settings):
    data = MAttNetData(Cache(cache), MAttNetSettings(device=device, **SMALL, **settings))
    data.grounder.model.to(data.grounder.device)
    return data, FeatureBank(data.cache, data.grounder.device, data.region_count)


@pytest.mark.parametrize("preset", ["paper", "plus"])
def test_a_step_has_the_cpus_gradients_and_never_waits(scene_cache, preset):
    gradients = []
    for device in ("cpu", SIM):
        data, bank = untrained(scene_cache, device, preset=preset)
        model = data.grounder.model
        for layer in model.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0
        phase = main_phase(model, data.loss, data, bank, data.settings, data.schedule(), data.grounder.forward)
        with counting() as counts:  # the first step: it also fills the tables of features and word vectors
            batch = upload(phase.load(0, np.random.default_rng(0)), bank.device)
            data.loss(data.grounder.forward(batch), batch)["loss"].backward()
            found = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
            phase.run_step(upload(phase.load(1, np.random.default_rng(1)), bank.device), 0, "fp32")
        gradients += download(found)
    assert counts.operations > 100 and counts.waits == counts.downloads == 0, counts
    np.testing.assert_allclose(*gradients, atol=1e-3 * np.abs(gradients[0]).max())


def test_a_run_trains_there_and_scores_as_on_the_cpu(scene_cache, mattnet_run, capsys):
    assert train_mattnet(MAttNetSettings(cache=scene_cache, run="sim", device=SIM, **SMALL)).is_finished
    assert "Training on sim:0 in fp32" in capsys.readouterr().err
    run, lines = Run(shutil.copytree(mattnet_run, "run")), []
    for device in ("cpu", SIM):
        evaluate_refcoco(RefCOCOEvalSettings(run="run", cache=scene_cache, device=device, precision="fp32", limit=10))
        lines.append((Run("run/limited") if run.has("limited") else run).read_lines("predictions.jsonl"))
    assert "Scoring on sim:0 in fp32" in capsys.readouterr().err
    for name in ("box", "score", "cell_attention"):
        np.testing.assert_allclose(*([line[name] for line in each if line["box"]] for each in lines), atol=2e-3)


def test_validation_explains_nothing_and_shrinks_its_batch_to_fit(scene_cache, monkeypatch):
    monkeypatch.setattr(MAttNetGrounder, "_reasons", None)
    data, _ = untrained(scene_cache, SIM)
    data.grounder.model.eval()
    fn, bank = (
        inference(data.grounder.forward, data.grounder.device, "fp32"),
        FeatureBank(data.cache, data.grounder.device),
    )
    with counting() as before:
        pass
    with counting() as whole:
        wanted = data.validate(fn, bank)
    with memory_limit((whole.peak_bytes - before.peak_bytes) * 2 // 3), counting() as short:
        assert data.validate(fn, bank) == wanted
    assert whole.waits == 1 < short.waits


def test_a_users_model_trains_and_scores_there(scene_cache):
    class Model(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(torch.cat([batch.boxes, batch.features["c4_mean"][..., :4]], dim=2))[..., 0]

    data, model = ReferringData(scene_cache, taps=["c4_mean"], limit=10), Model(8, 1)
    fit(model, referring_loss, data, run="mine", steps=2, device=SIM)
    there, here = (evaluate(model, data, device=device, precision="fp32") for device in (SIM, "cpu"))
    assert there == here
