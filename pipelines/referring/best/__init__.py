"""`train-mattnet --preset best`."""

from .grounder import load_best
from .train import train_best

__all__ = ["load_best", "train_best"]
