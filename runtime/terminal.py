"""Messages and progress, on standard error. Text is never read as markup."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

_SECONDS_BETWEEN_LINES = 15


def _is_leader() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Without control characters, which a label or file name could use to drive the terminal."""
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in text)


def say(message: str) -> None:
    if _is_leader():
        print(printable(message), file=sys.stderr, flush=True)


def format_bytes(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


@contextlib.contextmanager
def progress(label: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(count, detail="")`. A bar on a terminal; elsewhere a line now and then."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, quiet=not _is_leader())
    columns = (
        bars.TextColumn(label, markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    started = last_line = time.monotonic()
    first = done
    with bars.Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)

        def advance(count: int, detail: str = "") -> None:
            nonlocal done, last_line
            done, now = min(done + count, total), time.monotonic()
            rate = (done - first) / max(now - started, 1e-9)
            left = timedelta(seconds=round((total - done) / rate)) if rate else "?"
            status = f"{done:,}/{total:,} {unit}, {rate:,.1f}/s, {left} left {detail}".rstrip()
            bar.update(task, completed=done, description=status)
            if count and not console.is_terminal and (done == total or now - last_line > _SECONDS_BETWEEN_LINES):
                last_line = now
                say(f"{label}: {status}")

        yield advance
