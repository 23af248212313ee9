"""MAttNet from the cache: against plain PyTorch on the same features, the authors' scheme, and the last release."""

import copy
import dataclasses
import functools
import itertools
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision

from roicache.cache_schema import Cache, Recipe, write_features
from roicache.models.mattnet import hinge_loss
from roicache.pipelines.referring.batches import Pieces
from roicache.pipelines.referring.questions import pose
from roicache.pipelines.referring.train import MAttNetData
from roicache.pipelines.settings import MAttNetSettings
from roicache.pipelines.training.bank import FeatureBank
from roicache.pipelines.training.compilation import compile_phase
from roicache.pipelines.training.fitting import main_phase
from roicache.pipelines.training.phases import epoch_order
from roicache.runtime.device import autocast
from roicache.runtime.threads import prefetch
from roicache.runtime.transfers import upload

from .plain_mattnet import count_tokens, plain_scores
from .releases import FORMAT_3, released_python
from .timing import ROICACHE, compare, median_seconds, run

_PAPER_IMAGES, _PAPER_OBJECTS, _SENTENCES = 15, 37, 3
_ROUNDS, _TARGET_STEPS_PER_SECOND = 3, 300
_ONE_HOT = """
import sys, numpy as np
from roicache.cache_schema import Recipe, write_features
from roicache.extract.datasets import read_dataset
dataset = read_dataset("refcoco", sys.argv[1])
eye = np.eye(len(dataset.categories))
features = lambda path, objects: {"category": eye[objects.category][:, None, None]}
write_features(sys.argv[2], dataset, features, Recipe(taps={"category": (1, 1, len(eye))}))
"""


class _PaperShaped(MAttNetData):
    """Images with 37 described objects in 15, of three sentences each, as in the full RefCOCO."""

    def __init__(self, location, name, images, **settings):
        self._images = images
        super().__init__(Cache(location), MAttNetSettings(dataset=name, **settings))
        self.device = self.grounder.device
        self.grounder.model.to(self.device)

    @functools.cached_property
    def questions(self):
        dataset = self.sets[0]
        pools = [rows for rows, key in zip(dataset.objects_by_image, dataset.images.key) if key and len(rows) >= 3]
        pools, counts = pools[: self._images], map(len, np.array_split(range(_PAPER_OBJECTS), _PAPER_IMAGES))
        targets = [np.arange(count).repeat(_SENTENCES) for _, count in zip(pools, itertools.cycle(counts))]
        pool = np.arange(len(pools)).repeat([len(each) for each in targets])
        questions = pose(dataset, pools, pool, np.resize(dataset.expressions.text, len(pool)), self.categories)
        return dataclasses.replace(questions, target=np.concatenate(targets))

    def phase(self, steps):
        bank = FeatureBank(self.cache, self.device, len(self.cache))
        schedule = dataclasses.replace(self.schedule(), steps=steps)
        phase = main_phase(self.grounder.model, self.loss, self, bank, self.settings, schedule, self.grounder.forward)
        return compile_phase(phase, self.settings, self.device)


def _stepper(phase, steps, device):
    """A function that trains for `steps` more steps, loading included. It has been called once."""
    batches = phase.batches(0, (0, 0), device)

    def work():
        for batch in itertools.islice(batches, steps):
            phase.run_step(batch, 0, "auto")

    work()
    return work


def _plain_step(model, device, shares_regions=False):
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], fused=True)

    def step(batch, grids, lengths=None):
        optimizer.zero_grad()
        with autocast(device):
            loss = hinge_loss(plain_scores(model, batch, grids, shares_regions, lengths))
        loss.backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()

    return step


def _layer4_on_crops(device):
    """The authors store each image's C3 map, and crop it and run layer4 whenever a region is needed."""
    layer4 = torchvision.models.resnet50().layer4.eval().to(device)
    layer4[0].conv2.stride = layer4[0].downsample[0].stride = (1, 1)
    whole = torch.rand(1, 1024, 38, 50, device=device)

    @torch.no_grad()
    def grids(count):
        crops = torchvision.ops.roi_align(whole, [whole.new_tensor([[5, 5, 30, 30]] * count)], 7, sampling_ratio=1)
        with autocast(device):
            return [grid.flatten(2).transpose(1, 2) for grid in (crops, layer4(crops))]

    return grids


class _Noting(FeatureBank):
    """Remembers the regions of the last grid that it was asked for."""

    def take(self, tap, regions, grid=None):
        self.regions = regions if grid else getattr(self, "regions", None)
        return super().take(tap, regions, grid)


def bench_mattnet_vs_cached(location, name, images=150, steps=10):
    """The peer reads and encodes each region once, from a float16 memory map. Its other inputs are made beforehand."""
    data = _PaperShaped(location, name, images)
    cache, device, regions = data.cache, data.device, np.unique(data.questions.candidates.region)
    bank, batches = _Noting(cache, device), []
    for number in range(steps):
        scenes = epoch_order(len(data), number * _PAPER_IMAGES, _PAPER_IMAGES, [0])
        batch = data.batch(scenes, bank, np.random.default_rng(number))
        rows = regions.searchsorted(bank.regions)
        batch = upload(batch._replace(candidates=batch.candidates._replace(grids_RGC=[])), device)
        batches.append((batch, rows, count_tokens(batch)))
    step = _plain_step(copy.deepcopy(data.grounder.model), device, shares_regions=True)
    loader_threads = 1 if device.type == "cpu" else 4
    with tempfile.TemporaryDirectory() as folder:
        for tap in data.taps:
            np.save(Path(folder, f"{tap}.npy"), cache.read(tap, regions).astype(np.float16))
        maps = [np.load(Path(folder, f"{tap}.npy"), mmap_mode="r") for tap in data.taps]

        def load(entry):
            batch, rows, lengths = entry
            return batch, [upload(torch.from_numpy(values[rows]), device).flatten(1, 2) for values in maps], lengths

        def theirs():
            for arguments in prefetch(load, batches, depth=loader_threads + 1, threads=loader_threads):
                step(*arguments)

        theirs()
        ours, plain = median_seconds(_stepper(data.phase((_ROUNDS + 1) * steps), steps, device), theirs, rounds=_ROUNDS)
    peer = "plain PyTorch on a float16 memory map"
    return [compare("train-mattnet-vs-cached", peer, steps / ours, steps / plain, "steps/s")]


def bench_mattnet_compile(location, name, images=150, steps=200):
    """CUDA graphs against our own eager steps."""
    both = (_PaperShaped(location, name, images, compile=compiles) for compiles in (True, False))
    graphs, eager = median_seconds(*(_stepper(data.phase((_ROUNDS + 1) * steps), steps, data.device) for data in both))
    return [compare("train-mattnet-compile", "--no-compile", steps / graphs, steps / eager, "steps/s")]


def bench_mattnet(location, name, images=None, steps=12):
    """Against the authors' schemes, on a cache of ResNet-50's `c3` and `c4`."""
    data = _PaperShaped(location, name, images)
    grounder, device, questions = data.grounder, data.device, data.questions
    model, grids, bank = copy.deepcopy(grounder.model), _layer4_on_crops(device), FeatureBank(data.cache, device)
    step, batch = _plain_step(model, device), upload(data.batch(np.arange(min(_PAPER_IMAGES, len(data))), bank), device)
    our_steps = _stepper(data.phase((_ROUNDS + 1) * steps), steps, device)
    ours, theirs = median_seconds(our_steps, lambda: step(batch, grids(len(batch.pairs.region_P))), rounds=_ROUNDS)
    training = compare("train-mattnet", "the authors' scheme", steps / ours, 1 / theirs, "steps/s")

    loader, by_scene = data.loader(questions), {}
    for number, scene in enumerate(questions.scene.tolist()):
        single = loader.batch(Pieces.whole(questions, np.array([number])), bank)
        by_scene.setdefault(scene, []).append(single._replace(candidates=single.candidates._replace(grids_RGC=[])))

    @torch.no_grad()
    def their_evaluation():
        for batches in by_scene.values():
            shared = grids(len(batches[0].pairs.region_P))  # once an image, as in their code
            for single in batches:
                with autocast(device):
                    plain_scores(model, single, shared).argmax().item()

    grounder.model.eval()
    model.eval()
    ours, theirs = median_seconds(
        lambda: grounder.answer_all(data.loader(questions), data.cache, True), their_evaluation
    )
    count, peer = len(questions), "sentence-by-sentence scoring"
    return [training, compare("eval-refcoco", peer, count / ours, count / theirs, "sentences/s")]


def bench_mattnet_host(location, name, images=150, steps=100):
    """A whole step at width 4 on features of one channel, where nearly all time goes to starting operations."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = Recipe(taps=dict.fromkeys(("c3", "c4"), (7, 7, 1)))

        def features(path, objects):
            return dict.fromkeys(recipe.taps, np.ones((len(objects), 7, 7, 1)))

        write_features(folder, Cache(location).annotations(name), features, recipe)
        data = _PaperShaped(folder, name, images, width=4)
        (seconds,) = median_seconds(_stepper(data.phase((_ROUNDS + 1) * steps), steps, data.device), rounds=_ROUNDS)
    rates, peer = (steps / seconds, _TARGET_STEPS_PER_SECOND), "the target for a GPU"
    return [compare("train-mattnet-host", peer, *rates, "steps/s", with_network_ms=1000 * seconds / steps)]


def bench_plus(data, limit=4000, steps=None):
    """The whole `train-mattnet --preset plus` on annotations with one-hot features. Needs the text encoder."""
    with tempfile.TemporaryDirectory() as folder:
        if not (python := released_python(FORMAT_3, folder)):
            return []
        cache = Path(folder, "cache")
        subprocess.run([*python, "-c", _ONE_HOT, data, cache], check=True)
        flags = {"cache": cache, "preset": "plus", "limit": limit, **({"steps": steps} if steps else {})}
        ours, _ = run(*ROICACHE, "train-mattnet", run=Path(folder, "ours"), **flags)
        theirs, _ = run(*python, *ROICACHE[1:], "train-mattnet", run=Path(folder, "theirs"), **flags)
        steps = json.loads(Path(folder, "ours/config.json").read_bytes())["steps"]
    return [compare("train-plus", "the release before", steps / ours, steps / theirs, "steps/s", steps=steps)]
