"""Padded training batches: they change no result, have few shapes, and trace without recompilation."""

import copy
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulated import SIM, counting

from roicache import ReferringData, RelationData, Run, fit, referring_loss, relation_loss
from roicache.models import scene_graph, sta
from roicache.pipelines.referring.train import train_mattnet
from roicache.pipelines.relations.train import train_sta
from roicache.pipelines.settings import MAttNetSettings, STASettings
from roicache.pipelines.training.compilation import pad_phase, trace_phase
from roicache.pipelines.training.loop import Trainer
from roicache.pipelines.training.padding import choose_buckets, find_bucket
from roicache.runtime.transfers import map_arrays

CPU = torch.device("cpu")


class LinearGrounder(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(torch.cat([batch.boxes, batch.features["c4_mean"][..., :4]], dim=2))[..., 0]


class LinearRelater(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch.geometry)


def fit_grounder(cache, device):
    data = ReferringData(cache, taps=["c4_mean"])
    fit(LinearGrounder(8, 1), referring_loss, data, run="run", batch_size=3, device=device)


def fit_relater(cache, device):
    data = RelationData(cache, unrelated=3)
    fit(LinearRelater(24, 1 + len(data.predicates)), relation_loss, data, run="run", batch_size=3, device=device)


def configure_mattnet(**options):
    settings = {"run": "run", "width": 8, "batch_images": 3, "precision": "fp32", **options}
    return lambda cache, device: train_mattnet(MAttNetSettings(cache=cache, device=device, **settings))


def configure_sta(**options):
    settings = {"run": "run", "hidden": 8, "batch_size": 20, "precision": "fp32", **options}
    return lambda cache, device: train_sta(STASettings(cache=cache, device=device, **settings))


TRAININGS = {
    "mattnet": configure_mattnet(),
    "mattnet-plus": configure_mattnet(preset="plus"),
    "mattnet-whole": configure_mattnet(modular=False, attention=False),
    "mattnet-best": configure_mattnet(preset="best", taps="c3,c4"),
    "sta": configure_sta(),
    "sta-weak-on-maps": configure_sta(weak=True, oa_on="map", preset="plus"),
    "sta-best": configure_sta(preset="best", taps="roi512"),
    "custom-grounder": fit_grounder,
    "custom-relater": fit_relater,
}


@pytest.fixture
def build_trainer(scene_cache, monkeypatch):
    """Returns a function that gives a training's `Trainer` before its first step."""

    def build(name, device="cpu"):
        trainers = []
        monkeypatch.setattr(Trainer, "train", lambda self, finish: trainers.append(self))
        TRAININGS[name](scene_cache, device)
        trainers[0].model.train()
        return trainers[0]

    return build


@pytest.fixture
def without_noise(monkeypatch):
    """Random draws depend on a tensor's shape, so padding changes them."""
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda values, *arguments, **options: values)
    monkeypatch.setattr(scene_graph, "_GEOMETRY_NOISE", 0)
    for module in (scene_graph, sta):
        monkeypatch.setattr(module, "hide_some", lambda categories, share: categories)


def compute_logs_and_gradients(model, objective, batch):
    """Also returns the buffers after the forward pass. The model is left unchanged."""
    initial_state = copy.deepcopy(model.state_dict())
    logs = objective(batch)
    gradients = torch.autograd.grad(logs["loss"], objective.weights, materialize_grads=True)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.load_state_dict(initial_state)
    return logs, gradients, buffers


@pytest.mark.parametrize("name", TRAININGS)
def test_padding_changes_no_loss_gradient_or_running_statistic(name, build_trainer, without_noise):
    trainer = build_trainer(name)
    with torch.no_grad():  # layers that start at zero would hide errors in their inputs
        for parameter in (parameter for parameter in trainer.model.parameters() if parameter.requires_grad):
            parameter.add_(0.05 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)))
    phases = [phase for phase in trainer.phases if phase.padding]
    assert phases
    for phase, index in itertools.product(phases, range(2)):
        batch = phase.load(index, np.random.default_rng(index))
        sizes = {letter: size + 3 * bool(size) for letter, size in phase.padding.measure(batch).items()}
        padded_batch = phase.padding.pad(batch, sizes)
        assert get_signature(padded_batch) != get_signature(batch)
        expected, actual = (
            compute_logs_and_gradients(trainer.model, phase.objectives[-1], each) for each in (batch, padded_batch)
        )
        largest_gradient = max(gradient.abs().max().item() for gradient in expected[1])
        torch.testing.assert_close(actual[0], expected[0], rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(actual[1], expected[1], rtol=1e-3, atol=1e-4 * largest_gradient)
        torch.testing.assert_close(actual[2], expected[2], rtol=1e-4, atol=1e-5)


def get_signature(batch):
    shapes = map_arrays(batch, lambda tensor: tensor.shape)
    return str(shapes._replace(text=()) if hasattr(shapes, "text") else shapes)


@pytest.mark.parametrize("name", TRAININGS)
def test_steps_trace_as_one_graph_for_each_bucket(name, build_trainer):
    for phase in build_trainer(name).phases:
        torch.compiler.reset()
        graphs, signatures = [], set()

        def record_graph(graph, example_inputs, graphs=graphs):
            graphs.append(graph)
            return graph.forward

        traced_phase = trace_phase(pad_phase(phase, seed=0), fullgraph=True, backend=record_graph)
        for step, batch in enumerate(itertools.islice(traced_phase.batches(0, (0, 0), CPU), 14)):
            signatures.add(get_signature(batch))
            assert traced_phase.run_step(batch, step, "fp32")["loss"].isfinite()
        assert len(signatures) <= 4
        assert len(signatures) <= len(graphs) <= len(signatures) * len(phase.objectives), phase.name


@pytest.mark.parametrize("name", ["mattnet", "mattnet-best", "sta-weak-on-maps", "sta-best"])
def test_padded_steps_make_no_transfer_and_no_wait(name, build_trainer):
    """Either would make a CUDA graph's capture fail."""
    for phase in build_trainer(name, SIM).phases:
        batches = pad_phase(phase, seed=0).batches(0, (0, 0), torch.device(SIM))
        batch = next(batches)
        batches.close()
        with counting() as counts:
            phase.run_step(batch, 0, "fp32")
        assert counts.operations > 0 and counts.uploads == counts.downloads == counts.waits == 0, counts


@given(st.lists(st.fixed_dictionaries({"R": st.integers(0, 5000), "T": st.integers(1, 40)}), min_size=1))
def test_buckets_hold_the_samples_and_three_times_their_size(samples):
    buckets = choose_buckets(samples)
    assert len(buckets) == 4
    for sample in samples:
        assert find_bucket(buckets, sample) is buckets[0]
        assert find_bucket(buckets, {letter: 3 * size for letter, size in sample.items()})
    assert find_bucket(buckets, {"R": 1, "T": 1000}) is None


def test_compile_on_a_cpu_trains_the_same_weights_without_padding(cli, scene_cache):
    command = ["train-mattnet", "--cache", scene_cache, "--steps", 3, "--width", 8]
    assert "runs eagerly" in cli(*command, "--run", "compiled", "--compile").err
    assert cli(*command, "--run", "eager").code == 0
    compiled, eager = (Run(run).read_tensors("model.safetensors")[0] for run in ("compiled", "eager"))
    torch.testing.assert_close(compiled, eager, rtol=0, atol=0)
    assert "already trained" in cli(*command, "--run", "compiled", "--no-compile").err
