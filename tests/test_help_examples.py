"""Every example in `--help`, as it is typed there, among small stand-ins for the data and models that it names."""

import contextlib
import dataclasses
import functools
import json
import re
import shlex
import shutil
from pathlib import Path

import click
import huggingface_hub
import pytest
import stand_ins
from hub_models import tiny_detr, tiny_dinov2, tiny_siglip
from support import serve

from roicache.extract.backbones.rcnn import catalog
from roicache.extract.datasets import fetch
from roicache.extract.hub_detections import DEFAULT_DETECTOR
from roicache.pipelines.cli import cli as group
from roicache.pipelines.cli import main
from roicache.pipelines.settings.common import ALIGNED_BACKBONE, TEXT_ENCODER

EXAMPLES = [line for each in group.commands.values() for line in re.findall(r"(?m)^ +roicache (.+)", each.epilog or "")]
_MATTNET = {"steps": 2, "width": 8, "batch_images": 2}
_STA = {"steps": 2, "pretrain_steps": 1, "hidden": 8, "batch_size": 8}
SMALL_DEFAULTS = {
    "demo": {"scenes": 10, "steps": 1},
    "train-detector": {"steps": 1},
    "train-mattnet": _MATTNET,
    "train-sta": _STA,
    "ablate-mattnet": _MATTNET | {"seeds": 1},
    "ablate-sta": _STA | {"seeds": 1},
}
# The commands that make what other examples start from. The trial leaves something for `gc`.
MADE_BY = {
    "caches/refcoco": ["extract --limit 5", "extract --detect"],
    "caches/vg": ["extract --dataset vg"],
    "caches/vrd": ["extract --dataset vrd"],
    "demo/cache": ["extract --cache demo/cache --detect"],
    "features.tsv": ["export --cache demo/cache --tap c4 --out features.tsv"],
    "runs/mattnet": ["train-mattnet"],
    "runs/plus": ["train-mattnet --preset plus --run runs/plus"],
    "runs/sta": ["train-sta --dataset vg"],
    "runs/weak": ["train-sta --dataset vg --weak --run runs/weak"],
    "runs/vrd": ["train-sta --dataset vrd --preset plus --run runs/vrd"],
    "runs/detector": ["train-detector"],
}
INPUTS = "data datasets photos photo.jpg answers.jsonl mine.json"


def example(words, given="", says="", writes="", removes=""):
    """`given` lies beside the inputs. `says` is a pattern for what is printed; the last two are patterns for files."""
    return words, (given.split(), says, writes.split(), removes.split())


def run_in(*folders):
    return " ".join(f"{folder}/{name}" for folder in folders for name in ("model.safetensors", "metrics.json"))


_GROUNDED, _RELATED, _PERFECT = r"testA +annotated +accuracy", r"test +annotated +R@50", r"100\.0"
EXPECTED = dict(
    [
        example(
            "extract --dataset refcoco,refcoco+,refcocog --data datasets/refer",
            says=r"Computed 80 regions of 20 images \(c3, c4\)",
            writes="caches/refcoco/sets/refcoco caches/refcoco/sets/refcoco+ caches/refcoco/sets/refcocog",
        ),
        example("extract --dataset vg --dry-run", says="Would compute 80 regions of 20 images"),
        example("extract --dataset images --data photos", says="regions of 3 images", writes="caches/images/sets/*"),
        example(
            "extract --backbone dino=hf://facebook/dinov2-small --grid 1",
            says="Computed 80 regions .*dino",
            writes="caches/refcoco/parts/*/dino",
        ),
        example("extract --dataset vrd --taps none", says="Stored the boxes of 80", writes="caches/vrd/sets/vrd"),
        example("info", "caches/refcoco caches/vg", "(?s)caches/refcoco.*caches/vg.*80 regions"),
        example("info --cache s3://bucket/vg --json", "caches/vg", '"regions": 80'),
        example("verify --dataset vg", "caches/vg", "caches/vg is whole"),
        example("verify --cache caches/vg --repair", "caches/vg", "Computed 80 regions again.\ncaches/vg is whole"),
        example("remove --dataset refcoco --tap c3 --dry-run", "caches/refcoco", "(?s)removes:.*c3.*Nothing was"),
        example(
            "remove --dataset refcoco --set refcoco --yes",
            "caches/refcoco",
            "Freed",
            removes="caches/refcoco/parts/*/c4",
        ),
        example("gc --dry-run", "caches/refcoco", "(?s)this removes:.*Nothing was removed"),
        example("gc --dataset refcoco --yes", "caches/refcoco", "Freed"),
        example(
            "fetch --dataset refcoco,refcocog",
            says="refcocog is ready",
            writes="data/refcoco/refcoco/*.p data/refcoco/refcocog/*.p data/refcoco/train2014/20.jpg",
        ),
        example(
            "fetch --dataset vg --data datasets/vg",
            says="vg is ready",
            writes="datasets/vg/relationships.json datasets/vg/VG_100K/1.jpg datasets/vg/VG_100K_2/20.jpg",
        ),
        example(
            "export --cache demo/cache --set refcoco --tap c4 --format tsv --out features.tsv",
            "demo/cache",
            "20 images, 80 regions",
            "features.tsv",
        ),
        example(
            "export --cache demo/cache --set refcoco --tap c4 --format lmdb --boxes 10-100",
            "demo/cache",
            "mmf layout: 20 images",
            "exports/*.lmdb/data.mdb",
        ),
        example(
            "import features.tsv --cache caches/theirs --tap bottom_up",
            "demo/cache features.tsv",
            "20 images with 80 boxes",
            "caches/theirs/parts/*/bottom_up",
        ),
        example(
            "train-detector --dataset refcoco --detector mask-rcnn-r101-c4",
            says="mask AP50",
            writes="runs/detector/detector.py runs/detector/detector.pth",
        ),
        example(
            "extract --detect --detector runs/detector/detector.py --weights runs/detector/detector.pth",
            "runs/detector",
            "regions of 20 images",
            "caches/refcoco/sets/refcoco.detections",
        ),
        example("demo", says="class-pair counts", writes=run_in("demo/mattnet", "demo/best", "demo/sta")),
        example("demo --scenes 100 --out small-demo", says="100 scenes", writes="small-demo/*/report.html"),
        example('ground photo.jpg "the man in red"', says='"box": ', writes="answers/photo-ground.png"),
        example(
            'ground photo.jpg "left dog" --box 10,40,200,300,dog --box 220,50,400,310,dog',
            says=r'^\{[^{]*"box": \[10\.0, 40\.0, 200\.0, 300\.0\]',
            writes="answers/photo-ground.png",
        ),
        example(
            'ground photos/ "the person on the left" --pictures pictures/',
            says="3 answers are in",
            writes="answers/*.jsonl pictures/*3.jpg",
        ),
        example("relate photo.jpg", "caches/vg runs/sta", r"^\d\.\d{3}  \w+", "runs/sta/photo-relate.png"),
        example(
            "relate photo.jpg --box 10,40,200,300,person --box 0,200,400,400,horse",
            "caches/vg runs/sta",
            "person - [a-z ]+ - horse",
            "runs/sta/photo-relate.png",
        ),
        example("relate photos/ --out triplets.jsonl", "caches/vg runs/sta", "3 answers are in", "triplets.jsonl"),
        example('search "a red umbrella" --data photos/', says=r"The best \d", writes="answers/*.jsonl answers/*.html"),
        example(
            "search --like photo.jpg --box 10,40,200,300 --data photos/",
            says=r"The best \d",
            writes="answers/*.jsonl answers/*.html",
        ),
        example("train-mattnet --dataset refcoco,refcocog", says="refcocog", writes=run_in("runs/mattnet")),
        example(
            "train-mattnet --preset plus --run runs/plus --seed 1", "caches/refcoco", _GROUNDED, run_in("runs/plus")
        ),
        example("eval-refcoco", "caches/refcoco runs/mattnet", _GROUNDED),
        example(
            "eval-refcoco --run runs/plus --dataset refcoco --min-score 0",
            "caches/refcoco runs/plus",
            "testA +detected +accuracy",
        ),
        example(
            "score-refcoco answers.jsonl --data data/refcoco --run runs/answers",
            says=_PERFECT,
            writes="runs/answers/metrics.json",
        ),
        example(
            "score-refcoco answers.jsonl --cache caches/refcoco --dataset refcoco --run runs/answers",
            "caches/refcoco",
            _PERFECT,
            "runs/answers/metrics.json",
        ),
        example("train-sta", says=_RELATED, writes=run_in("runs/sta")),
        example("train-sta --dataset vrd --preset plus --run runs/vrd", "caches/vrd", _RELATED, run_in("runs/vrd")),
        example("train-sta --weak --run runs/weak", "caches/vg", "test +weak +R@50", run_in("runs/weak")),
        example("eval-sta", "caches/vg runs/sta", _RELATED),
        example("eval-sta --run runs/vrd --json", "caches/vrd runs/vrd", r'^\[\s+\{\s+"dataset": "vrd"'),
        example("report --run runs/sta", "caches/vg runs/sta", "report.html", "runs/sta/report.html"),
        example(
            "report --run runs/mattnet --run runs/plus",
            "caches/refcoco runs/mattnet runs/plus",
            writes="runs-report.html",
        ),
        example("report --cache caches/vg --out vg.html", "caches/vg", writes="vg.html"),
        example(
            "score-relations mine.json --dataset vrd --data data/vrd --run runs/mine",
            says=f"R@50.*{_PERFECT}",
            writes="runs/mine/metrics.json",
        ),
        example(
            "score-relations mine.json --cache caches/vg --protocol predcls --run runs/mine",
            "caches/vg",
            f"predcls.*{_PERFECT}",
            "runs/mine/metrics.json",
        ),
        example("compare runs/mattnet runs/plus", "caches/refcoco runs/mattnet runs/plus", r"runs/plus .* to [+-]\d"),
        example(
            'compare runs/sta runs/weak --metric "zero-shot R@50" --format latex',
            "caches/vg runs/sta runs/weak",
            r"(?s)\\begin\{tabular\}.*zero-shot.*runs/weak",
        ),
        example(
            "sweep --model mattnet --vary learning-rate=4e-4,1e-3 --seeds 2",
            "caches/refcoco",
            "Picked on validation: learning-rate=",
            run_in("runs/sweep/*4e-4*/*1", "runs/sweep/*1e-3*/*1"),
        ),
        example(
            "sweep --model sta --vary variant=base,sta --seeds 2 --run runs/sta-sweep --format markdown",
            "caches/vg",
            r"\| variant=base \(2 seeds\) +\|",
            run_in("runs/sta-sweep/*base/*1", "runs/sta-sweep/*sta/*1"),
        ),
        example("ablate-mattnet", "caches/refcoco", "(?s)matching.*attention", run_in("runs/mattnet-ablation/*/*")),
        example(
            "ablate-mattnet --preset plus --run runs/plus-ablation",
            "caches/refcoco",
            "(?s)no-text-encoder.*no-ordinals",
            run_in("runs/plus-ablation/*/*"),
        ),
        example("ablate-sta", "caches/vg", r"(?s)Table 1.*Base\+OA.*Table 2.*weak", run_in("runs/sta-ablation/*/*")),
        example(
            "ablate-sta --only base --only sta --skip-weak",
            "caches/vg",
            r"Table 1.*\n(-.*\n)?Base .*\nSTA ",
            run_in("runs/sta-ablation/base/*", "runs/sta-ablation/sta/*"),
        ),
    ]
)


@pytest.fixture(scope="module", autouse=True)
def _small_models_and_defaults(tiny, tmp_path_factory):
    """A hub model that has no stand-in is an error, never a download."""
    folder = tmp_path_factory.mktemp("models")
    hub = {
        "hf://facebook/dinov2-small": tiny_dinov2(),
        ALIGNED_BACKBONE: tiny_siglip(),
        DEFAULT_DETECTOR: tiny_detr(),
        f"hf://{TEXT_ENCODER}": stand_ins.write_bert(folder / "bert"),
    }
    detector = catalog.BuiltIn(tiny["detector"], {}, stand_ins.write_trunk(tiny["weights"], folder / "trunk.pth"))
    make_context = click.Command.make_context

    def with_small_defaults(command, *arguments, **options):  # also reaches the trainer's flags within `sweep`
        return make_context(command, *arguments, **options, default_map=SMALL_DEFAULTS.get(command.name))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(click.Command, "make_context", with_small_defaults)
        patch.setattr(huggingface_hub, "try_to_load_from_cache", lambda repo, name: f"{hub[f'hf://{repo}']}/{name}")
        for name in catalog.BUILT_INS:
            patch.setitem(catalog.BUILT_INS, name, detector)
        yield


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Gives the path of an input, or of something in `MADE_BY`, which is made when first asked for."""
    stand_ins.write_inputs(folder := tmp_path_factory.mktemp("workspace"))

    @functools.cache
    def path(name):
        with contextlib.chdir(folder):
            for words in MADE_BY.get(name, ()):
                main(shlex.split(words))
        return folder / name

    return path


@contextlib.contextmanager
def surroundings(words, original, monkeypatch):
    """What an example needs besides files: a server on loopback, or damage to mend."""
    if words.startswith("fetch"):
        shutil.rmtree("data")
        with serve(stand_ins.write_archives(original("data/refcoco"), Path("served").absolute())) as url:
            for name, archives in fetch.SOURCES.items():
                served = [dataclasses.replace(each, urls=(f"{url}/{each.name}",), size=1) for each in archives]
                monkeypatch.setitem(fetch.SOURCES, name, served)
            yield
    elif "s3://" in words:
        with stand_ins.bucket("bucket", monkeypatch) as files:
            files.put("caches/vg", "bucket/vg", recursive=True)
            yield
    else:
        for chunk in Path().glob("caches/*/parts/*/roi512/c.*") if "--repair" in words else ():
            chunk.write_bytes(b"damaged")
        yield


def test_no_expectation_outlives_its_example():
    assert sorted(EXPECTED) == sorted(EXAMPLES)


@pytest.mark.parametrize("words", EXAMPLES)
def test_example(words, original, cli, monkeypatch):
    assert words in EXPECTED, "Say in EXPECTED what this example starts from and what it gives."
    given, says, writes, removes = EXPECTED[words]
    for name in (*INPUTS.split(), *given):
        (shutil.copytree if original(name).is_dir() else shutil.copy)(original(name), name)

    def found(patterns):
        return [pattern for pattern in patterns if any(Path().glob(pattern))]

    with surroundings(words, original, monkeypatch):
        assert found(removes) == removes and not found(writes)
        before = set(Path().rglob("*"))
        result = cli(*shlex.split(words))
    assert result.code == 0, result.err
    assert re.search(says, result.out) or re.search(says, result.err + result.out), result.err + result.out
    assert found(writes) == writes and not found(removes)
    if "--dry-run" in words:
        assert set(Path().rglob("*")) == before
    if "--json" in words:
        assert json.loads(result.out)
