"""Commands that make, describe or check a cache."""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, TypeVar

import click

from roicache.extract.settings import ExtractSettings
from roicache.runtime.families import FAMILIES, default_cache

from .options import examples, json_option, moved_detector_options, settings_options, show

if TYPE_CHECKING:
    from roicache.cache_schema.cleanup import Cleanup

Command = TypeVar("Command", bound=Callable[..., None])


class _Verdict(TypedDict):
    cache: str
    damaged: list[str]
    unfinished: list[str]
    recomputed_regions: int


def _cache_options(command: Command) -> Command:
    command = click.option("--dataset", help="Take this dataset's default cache.")(command)
    return click.option("--cache", help="A folder or s3:// URL.  [default: every cache under caches/]")(command)


def _chosen_caches(cache: str | None, dataset: str | None) -> list[str]:
    if cache:
        return [cache]
    if dataset:
        from roicache.extract.datasets import dataset_names

        return list(dict.fromkeys(map(default_cache, dataset_names(dataset))))
    defaults = list(dict.fromkeys(map(default_cache, FAMILIES)))
    return [place for place in defaults if Path(place).exists()] or defaults[:1]


@click.command(
    epilog=examples(
        "extract --dataset refcoco,refcoco+,refcocog --data datasets/refer",
        "extract --dataset vg --dry-run",
        "extract --dataset images --data photos",
        "extract --backbone dino=hf://facebook/dinov2-small --grid 1",
        "extract --dataset vrd --taps none",
    )
)
@settings_options(ExtractSettings)
@json_option
def extract(settings: ExtractSettings, as_json: bool) -> None:
    """Compute the region features that a cache lacks."""
    from .extracting import describe_extraction, extract_or_offer_fetch

    summary = extract_or_offer_fetch(settings)
    show(as_json, dataclasses.asdict(summary), lambda: describe_extraction(summary, settings.dry_run))


@click.command(epilog=examples("info", "info --cache s3://bucket/vg --json"))
@_cache_options
@json_option
def info(cache: str | None, dataset: str | None, as_json: bool) -> None:
    """Describe a cache: its taps and how they were made, its size and its sets."""
    from roicache.cache_schema.reader import Cache
    from roicache.cache_schema.summary import summarise

    from ..report.cache_tables import format_summary

    summaries = [summarise(Cache(place)) for place in _chosen_caches(cache, dataset)]
    show(
        as_json, summaries[0] if len(summaries) == 1 else summaries, lambda: "\n\n".join(map(format_summary, summaries))
    )


@click.command(epilog=examples("verify --dataset vg", "verify --cache caches/vg --repair"))
@_cache_options
@click.option("--repair", is_flag=True, help="Compute the damaged parts again, and only those.")
@click.option("--data", help="Where the dataset is now, if it has moved.")
@moved_detector_options
@click.option("--device", default="auto", help="For a repair: auto, cpu, cuda or cuda:N.")
@json_option
def verify(
    cache: str | None, dataset: str | None, repair: bool, device: str, as_json: bool, **moved: str | None
) -> None:
    """Check every byte of a cache. Exits with 1 if any is damaged."""
    from roicache.cache_schema.store.verification import verify
    from roicache.runtime.terminal import format_bytes, say

    results: list[_Verdict] = []
    lines = []
    for place in _chosen_caches(cache, dataset):
        found, recomputed = verify(place), 0
        if repair and found.damaged:
            from roicache.extract.repair import repair as repair_cache

            say(f"Repairing {', '.join(found.damaged)}.")
            recomputed, found = repair_cache(place, found, device=device, **moved), verify(place)
            lines.append(f"Computed {recomputed:,} regions again.")
        damage = [f"{error.path} {error.problem}" for errors in found.damaged.values() for error in errors]
        results.append(
            {"cache": place, "damaged": damage, "unfinished": found.unfinished, "recomputed_regions": recomputed}
        )
        verdict = "is damaged. `roicache verify --repair` mends it:" if damage else "is whole"
        lines += [f"{place} {verdict}" + f" ({format_bytes(found.checked_bytes)} checked)." * (not damage)]
        lines += [f"  {line}" for line in damage]
        lines += [f"  {folder} is unfinished and unused; `roicache gc` clears it." for folder in found.unfinished]
    show(as_json, results[0] if len(results) == 1 else results, lambda: "\n".join(lines))
    if any(result["damaged"] for result in results):
        raise SystemExit(1)


def _cleanup_options(command: Command) -> Command:
    command = click.option("--dry-run", is_flag=True, help="Only show what would go.")(json_option(command))
    return _cache_options(click.option("--yes", "-y", is_flag=True, help="Do not ask first.")(command))


def _clean(
    places: list[str], sets: tuple[str, ...], taps: tuple[str, ...], yes: bool, dry_run: bool, as_json: bool
) -> None:
    from roicache.cache_schema.cleanup import remove
    from roicache.runtime.errors import InputError
    from roicache.runtime.terminal import format_bytes, say

    def confirm(cleanup: "Cleanup") -> bool:
        say(f"From {cleanup.cache}, this removes:")
        for item, size in cleanup.items.items():
            say(f"  {item}: {format_bytes(size)}")
        if yes or dry_run:
            return not dry_run
        say("Go ahead? [y/N]")
        if not (answer := sys.stdin.readline()):
            raise InputError("Nothing was removed, because nobody answered. --yes goes ahead without asking.")
        return answer.strip().lower() in ("y", "yes")

    def describe(cleanup: "Cleanup") -> str:
        if cleanup.is_done:
            return f"Freed {format_bytes(cleanup.freed_bytes)} in {cleanup.cache}."
        return "Nothing was removed." if cleanup.items else f"{cleanup.cache} holds nothing that is unused."

    done = [remove(place, sets, taps, confirm) for place in places]
    results = list(map(dataclasses.asdict, done))
    show(as_json, results[0] if len(results) == 1 else results, lambda: "\n".join(map(describe, done)))


@click.command(
    epilog=examples("remove --dataset refcoco --tap c3 --dry-run", "remove --dataset refcoco --set refcoco --yes")
)
@click.option("--set", "sets", multiple=True, help="A set, which goes with its detections; may be repeated.")
@click.option("--tap", "taps", multiple=True, help="A tap; may be repeated.")
@_cleanup_options
def remove(
    cache: str | None, dataset: str | None, sets: tuple[str, ...], taps: tuple[str, ...], **options: bool
) -> None:
    """Remove sets or taps, and what then is unused. Asks first."""
    sets, taps = (tuple(name.strip() for text in given for name in text.split(",")) for given in (sets, taps))
    if not sets and not taps:
        raise click.UsageError("Name a --set or a --tap. `roicache gc` removes what no set uses.")
    if len(places := _chosen_caches(cache, dataset)) > 1:
        raise click.UsageError(f"Name the --cache: {', '.join(places)}.")
    _clean(places, sets, taps, **options)


@click.command(epilog=examples("gc --dry-run", "gc --dataset refcoco --yes"))
@_cleanup_options
def gc(cache: str | None, dataset: str | None, **options: bool) -> None:
    """Remove the regions that no set uses. Asks first."""
    _clean(_chosen_caches(cache, dataset), (), (), **options)


COMMANDS = [extract, info, verify, remove, gc]
