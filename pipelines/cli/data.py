"""Commands that bring data in or take it out, and `train-detector`."""

from pathlib import Path

import click

from roicache.extract.detector_training.settings import DetectorTrainingSettings
from roicache.extract.exchange.settings import ExportSettings, ImportSettings
from roicache.runtime.families import default_data

from .options import examples, json_option, settings_options, show


@click.command(epilog=examples("fetch --dataset refcoco,refcocog", "fetch --dataset vg --data datasets/vg"))
@click.option("--dataset", default="refcoco", show_default=True, help="Comma-separated.")
@click.option("--data", help="Where to put it.  [default: data/refcoco, data/vg or data/vrd]")
@click.option("--mirror", metavar="URL", help="Take the archives, by name, from under this address instead.")
def fetch(dataset: str, data: str | None, mirror: str | None) -> None:
    """Download and unpack a dataset."""
    from roicache.extract.datasets import dataset_names
    from roicache.extract.datasets.fetch import fetch

    for name in dataset_names(dataset):
        fetch(name, Path(data or default_data(name)).expanduser(), mirror)


@click.command(
    epilog=examples(
        "export --cache demo/cache --set refcoco --tap c4 --format tsv --out features.tsv",
        "export --cache demo/cache --set refcoco --tap c4 --format lmdb --boxes 10-100",
    )
)
@settings_options(ExportSettings)
@json_option
def export(settings: ExportSettings, as_json: bool) -> None:
    """Write a tap for bottom-up-attention, LXMERT, MMF or UNITER."""
    from roicache.extract.exchange.export import export_features

    done = export_features(settings)
    wrote = "Wrote {tap} of {set} to {out}, in the {layout} layout: {images:,} images, {regions:,} regions."
    show(as_json, done, lambda: "\n".join([wrote.format(**done), *done["remarks"]]))


@click.command("import", epilog=examples("import features.tsv --cache caches/theirs --tap bottom_up"))
@click.argument("file")
@settings_options(ImportSettings)
@json_option
def import_(settings: ImportSettings, file: str, as_json: bool) -> None:
    """Take a TSV, HDF5, LMDB or folder of region features into a cache."""
    from roicache.extract.exchange.importing import import_features

    done = import_features(file, settings)
    took = "Imported {images:,} images with {objects:,} boxes into {cache}, as the set {set} with the tap {tap}."
    show(as_json, done, lambda: "\n".join([took.format(**done), *done["remarks"]]))


@click.command(
    "train-detector",
    epilog=examples(
        "train-detector --dataset refcoco --detector mask-rcnn-r101-c4",
        "extract --detect --detector runs/detector/detector.py --weights runs/detector/detector.pth",
    ),
)
@settings_options(DetectorTrainingSettings)
@json_option
def train_detector(settings: DetectorTrainingSettings, as_json: bool) -> None:
    """Train an R-CNN that has seen no evaluation image."""
    from roicache.extract.detector_training.train import METRICS_FILE, train_detector

    from ..results.metrics import format_results, read_rows

    train_detector(settings)
    rows = read_rows(Path(settings.run, METRICS_FILE).expanduser())
    show(as_json, rows, lambda: format_results(rows))


COMMANDS = [fetch, export, import_, train_detector]
