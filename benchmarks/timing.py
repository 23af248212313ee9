"""Timing, and the rows of the results file."""

import statistics
import subprocess
import sys
import time

import torch

ROICACHE = (sys.executable, "-m", "roicache.pipelines")
# In a small process of its own, because a child's peak memory starts at its parent's.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6)
"""


def seconds(work, repeats=1, warm_up=False):
    """The mean time of `work()`."""

    def finish():
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    if warm_up:
        work()
    finish()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    finish()
    return (time.perf_counter() - start) / repeats


def median_seconds(*works, rounds=3, pause_seconds=0):
    """Each work's median time. They take turns, so that a slow spell of the machine does not fall on one side."""

    def time_after_pause(work):
        time.sleep(pause_seconds)
        return seconds(work)

    return [statistics.median(times) for times in zip(*(list(map(time_after_pause, works)) for _ in range(rounds)))]


def run(*command, **flags):
    """Seconds and peak memory in GB of a process, its start-up included."""
    command = [*map(str, command), *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    measured = subprocess.run([sys.executable, "-S", "-c", _MEASURE, *command], stdout=subprocess.PIPE, check=True)
    return tuple(map(float, measured.stdout.split()))


def compare(name, peer, ours, theirs, unit, **more):
    """`ours` and `theirs` are rates, so a ratio above 1 means that we are ahead."""
    figures = {"ratio": ours / theirs, "ours": ours, "theirs": theirs, "unit": unit, **more}
    return {"name": name, "peer": peer, **{k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}}
