"""The settings that all trainers and evaluations share."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, TypeVar

from roicache.runtime.fields import device_setting, setting

MATTNET_RUN, STA_RUN = "runs/mattnet", "runs/sta"
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# The text-aligned tap that `best`, `ground` and `search` make where a cache has none.
ALIGNED_TAP, ALIGNED_BACKBONE, ALIGNED_CROP_SIZE = "siglip", "hf://google/siglip-base-patch16-224", 160
Precision = Literal["auto", "fp32", "bf16"]
Settings = TypeVar("Settings")


def by_preset(
    paper: object, plus: object, text: str, minimum: float | None = None, maximum: float | None = None, **best: object
) -> Any:
    """A setting whose default depends on the preset. `best` has the value of `plus`, unless it is given."""
    defaults = {"paper": paper, "plus": plus, **best}
    field = setting(None, f"{text}  [{'; '.join(f'{k}: {v}' for k, v in defaults.items())}]", minimum, maximum)
    field.metadata = {**field.metadata, "best": plus, **defaults}
    return field


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    dataset: str | None = setting(
        None,
        "Comma-separated sets of the cache. Sentences are in refcoco, refcoco+, refcocog, their -google splits and "
        "custom; relationships in vg, vg150, vg-vtranse, vrd and custom.  [default: training takes the cache's first "
        "set that suits the model; eval-refcoco takes all, and eval-sta the run's]",
    )
    cache: str | None = setting(None, "A folder or s3:// URL.  [default: the run's, else the dataset's under caches/]")
    data: str | None = setting(None, "The dataset's folder. The cache is built from it, or brought up to date.")
    limit: int | None = setting(None, "Use only this many images of each dataset.", 1)
    device: str = device_setting()
    precision: Precision = setting("auto", "auto: mixed bf16 where it is fast, else fp32.")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(CacheSettings):
    # These change neither the batches nor the objective, so a run may be resumed with other values.
    INCIDENTAL: ClassVar[tuple[str, ...]] = tuple("cache data run device compile overwrite checkpoint_seconds".split())

    run: str = ""
    preset: Literal["paper", "plus", "best"] = setting(
        "paper", "The paper's model; that model with our additions; or ours, on text-aligned features."
    )
    taps: str | None = setting(None, "Comma-separated taps to train on, of any shapes.  [default: the model's usual]")
    seed: int = setting(0, "Seed of all randomness.", 0, 2**31)
    steps: int | None = setting(None, "Training steps.  [default: by the dataset's size]", 1)
    compile: bool | None = setting(
        None,
        "On a GPU, pad the batches to fixed shapes and run each step as a CUDA graph.  "
        "[default: for phases of 200 steps or more, in one process]",
    )
    checkpoint_seconds: float = setting(120.0, "Save a checkpoint to resume from this often.", 0)
    overwrite: bool = setting(False, "Replace the run that is in the folder.")

    def __post_init__(self) -> None:
        for name, field in self.__dataclass_fields__.items():
            if self.preset in field.metadata and getattr(self, name) is None:
                object.__setattr__(self, name, field.metadata[self.preset])


@dataclass(frozen=True, kw_only=True)
class FitSettings(TrainSettings):
    """For a model of one's own."""

    run: str = "runs/mine"
    batch_size: int = 32
    learning_rate: float = 1e-3
    weight_decay: float = 0.01
    code: str = ""  # a hash of the model and its loss, so that an edited one is not taken for the finished run
    selection: str = ""  # likewise, of the images, boxes and taps that it is fed


def field_names(kind: type) -> set[str]:
    return {field.name for field in fields(kind)}


def converted(settings: CacheSettings, kind: type[Settings]) -> Settings:
    """The settings that training and evaluation share, for the other of the two."""
    return kind(**{name: getattr(settings, name) for name in field_names(kind) & field_names(type(settings))})
