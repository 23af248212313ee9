"""The command line. Commands import their work when they run, so that `--help` is quick."""

import atexit
import errno
import gc
import os
import sys

import click

from roicache.runtime.errors import RoicacheError
from roicache.runtime.memory import keep_freed_memory
from roicache.runtime.process import mark_command_line
from roicache.runtime.terminal import printable

from . import caches, data, demo, photos, referring, relations, results

_INTERRUPTED = 130
_OF_THE_PHOTOS_EXTRA = (
    "cryptography dask distributed h5py lmdb numba pybase64 requests timm torchvision urllib3".split()
)
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@click.group(
    commands=[c for group in (caches, data, demo, photos, referring, relations, results) for c in group.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Start with `roicache demo`. `roicache COMMAND --help` has each command's settings and examples.",
)
@click.version_option(package_name="roicache")
def cli() -> None:
    """Compute region features once, then ask about photos, and train and score light models from the cache."""


def _tune_process() -> None:
    """What only a program may decide, and no library call."""
    # PyTorch and MMDetection import a million objects that never become garbage. Looking at them again and again,
    # and once more at exit, would take over a second.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    keep_freed_memory()
    mark_command_line()
    # Huge pages for large tensors: without them, page faults take a tenth of a CPU's forward pass.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def main(arguments: list[str] | None = None) -> None:
    _tune_process()
    try:
        cli.main(arguments, "roicache", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        click.echo("Stopped. What was finished is kept: the same command goes on from there.", err=True)
        sys.exit(_INTERRUPTED)
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in _OF_THE_PHOTOS_EXTRA:
            raise
        click.echo(f"Error: This command needs {package}. In a clone, run: pip install '.[photos]'", err=True)
        sys.exit(1)
    except (RoicacheError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"The disk is full ({error.strerror}). What was finished is kept: make room and run this again."
        click.echo(f"Error: {printable(message)}", err=True)
        sys.exit(1)
