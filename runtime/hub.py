"""Files from the Hugging Face hub."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from .errors import InputError

_MAX_TIMEOUT_SECONDS = 86_400


def hub_file(repository: str, name: str) -> Path:
    """A copy on disk is used as it is: an update on the hub must not change a cache's recipe."""
    import huggingface_hub

    with using_hub(f"{name} of {repository}"):
        cached = huggingface_hub.try_to_load_from_cache(repository, name)
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repository, name))


@contextlib.contextmanager
def using_hub(wanted: str) -> Iterator[None]:
    from huggingface_hub import constants

    # The HTTP client passes HF_HUB_ETAG_TIMEOUT to epoll, which raises OverflowError above 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        with only_errors("huggingface_hub"):
            yield
    except Exception as error:  # the hub's client has a different class for each way of failing
        raise InputError(f"Cannot get {wanted} from huggingface.co: {first_line(error)}") from None


@contextlib.contextmanager
def only_errors(library: str) -> Iterator[None]:
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
