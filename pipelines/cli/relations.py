"""Commands for relationships."""

import click

from ..settings import STAEvalSettings, STASettings, converted
from .options import examples, json_option, settings_options, show


def _show_sta(settings: STAEvalSettings, as_json: bool) -> None:
    from ..relations.analysis import format_analysis
    from ..relations.evaluate import evaluate_with_analysis
    from ..results.metrics import format_results

    rows, analyses = evaluate_with_analysis(settings)
    show(as_json, rows, lambda: f"{format_analysis(analyses)}\n\n{format_results(rows)}")


@click.command(
    "train-sta",
    epilog=examples(
        "train-sta", "train-sta --dataset vrd --preset plus --run runs/vrd", "train-sta --weak --run runs/weak"
    ),
)
@settings_options(STASettings)
@json_option
def train_sta(settings: STASettings, as_json: bool) -> None:
    """Train a relationship model from a cache, then evaluate it."""
    from .prerequisites import train

    if train(settings):
        _show_sta(converted(settings, STAEvalSettings), as_json)


@click.command("eval-sta", epilog=examples("eval-sta", "eval-sta --run runs/vrd --json"))
@settings_options(STAEvalSettings)
@json_option
def eval_sta(settings: STAEvalSettings, as_json: bool) -> None:
    """Score a relationship run under every protocol that the cache allows."""
    from .prerequisites import ensure_run

    ensure_run(settings, STASettings)
    _show_sta(settings, as_json)


COMMANDS = [train_sta, eval_sta]
