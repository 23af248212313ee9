"""`demo`: the whole pipeline on generated scenes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from roicache.extract.backbones.rcnn.bridge import config_class
from roicache.extract.datasets.puzzles import generate_puzzles, sentence_kind
from roicache.extract.datasets.scenes import HEIGHT
from roicache.extract.extraction import extract
from roicache.extract.settings import ExtractSettings
from roicache.runtime.errors import InputError
from roicache.runtime.terminal import say

from ..referring.evaluate import evaluate_refcoco
from ..referring.train import train_mattnet
from ..relations.evaluate import evaluate_sta
from ..relations.train import train_sta
from ..report.page import write_report
from ..results.metrics import Row, format_results, format_table
from ..results.predictions import read_predictions
from ..settings import MAttNetSettings, RefCOCOEvalSettings, STAEvalSettings, STASettings
from ..training.run import PREDICTIONS
from .extracting import describe_extraction

_MARKER = ".roicache-demo"
# Narrow and short: enough for 30 words and four shapes, and quick on two cores.
_MATTNET = MAttNetSettings(
    dataset="refcoco", steps=400, width=64, grid=1, batch_images=8, learning_rate=4e-3, softmax=True, ordinals=True
)
_BEST = MAttNetSettings(dataset="refcoco", preset="best", taps="c3,c4", steps=600, width=64, mirror=False)
_STA = STASettings(dataset="vg", steps=150, pretrain_steps=20, hidden=128, pooled=True, geometry=True, batch_size=64)
_KINDS = {
    "plain": "the red square",
    "ordinal": "second star from the left",
    "chain": "the circle left of the star above the red square",
}


def _by_sentence(runs: Mapping[str, str]) -> str:
    """Accuracy on each kind of sentence, in scenes that were not trained on."""
    lines = {name: read_predictions(Path(run, PREDICTIONS)).groundings for name, run in runs.items()}
    table = [["sentences like", "words", *runs]]
    for kind, example in _KINDS.items():
        for split, words in (("testA", "as in training"), ("testB", "in new combinations")):
            hits = [
                [line["correct"] for line in own if (line["split"], sentence_kind(line["sentence"])) == (split, kind)]
                for own in lines.values()
            ]
            if hits[0]:
                table.append([example, words, *(f"{100 * np.mean(h):.0f} ({sum(h)}/{len(h)})" for h in hits)])
    return (
        format_table(table, text_columns=2)
        + "\nA scene has two chains, so a model that cannot follow one gets about 50."
    )


def run_demo(folder: Path, scenes: int, steps: int | None, device: str = "auto") -> tuple[list[Row], str]:
    """The rows of both tasks, and the text that shows them."""
    config_class()  # says what to install, before anything is written
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise InputError(f"{folder} holds files that the demo did not make. Use another --out.")
    data, cache, mattnet, best, sta = (str(folder / name) for name in ("data", "cache", "mattnet", "best", "sta"))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    say(f"1/4 Generating {scenes} scenes in {data}.")
    generate_puzzles(Path(data), scenes)
    say("2/4 Extracting c3, c4 and roi512 in one pass.")
    wanted = ExtractSettings(dataset="refcoco,vg", data=data, cache=cache, short_side=HEIGHT, device=device)
    say(describe_extraction(extract(wanted)))
    say("3/4 Training MAttNet, then the preset best.")
    referring = {}
    for run, model in ((mattnet, _MATTNET), (best, _BEST)):
        train_mattnet(
            dataclasses.replace(model, cache=cache, run=run, steps=steps or model.steps, device=device, overwrite=True)
        )
        referring[run] = evaluate_refcoco(RefCOCOEvalSettings(run=run, device=device))
    say("4/4 Training Shuffle-Then-Assemble.")
    relating = dataclasses.replace(_STA, cache=cache, run=sta, device=device, overwrite=True)
    train_sta(dataclasses.replace(relating, steps=steps, pretrain_steps=steps) if steps else relating)
    relations = evaluate_sta(STAEvalSettings(run=sta, device=device))
    say("Reports: " + ", ".join(str(write_report(run=run)) for run in (mattnet, best, sta)))
    parts = (
        f"MAttNet: which object does this sentence mean?\n{format_results(referring[mattnet])}",
        f"By kind of sentence. `roicache compare {mattnet} {best}` has the paired intervals.\n"
        + _by_sentence({"MAttNet": mattnet, "best": best}),
        "Shuffle-Then-Assemble: how do these two objects relate? Half of the rows compare colours.\n"
        + format_results([row for row in relations if row["split"] == "test"]),
        "Generated scenes show that the pipeline works, not how accurate it is on photos.",
    )
    return referring[mattnet] + relations, "\n\n".join(parts)
