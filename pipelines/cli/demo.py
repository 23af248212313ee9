"""The `demo` command."""

from pathlib import Path

import click

from .options import examples, json_option, show


@click.command(epilog=examples("demo", "demo --scenes 100 --out small-demo"))
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), default="demo", show_default=True, help="Its folder."
)
@click.option("--scenes", type=click.IntRange(10, 100_000), default=300, show_default=True, help="Scenes to generate.")
@click.option("--steps", type=click.IntRange(1), help="Steps of each training stage.  [default: a few hundred]")
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@json_option
def demo(out: Path, scenes: int, steps: int | None, device: str, as_json: bool) -> None:
    """Run the whole pipeline on generated scenes."""
    from .demo_steps import run_demo

    rows, text = run_demo(out, scenes, steps, device)
    show(as_json, rows, lambda: text)


COMMANDS = [demo]
