"""Downloading one file, with progress, resume and retries."""

import shutil
import time
from http import HTTPStatus
from pathlib import Path

from roicache.runtime.errors import RoicacheError
from roicache.runtime.files import locked, publish
from roicache.runtime.terminal import format_bytes, progress, say

_TIMEOUT_SECONDS = 60
_BLOCK_BYTES = 1 << 20
_WAITS = (0.25, 1, 4, 15, 60)  # seconds before each further attempt that follows no new bytes
_LONGEST_WAIT = 300


class DownloadError(RoicacheError):
    """This address did not give the file."""


def require_space(folder: Path, needed: float, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise RoicacheError(f"{purpose} needs {format_bytes(needed)}, but {folder} has {format_bytes(free)} free.")


def _partial(target: Path) -> Path:
    return Path(f"{target}.partial")


def was_begun(target: Path) -> bool:
    return target.exists() or _partial(target).exists()


def download(url: str, target: Path) -> None:
    """`target` appears only when whole. An interrupted download from the same address goes on where it stopped.

    A busy server and a dropped connection are tried again, for as long as that brings new bytes.
    An address that does not answer at all is dead.
    """
    import requests  # here, because reading a dataset asks about downloads, and must work without it
    import urllib3

    with locked(target.parent, wait=True):
        most, waits = 0, iter(_WAITS)
        while not target.exists():
            try:
                _transfer(url, target)
            except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
                answer: requests.Response | None = getattr(error, "response", None)
                reason = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
                if (size := _partial(target).stat().st_size if was_begun(target) else 0) > most:
                    most, waits = size, iter(_WAITS)
                is_passing = was_begun(target) if answer is None else _is_busy(answer.status_code)
                if not is_passing or (wait := next(waits, None)) is None:
                    raise DownloadError(f"{url} failed ({reason})") from None
                asked = "" if answer is None else answer.headers.get("Retry-After", "")
                wait = min(max(wait, int(asked)), _LONGEST_WAIT) if asked.isdecimal() else wait
                say(f"{url} stopped ({reason}). Trying again in {wait:g} s.")
                time.sleep(wait)


def _is_busy(status: int) -> bool:
    return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _transfer(url: str, target: Path) -> None:
    import requests

    partial, origin = _partial(target), Path(f"{target}.origin")
    headers = {"Accept-Encoding": "identity"}
    old_url, _, version = (origin.read_text() if origin.exists() and partial.exists() else "").partition("\n")
    if old_url == url and partial.stat().st_size:
        # The last byte is fetched again, so that a finished but unrenamed file is still a valid range.
        headers["Range"] = f"bytes={partial.stat().st_size - 1}-"
        headers |= {"If-Range": version} if version else {}
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and "Range" in headers:
            partial.unlink()  # the file has been replaced by a shorter one
            return
        response.raise_for_status()
        start = partial.stat().st_size - 1 if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        remaining = int(response.headers.get("Content-Length", 0))
        require_space(target.parent, remaining, f"Downloading {target.name}")
        say(f"Downloading {url}" + (f" ({format_bytes(start + remaining)})" if remaining else ""))
        with (
            partial.open("ab") as file,
            progress(target.name, (start + remaining) >> 20, "MiB", start >> 20) as advance,
        ):
            file.truncate(start)
            origin.write_text(f"{url}\n{response.headers.get('ETag') or response.headers.get('Last-Modified', '')}")
            # `read1` hands over what has arrived, so a dropped connection loses none of it.
            while block := response.raw.read1(_BLOCK_BYTES, decode_content=True):
                file.write(block)
                if whole := (start + len(block) >> 20) - (start >> 20):
                    advance(whole)
                start += len(block)
    publish(partial, target)
    origin.unlink()
