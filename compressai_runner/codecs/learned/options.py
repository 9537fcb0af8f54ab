"""How a model is given its pictures, as one value that tasks, codecs and bundles pass on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.medium import Medium
from compressai_runner.media.padding import Padding
from compressai_runner.media.samples import RGB8
from compressai_runner.models.arguments import Arguments
from compressai_runner.models.weights.own_keys import own_keys
from compressai_runner.support.errors import InputError


@dataclass(frozen=True)
class CodingOptions:
    """The medium with its channels and peak, the padding, and the model's call arguments."""

    medium: Medium
    padding: Padding
    arguments: Arguments

    @classmethod
    def from_keys(
        cls, model: Any, keys: Mapping[str, Any], medium: Medium = IMAGES
    ) -> "CodingOptions":
        """Check a task's flat keys. One that is not set is that of the weights, or the default."""
        given = {key: value for key, value in keys.items() if value is not None}
        given = {"pad_multiple": medium.pad_multiple} | own_keys(model) | given
        medium = medium.changed(**{key: given.get(key) for key in medium.options})
        arguments = Arguments(model, given)
        if arguments.pixel_range.colour != "rgb" and medium.samples.channels != RGB8.channels:
            raise InputError(
                f"it converts RGB, and not {medium.samples}. Remove it.", "task.colour"
            )
        return cls(medium, Padding.from_keys(given), arguments)

    def task_keys(self) -> dict[str, Any]:
        """Return `pad_multiple`, and the keys of padding, calls and samples that are not usual."""
        keys = {"pad_multiple": self.padding.multiple} | self.padding.task_keys()
        keys |= self.arguments.task_keys()
        return keys if self.medium.samples == RGB8 else keys | self.medium.samples.keys()
