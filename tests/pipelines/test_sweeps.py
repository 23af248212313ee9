"""Sweeps and ablations."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import flags

from roicache.pipelines.cli import comparing, prerequisites
from roicache.pipelines.results import sweeps
from roicache.pipelines.training.run import Run


def test_the_ladder_runs_every_rung(cli, scene_cache):
    rows = json.loads(
        cli("ablate-mattnet", "--json", *flags(cache=scene_cache, seeds=1, steps=1, width=8, limit=10)).out
    )
    assert len({row["variant"] for row in rows}) == 6
    sizes = [
        Path(f"runs/mattnet-ablation/{rung}/seed-0/model.safetensors").stat().st_size
        for rung in dict.fromkeys(row["variant"] for row in rows)
    ]
    assert sizes == sorted(set(sizes))  # each rung adds a part


def test_a_stopped_sweep_goes_on_and_picks_on_validation(cli, scene_cache, monkeypatch):
    command = ["sweep", *flags(model="mattnet", vary="width=4,8", seeds=2, cache=scene_cache, steps=1, limit=10)]
    train, evaluate, trained, scored = prerequisites.train, sweeps._evaluate, [], []

    def train_until_stopped(settings):
        trained.append(settings.run)
        if len(trained) == 3:
            raise KeyboardInterrupt
        return train(settings)

    monkeypatch.setattr(prerequisites, "train", train_until_stopped)
    monkeypatch.setattr(sweeps, "_evaluate", lambda settings: scored.append(settings.run) or evaluate(settings))
    assert cli(*command).code == 130
    weights = Path("runs/sweep/width=4/seed-0/model.safetensors").stat().st_mtime_ns
    found = json.loads(cli(*command, "--json").out)
    assert len(scored) == 4 and Path("runs/sweep/width=4/seed-0/model.safetensors").stat().st_mtime_ns == weights
    assert {result["seeds"] for result in found["results"]} == {2} and found["results"][0]["run"] == found["picked"]
    assert np.mean(found["validation"][found["picked"]]) == max(map(np.mean, found["validation"].values()))

    for better in ("width=4", "width=8"):  # whatever the test split says
        monkeypatch.setattr(Run, "validation_score", lambda run, better=better: float(better in str(run.folder)))
        assert f"Picked on validation: {better}." in cli(*command).out
    assert "width=8 (2 seeds)" in cli("compare", "runs/sweep").out


def test_a_grid_is_checked_as_flags_are_and_a_varied_preset_brings_its_defaults():
    grid = comparing._grid("mattnet", ("--steps", "5"), ("preset=paper,plus", "taps=c3,c4;c4", "relation=false"), 1)
    assert [(each.width, each.taps, each.relation, each.steps) for each in grid.values()] == [
        (width, taps, False, 5) for width in (512, 256) for taps in ("c3,c4", "c4")
    ]


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        ("widht=4", "Did you mean 'width'"),
        ("width=0", "range"),
        ("limit=4,8", "stays the same"),
        ("width", "width=A,B"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(cli, vary, cause):
    result = cli("sweep", "--model", "mattnet", "--vary", vary)
    assert result.code in (1, 2) and cause in result.err and not Path("runs").exists()
