"""The flat keys with which a task says how its model is given pictures.

A constructor takes them as `**coding: Unpack[CodingKeys]`, and they become one `CodingOptions`.
"""

from collections.abc import Sequence
from typing import Any, TypedDict


class PaddingKeys(TypedDict, total=False):
    """How pictures are padded, beside the multiple, whose default is each task's own.

    Args:
        pad_min: The least length of a padded side. By default, the least that an image model takes,
            which is found by trying it.
        pad_side: Where the padding goes: `centre`, the default, which splits it evenly between the
            sides, or `bottom-right`.
        pad_mode: What it holds: `zeros`, `edge` or `reflect`. By default, `edge` for weights that
            are trained here, and `zeros` for those from other code.
    """

    pad_min: int | None
    pad_side: str | None
    pad_mode: str | None


class FrameKeys(PaddingKeys, total=False):
    """The padding, the further arguments of the model's methods, and the form of its pixels.

    Args:
        forward: Further keyword arguments for the model's `forward`.
        eval_forward: Arguments that are merged over those of `forward` outside training.
        compress: Further keyword arguments for the model's `compress`.
        decompress: Further keyword arguments for the model's `decompress`.
        pixel_range: The values in which the model takes and returns pixels, if those are not 0 to
            1: the value of white, such as 255, or black and white, such as `[-1, 1]`. The loss and
            the metrics still get pictures from 0 to 1.
        colour: What the model takes and returns: `rgb`, the default, or `ycbcr`, which is 4:4:4 in
            the full range of BT.709. The loss and the metrics still get RGB.
    """

    forward: dict[str, Any] | None
    eval_forward: dict[str, Any] | None
    compress: dict[str, Any] | None
    decompress: dict[str, Any] | None
    pixel_range: float | Sequence[float] | None
    colour: str | None


class CodingKeys(FrameKeys, total=False):
    """Those keys, the names of an image model's outputs, and the format of its samples.

    Args:
        outputs: The names of the parts, if `forward` returns a tuple, as in
            `[x_hat, likelihoods.y, likelihoods.z]`. For a dict, other names for its keys, as in
            `{im_hat: x_hat}`.
        channels: The number of bands, for images that are not RGB, such as 1 or 6. CompressAI's
            architectures are then built for that many.
        peak: The largest sample, for images that are not of 8 bits, such as 4095. Signed samples
            take a range, such as `[-2000, 3000]`, and floats one with decimal points, such as
            `[0.0, 1.0]`. The model sees this range as 0 to 1, and PSNR is measured against it.
    """

    outputs: list[str] | dict[str, str] | None
    channels: int | None
    peak: float | Sequence[float] | None
