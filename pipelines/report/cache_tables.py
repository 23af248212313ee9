"""A cache's summary as tables, for the terminal and for the report."""

from roicache.cache_schema.annotations import TABLES
from roicache.cache_schema.recipe import Config
from roicache.cache_schema.summary import CacheSummary
from roicache.runtime.terminal import format_bytes

from ..results.metrics import format_table

Lines = list[list[str]]


def summary_tables(summary: CacheSummary) -> dict[str, Lines]:
    """Each table's first line is its header."""
    facts = [
        ["cache", summary["cache"]],
        ["size", f"{format_bytes(summary['bytes'])}: {summary['regions']:,} regions in {summary['parts']:,} parts"],
    ]
    if missing := summary["missing_parts"]:
        facts.append(["damaged", f"{len(missing):,} parts are missing; run `roicache verify --repair`"])
    taps = [["tap", "shape", "size", "regions", "a region"]]
    for recipe in summary["recipes"]:
        facts += [["taps", ", ".join(recipe["taps"])], *([f"  {name}", fact] for name, fact in _facts(recipe).items())]
        for tap, shape in recipe["taps"].items():
            size, count = summary["tap_bytes"][tap], summary["tap_regions"].get(tap)
            each = [f"{count:,}", format_bytes(size / count)] if count else ["", ""]
            taps.append([tap, "x".join(map(str, shape)), format_bytes(size), *each])
    counts = (*TABLES, "failed_images")
    sets = [
        [name, *(f"{dict(found)[key]:,}" for key in counts), str(len(found["missing_parts"]))]
        for name, found in summary["sets"].items()
    ]
    return {"Recipe": facts, "Taps": taps, "Sets": [["set", *TABLES, "failed images", "missing parts"], *sets]}


def _facts(recipe: Config) -> dict[str, str]:
    model, source = recipe["model"], recipe["source"]
    if "detector" in source:
        scale = "x".join(map(str, model["resize"]["scale"]))
        origin = {"detector": source["detector"], "weights": source["weights"], "resized to": scale}
    elif "backbone" in source:
        size = "x".join(map(str, model["size"])) if model["size"] else f"a short side of {model['short_side']}"
        origin = {"backbone": source["backbone"], "pooled": f"from each {model['pool']}, at {size}"}
    else:
        origin = {"features": str(model)}
    rounding = f", {recipe['mantissa_bits']} mantissa bits" if recipe["mantissa_bits"] else ""
    rounding += ", compact" if recipe.get("cell_step") else ""
    precision = f"computed in {recipe['precision']}, stored as {recipe['dtype']}{rounding}"
    return {**origin, "trained on": recipe["trained_on"], "precision": precision, "codec": recipe["codec"]}


def format_summary(summary: CacheSummary) -> str:
    recipe, taps, sets = summary_tables(summary).values()
    tables = [format_table(recipe, text_columns=2), *(format_table(table) for table in (taps, sets) if len(table) > 1)]
    return "\n\n".join(tables)
