"""A run belongs to the data that it claims, and its folder may hold a user's files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from simulated import SIM, memory_limit
from support import edited_json, flags, run_extract, snapshot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from roicache import Cache, ReferringData, RelationData, RoicacheError, Run, evaluate, fit, referring_loss
from roicache.pipelines.training.loop import Trainer

QUICK = flags(steps=1, width=8)


class Place(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.2), nn.Linear(width, 1))

    def forward(self, batch):
        return self.layers(batch.boxes)[..., 0]


def test_training_with_other_or_edited_data_brings_the_cache_up_to_date(cli, scenes, data, tiny):
    run_extract(scenes, "c", tiny, limit=10)
    for name, more, reason in (("kite", ("--data", data), "was read from"), ("boat", (), "files that have changed")):
        with edited_json(data / "refcoco/instances.json") as content:
            content["categories"].append({"id": 90 + len(more), "name": name})
        result = cli("train-mattnet", "--cache", "c", "--overwrite", *QUICK, *more)
        assert reason in result.err and name in Run("runs/mattnet").details(dict)["categories"]
    assert "brought up to date" not in cli("eval-refcoco").err
    assert len(Cache("c").annotations("refcoco").images) == 10


def test_overwrite_removes_only_what_a_run_wrote(cli, scene_cache):
    train = ("train-mattnet", "--cache", scene_cache, "--run", "mine", *QUICK)
    Path("mine/tensorboard").mkdir(parents=True)
    Path("mine/tensorboard/events.out.tfevents.1.host").write_text("my curves")
    Path("mine/report.html").write_text("my page")
    own = snapshot("mine")
    for name in ("model.safetensors", "config.json", "metrics.json"):
        save_file({"mine": torch.ones(1)}, f"mine/{name}")
        before = snapshot("mine")
        for command in (train, (*train, "--overwrite"), ("eval-refcoco", "--cache", scene_cache, "--run", "mine")):
            result = cli(*command)
            assert result.code == 1 and name in result.err and "--overwrite" not in result.err
        assert snapshot("mine") == before
        Path("mine", name).unlink()
    assert cli(*train).code == cli(*train, "--seed", 1, "--overwrite").code == 0
    assert own.items() <= snapshot("mine").items() and len(list(Path("mine/tensorboard").iterdir())) == 2
    Path("file").touch()
    assert "is a file" in cli("train-mattnet", "--run", "file").err


def test_a_run_that_was_copied_with_its_cache_finds_it(cli, scene_cache):
    shutil.copytree(scene_cache, "here/cache")
    assert cli("train-mattnet", "--cache", "here/cache", "--run", "here/runs/a", *QUICK).code == 0
    Path("here").rename("there")
    assert cli("eval-refcoco", "--run", "there/runs/a").code == 0


def test_a_full_disk_under_the_logs_is_one_message(cli, scene_cache, monkeypatch):
    plain = Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *a, **k: plain(Path("/dev/full") if "tfevents" in path.name else path, *a, **k)
    )
    result = cli("train-mattnet", "--cache", scene_cache, *QUICK)
    assert result.code == 1 and "The disk is full" in result.err


def test_a_model_of_ones_own_resumes_is_scored_and_is_not_mistaken_for_another(cli, scene_cache, monkeypatch):
    data = ReferringData(scene_cache, "refcoco")

    def train(run, width=8, **options):
        torch.manual_seed(0)
        before = (model := Place(width)), torch.get_rng_state()
        fit(model, referring_loss, data, run=Path(run), steps=20, checkpoint_seconds=0, device="cpu", **options)
        assert torch.equal(before[1], torch.get_rng_state())
        return model

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        save = Trainer._save
        patch.setattr(Trainer, "_save", lambda self: save(self) or (self.progress.step == 7 and _interrupt()))
        train("stopped")
    calm = train("calm").state_dict()
    for _ in range(2):  # resumed, then only loaded
        torch.testing.assert_close(train("stopped").state_dict(), calm, rtol=0, atol=0)
    for options, message in (
        ({"width": 9}, "its code is"),
        ({"step": 1}, "Did you mean 'steps'"),
        ({"seed": "a"}, "seed"),
    ):
        with pytest.raises(RoicacheError, match=message):
            train("calm", **options)
    rows = evaluate(train("calm"), data, "calm")
    assert rows == json.loads(Path("calm/metrics.json").read_text())
    assert "training/loss" in EventAccumulator("calm/tensorboard").Reload().Tags()["scalars"]
    assert cli("report", "--run", "calm").code == 0
    assert "roicache.evaluate" in cli("eval-refcoco", "--run", "calm").err


def test_a_model_of_ones_own_is_not_taken_as_trained_on_other_data(scene_cache):
    fit(Place(), referring_loss, ReferringData(scene_cache, "refcoco"), run="run", steps=1)
    for options in ({"limit": 10}, {"split": "val"}, {"boxes": "detected", "min_score": 0}):
        with pytest.raises(RoicacheError, match=r"its selection is|nothing to train on"):
            fit(Place(), referring_loss, ReferringData(scene_cache, "refcoco", **options), run="run", steps=1)
    with pytest.raises(RoicacheError, match="was trained on expressions"):
        evaluate(lambda batch: batch.pairs, RelationData(scene_cache, "vg"), "run")


def _interrupt():
    raise KeyboardInterrupt


def test_another_function_cannot_replace_a_built_in_runs_results(scene_cache, mattnet_run):
    with pytest.raises(RoicacheError, match="is a trained run"):
        evaluate(Place(), ReferringData(scene_cache, "refcoco"), mattnet_run)


def test_kept_features_give_way_to_a_model_that_needs_the_memory(scene_cache, monkeypatch, capsys):
    class Greedy(Place):
        def forward(self, batch):
            torch.empty(2_700_000 * self.training, dtype=torch.uint8, device=SIM)
            return super().forward(batch)

    monkeypatch.setattr("roicache.pipelines.training.bank._DEVICE_RESERVE", 0)
    data = ReferringData(scene_cache, "refcoco", taps=["c4"])
    with memory_limit(2_900_000):
        assert fit(Greedy(), referring_loss, data, steps=3, batch_size=1, device=SIM).is_finished
    assert "streamed from now on" in capsys.readouterr().err
