"""What a run will do with its model, as far as the model's check needs to know."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Plan:
    """The run's loaders, and which of the model's paths it will take."""

    loaders: Mapping[str, Any]
    #: Whether the built-in step will minimise the task's loss.
    trains_on_loss: bool = True
    #: A loader whose images will really be coded. Without one, a coding fault is only a warning.
    coding_loader: str | None = None
    fast_layers: bool = True
