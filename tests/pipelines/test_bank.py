"""Features that stay on the device, and batches that shrink."""

import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulated import SIM, counting, memory_limit

from roicache.pipelines.training import bank as banks
from roicache.pipelines.training.bank import FeatureBank
from roicache.pipelines.training.batching import in_batches
from roicache.runtime.device import choose_device
from roicache.runtime.errors import RoicacheError

REGIONS, SHAPE = 12, (4, 4, 8)


class Stored:
    """Every value that 3 mantissa bits allow appears, and the last region has one that no byte holds."""

    def __init__(self):
        codes = np.random.default_rng(0).permutation(REGIONS * 128) % 248
        self.values = (codes.astype(np.uint16) << 7).view(np.float16).reshape(REGIONS, *SHAPE)
        self.values[-1, 0, 0, 0] = -1
        self.reads = []

    def read(self, tap, regions):
        self.reads += np.asarray(regions).tolist()
        return self.values[regions]


def bank_with(room, device="cpu"):
    with mock.patch.object(banks, "room_for_features", lambda device: room):
        return FeatureBank(Stored(), choose_device(device), REGIONS)


@given(st.lists(st.lists(st.integers(-1, REGIONS - 1), max_size=8), max_size=6), st.integers(0, 5000), st.booleans())
def test_kept_and_streamed_features_are_the_stored_ones(requests, room, is_averaged):
    bank = bank_with(room)
    expected = torch.from_numpy(np.concatenate([bank.source.values, np.zeros((1, *SHAPE), np.float16)]))
    if is_averaged:
        expected = expected.float().unflatten(2, (2, 2)).unflatten(1, (2, 2)).mean(dim=(2, 4)).half()
    for regions in requests:
        taken = bank.take("tap", regions, 2 if is_averaged else None)
        torch.testing.assert_close(taken, expected[regions], rtol=1e-3 * is_averaged, atol=0)
    assert bank.kept_bytes <= room + 2 * np.prod(SHAPE)  # and the row of padding


def test_rounded_features_take_a_byte_a_value_are_read_once_and_never_waited_for():
    bank, regions = bank_with(1e9, SIM), np.arange(REGIONS - 1)
    with counting() as first:
        bank.take("tap", regions)
    with counting() as again:
        taken = bank.take("tap", regions[[[3, 1], [1, 0]]])
    assert bank.kept_bytes == (REGIONS + 1) * np.prod(SHAPE) and bank.source.reads == regions.tolist()
    assert (first.waits, again.waits, again.uploads) == (0, 0, 1)
    np.testing.assert_array_equal(taken.cpu().numpy(), bank.source.values[[[3, 1], [1, 0]]])


def test_batches_shrink_until_they_fit_and_each_item_is_scored_once():
    def score(span):
        return torch.empty(span.stop - span.start, 1000, dtype=torch.uint8, device=SIM).shape[0]

    with memory_limit(5000):
        found = list(in_batches(lambda span: span, score, np.ones(23), 100))
    assert [item for span, _ in found for item in range(23)[span]] == list(range(23))
    assert max(count for _, count in found) == 5
    with memory_limit(999), pytest.raises(RoicacheError, match="does not fit"):
        list(in_batches(lambda span: span, score, np.ones(23), 100))


def test_release_returns_only_when_no_loader_holds_the_memory():
    is_reading, may_go_on = threading.Event(), threading.Event()

    class Slow:
        def read(self, tap, regions):
            if 1 in regions:
                is_reading.set()
                may_go_on.wait()
            return np.ones((len(regions), 1, 1, 1000), np.float32)

    bank = FeatureBank(Slow(), torch.device("cpu"), 100)
    bank.take("tap", [0])
    kept = weakref.ref(bank._tables["tap", None])
    (loader := threading.Thread(target=bank.take, args=("tap", [1]))).start()
    is_reading.wait()
    threading.Timer(0.2, may_go_on.set).start()
    bank.release()
    assert kept() is None
    loader.join()
