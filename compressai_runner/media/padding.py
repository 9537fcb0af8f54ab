"""Pads images to a size that a model takes, and crops its output back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field
from torch import Tensor

from compressai_runner.config.schema import Count, Number
from compressai_runner.config.signatures import convert

MAX_LEAST = 4096
#: A coded file names a side and a mode by its place in these.
SIDES = ("centre", "bottom-right")
MODES = ("zeros", "edge", "reflect")
# Other spellings, and torch's names for the modes.
_SYNONYMS = {
    **dict.fromkeys(("center", "centred", "centered"), "centre"),
    "zero": "zeros",
    "constant": "zeros",
    "replicate": "edge",
}


def _spelling(value: Any) -> Any:
    text = str(value).strip().lower().replace("_", "-").replace(" ", "-")
    return _SYNONYMS.get(text, text)


Least = Annotated[int, Number, Field(ge=1, le=MAX_LEAST)]
Side = Annotated[Literal["centre", "bottom-right"], BeforeValidator(_spelling)]
Mode = Annotated[Literal["zeros", "edge", "reflect"], BeforeValidator(_spelling)]
_KEYS = {
    "pad_multiple": ("multiple", Count),
    "pad_min": ("least", Least),
    "pad_side": ("side", Side),
    "pad_mode": ("mode", Mode),
}


@dataclass(frozen=True)
class Padding:
    """How an image is padded. The default is the padding of CompressAI's `eval_model`."""

    multiple: int = 64
    #: The least length of a padded side. None leaves it to `sizes.py` to find out.
    least: int | None = None
    side: str = "centre"
    mode: str = "zeros"

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "Padding":
        """Check the `pad_` keys among a task's, and return the padding that they describe."""
        given = {key: keys[key] for key in _KEYS if keys.get(key) is not None}
        return cls(**{_KEYS[k][0]: convert(v, _KEYS[k][1], f"task.{k}") for k, v in given.items()})

    def task_keys(self) -> dict[str, Any]:
        """Return the `pad_` keys in which this differs from the default at its multiple."""
        usual = Padding(self.multiple)
        values = {key: (getattr(self, n), getattr(usual, n)) for key, (n, _) in _KEYS.items()}
        return {key: own for key, (own, default) in values.items() if own != default}

    def __str__(self) -> str:
        place = "centred" if self.side == "centre" else "at the bottom and right"
        least = f" and at least {self.least}" if self.least else ""
        return f"{self.mode}, {place}, to a multiple of {self.multiple}{least}"

    def length(self, side: int) -> int:
        """Return the length of a side after padding."""
        side = max(side, self.least or 0)
        return side + -side % self.multiple

    def size(self, height: int, width: int) -> tuple[int, int]:
        """Return an image's height and width after padding."""
        return self.length(height), self.length(width)

    def pad(self, x: Tensor) -> Tensor:
        """Pad the last two dimensions. Unlike torch's, `reflect` may add more than the image."""
        height, width = x.shape[-2:]
        rows, columns = (self._margins(n, self.length(n)) for n in (height, width))
        if not any(rows + columns):
            return x
        if self.mode == "zeros":
            return F.pad(x, columns + rows)
        for dimension, margins in ((-2, rows), (-1, columns)):
            sources = np.pad(np.arange(x.shape[dimension]), margins, self.mode)  # type: ignore[call-overload]
            x = x.index_select(dimension, torch.from_numpy(sources).to(x.device))
        return x

    def crop(self, x: Tensor, height: int, width: int) -> Tensor:
        """Cut an image of this size out of its padded form."""
        top, left = self._margins(height, x.shape[-2])[0], self._margins(width, x.shape[-1])[0]
        return x[..., top : top + height, left : left + width]

    def _margins(self, side: int, padded: int) -> tuple[int, int]:
        before = (padded - side) // 2 if self.side == "centre" else 0
        return before, padded - side - before
