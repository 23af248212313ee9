"""Settings of `train-detector`. Imports nothing heavy, so `--help` is quick."""

from dataclasses import dataclass

from roicache.runtime.fields import device_setting, setting

from ..settings import DataSettings, DetectorSettings


@dataclass(frozen=True, kw_only=True)
class DetectorTrainingSettings(DetectorSettings, DataSettings):
    run: str = setting("runs/detector", "Where detector.py and detector.pth go.")
    epochs: int = setting(12, "Passes over the training images.", 1)
    steps: int | None = setting(None, "Train for this many steps instead.", 1)
    batch_images: int = setting(2, "Images a step.", 1)
    learning_rate: float = setting(2e-4, "AdamW's peak rate.", 0)
    freeze_trunk: bool = setting(False, "Train only what lies after the backbone.")
    score_training_images: bool = setting(False, "Also report AP on the training images.")
    seed: int = setting(0, "Seed of all randomness.", 0, 2**31)
    device: str = device_setting()
    overwrite: bool = setting(False, "Replace a detector that this command left in the run's folder.")
