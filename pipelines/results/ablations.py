"""The papers' ablations: which variants a sweep runs for them, and their tables."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

from roicache.runtime.errors import InputError, unknown_name

from ..settings import STA_VARIANTS, MAttNetSettings, STASettings
from .metrics import Row
from .sweeps import WEAK_TWIN, Sweep, mean_and_spread
from .tables import Style, format_document

Variant = TypeVar("Variant")
_RUNGS = ("modular", "relative_location", "relation", "attributes", "attention")
_RUNG_NAMES = ("matching", "modules", "offsets", "relation", "attributes", "attention")
# The paper's ladder: each rung adds one part to the one before.
LADDER = {name: dict.fromkeys(_RUNGS[index:], False) for index, name in enumerate(_RUNG_NAMES)}
_ADDITIONS = ("softmax", "mirror", "ordinals", "pairwise_relation", "category_input")
# Title -> settings and metrics.
MATTNET_TABLES = {"": (("annotated", "detected"), ("accuracy",))}
STA_TABLES = {
    "Table 1": (("annotated", "detected"), ("R@50", "R@100")),
    "Table 2": (("weak", "zero-shot"), ("R@50", "R@100")),
}


class VariantRow(Row):
    variant: str
    seed: int


def _only(variants: Mapping[str, Variant], only: Sequence[str]) -> dict[str, Variant]:
    for name in only:
        if name not in variants:
            raise unknown_name("variant", name, variants)
    return {name: variants[name] for name in only or variants}


def mattnet_variants(settings: MAttNetSettings, only: Sequence[str] = ()) -> dict[str, MAttNetSettings]:
    """The ladder; or `plus`, and `plus` with each addition switched the other way."""
    if settings.preset == "best":
        raise InputError("The preset best has none of MAttNet's parts. Vary its own settings with `roicache sweep`.")
    plus: dict[str, Mapping[str, object]] = {"plus": {}, "no-text-encoder": {"text_encoder": "none"}}
    for name in _ADDITIONS:
        is_on = getattr(settings, name)
        plus[("no-" if is_on else "with-") + name.replace("_", "-")] = {name: not is_on}
    changes = _only(LADDER if settings.preset == "paper" else plus, only)
    return {name: dataclasses.replace(settings, **changed) for name, changed in changes.items()}  # type: ignore[arg-type]


def sta_variants(settings: STASettings, only: Sequence[str] = (), with_weak: bool = True) -> dict[str, STASettings]:
    variants = {name: dataclasses.replace(settings, variant=name) for name in _only(STA_VARIANTS, only)}  # type: ignore[arg-type]
    if with_weak and not settings.weak:
        variants |= {name + WEAK_TWIN: dataclasses.replace(variant, weak=True) for name, variant in variants.items()}
    return variants


def variant_rows(sweep: Sweep) -> list[VariantRow]:
    """All rows of all runs. A weakly supervised twin gives its variant the `weak` rows, and no others."""
    return [
        VariantRow(variant=STA_VARIANTS.get(name.removesuffix(WEAK_TWIN), name), seed=int(str(run.seed)), **row)
        for name, runs in sweep.runs.items()
        for run in runs
        for row in run.rows
        if row["setting"] == "weak" or not name.endswith(WEAK_TWIN)
    ]


def format_ablation(sweep: Sweep, tables: Mapping[str, tuple[Sequence[str], Sequence[str]]], style: Style) -> str:
    """As the papers have them, variants and baselines down and results across; then the paired differences."""
    shown = []
    for title, (settings, metrics) in tables.items() if style != "csv" else ():
        cells: dict[str, dict[str, list[float]]] = {}
        for row in sorted(variant_rows(sweep), key=lambda row: "baseline" in row):
            if row["setting"] in settings and row["metric"] in metrics:
                column = f"{row['dataset']} {row['split']} {row['setting']} {row['metric']}"
                cells.setdefault(row.get("baseline") or row["variant"], {}).setdefault(column, []).append(row["value"])
        if columns := list(dict.fromkeys(column for line in cells.values() for column in line)):
            lines = [[name, *(mean_and_spread(line.get(c, [])) for c in columns)] for name, line in cells.items()]
            shown.append(format_document(style, [[title, *columns], *lines], 1))
    return "\n\n".join([*shown, sweep.compare(next(iter(sweep.runs))).format(style)])
