"""`report`: one HTML page that needs no other file and no network."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import jinja2

from roicache.cache_schema.reader import Cache
from roicache.cache_schema.summary import summarise
from roicache.runtime.errors import InputError, RoicacheError
from roicache.runtime.files import write_atomically
from roicache.runtime.terminal import say

from ..results.comparing import compare_groups
from ..results.metrics import footnotes, headline, result_table
from ..results.scored import Location, ScoredRun, group_seeds
from ..training.record import HistoryEntry
from ..training.run import Run
from ..training.run_files import ANALYSIS, CONFIG, HISTORY, METRICS, REPORT
from .album import Album, Picture, cache_pictures
from .cache_tables import summary_tables
from .cards import Card, grounding_cards, relation_cards
from .plots import RUN_COLOURS, plot_bias, plot_histories
from .published import PUBLISHED
from .slices import Sliced, slice_results

Table = Sequence[Sequence[object]]  # its first line is the header
_OUR_TITLE = " · roicache</title>".encode()
# A report gets passed around, so it leaves out where things lie on this machine.
_PLACES = ("cache", "data", "run")
_FOLDERS = re.compile(r"(?<![\w:/.])/[^,'\"]*/")


@dataclass
class Results:
    heading: str
    table: Table
    text_columns: int
    notes: list[str]
    everything: Table | None = None


@dataclass
class Page:
    title: str
    runs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    results: list[Results] = field(default_factory=list)
    published: tuple[str, Table] | None = None
    slices: list[Sliced] = field(default_factory=list)
    plots: dict[str, str] = field(default_factory=dict)
    cards: list[Card] = field(default_factory=list)
    is_grounding: bool = False
    tables: dict[str, Table] = field(default_factory=dict)
    albums: dict[str, list[Picture]] = field(default_factory=dict)


def write_report(
    run: Location | Sequence[Location] | None = None,
    cache: str | None = None,
    data: str | None = None,
    out: Path | None = None,
) -> Path:
    """About one run, several side by side, or else a cache. Returns where the page is."""
    runs = [run] if isinstance(run, str | os.PathLike) else list(run or ())
    if out is None:
        out = Path(runs[0], REPORT) if len(runs) == 1 else Path("runs-report.html" if runs else "cache-report.html")
        if (out := out.expanduser()).exists() and _OUR_TITLE not in out.read_bytes():
            raise InputError(f"{out} is not a report of roicache's, so it is left alone. Give --out.")
    page = _runs_page(runs, cache, data) if runs else _cache_page(Cache(cache or ""), data)
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    write_atomically(out, template.render(vars(page), colours=RUN_COLOURS).encode(errors="replace"))
    return out


def _cache_page(cache: Cache, data: str | None) -> Page:
    summary = summarise(cache)
    summary["cache"] = Path(cache.url).name  # a page gets passed on, and should not show where its maker keeps files
    page = Page(f"Cache {summary['cache']}", albums={"Samples": cache_pictures(cache, data)})
    page.tables |= summary_tables(summary)
    return page


def _named_runs(locations: Sequence[Location]) -> dict[str, ScoredRun]:
    """By the part of their paths that tells them apart."""
    runs = list({run.run.folder: run for run in map(ScoredRun, locations)}.values())
    shared = os.path.commonpath([run.run.folder.parent for run in runs])
    for run in runs:
        if not run.run.has(CONFIG) and not run.run.has(METRICS):
            raise InputError(f"{run.run.folder} holds no run. Give --run or --cache.")
        run.name = os.path.relpath(run.run.folder, shared)
    return {run.name: run for run in runs}


def _open_cache(run: Run, location: str | None) -> Cache | None:
    if not run.has(CONFIG) or not (location or run.record.cache):
        return None
    try:
        return run.open_cache(location)
    except RoicacheError as error:
        say(f"The report has no photos from the cache of {run.folder.name}: {error}")
        return None


def _runs_page(locations: Sequence[Location], location: str | None, data: str | None) -> Page:
    runs = _named_runs(locations)
    groundings = {name: run.predictions.groundings for name, run in runs.items()}
    relations = {name: run.predictions.relations for name, run in runs.items()}
    is_grounding, is_one = any(groundings.values()), len(runs) == 1
    if is_grounding and any(relations.values()):
        raise InputError("Runs on expressions and on relationships cannot stand side by side. Report on each kind.")
    caches = {name: _open_cache(run.run, location) for name, run in runs.items()}
    album = Album(next((cache for cache in caches.values() if cache is not None), None), data)
    page = Page(f"Run{'' if is_one else 's'} {', '.join(runs)}", list(runs), is_grounding=is_grounding)
    for name, run in runs.items():
        notes = run.run.training_notes(caches[name]) + ["The run has not been evaluated yet."] * (not run.rows)
        page.warnings += [note if is_one else f"{name}: {note}" for note in notes]
    _add_results(page, [run for run in runs.values() if run.rows])
    page.slices = slice_results(album, runs)
    page.cards = grounding_cards(album, groundings) if is_grounding else relation_cards(album, relations)
    if page.cards:
        page.published = PUBLISHED["mattnet" if is_grounding else "sta"]
    histories = {
        name: run.run.read_json(HISTORY, list[HistoryEntry]) if run.run.has(HISTORY) else []
        for name, run in runs.items()
    }
    if any(histories.values()):
        page.plots["Training"] = plot_histories(histories)
    if is_one and not is_grounding:
        _add_analysis(page, next(iter(runs.values())).run, album)
    settings = {name: run.run.record.settings for name, run in runs.items() if run.run.has(CONFIG)}
    if keys := list(dict.fromkeys(key for own in settings.values() for key in own if key not in _PLACES)):
        lines = ([key, *(_FOLDERS.sub("", str(own.get(key, ""))) for own in settings.values())] for key in keys)
        taps = ["taps in use", *(", ".join(runs[name].run.record.taps) or "none" for name in settings)]
        page.tables["Settings"] = [["setting", *settings], taps, *lines]
    return page


def _add_results(page: Page, runs: Sequence[ScoredRun]) -> None:
    if len(runs) > 1:
        try:
            comparison = compare_groups(group_seeds(runs, each=True), examples=0)
            page.results.append(Results("Side by side", comparison.table(), 5, comparison.notes))
        except InputError as error:
            page.warnings.append(str(error))
    for run in runs:
        heading = f"{'Results' if len(page.runs) == 1 else run.name}, beside the baselines"
        everything = result_table(run.rows) if len(shown := headline(run.rows)) < len(run.rows) else None
        page.results.append(Results(heading, result_table(shown), 4, footnotes(run.rows), everything))


def _add_analysis(page: Page, run: Run, album: Album) -> None:
    """The finer results of Shuffle-Then-Assemble's paper."""
    if not run.has(ANALYSIS):
        return
    from ..relations.analysis import Analysis
    from .sta_figures import feature_pictures

    for analysis in run.read_json(ANALYSIS, list[Analysis]):
        name = f"{analysis['dataset']} {analysis['split']}"
        page.plots[f"Recall against predicate bias, {name}"] = plot_bias(analysis["predicates"])
        for kind, rows in (("type", analysis["types"]), ("predicate", analysis["predicates"])):
            lines = [[dict(r)[kind], f"{100 * r['hits'] / r['total']:.1f}", f"{r['hits']}/{r['total']}"] for r in rows]
            page.tables[f"Recall by {kind}, {name}"] = [[kind, "R@100", "hits/total"], *lines]
        if ratios := analysis["overlap_ratio"]:
            page.tables[f"Overlap ratio, {name}"] = [["map", "%"], *([k, f"{v:.1f}"] for k, v in ratios.items())]
    if run.is_finished and run.record.model == "sta" and album.cache is not None:
        dataset = album.annotations(next(iter(run.record.datasets)))
        page.albums = feature_pictures(album, album.cache, run, dataset) if dataset else {}
