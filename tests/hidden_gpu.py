"""The suite asserts what holds exactly on a CPU, and the simulated device takes the place of PyTorch's one accelerator.

So importing this hides the GPU, from subprocesses too. test_gpu.py gives it back to its own.
"""

import os

os.environ.setdefault("ROICACHE_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
