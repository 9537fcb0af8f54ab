"""Finds a decoder that uses what its encoder left in memory, by decoding one file in several ways.

A twin lacks what the encoder keeps on `self`, but would just score lower or crash for that. And it
does share the encoder's class, module and parameters.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compressai_runner.codecs.codec import Codec, LeakError
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.codecs.twin import twin
from compressai_runner.models.attributes import watching
from compressai_runner.support import rng
from compressai_runner.support.console import listed
from compressai_runner.support.errors import is_out_of_memory
from compressai_runner.support.snapshot import Snapshot

# It is padded to a size that no other trial has, so nothing that those left behind fits it.
_SIZE = 150, 100
# A mean difference above this, in 8-bit levels, is more than a GPU's kernels vary by.
_MAX_LEVELS = 0.01


def check(codec: Codec, size: tuple[int, int] = _SIZE) -> bool:
    """Raise LeakError unless a file decodes alike beside its encoder, alone, and after another.

    Return whether it decoded at all. The codec, its globals and the random state stay as they were.
    """
    codec = twin(codec)
    if isinstance(codec, LearnedCodec):
        codec.warns_if_unchecked = False
        if codec.coder == "portable":  # which would keep the model's attributes out of sight
            codec.coder = "fast"
    trial = _ClipTrial(codec) if isinstance(codec, LearnedVideoCodec) else _ImageTrial(codec)
    first, second = _picture(codec, size, 0.1, 0.9), _picture(codec, size, 0.15, 0.45)
    snapshot = Snapshot([codec])
    try:
        if (files := attempt(codec, trial.encode, first)) is None:
            return False
        # That an encoder cannot decode is no fault.
        if (beside := attempt(codec, trial.decode_beside, files, True)) is None:
            beside = attempt(codec, trial.decode_beside, files, False)
        snapshot.restore()
        pictures = [beside, attempt(codec, trial.decode, files)]
        attempt(codec, trial.encode, second)
        pictures.append(attempt(codec, trial.decode, files))
        if all(each is None for each in pictures):
            return False
        if any(each is None for each in pictures):
            raise refusal(codec, True, trial.written)
        if (levels := _spread(codec, pictures)) > _MAX_LEVELS:
            # A decoder may draw noise from a generator that we cannot seed.
            again = [attempt(codec, trial.decode, files) for _ in range(4)]
            if any(each is None for each in again) or levels > 1.5 * _spread(codec, again):
                raise refusal(codec, False, trial.written)
        return True
    finally:
        snapshot.restore()


def attempt(codec: Codec, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function, each time from the same random state. Return None if it fails."""
    device = codec.device if isinstance(codec, LearnedCodec) else torch.device("cpu")
    try:
        with rng.preserved(device):
            return function(*args)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def refusal(codec: Codec, fails: bool, written: list[str] | None = None) -> LeakError:
    """Explain a leak. `written` names the attributes that encoding sets, if they are known."""
    owner = type(codec.model if isinstance(codec, LearnedCodec) else codec).__name__
    effect = "whether its bytes decode" if fails else "the picture that its bytes give"
    place = "an attribute, a class attribute or a global"
    if written:
        place = f"{listed([f'self.{name}' for name in written])}, a class attribute or a global"
    return LeakError(
        f"the decoder of {owner} uses what is not in the file: {effect} depends on what encoding "
        f"left in memory. Look for that in {place}. Put it into the file, or decode without it."
    )


class _ImageTrial:
    def __init__(self, codec: Codec) -> None:
        self._codec, self._reader = codec, twin(codec)
        self.written: list[str] = []

    def encode(self, pixels: Tensor) -> bytes:
        self._encoder = encoder = twin(self._codec)
        changed = watching(encoder.model) if isinstance(encoder, LearnedCodec) else list
        encoder.estimate(pixels)  # as the scorer does
        encoded = encoder.encode(pixels)
        self.written = changed()
        return encoded if isinstance(encoded, bytes) else encoded.data

    def decode_beside(self, data: bytes, with_its_attributes: bool) -> Tensor:
        return (self._encoder if with_its_attributes else twin(self._codec)).decode(data).cpu()

    def decode(self, data: bytes) -> Tensor:
        return self._reader.decode(data).cpu()


class _ClipTrial:
    def __init__(self, codec: LearnedVideoCodec) -> None:
        self._codec, self._reader = codec, twin(codec)
        self.written: list[str] = []

    def encode(self, pixels: Tensor) -> list[bytes]:
        self._pixels, encoder = pixels, twin(self._codec)
        changed = watching(encoder.model)
        files = encoder.encode_trial(pixels)
        self.written = changed()
        return files

    def decode_beside(self, files: list[bytes], with_its_attributes: bool) -> Tensor:
        """Encode and decode by turns, as the scorer does."""
        encoder = twin(self._codec)
        decoder = encoder if with_its_attributes else twin(self._codec)
        return decoder.decode_trial(encoder.trial_packets(self._pixels))

    def decode(self, files: list[bytes]) -> Tensor:
        return self._reader.decode_trial(files)


def _picture(codec: Codec, size: tuple[int, int], low: float, high: float) -> Tensor:
    """Return smooth patches of colour. On plain noise, a trained model's recursion may diverge."""
    samples, generator = codec.medium.samples, torch.Generator().manual_seed(int(100 * high))
    patches = torch.rand(1, samples.channels, 12, 8, generator=generator)
    return samples.quantize(low + (high - low) * F.interpolate(patches, size, mode="bilinear")[0])


def _spread(codec: Codec, pictures: list[Tensor]) -> float:
    """Return the largest mean difference between two of the pictures, in 8-bit levels."""
    if len({each.shape for each in pictures}) > 1:
        return float("inf")
    errors = ((a.float() - b.float()).abs().mean() for a, b in itertools.combinations(pictures, 2))
    return codec.medium.samples.in_8_bit_levels(max(errors)).item()
