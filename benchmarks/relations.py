"""STA's fine-tuning from the cache: against plain PyTorch on the same features, and against the authors' scheme."""

import dataclasses
import itertools
import tempfile

import numpy as np
import torch
import torchvision
from torch import nn
from torch.nn import functional

from roicache.pipelines.relations.batches import ends_of, relation_loss
from roicache.pipelines.relations.train import fine_tuning, prepare_training
from roicache.pipelines.settings import STASettings
from roicache.pipelines.training.bank import FeatureBank
from roicache.pipelines.training.compilation import compile_phase
from roicache.pipelines.training.fitting import main_phase
from roicache.runtime.device import autocast, choose_device
from roicache.runtime.threads import prefetch

from .timing import compare, median_seconds

_ROUNDS, _TRIPLETS, _OA_CHANNELS = 3, 128, 128


def bench_sta(location, name, steps=20, hidden=2048):
    """Every side trains the paper's OA layer and classifier on 128 triplets a step. Loading is included."""
    device = choose_device()
    settings = STASettings(cache=str(location), dataset=name, variant="base-oa", hidden=hidden)
    relater, data = prepare_training(settings, device)
    (tap,), bank = relater.taps, FeatureBank(data.cache, device, data.region_count)
    for images in np.array_split(data.images, -(-len(data.images) // 32)):  # as after the first pass
        bank.take(tap, data.dataset.objects.region[data.scenes.objects.rows(images)])
    schedule = dataclasses.replace(fine_tuning(relater, data, settings), steps=(_ROUNDS + 1) * steps)
    phase = main_phase(relater.model, relation_loss, data, bank, settings, schedule, relater.classify)
    phase = compile_phase(phase, settings, device)
    batches = phase.batches(0, (0, 0), device)

    def ours():
        for batch in itertools.islice(batches, steps):
            phase.run_step(batch, 0, "auto")

    shape, predicates = data.cache.taps[tap], len(data.predicates)
    with tempfile.TemporaryFile() as file:
        cached = _plain_steps(data, tap, file, _PlainSTA(shape, hidden, predicates).to(device), steps, device)
        authors = _authors_step(_PlainSTA((7, 7, 512), hidden, predicates).to(device), device)
        for work in (ours, cached, authors):
            work()
        own, plain, theirs = median_seconds(ours, cached, authors, rounds=_ROUNDS)
    return [
        compare("train-sta-vs-cached", "plain PyTorch on a float16 memory map", steps / own, steps / plain, "steps/s"),
        compare("train-sta", "the authors' scheme", steps / own, 1 / theirs, "steps/s"),
    ]


class _PlainSTA(nn.Module):
    def __init__(self, shape, hidden, predicates):
        super().__init__()
        self.oa = nn.Sequential(nn.Linear(shape[2], _OA_CHANNELS), nn.LeakyReLU(0.2, inplace=True))
        widths = (2 * shape[0] * shape[1] * _OA_CHANNELS, hidden, hidden // 2)
        layers = [(nn.Linear(*sizes), nn.ReLU(), nn.Dropout()) for sizes in itertools.pairwise(widths)]
        self.classifier = nn.Sequential(*layers[0], *layers[1], nn.Linear(widths[2], predicates))


def _update(optimizer, logits, labels):
    optimizer.zero_grad()
    functional.cross_entropy(logits.float(), labels).backward()
    optimizer.step()


def _plain_steps(data, tap, file, model, steps, device):
    """As a competent user writes it: loading in the background, pinned memory, bf16 where it is fast, fused Adam."""
    objects, ends = np.unique(ends_of(data.dataset, data.rows), return_inverse=True)
    features = np.memmap(file, np.float16, "w+", shape=(len(objects), *data.cache.taps[tap]))
    for start in range(0, len(objects), 512):
        features[start : start + 512] = data.cache.read(tap, data.dataset.objects.region[objects[start : start + 512]])
    ends, labels = ends.reshape(-1, 2), data.dataset.relationships.predicate[data.rows].astype(np.int64)
    optimizer, random = torch.optim.Adam(model.parameters(), 1e-5, fused=True), np.random.default_rng(0)

    def load(_):
        rows = random.integers(len(ends), size=_TRIPLETS)
        batch = torch.from_numpy(features[ends[rows]]), torch.from_numpy(labels[rows])
        return [tensor.pin_memory() for tensor in batch] if device.type == "cuda" else batch

    batches = prefetch(load, range((_ROUNDS + 1) * steps))

    def work():
        for batch in itertools.islice(batches, steps):
            pairs, targets = (tensor.to(device, non_blocking=True) for tensor in batch)
            with autocast(device):
                logits = model.classifier(model.oa(pairs.float()).flatten(1))
            _update(optimizer, logits, targets)

    return work


def _authors_step(model, device):
    """The frozen VGG16 runs on a photo at every step, in fp32."""
    trunk = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])[:-1].eval().to(device)
    image = torch.rand(1, 3, 600, 800, device=device)
    boxes = torch.tensor([[50.0, 80, 400, 500]] * 2 * _TRIPLETS, device=device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)

    def work():
        with torch.no_grad():
            base = trunk(image)
        embedded = model.oa(base.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        crops = functional.max_pool2d(torchvision.ops.roi_align(embedded, [boxes], 14, 1 / 16, 1), 2)
        _update(optimizer, model.classifier(crops.view(_TRIPLETS, -1)), boxes.new_zeros(_TRIPLETS, dtype=torch.long))

    return work
