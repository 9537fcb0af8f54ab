"""The base class of all codecs, with the types that they return and raise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.medium import Medium
from compressai_runner.media.samples import SampleFormat
from compressai_runner.support.errors import InputError


class UndecodableError(InputError):
    """The codec cannot restore the encoder's image from these bytes."""


class OtherSymbolsError(UndecodableError):
    """The entropy decoder ran to its end, but not with the encoder's probabilities."""

    #: The explanation to give if one process both encoded and decoded, so the model is at fault.
    MODELS_FAULT = (
        "decompress() reads other symbols than compress() wrote. Both must compute the same "
        "scales, from what has been decoded so far, and take the symbols in the same order."
    )


class WrongOutputError(InputError):
    """The model's `compress` or `decompress` returned a value of the wrong form."""


class LeakError(InputError):
    """The decoder uses something that the encoder left in memory, and that is not in the file."""


@dataclass(frozen=True)
class Encoded:
    """Holds the bytes that `Codec.encode` made of one image.

    Attributes:
        data: The whole coded file, including any header. `bpp` counts all of it.
        payload_bytes: How many of those bytes are not header, which `bpp-payload` counts. None
            means all of them.
    """

    data: bytes
    payload_bytes: int | None = None


@dataclass(frozen=True)
class Estimate:
    """Holds the bits that a model predicts for an image, and the image that it reconstructs."""

    bits: float
    reconstruction: Tensor


class Codec:
    """Encodes images to bytes and decodes them again, at one rate point.

    Subclass it to score a codec of your own with `evaluate`. A subclass must write `encode` and
    `decode`; the other methods are optional. If it sets `writes_bytes` to False, it must write
    `estimate` instead. Pixels are uint8 tensors of shape (3, height, width), on the CPU. Under
    `channels` and `peak` they have that many bands, count from 0 up, and over 8 bits are int32.
    When it is scored, `decode` runs on a copy that has seen none of the images, and a codec whose
    `decode` uses anything that `encode` left in memory is refused.

    Attributes:
        writes_bytes: Whether `encode` and `decode` work. It is False for a model that cannot write
            bitstreams yet, which is then scored on its `estimate`.
        origin: Where the codec came from, under keys such as `source`, `label`, `step` and
            `config`. `label` is the curve's default name, and the rest is recorded with the codec's
            rate point in a result.
        medium: What the codec codes. The default is 8-bit RGB images.
        worker_memory: The bytes of memory that coding takes for each pixel, or None. If it is set,
            `evaluate` may run the codec in several processes at once, so it must not need a GPU.
    """

    writes_bytes = True
    origin: Mapping[str, Any] = {}
    medium: Medium = IMAGES
    worker_memory: int | None = None

    def encode(self, pixels: Tensor) -> Encoded:
        """Compress one image to bytes.

        Args:
            pixels: The image, as a uint8 tensor of shape (3, height, width) on the CPU.

        Returns:
            The coded file, which must hold all that `decode` needs, including the image's size.

        Raises:
            NotImplementedError: If the subclass has not written this method.
        """
        raise NotImplementedError

    def decode(self, data: bytes) -> Tensor:
        """Restore an image from its bytes.

        Args:
            data: The `data` of what `encode` returned.

        Returns:
            The decoded image, as a uint8 tensor of the original's shape.

        Raises:
            NotImplementedError: If the subclass has not written this method.
        """
        raise NotImplementedError

    def points(self) -> Sequence["Codec"]:
        """List the rate points at which to score this codec.

        Returns:
            A codec for each rate point, such as each level of a variable-rate model. By default,
                only this codec.
        """
        return [self]

    def estimate(self, pixels: Tensor) -> Estimate | None:
        """Predict an image's coded size with the codec's probability model, without coding it.

        Args:
            pixels: The image, as a uint8 tensor of shape (3, height, width) on the CPU.

        Returns:
            An object whose `bits` is the predicted size of the whole image, and whose
                `reconstruction` is the decoded pixels. By default None, for a codec that has no
                such model.
        """
        return None

    def describe(self) -> dict[str, Any]:
        """Return the settings that a reader needs to repeat this rate point.

        Returns:
            The settings by name, which are written to the result's JSON. By default, only the
                class's name, as `codec`.
        """
        return {"codec": type(self).__name__}

    def identity(self) -> str | None:
        """Return text that changes whenever the codec's output might.

        `evaluate` reuses the finished rows in its result file only while this text is the same.

        Returns:
            The text, such as the codec's version and settings. By default None, and then no row is
                reused.
        """
        return None

    def check_size(self, width: int, height: int) -> None:
        """Check that an image of this size can be coded on this machine. By default, any can.

        `evaluate` calls it for each image that it has to code, before it codes any.

        Args:
            width: The image's width in pixels.
            height: The image's height in pixels.

        Raises:
            InputError: In a subclass, if the size is beyond the codec's limits or the free memory.
        """

    def check_samples(self, samples: SampleFormat) -> None:
        """Check that the codec can take another format than its medium's. By default, it can.

        Args:
            samples: The format that `channels` and `peak` ask for, with attributes of those names.

        Raises:
            InputError: In a subclass, if the codec cannot code such images.
        """
