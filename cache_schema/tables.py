"""Tables: named columns of equal length."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from roicache.runtime.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

TEXT = np.dtype(object)
Column = np.ndarray | Any  # given as any sequence, held as an array
_WIDE_COLUMNS = {"box": ("x1", "y1", "x2", "y2"), "size": ("width", "height")}


def column(dtype: DTypeLike, default: object = None, width: int | None = None) -> Column:
    """A table field. Left out, it is filled with `default`; without a default it is required."""
    return dataclasses.field(default=None, metadata={"dtype": np.dtype(dtype), "default": default, "width": width})


@dataclasses.dataclass(kw_only=True, eq=False)
class Table:
    """Accepts any sequences and holds them as arrays. With no columns given it is empty."""

    def __init_subclass__(cls) -> None:
        # A dataclass keeps a __repr__ that its own class has, and would otherwise print every value.
        cls.__repr__ = Table.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} rows of {', '.join(name for name, _ in self.columns())}>"

    def __post_init__(self) -> None:
        length = max((len(values) for _, values in self.columns() if values is not None), default=0)
        for field in dataclasses.fields(self):
            dtype, default, width = (field.metadata[key] for key in ("dtype", "default", "width"))
            shape = (length, width) if width else (length,)
            values = getattr(self, field.name)
            name = f"{type(self).__name__}.{field.name}"
            if values is None and default is None and length:
                raise InputError(f"{name} is required.")
            if values is None or not length:
                values = np.full(shape, 0 if default is None else default, dtype)
            elif dtype == TEXT and getattr(values, "dtype", None) != TEXT:
                values = [str(value) for value in values]
            values = np.asarray(values, dtype)
            if values.shape != shape:
                raise InputError(f"{name} has shape {values.shape}, but the table needs {shape}.")
            setattr(self, field.name, values)

    def columns(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))

    def __len__(self) -> int:
        return len(next(self.columns())[1])

    def to_pandas(self) -> "pd.DataFrame":
        """A box becomes the columns x1, y1, x2 and y2, and a size width and height."""
        try:
            import pandas as pd
        except ImportError:
            raise InputError("`to_pandas` needs pandas: pip install pandas") from None
        columns: dict[str, np.ndarray] = {}
        for name, values in self.columns():
            columns |= dict(zip(_WIDE_COLUMNS[name], values.T)) if name in _WIDE_COLUMNS else {name: values}
        return pd.DataFrame({name: values if values.ndim == 1 else list(values) for name, values in columns.items()})

    def take(self, rows: np.ndarray | slice | Sequence[int]) -> Self:
        return type(self)(**{name: values[rows] for name, values in self.columns()})

    def replace(self, **columns: Column) -> Self:
        return dataclasses.replace(self, **columns)

    @classmethod
    def from_rows(cls, names: Sequence[str], rows: Iterable[Sequence[object]]) -> Self:
        return cls(**dict(zip(names, zip(*rows))))

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: np.concatenate([getattr(table, name) for table in (cls(), *tables)]) for name in names})


def group_rows(owner: np.ndarray, owners: int) -> list[np.ndarray]:
    """For each of `owners` groups, the rows whose `owner` it is, in their order."""
    order = np.argsort(owner, kind="stable")
    bounds = np.searchsorted(owner[order], np.arange(owners + 1)).tolist()
    return [order[start:end] for start, end in itertools.pairwise(bounds)]
