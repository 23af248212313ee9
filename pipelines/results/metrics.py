"""Rows of metrics.json, and the tables that show them."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import msgspec
import numpy as np

from roicache.runtime.errors import InputError
from roicache.runtime.terminal import printable

from .protocols import MOVED_PAIRS, RULES, protocol_of

_Z = 1.96
# The relationship metrics that a printed table shows: for a split's first setting, and for its others.
_BRIEF = ("R@50", "mR@50", "R@50 (all pairs)")
_LEADING = (*_BRIEF, "R@100", "R@100 (all pairs)", "zR@50", "R@50 (k=70)", "R@50 (no graph constraint)")
_TRAINED_ON = {
    "leak-free": "leak-free (trained on no evaluation image)",
    "COCO": "trained on COCO, which contains evaluation images of RefCOCO and VG",
    "unknown": "training data unknown, so they may have seen evaluation images",
}


class Provenance(TypedDict, total=False):
    trained_on: str  # what the weights behind the features and the boxes have seen
    boxes: str  # where detected boxes come from
    notes: list[str]


class _Figure(Provenance):
    dataset: str
    split: str
    setting: str
    metric: str
    value: float  # percent
    hits: int | float | None
    total: int
    baseline: NotRequired[str]
    low: NotRequired[float]  # the 95% interval
    high: NotRequired[float]


class _StoredRow(_Figure):
    protocol: NotRequired[str]


class Row(_Figure):
    protocol: str


def read_rows(path: Path) -> list[Row]:
    """Validated. A row that was stored without its protocol gets the one that its setting and metric stand for."""
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=list[_StoredRow])
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
    of_relationships = any("R@" in row["metric"] for row in stored)
    for row in (row for row in stored if "protocol" not in row):
        is_moved = of_relationships and row["metric"] == "ceiling"
        row["protocol"] = MOVED_PAIRS if is_moved else protocol_of(row["setting"], row["metric"])
        # Such a row's label covers only the features. Rows of expressions have a note where boxes were imported.
        may_be_imported = of_relationships or any("boxes come from" in note for note in row.get("notes", ()))
        if may_be_imported and row["setting"] in ("detected", "masks") and row.get("trained_on") == "leak-free":
            row["trained_on"] = "unknown"
    return msgspec.convert(stored, list[Row])


def share_row(
    metric: str,
    hits: float,
    total: int,
    *,
    setting: str,
    baseline: str | None = None,
    dataset: str = "",
    split: str = "",
) -> Row:
    """hits / total in percent."""
    row = Row(
        dataset=dataset,
        split=split,
        setting=setting,
        metric=metric,
        protocol=protocol_of(setting, metric),
        value=100 * hits / total if total else 0.0,
        hits=int(shown) if (shown := round(float(hits), 4)).is_integer() else shown,
        total=total,
    )
    if baseline:
        row["baseline"] = baseline
    return row


def rate(
    metric: str,
    hits: np.ndarray,
    image: np.ndarray,
    totals: np.ndarray | None = None,
    *,
    setting: str = "annotated",
    baseline: str | None = None,
    dataset: str = "",
    split: str = "",
) -> Row:
    """sum(hits) / sum(totals) in percent, with a 95% interval. Each item belongs to an `image`.

    Items of one image succeed or fail together, so Wilson's interval is taken at the sample size that the
    spread between images implies, never above the number of items.
    """
    totals = np.ones(len(hits)) if totals is None else totals
    hit, total = float(hits.sum()), round(float(totals.sum()))
    row = share_row(metric, hit, total, setting=setting, baseline=baseline, dataset=dataset, split=split)
    share = min(hit / total, 1) if total else 0.0
    variance = float(np.square(np.bincount(image, hits - share * totals)).sum()) / max(total, 1) ** 2
    size = max(min(share * (1 - share) / variance, len(hits)) if variance > 1e-18 else len(np.unique(image)), 1)
    centre, spread = share + _Z**2 / (2 * size), _Z * math.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2))
    low, high = (100 * (centre + side * spread) / (1 + _Z**2 / size) for side in (-1, 1))
    row["low"], row["high"] = max(low, 0.0), min(high, 100.0)
    return row


def located(
    rows: Iterable[Row], dataset: str, split: str, origin: Provenance | None = None, notes: Iterable[str] = ()
) -> list[Row]:
    """Copies of the rows that say what was scored, and with what."""
    origin, notes, copies = origin or {}, list(notes), [row.copy() for row in rows]
    for row in copies:
        every = list(dict.fromkeys([*row.get("notes", ()), *origin.get("notes", ()), *notes]))
        row["dataset"], row["split"] = dataset, split
        if "trained_on" in origin:
            row["trained_on"] = origin["trained_on"]
        if "boxes" in origin:
            row["boxes"] = origin["boxes"]
        if every:
            row["notes"] = every
    return copies


def headline(rows: Sequence[Row]) -> list[Row]:
    """Few enough to read. Relationships have over a hundred metrics; other tasks' rows all stay."""
    first = {(row["dataset"], row["split"]): row["setting"] for row in reversed(rows)}
    return [
        row
        for row in rows
        if "R@" not in row["metric"]
        or row["metric"] in (_LEADING if row["setting"] == first[row["dataset"], row["split"]] else _BRIEF)
    ]


def result_table(rows: Sequence[Row]) -> list[list[str]]:
    """One line for each result, with its baselines as further columns. The first line is the header."""
    baselines = list(dict.fromkeys(row["baseline"] for row in rows if "baseline" in row))
    lines: dict[tuple[str, ...], dict[str | None, Row]] = {}
    for row in rows:
        lines.setdefault((row["dataset"], row["split"], row["setting"], row["metric"]), {})[row.get("baseline")] = row
    table = [["dataset", "split", "setting", "metric", "value", "hits/total", "95% interval", *baselines]]
    for key, cells in lines.items():
        ours = cells[None]
        interval = f"{ours['low']:.1f}-{ours['high']:.1f}" if "low" in ours else ""
        counts = f"{round(ours['hits'] or 0, 2)}/{ours['total']}" if "low" in ours else ""
        others = [f"{cells[name]['value']:.1f}" if name in cells else "" for name in baselines]
        table.append([*key, f"{ours['value']:.2f}", counts, interval, *others])
    return table


def protocol_notes(rows: Sequence[Row]) -> list[str]:
    """Each protocol in use, after the settings that follow it."""
    used: dict[str, dict[str, None]] = {}
    for row in rows:
        name = (row.get("protocol") or protocol_of(row["setting"], row["metric"])).split(",")[0]
        label = row["setting"] + " (all pairs)" * ("all pairs" in row["metric"])
        used.setdefault(name, {})[label] = None
    return [
        f"{', '.join(settings)}: {name}{' (k=1 unless stated)' * name.startswith('VRD')}: {RULES[name]}."
        + " It is no published protocol." * (name == MOVED_PAIRS)
        for name, settings in used.items()
        if name in RULES
    ]


def origin_notes(rows: Sequence[Row]) -> list[str]:
    """What the weights have seen, and the rows' own notes."""
    seen: dict[str, dict[str, None]] = {}
    for row in rows:
        if "trained_on" in row:
            has_own_tap = row.get("baseline") == "zero-shot"
            place = "the baseline zero-shot" if has_own_tap else f"{row['dataset']} {row['setting']}"
            seen.setdefault(row["trained_on"], {})[place] = None
    return [
        *(
            f"Detector weights and backbones{' of ' + ', '.join(places) if len(seen) > 1 else ''}: "
            f"{_TRAINED_ON.get(name, f'trained on {name} data')}."
            for name, places in seen.items()
        ),
        *dict.fromkeys(note for row in rows for note in row.get("notes", ())),
    ]


def footnotes(rows: Sequence[Row]) -> list[str]:
    return protocol_notes(rows) + origin_notes(rows)


def format_table(table: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Aligned plain text. It is never wrapped or cut, whatever the terminal's width."""
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = [
        "  ".join(c.ljust(w) if i < text_columns else c.rjust(w) for i, (c, w) in enumerate(zip(line, widths))).rstrip()
        for line in table
    ]
    return printable("\n".join([lines[0], "-" * (sum(widths) + 2 * len(widths) - 2), *lines[1:]]))


def format_results(rows: Sequence[Row]) -> str:
    if not rows:  # as `evaluate` gives in all but the first process of torchrun
        return ""
    shown, notes = headline(rows), footnotes(rows)
    if more := sum("baseline" not in row for row in rows) - sum("baseline" not in row for row in shown):
        notes.append(f"{more:,} more results, with their baselines, are in metrics.json.")
    return "\n".join([format_table(result_table(shown), text_columns=4), *map(printable, notes)])
