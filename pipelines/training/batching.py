"""Scoring many items in batches that fit the device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch

from roicache.runtime.errors import RoicacheError
from roicache.runtime.threads import prefetch

Batch = TypeVar("Batch")
Result = TypeVar("Result")


def in_batches(
    load: Callable[[slice], Batch], score: Callable[[Batch], Result], weights: np.ndarray, limit: int
) -> Iterator[tuple[slice, Result]]:
    """Runs of items whose weights sum to at most `limit`. When memory runs out, the limit is halved."""
    totals, done = np.concatenate([[0], np.cumsum(weights)]), 0
    while spans := _spans(totals, done, limit):
        try:
            with contextlib.closing(prefetch(load, spans, depth=1)) as batches:
                for span in spans:
                    result = score(next(batches))
                    done = span.stop
                    yield span, result
        except torch.OutOfMemoryError:
            if limit <= 1:
                raise RoicacheError("One image does not fit in the device's memory. Try --device cpu.") from None
            limit = int(min(limit, totals[-1] - totals[done])) // 2


def _spans(totals: np.ndarray, start: int, limit: int) -> list[slice]:
    spans = []
    while start < len(totals) - 1:
        stop = max(int(totals.searchsorted(totals[start] + limit, side="right")) - 1, start + 1)
        spans.append(slice(start, stop))
        start = stop
    return spans
