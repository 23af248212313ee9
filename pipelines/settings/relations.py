"""Settings for relationships."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from roicache.runtime.fields import setting

from .common import STA_RUN, TEXT_ENCODER, CacheSettings, TrainSettings, by_preset

STA_VARIANTS = {"base": "Base", "base-oa": "Base+OA", "no-ft": "STA w/o FT", "no-res": "STA w/o Res", "sta": "STA"}
_ADJUSTMENT = "When scoring, subtract this times each predicate's log frequency: more mean recall, less recall."


@dataclass(frozen=True, kw_only=True)
class STASettings(TrainSettings):
    INCIDENTAL: ClassVar = (*TrainSettings.INCIDENTAL, "logit_adjustment")

    run: str = setting(STA_RUN, "The run's folder.")
    variant: Literal["base", "base-oa", "no-ft", "no-res", "sta"] = by_preset(
        "sta", "sta", "A row of the paper's tables.", best="base-oa"
    )
    weak: bool = setting(False, "Learn from each image's set of predicates, never from a pair's.")
    taps: str | None = setting(
        None, "Comma-separated taps of any shapes, or none.  [default: roi512, else the narrowest; best: text-aligned]"
    )
    tap: str | None = setting(None, "The same as --taps.")
    oa_on: Literal["regions", "map"] = setting(
        "regions", "Apply the OA layer after pooling, or before as the authors do."
    )
    dense: bool = setting(False, "The authors' fully connected F, G and discriminators.")
    pretrain_steps: int | None = setting(None, "Pre-training steps.  [default: by the dataset's size]", 1)
    batch_size: int = setting(128, "Triplets a step, in each process.", 2)
    learning_rate: float | None = setting(
        None, "Fine-tuning's rate.  [default: 1e-5, higher for a short schedule; best: 3e-3]", 0
    )
    hidden: int = by_preset(2048, 256, "Width of the classifier's first layer.", 2, best=128)
    pooled: bool = by_preset(False, True, "Classify from each region's spatial mean instead of its grid.")
    geometry: bool = by_preset(False, True, "The two boxes' geometry is an input.")
    class_prior: bool = by_preset(False, True, "The boxes' classes are inputs.")
    context: bool = by_preset(
        False, False, "best: the image's other objects and the pair's union are inputs.", best=True
    )
    text_encoder: str = by_preset("none", TEXT_ENCODER, "A BERT-style hub model that embeds the classes' names.")
    channel_dropout: float = by_preset(0.0, 0.5, "Share of the cached channels that each step hides.", 0, 0.95)
    decay: bool = by_preset(False, True, "Lower the learning rate linearly to zero.")
    logit_adjustment: float | None = setting(None, f"{_ADJUSTMENT}  [default: 0]", 0, 2)


@dataclass(frozen=True, kw_only=True)
class STAEvalSettings(CacheSettings):
    run: str = setting(STA_RUN, "The run's folder.")
    limit: int | None = setting(None, "Score only this many images of each dataset.", 1)
    max_detections: int = setting(50, "Pair up this many of an image's best detections.", 2, 300)
    logit_adjustment: float | None = setting(None, f"{_ADJUSTMENT}  [default: the run's]", 0, 2)
