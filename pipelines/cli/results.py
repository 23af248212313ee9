"""Commands that score and report results."""

from pathlib import Path

import click

from roicache.extract.settings import DataSettings

from ..settings import MATTNET_RUN, STA_RUN, CacheSettings
from . import comparing
from .options import examples, json_option, show


@click.command(
    epilog=examples(
        "report --run runs/sta", "report --run runs/mattnet --run runs/plus", "report --cache caches/vg --out vg.html"
    )
)
@click.option(
    "--run",
    "runs",
    multiple=True,
    help=f"A run; repeat it for several side by side.  [default: {MATTNET_RUN} or {STA_RUN}, unless --cache is given]",
)
@click.option("--cache", help="A cache to describe; with --run, where that run's cache is now.")
@click.option("--data", help="Where the images are now, if they have moved.")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The page.  [default: RUN/report.html, runs-report.html or cache-report.html]",
)
def report(runs: tuple[str, ...], cache: str | None, data: str | None, out: Path | None) -> None:
    """Write one self-contained HTML page about runs or a cache."""
    from ..report.page import write_report

    if not runs and not cache:
        runs = (next((place for place in (MATTNET_RUN, STA_RUN) if Path(place).exists()), MATTNET_RUN),)
    click.echo(write_report(runs, cache, data, out))


@click.command(
    "score-relations",
    epilog=examples(
        "score-relations mine.json --dataset vrd --data data/vrd --run runs/mine",
        "score-relations mine.json --cache caches/vg --protocol predcls --run runs/mine",
    ),
)
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--protocol",
    "protocols",
    multiple=True,
    type=click.Choice(("annotated", "detected", "phrase", "predcls", "sgcls", "sgdet"), case_sensitive=False),
    help="May be repeated.  [default: those that fit what the file lists]",
)
@click.option("--dataset", help="What the predictions are for.  [default: the cache's set of relationships, else vrd]")
@click.option("--cache", help="A cache that holds the dataset.")
@click.option("--data", help="Or the dataset's folder; no images are needed.  [default: data/vrd or data/vg]")
@click.option("--run", default="runs/scored", show_default=True, help="The folder for the results.")
@click.option("--max-objects", type=click.IntRange(0), default=DataSettings.max_objects, help="Raw VG: as for extract.")
@click.option("--max-predicates", type=click.IntRange(0), default=DataSettings.max_predicates, help="Likewise.")
@json_option
def score_relations(
    file: Path,
    protocols: tuple[str, ...],
    dataset: str | None,
    cache: str | None,
    data: str | None,
    run: str,
    as_json: bool,
    **limits: int,
) -> None:
    """Score relationships that were predicted elsewhere, beside the baselines.

    FILE is JSON that maps each image to its rows, or JSON Lines with an image_id on each row. A row is
    {"subject": END, "predicate": "on", "object": END, "score": 0.9}, and an END is
    {"category": "cup", "box": [x1, y1, x2, y2]}. VRD's own layout, with a score on each row, is read too.
    """
    from roicache.extract.datasets.predictions import read_predictions

    from ..relations.scoring.outside import score_predictions
    from ..results.metrics import format_results
    from .scored import score_file

    rows = score_file(
        file,
        "relationships",
        lambda truth: score_predictions(truth, *read_predictions(file, truth), protocols),
        CacheSettings(dataset=dataset, cache=cache, data=data),
        run,
        {"protocol": list(protocols)},
        **limits,
    )
    show(as_json, rows, lambda: format_results(rows))


COMMANDS = [report, score_relations, *comparing.COMMANDS]
