"""Commands that end in one table of several runs."""

import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

import click

from roicache.runtime.errors import unknown_name
from roicache.runtime.terminal import say

from ..settings import MAttNetSettings, STASettings, TrainSettings
from .options import examples, json_option, settings_options, show

if TYPE_CHECKING:
    from ..results.comparing import Comparison
    from ..results.sweeps import Settings, Sweep
    from ..results.tables import Style

Command = TypeVar("Command", bound=Callable[..., object])
_MODELS = {"mattnet": MAttNetSettings, "sta": STASettings}
# With these, the variants would be validated on other images or by another measure, or not differ at all.
_FIXED = ("dataset", "limit", "weak", "seed", *(name for name in TrainSettings.INCIDENTAL if name != "cache"))
_MAX_RUNS = 10_000

_format_option = click.option(
    "--format", "style", type=click.Choice(("text", "markdown", "latex", "csv")), default="text", show_default=True
)
_metric_option = click.option(
    "--metric", "metrics", multiple=True, help='Such as R@50, predcls, "predcls mR@100" or all; may be repeated.'
)
_seeds_option = click.option(
    "--seeds", type=click.IntRange(1), default=3, show_default=True, help="Runs of each variant."
)


def _ablation_options(command: Command) -> Command:
    only = click.option("--only", multiple=True, metavar="VARIANT", help="Run just this variant; may be repeated.")
    return _seeds_option(only(_format_option(json_option(command))))


def _show_comparison(comparison: "Comparison", style: "Style", as_json: bool, **more: object) -> None:
    show(as_json, vars(comparison) | more, lambda: comparison.format(style))
    if style == "csv" and not as_json:
        say("\n".join(comparison.notes))


@click.command(
    epilog=examples(
        "compare runs/mattnet runs/plus", 'compare runs/sta runs/weak --metric "zero-shot R@50" --format latex'
    )
)
@click.argument("runs", nargs=-1, required=True, metavar="RUN RUN...")
@_metric_option
@click.option(
    "--examples", "shown", type=click.IntRange(0), default=3, show_default=True, help="List this many for each run."
)
@click.option("--each", is_flag=True, help="Keep apart runs that differ only in their seed.")
@_format_option
@json_option
def compare(
    runs: tuple[str, ...], metrics: tuple[str, ...], shown: int, each: bool, style: "Style", as_json: bool
) -> None:
    """Compare runs with the first: paired intervals, and what each alone gets right.

    A folder that is no run stands for the runs below it. Seeds of one setting are shown as mean and spread.
    """
    from ..results.comparing import compare

    _show_comparison(compare(*runs, metrics=metrics, examples=shown, each=each), style, as_json)


def _run(variants: Mapping[str, "Settings"], seeds: int) -> "Sweep":
    from ..results.sweeps import sweep
    from .prerequisites import train

    return sweep(variants, seeds, train)


def _grid(model: str, flags: tuple[str, ...], vary: tuple[str, ...], seeds: int) -> dict[str, "Settings"]:
    """Every combination, with each value checked as the trainer's own flag would be."""
    parser = click.command(f"train-{model}")(settings_options(_MODELS[model], run="runs/sweep")(lambda settings: None))
    context = parser.make_context("roicache sweep", list(flags))
    options = {str(option.name): option for option in parser.params if option.expose_value}
    axes: dict[str, dict[object, str]] = {}
    for text in vary:
        flag, _, values = text.partition("=")
        if (name := flag.strip().lstrip("-").replace("-", "_")) not in options:
            raise unknown_name("setting", name.replace("_", "-"), (name.replace("_", "-") for name in options))
        if name in _FIXED or not values.strip():
            problem = f"{flag} stays the same within a sweep." if name in _FIXED else f"write {flag}=A,B."
            raise click.BadParameter(problem, param_hint="--vary")
        for value in filter(None, map(str.strip, values.split(";" if ";" in values else ","))):
            parsed = options[name].type_cast_value(context, [value] if options[name].multiple else value)
            axes.setdefault(name, {}).setdefault(parsed, f"{name.replace('_', '-')}={value}")
    if len(list(itertools.islice(itertools.product(*axes.values(), range(seeds)), _MAX_RUNS + 1))) > _MAX_RUNS:
        raise click.BadParameter(f"that would be over {_MAX_RUNS:,} runs.", param_hint="--vary")
    # From the flags as they were given, so that a varied preset brings its own defaults.
    return {
        ",".join(axes[name][value] for name, value in zip(axes, values)) or model: _MODELS[model](
            **context.params | dict(zip(axes, values))
        )
        for values in itertools.product(*axes.values())
    }


@click.command(
    context_settings={"ignore_unknown_options": True},
    epilog=examples(
        "sweep --model mattnet --vary learning-rate=4e-4,1e-3 --seeds 2",
        "sweep --model sta --vary variant=base,sta --seeds 2 --run runs/sta-sweep --format markdown",
    ),
)
@click.option("--model", type=click.Choice(tuple(_MODELS)), required=True, help="Whose trainer to run.")
@click.option(
    "--vary",
    multiple=True,
    metavar="SETTING=A,B",
    help="A setting and its values; may be repeated. Part values that hold commas with semicolons.",
)
@_seeds_option
@_metric_option
@_format_option
@json_option
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def sweep(
    model: str,
    vary: tuple[str, ...],
    seeds: int,
    metrics: tuple[str, ...],
    style: "Style",
    as_json: bool,
    flags: tuple[str, ...],
) -> None:
    """Train a grid of settings and seeds, pick on validation, and compare.

    FLAGS are those of train-mattnet or train-sta, and hold for every run. --run is the folder for all of them, by
    default runs/sweep. The same command goes on with a sweep that was stopped.
    """
    from ..results.sweeps import mean_and_spread

    done = _run(_grid(model, flags, vary, seeds), seeds)
    picked, validation = done.pick(), done.validation()
    comparison = done.compare(picked, metrics)
    scores = "; ".join(f"{name}: {mean_and_spread(values)}" for name, values in validation.items())
    comparison.notes[:0] = [f"Picked on validation: {picked}.", f"Validation scores: {scores}."]
    _show_comparison(comparison, style, as_json, picked=picked, validation=validation)


@click.command(
    "ablate-mattnet", epilog=examples("ablate-mattnet", "ablate-mattnet --preset plus --run runs/plus-ablation")
)
@settings_options(MAttNetSettings, run="runs/mattnet-ablation")
@_ablation_options
def ablate_mattnet(settings: MAttNetSettings, seeds: int, only: tuple[str, ...], style: "Style", as_json: bool) -> None:
    """Run the paper's ladder over seeds; with `plus`, switch each addition."""
    from ..results.ablations import MATTNET_TABLES, format_ablation, mattnet_variants, variant_rows

    done = _run(mattnet_variants(settings, only), seeds)
    show(as_json, variant_rows(done), lambda: format_ablation(done, MATTNET_TABLES, style))


@click.command("ablate-sta", epilog=examples("ablate-sta", "ablate-sta --only base --only sta --skip-weak"))
@settings_options(STASettings, run="runs/sta-ablation")
@click.option("--skip-weak", is_flag=True, help="Leave out the weakly supervised runs, which are half of the work.")
@_ablation_options
def ablate_sta(
    settings: STASettings, seeds: int, only: tuple[str, ...], skip_weak: bool, style: "Style", as_json: bool
) -> None:
    """Run the five variants over seeds and print the paper's Tables 1 and 2."""
    from ..results.ablations import STA_TABLES, format_ablation, sta_variants, variant_rows

    done = _run(sta_variants(settings, only, not skip_weak), seeds)
    show(as_json, variant_rows(done), lambda: format_ablation(done, STA_TABLES, style))


COMMANDS = [compare, sweep, ablate_mattnet, ablate_sta]
