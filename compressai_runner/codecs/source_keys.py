"""The options that say how a source is opened. A function takes them as `**keys: Unpack[...]`."""

from collections.abc import Sequence
from typing import Any

from compressai_runner.codecs.learned.opening.flags import TaskKeys, opening_options
from compressai_runner.codecs.learned.opening.model_spec import ModelName
from compressai_runner.config.coding_keys import PaddingKeys
from compressai_runner.media.samples import checked_keys

_PADDING = ("pad_multiple", *PaddingKeys.__annotations__)


class SourceKeys(PaddingKeys, total=False):
    """How a learned model is opened. A run's own padding comes before the defaults.

    Args:
        model: The architecture, for a checkpoint that does not record it or a file that needs your
            own code. It is a registered name, `module.Class`, `file.py:Class`, or a mapping of
            `type` and arguments.
        task: Keys to merge over the source's task, such as `{"compress": {"fast": True}}` or
            `{"type": "variable_rate", "rate_values": 4}`. A bundle keeps its own.
        weights_key: The key or prefix of the weights to take, if a checkpoint has several sets.
        weights_skip: Modules or globs to leave out of a checkpoint, if the model lacks them.
        run_code: Whether to run the source files in a bundle that was exported with its code.
        edited_code: Whether to take the model's code as it is now, although it was edited after the
            weights were trained. The label then says so, and so do a point's settings.
        pad_multiple: The multiple to which sides are padded for a model. By default, the run's own,
            or else 64 for images and 128 for video. A bundle or a custom task keeps its own.
        channels: The number of bands, for images that are not RGB. By default, the run's own.
        peak: The largest sample, such as 4095, or the range of signed or float samples, such as
            `[-2000, 3000]` or `[0.0, 1.0]`. By default, the run's own, or else 255.
    """

    model: ModelName
    task: TaskKeys
    weights_key: str | None
    weights_skip: Sequence[str] | None
    run_code: bool
    edited_code: bool
    pad_multiple: int | None
    channels: int | None
    peak: float | Sequence[float] | str | None


def opening_arguments(keys: SourceKeys) -> dict[str, Any]:
    """Check the keys, and return them as arguments for `open_source`."""
    of_task: dict[str, Any] = {key: keys.get(key) for key in _PADDING}
    found = opening_options(
        task=keys.get("task"),
        weights_key=keys.get("weights_key"),
        weights_skip=keys.get("weights_skip"),
        run_code=keys.get("run_code", False),
        **of_task | checked_keys(channels=keys.get("channels"), peak=keys.get("peak")),
    )
    return found | {"model": keys.get("model"), "edited_code": keys.get("edited_code", False)}
