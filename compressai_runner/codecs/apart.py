"""Keeps a codec's decoder apart from its encoder, so that it gets nothing but bytes."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from compressai_runner.codecs import leaks
from compressai_runner.codecs.codec import Codec, Estimate, WrongOutputError
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.trials.causality import check_estimate
from compressai_runner.codecs.learned.trials.clip_estimate import estimate_fault
from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.codecs.twin import twin
from compressai_runner.codecs.video import Decoder, VideoCodec
from compressai_runner.config.signatures import is_of_this_package
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.models.weights.architectures import is_stock
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError, is_out_of_memory


class Apart:
    """Stands in for `codec`, but decodes with `reader`, a twin that sees none of the images."""

    def __init__(self, codec: Codec, reader: Codec) -> None:
        self.codec, self.reader = codec, reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.codec, name)

    def estimate(self, pixels: Tensor) -> Estimate | None:
        codec = self.codec
        if isinstance(codec, LearnedCodec) and codec.writes_bytes and not runs_users_code(codec):
            return codec.estimate(pixels, with_picture=False)  # the decoder's is what is scored
        return codec.estimate(pixels)

    def decoder(self, form: ClipFormat) -> Decoder:
        return cast(VideoCodec, self.reader).decoder(form)

    def decode(self, data: bytes) -> Tensor:
        if not isinstance(data, bytes | bytearray | memoryview):
            found = f"{type(self.codec).__name__}.encode() gives a {type(data).__name__}"
            raise WrongOutputError(f"{found}, whose bits cannot be counted. Return bytes.")
        data = bytes(memoryview(data))  # without the attributes that a subclass may carry
        try:
            return self.reader.decode(data)
        except Exception as error:
            if is_out_of_memory(error) or not runs_users_code(self.codec):
                raise
            if leaks.attempt(self.codec, self.codec.decode, data) is None:
                raise
            raise leaks.refusal(self.codec, fails=True) from error

    def check(self, size: tuple[int, int] | None = None) -> bool:
        """Try the codec on made-up pictures, for ways to a score that no decoder could reach.

        Args:
            size: A height and a width to try if a user's own codec takes no small picture.

        Returns:
            Whether a trial was decoded.

        Raises:
            InputError: If the decoder uses what is not in the file, or if a latent's estimated
                distribution depends on that latent.
        """
        if not runs_users_code(reader := self.reader):
            return False
        if not reader.writes_bytes:
            if isinstance(reader, LearnedCodec) and reader.codes_in_one_call:
                check_estimate(reader)
            elif isinstance(reader, LearnedVideoCodec) and (fault := estimate_fault(reader)):
                if fault.fatal:
                    raise InputError(f"{type(reader.model).__name__}: {fault.text}")
                warn(f"{type(reader.model).__name__}: {fault.text}")
            return False
        if leaks.check(reader):
            return True
        return (
            size is not None and not isinstance(reader, LearnedCodec) and leaks.check(reader, size)
        )


def apart(codecs: Sequence[Codec]) -> list[Apart]:
    """Give each codec its reader. Call this before any of them has seen an image to score."""
    for codec in codecs:
        if isinstance(codec, LearnedCodec):
            codec.prepare_coding()
    # In one call, so that the levels of a model share one twin of it.
    readers = twin([*codecs])
    for reader in readers:
        if isinstance(reader, LearnedCodec):
            reader.search = None  # the trials of a decoder need none
    return [Apart(*pair) for pair in zip(codecs, readers, strict=True)]


def runs_users_code(codec: Codec) -> bool:
    """Return whether the codec, or its model, is neither ours nor CompressAI's."""
    if not is_of_this_package(type(codec)):
        return True
    return isinstance(codec, LearnedCodec) and not is_stock(codec.model)
