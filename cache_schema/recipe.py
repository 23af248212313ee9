"""How a tap's features were made. Features of two recipes never meet."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from roicache.runtime.errors import InputError, RecipeError

MAP_TAP = "map"
MEAN_SUFFIX = "_mean"
MAP_BLOCK_CELLS = 64
Codec = Literal["blosc", "zstd"]
TrainedOn = Literal["leak-free", "COCO", "unknown"]
Config = dict[str, Any]  # JSON of any shape, such as MMDetection's configs


@dataclass(frozen=True, kw_only=True)
class Recipe:
    taps: dict[str, tuple[int, ...]]
    """One region's shape (height, width, channels) for each tap, or (channels,) for a vector and for `map`."""
    model: Config = field(default_factory=dict)
    """Whatever decides the values. For a detector: its config, resizing and the hash of its weights."""
    precision: str = "fp32"
    """What the network computed in."""
    dtype: Literal["float16", "float32"] = "float16"
    mantissa_bits: int | None = None
    """Stored values are rounded to this many, which makes them compress better."""
    cell_step: float | None = None
    """Stored values are multiples of a power of two near this share of their cell's size. It suits zstd."""
    codec: Codec = "blosc"
    """blosc is the faster to read and write, zstd the smaller. A tap keeps the one that it began with."""
    trained_on: TrainedOn = "unknown"
    source: Config = field(default_factory=dict)
    """Where to find the backbone again. Like `trained_on`, it describes and is not compared: files move."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "taps", {name: _shape(name, shape) for name, shape in sorted(self.taps.items())})
        object.__setattr__(self, "model", json.loads(json.dumps(self.model)))
        if self.mantissa_bits is not None and not 1 <= self.mantissa_bits <= 10:
            raise InputError(f"mantissa_bits must be from 1 to 10, not {self.mantissa_bits}.")
        if self.cell_step is not None and not 0 < self.cell_step <= 1:
            raise InputError(f"cell_step must be above 0 and at most 1, not {self.cell_step}.")
        if self.codec not in get_args(Codec):
            raise InputError(f"codec must be blosc or zstd, not {self.codec!r}.")
        if self.dtype not in ("float16", "float32"):
            raise InputError(f"dtype must be 'float16' or 'float32', not {self.dtype!r}.")

    @property
    def region_taps(self) -> list[str]:
        return [name for name in self.taps if name != MAP_TAP]

    @property
    def arrays(self) -> dict[str, tuple[int, ...]]:
        """What can be read, with the shape of one of its rows."""
        shapes = {name: self.taps[name] for name in self.region_taps}
        shapes |= {name + MEAN_SUFFIX: shape[-1:] for name, shape in shapes.items()}
        if MAP_TAP in self.taps:
            shapes[MAP_TAP] = (MAP_BLOCK_CELLS, *self.taps[MAP_TAP])
        return shapes

    def by_tap(self) -> dict[str, Self]:
        return {tap: dataclasses.replace(self, taps={tap: shape}) for tap, shape in self.taps.items()}

    def trained_on_for(self, dataset: str) -> TrainedOn:
        """A detector trained here is known to be leak-free only for the datasets whose evaluation images it skipped."""
        held_out = self.source.get("held_out")
        is_covered = held_out is None or dataset in held_out
        return "unknown" if self.trained_on == "leak-free" and not is_covered else self.trained_on

    def to_json(self) -> Config:
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        if self.cell_step is None:
            del fields["cell_step"]  # formats 1 and 2 do not know it
        content: Config = json.loads(json.dumps(fields))
        return content

    def _compared(self) -> Config:
        return {key: value for key, value in self.to_json().items() if key not in ("codec", "source", "trained_on")}

    @property
    def fingerprint(self) -> str:
        return fingerprint(self._compared())

    def require_same(self, wanted: "Recipe", owner: str, advice: str, ignore: tuple[str, ...] = ()) -> None:
        """Raise, naming the differences, unless `wanted` gives the features that this recipe gave."""
        ours, theirs = ({k: v for k, v in r._compared().items() if k not in ignore} for r in (self, wanted))
        found = list(_differences(ours, theirs, ""))
        if found:
            shown = "; ".join(found[:6]) + (f"; and {len(found) - 6} more" if len(found) > 6 else "")
            raise RecipeError(f"{owner} was made with another recipe: {shown}. {advice}")


def fingerprint(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def is_vector(shape: tuple[int, ...]) -> bool:
    """Such a tap is its own mean, and is stored once."""
    return shape[:-1] == (1, 1)


def tap_of(array: str) -> str:
    return array.removesuffix(MEAN_SUFFIX)


def merged(recipes: Iterable[Recipe]) -> list[Recipe]:
    """One recipe for each group of taps that were made in the same way."""
    groups: dict[str, Recipe] = {}
    for recipe in recipes:
        way = fingerprint({**recipe.to_json(), "taps": None})
        groups[way] = dataclasses.replace(recipe, taps=groups.get(way, recipe).taps | recipe.taps)
    return list(groups.values())


def _shape(tap: str, given: tuple[int, ...]) -> tuple[int, ...]:
    if not tap.isidentifier() or tap.endswith(MEAN_SUFFIX):
        raise InputError(f"A tap's name is a plain word that does not end in {MEAN_SUFFIX}, not {tap!r}.")
    shape = tuple(map(int, given)) if isinstance(given, Iterable) else (int(given),)
    if len(shape) not in ((1,) if tap == MAP_TAP else (1, 3)) or min(shape) < 1:
        raise InputError(f"Tap {tap} needs a shape of (height, width, channels) or (channels,), not {shape}.")
    return shape if tap == MAP_TAP or len(shape) == 3 else (1, 1, *shape)


def _differences(old: object, new: object, path: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        # Plain values first: "the weights differ" says more than the twentieth line of a config.
        for key in sorted(old.keys() | new.keys(), key=lambda key: (key in ("model", "config"), key)):
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}" if path else key)
    elif old != new:
        yield f"{path} is {_brief(old)} there and {_brief(new)} here"


def _brief(value: object) -> str:
    text = "absent" if value is None else "present" if isinstance(value, dict) else str(value)
    return text if len(text) <= 32 else text[:29] + "..."
