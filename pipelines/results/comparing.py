"""`compare`: each run's results against the first's, with paired intervals and the examples behind the difference."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import numpy as np

from roicache.runtime.errors import InputError, unknown_name

from ..training.run import Run
from .intervals import Bootstrap, seed_margin
from .metrics import Row, footnotes, headline
from .predictions import Grounding, Relation
from .scored import Key, Location, ScoredRun, find_runs, group_seeds, identity, true_boxes
from .tables import Cell, Style, format_document
from .tallies import Tally

_BOX_TOLERANCE = 1.5  # pixels


class Result(TypedDict):
    """One metric of one run, or of the seeds of one setting. Figures are percent, differences points."""

    dataset: str
    split: str
    setting: str
    metric: str
    protocol: str
    run: str
    seeds: int
    value: float  # the mean over seeds
    spread: NotRequired[float]  # their standard deviation
    difference: NotRequired[float]  # this less the first
    low: NotRequired[float]
    high: NotRequired[float]
    only_this: NotRequired[int]  # the items that this gets right and the first does not
    only_first: NotRequired[int]


class Example(TypedDict):
    """An item that one run gets right and another does not. With seeds, most of them must."""

    dataset: str
    split: str
    setting: str
    metric: str
    right: str
    wrong: str
    image_id: str
    text: str


@dataclass
class Comparison:
    results: list[Result] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def table(self, plain: bool = False) -> list[list[Cell]]:
        """The first line is the header. `plain` gives each number a column of its own."""
        names = ["dataset", "split", "setting", "metric"]
        if plain:
            names += ["protocol", "run", "seeds", "value", "spread", "difference", "low", "high"]
            names += ["only_this", "only_first"]
            return [[*names], *([result.get(name, "") for name in names] for result in self.results)]  # type: ignore[list-item]
        lines: list[list[Cell]] = [[*names, "run", "value", "difference", "95% interval", "only this", "only first"]]
        for row in self.results:
            lines.append(
                [
                    *(row["dataset"], row["split"], row["setting"], row["metric"]),
                    row["run"] + f" ({row['seeds']} seeds)" * (row["seeds"] > 1),
                    f"{row['value']:.1f}" + (f" ± {row['spread']:.1f}" if "spread" in row else ""),
                    f"{row['difference']:+.1f}" if "difference" in row else "",
                    f"{row['low']:+.1f} to {row['high']:+.1f}" if "low" in row else "",
                    *(str(row.get("only_this", "")), str(row.get("only_first", ""))),
                ]
            )
        return lines

    def example_lists(self) -> dict[str, list[str]]:
        lists: dict[str, list[str]] = {}
        for example in self.examples:
            where = " ".join((example["dataset"], example["split"], example["setting"], example["metric"]))
            title = f"{where}: right for {example['right']}, wrong for {example['wrong']}"
            lists.setdefault(title, []).append(f"image {example['image_id']}: {example['text']}")
        return lists

    def format(self, style: Style = "text") -> str:
        return format_document(style, self.table(plain=style == "csv"), 5, self.notes, self.example_lists())

    def __str__(self) -> str:
        return self.format()


def compare(*runs: Location | Run, metrics: Sequence[str] = (), examples: int = 3, each: bool = False) -> Comparison:
    """Every run against the first. Runs that differ only in their seed are one entry, unless `each` is set.

    `metrics` holds names such as "R@50" or "predcls mR@100", or "all"; the default is those of the printed tables.
    """
    found = find_runs(runs)
    if len(found) < 2:
        raise InputError("Comparing needs at least two runs.")
    return compare_groups(group_seeds(found, each), [metrics] if isinstance(metrics, str) else metrics, examples)


def _chosen(rows: Sequence[Row], metrics: Sequence[str]) -> list[Row]:
    def names(row: Row) -> tuple[str, ...]:
        return "all", row["metric"], row["setting"], f"{row['setting']} {row['metric']}"

    for name in metrics:
        if not any(name in names(row) for row in rows):
            raise unknown_name("metric", name, dict.fromkeys(row["metric"] for row in rows))
    if metrics:
        return [row for row in rows if set(metrics) & set(names(row))]
    return [row for row in headline(rows) if not row["metric"].startswith("ceiling")]  # it is the boxes', not a model's


def compare_groups(
    groups: Mapping[str, Sequence[ScoredRun]], metrics: Sequence[str] = (), examples: int = 3
) -> Comparison:
    """Each group holds the seeds of one setting."""
    runs = [run for group in groups.values() for run in group]
    chosen = _chosen([row for run in runs for row in run.results.values()], metrics)
    comparer = _Comparer(groups, examples)
    for key in dict.fromkeys(map(Key.of, chosen)):
        comparer.add(key)
    return comparer.finish()


@dataclass
class _Outcomes:
    """One group's result: its rows, and its items with their hits averaged over the seeds."""

    name: str
    rows: list[Row]
    tally: Tally
    lines: Sequence[Grounding | Relation]

    @property
    def values(self) -> list[float]:
        return [row["value"] for row in self.rows]


def _same_items(a: Sequence[Grounding | Relation], b: Sequence[Grounding | Relation]) -> bool:
    return len(a) == len(b) and all(identity(ours) == identity(theirs) for ours, theirs in zip(a, b))


def _describe(line: Grounding | Relation) -> str:
    return " - ".join(map(str, identity(line)[1:]))


class _Comparer:
    def __init__(self, groups: Mapping[str, Sequence[ScoredRun]], examples: int) -> None:
        self.groups, self.examples, self.first = groups, examples, next(iter(groups))
        self.comparison, self.bootstrap = Comparison(), Bootstrap()
        self.shown: dict[str, list[Row]] = {name: [] for name in groups}
        self.problems: dict[str, dict[str, None]] = {}  # a sentence, and where it holds
        self.met: set[tuple[str, ...]] = set()

    def _say(self, key: Key, problem: str) -> None:
        self.problems.setdefault(problem, {})[f"{key.dataset} {key.split} {key.setting}"] = None

    def _outcomes(self, name: str, key: Key) -> _Outcomes | None:
        runs = self.groups[name]
        if not all(key in run.results for run in runs):
            self._say(key, f"{name} lacks results that another run has")
            return None
        rows, (tallies, lines) = [run.results[key] for run in runs], zip(*(run.tally(key) for run in runs))
        is_known = all(map(len, tallies))
        if (len({row["total"] for row in rows}) > 1 and key.metric != "oIoU") or (
            is_known and not all(_same_items(lines[0], other) for other in lines[1:])
        ):
            raise InputError(f"The seeds of {name} were scored on different data for {key}. Evaluate them alike.")
        mean = tallies[0].replace(hits=np.mean([tally.hits for tally in tallies], axis=0)) if is_known else Tally()
        if key.metric == "oIoU" and is_known:
            mean.totals = np.mean([tally.totals for tally in tallies], axis=0)
        return _Outcomes(name, rows, mean, lines[0])

    def add(self, key: Key) -> None:
        found = {name: outcomes for name in self.groups if (outcomes := self._outcomes(name, key))}
        for name, ours in found.items() if len(found) >= min(len(self.groups), 2) else ():
            result = Result(
                dataset=key.dataset,
                split=key.split,
                setting=key.setting,
                metric=key.metric,
                protocol=ours.rows[0]["protocol"],
                run=name,
                seeds=len(ours.rows),
                value=statistics.mean(ours.values),
            )
            if len(ours.rows) > 1:
                result["spread"] = statistics.stdev(ours.values)
            if name != self.first and self.first in found and self._are_comparable(key, ours, found[self.first]):
                self._add_difference(key, result, ours, found[self.first])
            self.comparison.results.append(result)
            self.shown[name] += ours.rows

    def _are_comparable(self, key: Key, ours: _Outcomes, first: _Outcomes) -> bool:
        (mine, *_), (theirs, *_), both = ours.rows, first.rows, f"{first.name} and {ours.name}"
        is_paired = bool(len(ours.tally) and len(first.tally))
        if mine["protocol"] != theirs["protocol"]:
            self._say(key, f"{both} follow different protocols, so there is no difference")
            return False
        # oIoU's total is the union with a model's own masks.
        has_other_total = mine["total"] != theirs["total"] and key.metric != "oIoU"
        if has_other_total or (is_paired and not _same_items(ours.lines, first.lines)):
            self._say(key, f"{both} were scored on different data, so there is no difference")
            return False
        if mine.get("boxes") != theirs.get("boxes") and "boxes" in mine and "boxes" in theirs:
            self._say(key, f"{both} use different detections, so the difference is their detectors' too")
        if not is_paired and not key.metric.startswith("ceiling"):
            self._say(key, f"{both} have no interval, which needs per-row results from both (evaluate them again)")
        return True

    def _add_difference(self, key: Key, result: Result, ours: _Outcomes, first: _Outcomes) -> None:
        result["difference"] = difference = result["value"] - statistics.mean(first.values)
        if not len(ours.tally) or not len(first.tally):
            return
        groups = ours.rows[0]["total"] if key.metric.startswith("mR") else 1
        is_same = len(ours.rows) == len(first.rows) == 1 and ours.lines == first.lines  # the very same answers
        if reach := (0, 0) if is_same else self.bootstrap.interval(ours.tally, first.tally, groups):
            below, above = (math.hypot(side, seed_margin(ours.values, first.values)) for side in reach)
            result["low"], result["high"] = max(difference - below, -100), min(difference + above, 100)
        if key.metric == "oIoU":
            return
        is_ours, is_theirs = (each.tally.hits > each.tally.totals / 2 + 1e-9 for each in (ours, first))
        alone = np.flatnonzero(is_ours & ~is_theirs), np.flatnonzero(is_theirs & ~is_ours)
        result["only_this"], result["only_first"] = map(len, alone)
        if (place := (ours.name, key.dataset, key.split, key.setting)) in self.met:
            return
        is_first_of_split = not any(met[:3] == place[:3] for met in self.met)
        self.met.add(place)
        boxes = [np.array([true_boxes(line) for line in each.lines]) for each in (ours, first)]
        if np.abs(boxes[0] - boxes[1]).max() > _BOX_TOLERANCE:
            self._say(key, f"{first.name} and {ours.name} have the same rows, but not the same annotated boxes")
        for right, wrong, items in ((ours, first, alone[0]), (first, ours, alone[1])) if is_first_of_split else ():
            self.comparison.examples += [
                Example(
                    dataset=key.dataset,
                    split=key.split,
                    setting=key.setting,
                    metric=key.metric,
                    right=right.name,
                    wrong=wrong.name,
                    image_id=ours.lines[item]["image_id"],
                    text=_describe(ours.lines[item]),
                )
                for item in items[:: max(len(items) // max(self.examples, 1), 1)][: self.examples]
            ]

    def finish(self) -> Comparison:
        comparison, several = self.comparison, len(self.groups) > 1
        problems = [f"{problem}: {', '.join(places)}." for problem, places in self.problems.items()]
        if several and not any("difference" in result for result in comparison.results):
            raise InputError("\n".join(["These runs have no result that can be compared.", *problems]))
        if several:
            comparison.notes.append(
                f"Differences are to {self.first}, in points. Intervals are paired and resample images. "
                '"only this" and "only first" count the items that just one of the two gets right.'
            )
        for name, runs in self.groups.items():
            if len(runs) > 1:
                seeds = ", ".join(str(run.seed) for run in runs)
                comparison.notes.append(f"{name} is the mean ± standard deviation of the seeds {seeds}.")
        if several and any(len(runs) > 1 for runs in self.groups.values()):
            comparison.notes.append("Intervals include the spread between seeds.")
        comparison.notes += problems
        notes = {
            name: footnotes(rows) + ["It is weakly supervised."] * any(row["setting"] == "weak" for row in rows)
            for name, rows in self.shown.items()
        }
        for note in dict.fromkeys(note for own in notes.values() for note in own):
            names = [name for name, own in notes.items() if note in own]
            comparison.notes.append(note if len(names) == len(notes) else f"{', '.join(names)}: {note}")
        return comparison
