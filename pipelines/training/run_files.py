"""The files of a run's folder, and which of them a run of ours wrote. Nothing else is ever replaced or removed."""

import contextlib
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from roicache.runtime.errors import InputError

from ..results.metrics import read_rows
from .record import decode_record

CONFIG, MODEL, CHECKPOINT = "config.json", "model.safetensors", "checkpoint.safetensors"
HISTORY, METRICS, PREDICTIONS, ANALYSIS = "history.json", "metrics.json", "predictions.jsonl", "analysis.json"
TENSORBOARD, REPORT, LIMITED = "tensorboard", "report.html", "limited"
RESULTS = (PREDICTIONS, ANALYSIS, METRICS)
_WRITTEN = (MODEL, CHECKPOINT, HISTORY, *RESULTS, CONFIG)  # in the order of removal: the config vouches for the rest


def own_files(folder: Path) -> list[Path]:
    found = [folder / name for name in _WRITTEN if (folder / name).exists() and _is_ours(folder, name)]
    if folder / CONFIG not in found:
        return found
    # Every trainer of ours logs this tag, and a user's own logs in the same folder do not.
    logs = [path for path in (folder / TENSORBOARD).glob("events.out.tfevents.*") if b"/data_wait" in path.read_bytes()]
    pages = [path for path in [folder / REPORT] if path.is_file() and b"roicache" in path.read_bytes()]
    return [*logs, *pages, *own_files(folder / LIMITED), *found]


def foreign_files(folder: Path) -> list[Path]:
    """Files of someone else's that have the name of one of ours."""
    return [folder / name for name in _WRITTEN if (folder / name).exists() and not _is_ours(folder, name)]


def _is_ours(folder: Path, name: str) -> bool:
    with contextlib.suppress(OSError, msgspec.DecodeError, InputError):
        if name == CONFIG:
            return bool(decode_record((folder / name).read_bytes()))
        if _is_ours(folder, CONFIG):
            return name not in (MODEL, CHECKPOINT) or not _holds_other_weights(folder / name)
        if name == METRICS:  # all that `score-relations` of run format 1 left
            return bool(read_rows(folder / name))
    return False


def _holds_other_weights(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return "roicache" not in (file.metadata() or {})
    except SafetensorError:  # ours, damaged
        return False
