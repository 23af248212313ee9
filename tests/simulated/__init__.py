"""A simulated accelerator, device "sim": real values from the CPU, under CUDA's rules, with its costs counted.

    def test_a_step_does_not_wait():
        with counting() as counts:
            step(batch, device="sim")
        assert counts.waits == 0, counts

Importing this package registers the device, which PyTorch allows only before a process's first backward pass.
"""

from .backend import register
from .ledger import Counts, counting, memory_in_use, memory_limit
from .streams import StreamRaceError

__all__ = ["SIM", "Counts", "StreamRaceError", "counting", "memory_in_use", "memory_limit"]

SIM = "sim"
register(SIM)
