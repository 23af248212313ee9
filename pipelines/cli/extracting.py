"""Extraction as a user meets it: the offer to fetch, and the summary."""

import sys
from pathlib import Path

from roicache.extract.datasets import dataset_names
from roicache.extract.datasets.files import MissingDataError
from roicache.extract.extraction import extract
from roicache.extract.settings import DataSettings, ExtractSettings
from roicache.extract.summary import Summary
from roicache.runtime.errors import InputError
from roicache.runtime.families import default_data
from roicache.runtime.terminal import format_bytes, say

_SHOWN_FAILURES = 5


def extract_or_offer_fetch(settings: ExtractSettings) -> Summary:
    from roicache.extract.datasets.fetch import SOURCES, fetch

    try:
        return extract(settings)
    except MissingDataError as error:
        names = dataset_names(settings.dataset or DataSettings.dataset)
        if not set(names) <= SOURCES.keys():
            raise
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise InputError(f"{error} `make fetch DATASET={','.join(names)}` downloads it.") from None
        import click

        say(str(error))
        click.confirm(f"Download {', '.join(names)} now?", abort=True, err=True)
        for name in names:
            fetch(name, Path(settings.data or default_data(name)))
        return extract(settings)


def describe_extraction(summary: Summary, dry_run: bool = False) -> str:
    taps = f" ({', '.join(summary.computed_taps)})" if summary.computed_taps else ""
    work = f"{summary.computed_regions:,} regions of {summary.computed_images:,} images{taps}"
    if dry_run:
        lines = [f"Would compute {work}: about {format_bytes(summary.expected_bytes)} in {summary.cache}."]
    elif summary.computed_images:
        lines = [f"{'Computed' if taps else 'Stored the boxes of'} {work}, into {summary.cache}."]
    elif summary.changed_sets:
        lines = [f"Nothing to compute. Updated {', '.join(summary.changed_sets)} in {summary.cache}."]
    else:
        lines = [f"Nothing to compute: {summary.cache} is up to date."]
    others = {"have no boxes": summary.empty_images, "were cached already": summary.cached_images}
    if summary.computed_images and any(others.values()):
        counts = " and ".join(f"{count:,} {state}" for state, count in others.items() if count)
        lines[0] += f" Of the {summary.images:,} images, {counts}."
    lines += summary.remarks
    if summary.wrong_stated_sizes:
        lines.append(
            f"{summary.wrong_stated_sizes:,} images are not of their stated size; the files' own sizes were used."
        )
    if summary.failed:
        lines.append(f"{len(summary.failed):,} images failed and will be tried again next time (--json lists all):")
        lines += [f"  {image}: {reason}" for image, reason in list(summary.failed.items())[:_SHOWN_FAILURES]]
    return "\n".join(lines)
