"""Commands for referring expressions."""

import dataclasses
from pathlib import Path
from typing import Literal

import click

from ..settings import CacheSettings, MAttNetSettings, RefCOCOEvalSettings, converted
from .options import examples, json_option, settings_options, show


def _show_refcoco(settings: RefCOCOEvalSettings, as_json: bool) -> None:
    from ..referring.evaluate import evaluate_refcoco
    from ..results.metrics import format_results

    rows = evaluate_refcoco(settings)
    show(as_json, rows, lambda: format_results(rows))


@click.command(
    "train-mattnet",
    epilog=examples("train-mattnet --dataset refcoco,refcocog", "train-mattnet --preset plus --run runs/plus --seed 1"),
)
@settings_options(MAttNetSettings)
@json_option
def train_mattnet(settings: MAttNetSettings, as_json: bool) -> None:
    """Train a grounding model from a cache, then evaluate it.

    It takes any set with referring expressions: refcoco, refcoco+, refcocog, refcoco-google, refcocog-google, or
    custom. --dataset names one, or several with commas; without it, the cache's first such set is used.
    """
    from .prerequisites import train

    if run := train(settings):
        trained_on = str(run.record.settings["dataset"] or next(iter(run.record.datasets)))
        _show_refcoco(dataclasses.replace(converted(settings, RefCOCOEvalSettings), dataset=trained_on), as_json)


@click.command(
    "eval-refcoco", epilog=examples("eval-refcoco", "eval-refcoco --run runs/plus --dataset refcoco --min-score 0")
)
@settings_options(RefCOCOEvalSettings)
@json_option
def eval_refcoco(settings: RefCOCOEvalSettings, as_json: bool) -> None:
    """Score a run of train-mattnet on every split and setting that the cache allows."""
    from .prerequisites import ensure_run

    ensure_run(settings, MAttNetSettings)
    _show_refcoco(settings, as_json)


@click.command(
    "score-refcoco",
    epilog=examples(
        "score-refcoco answers.jsonl --data data/refcoco --run runs/answers",
        "score-refcoco answers.jsonl --cache caches/refcoco --dataset refcoco --run runs/answers",
    ),
)
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--dataset", help="What the answers are for.  [default: the cache's set of expressions, else refcoco]")
@click.option("--cache", help="A cache that holds the dataset.")
@click.option("--data", help="Or the dataset's folder; no images are needed.  [default: data/refcoco]")
@click.option("--run", default="runs/scored", show_default=True, help="The folder for the results.")
@click.option(
    "--box-format",
    type=click.Choice(("xyxy", "xywh"), case_sensitive=False),
    help="Corners, or a corner and a size.  [default: xyxy for `box`, xywh for `bbox`]",
)
@json_option
def score_refcoco(
    file: Path,
    dataset: str | None,
    cache: str | None,
    data: str | None,
    run: str,
    box_format: Literal["xyxy", "xywh"] | None,
    as_json: bool,
) -> None:
    """Score boxes or masks that were predicted elsewhere.

    FILE is JSON Lines, a JSON list or CSV. A row is {"sentence_id": 7, "box": [x1, y1, x2, y2]} in pixels, with a
    "mask" in COCO's RLE or polygons beside the box or in its place. A table has the columns x1, y1, x2 and y2.
    """
    from roicache.extract.datasets.groundings import read_groundings

    from ..referring.outside import score_groundings
    from ..results.metrics import format_results
    from .scored import score_file

    rows = score_file(
        file,
        "expressions",
        lambda truth: score_groundings(truth, *read_groundings(file, truth, box_format)),
        CacheSettings(dataset=dataset, cache=cache, data=data),
        run,
        {"box_format": box_format},
    )
    show(as_json, rows, lambda: format_results(rows))


COMMANDS = [train_mattnet, eval_refcoco, score_refcoco]
