"""What `fit` and `evaluate` need to know of a task: its batches, and how answers to them are scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, Protocol, TypeVar

import numpy as np
import torch

from roicache.cache_schema.reader import Cache

from .bank import FeatureBank
from .padding import Padding
from .record import Evaluation, Inputs, RunRecord, Task

__all__ = ["Evaluation", "Item", "TaskData"]
Batch = TypeVar("Batch")


class Item(Protocol):
    @property
    def number(self) -> int: ...


class TaskData(torch.utils.data.Dataset[Item], ABC, Generic[Batch]):
    """A PyTorch dataset. It holds no open file, so a DataLoader's workers may fork or spawn."""

    task: ClassVar[Task]
    padding: Padding[Batch] | None = None  # gives training batches fixed shapes
    cache: Cache
    region_count: int  # that training and validation can ask for

    @abstractmethod
    def __len__(self) -> int: ...

    def collate(self, items: Sequence[Item]) -> Batch:
        """A DataLoader's `collate_fn`. The features of all items are read here, together."""
        return self.batch(np.array([item.number for item in items]), FeatureBank(self.cache, torch.device("cpu")))

    @abstractmethod
    def batch(self, numbers: np.ndarray, bank: FeatureBank, random: np.random.Generator | None = None) -> Batch:
        """These items, with features on the bank's device. `random` is given in training only."""

    @abstractmethod
    def inputs(self) -> Inputs: ...

    @abstractmethod
    def validate(self, fn: Callable[[Batch], object], bank: FeatureBank) -> float:
        """One figure for the validation images; higher is better."""

    @abstractmethod
    def score(self, fn: Callable[[Batch], object], bank: FeatureBank, trained: RunRecord | None) -> Evaluation:
        """Every split but train, in every setting that the cache allows."""
