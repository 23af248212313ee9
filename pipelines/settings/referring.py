"""Settings for referring expressions."""

from dataclasses import dataclass

from roicache.runtime.errors import InputError
from roicache.runtime.fields import setting

from .common import MATTNET_RUN, TEXT_ENCODER, CacheSettings, TrainSettings, by_preset


@dataclass(frozen=True, kw_only=True)
class MAttNetSettings(TrainSettings):
    run: str = setting(MATTNET_RUN, "The run's folder.")
    batch_images: int = by_preset(15, 24, "Images a step, in each process.", 1)
    learning_rate: float = by_preset(4e-4, 1e-3, "Adam's first rate.", 0, best=3e-3)
    width: int = by_preset(512, 256, "Width of the hidden layers.", 2, best=128)
    min_count: int = setting(6, "A word must occur this often in the training sentences to be learned.", 1)
    grid: int = by_preset(7, 3, "Average the cached grid down to at most this many cells a side.", 1)
    modular: bool = setting(True, "Separate modules, instead of one matching function.")
    location: bool = setting(True, "The location module.")
    relative_location: bool = setting(True, "Offsets to the nearest boxes of the same category.")
    relation: bool = setting(True, "The relationship module.")
    attributes: bool = setting(True, "Attribute prediction.")
    attention: bool = setting(True, "Phrase-guided attentional pooling.")
    softmax: bool = by_preset(False, True, "A softmax over all candidates, instead of the two hinges.")
    text_encoder: str = by_preset("none", TEXT_ENCODER, "A BERT-style hub model that embeds the words.")
    mirror: bool = by_preset(False, True, "Mirror half of the images, swapping left and right.")
    ordinals: bool = by_preset(False, True, "Each box's rank within its category, from every side.")
    pairwise_relation: bool = by_preset(False, True, "The relationship module sees both regions and their overlap.")
    category_input: bool = by_preset(
        False, True, "Each candidate's category, annotated or detected, is an input.", best=False
    )
    rounds: int = setting(3, "best: rounds of reasoning. Each after the first can follow one relation.", 1, 8)
    extra_cache: str | None = setting(
        None, "best: also learn from the training sentences of this cache's sets, which need no pixels."
    )
    relations: str | None = setting(None, "best: a run of train-sta whose predicate scores are an input.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset != "best" and (self.extra_cache or self.relations):
            raise InputError("--extra-cache and --relations need --preset best.")


@dataclass(frozen=True, kw_only=True)
class RefCOCOEvalSettings(CacheSettings):
    run: str = setting(MATTNET_RUN, "The run's folder.")
    min_score: float = setting(0.65, "Detections below this score are no candidates; 0 filters nothing out.", 0, 1)
