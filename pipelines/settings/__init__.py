"""Training's and evaluation's settings. Each field is a flag and a config-file key. Imports nothing heavy."""

from .common import MATTNET_RUN, STA_RUN, TEXT_ENCODER, CacheSettings, TrainSettings, converted, field_names
from .referring import MAttNetSettings, RefCOCOEvalSettings
from .relations import STA_VARIANTS, STAEvalSettings, STASettings

__all__ = [
    "MATTNET_RUN",
    "STA_RUN",
    "STA_VARIANTS",
    "TEXT_ENCODER",
    "CacheSettings",
    "MAttNetSettings",
    "RefCOCOEvalSettings",
    "STAEvalSettings",
    "STASettings",
    "TrainSettings",
    "converted",
    "field_names",
]
