"""`make bench`: us beside our peers, in one run."""

import json
import os
import platform
import re
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import click
import torch

from roicache.pipelines.results.metrics import format_table
from roicache.runtime.device import choose_device, computing_on, fastest_precision
from roicache.runtime.errors import RoicacheError
from roicache.runtime.memory import keep_freed_memory
from roicache.runtime.process import mark_command_line
from roicache.runtime.terminal import say
from roicache.runtime.threads import usable_cores

from .groups import GROUPS, QUICK, Inputs

_SHOWN_TOO = ("gil_ms", "with_network_ms", "cosine", "passed", "seconds", "gpu_utilization")


def device_name(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    model = re.search(r"model name\s*: (.*)", described)
    instructions = os.environ.get("ONEDNN_MAX_CPU_ISA") or torch.backends.cpu.get_cpu_capability()
    cores = f"{usable_cores()} cores {instructions} {fastest_precision(device)}"
    return f"{model[1] if model else platform.machine()} {cores}"


def save(rows, name):
    """The file keeps its other rows."""
    path = Path(__file__).parent / "results" / (re.sub(r"\W+", "-", name.lower()) + ".json")
    kept = {row["name"]: row for row in json.loads(path.read_text())} if path.exists() else {}
    kept |= {row["name"]: row | {"device": name, "torch": torch.__version__} for row in rows}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(list(kept.values()), indent=1) + "\n")


def table(rows):
    def line(row):
        figures = (f"{row[key]:,.6g}" if key in row else "" for key in ("ours", "theirs", "ratio"))
        more = ", ".join(f"{key} {row[key]}" for key in _SHOWN_TOO if key in row)
        return [row["name"], row.get("peer", ""), row.get("unit", ""), *figures, more]

    return format_table([["name", "peer", "unit", "ours", "theirs", "ratio", ""], *map(line, rows)], text_columns=3)


def run_group(group, inputs):
    """A group that raises becomes a failed row, so that one run on a rented GPU still reports the others."""
    try:
        return GROUPS[group](inputs)
    except Exception:
        traceback.print_exc()
        return [{"name": f"group {group}", "passed": False}]


@click.command()
@click.option("--data", help="A RefCOCO folder.")
@click.option("--vg-data", help="A Visual Genome folder.")
@click.option("--only", multiple=True, type=click.Choice(list(GROUPS)), help="Run this group; may be repeated.")
@click.option("--images", type=click.IntRange(8), help="Photos to extract.  [default: 60 on a CPU, 3,000 on a GPU]")
@click.option("--quick", is_flag=True, help="Generated photos and seeded weights: no dataset and no download.")
def main(data, vg_data, only, images, quick):
    warnings.simplefilter("ignore")  # the peers'
    keep_freed_memory()
    mark_command_line()
    try:
        device = choose_device()
    except RoicacheError as error:
        raise click.ClickException(str(error)) from None
    name, rows = device_name(device), []
    with tempfile.TemporaryDirectory() as scratch, computing_on(device):
        inputs = Inputs(Path(scratch), device, quick, images, data, vg_data)
        for group in only or (QUICK if quick else [group for group in GROUPS if group not in ("tests", "check")]):
            started = time.monotonic()
            rows += (found := run_group(group, inputs))
            say(f"Benchmark group {group} took {time.monotonic() - started:.0f} s.\n{table(found)}")
            if found and not quick and "passed" not in found[0]:
                save(found, name)
    click.echo(f"{table(rows)}\n{name}, {usable_cores()} cores, torch {torch.__version__}")
    if failed := [row["name"] for row in rows if row.get("passed") is False]:
        raise click.ClickException(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
