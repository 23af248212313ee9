"""Fields of the settings dataclasses. Each is a flag and a config-file key."""

import dataclasses
from typing import Any


def setting(default: Any, text: str, minimum: float | None = None, maximum: float | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": text, "minimum": minimum, "maximum": maximum})


def device_setting() -> Any:
    return setting("auto", "auto, cpu, cuda or cuda:N. auto takes the GPU if the machine has one.")
