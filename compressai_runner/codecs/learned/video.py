"""Wraps a model that has the interface of CompressAI's `ssf2020` as a VideoCodec."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compressai_runner.codecs.codec import UndecodableError
from compressai_runner.codecs.learned import container
from compressai_runner.codecs.learned.image import MAX_SYMBOLS_PER_PIXEL, LearnedCodec
from compressai_runner.codecs.learned.rans import SymbolChecker
from compressai_runner.codecs.video import Decoder, Encoder, Packet, VideoCodec
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.medium import CLIPS, ClipMedium
from compressai_runner.media.clips.reading import Planes
from compressai_runner.media.padding import Padding
from compressai_runner.models.architectures import is_video_model
from compressai_runner.models.complexity import Cost
from compressai_runner.models.faults import calling
from compressai_runner.support.errors import InputError

# An inter frame's strings are the latent's and the hyper-latent's of each.
_PARTS = ("motion", "residual")
_INTRA_STRINGS = 2


class LearnedVideoCodec(VideoCodec, LearnedCodec):
    """Codes clips with a learned video model.

    Each packet has the layout of a coded image. Reference frames are clamped, as in CompressAI.
    """

    codes_in_one_call = False

    def __init__(
        self, model: Any, padding: Padding | None = None, medium: ClipMedium = CLIPS
    ) -> None:
        if not is_video_model(model):
            raise InputError(f"{type(model).__name__} is no video model. Use ssf2020.", "model")
        super().__init__(model, padding, medium)
        self.writes_bytes = True

    def encoder(self, form: ClipFormat) -> Encoder:
        colour, numbers = self.medium.settings.colour(form), itertools.count()
        reference = None

        def encode(planes: Planes) -> Packet:
            nonlocal reference
            x = self.padding.pad(colour.to_rgb(planes)[None].to(self.device))
            number, period = next(numbers), self.medium.settings.intra_period
            intra = number % period == 0 if period else number == 0
            method = "encode_keyframe" if intra else "encode_inter"
            with self._coding(*x.shape[-2:]) as symbols, calling(self.model, method):
                if intra:
                    x_hat, output = self.model.encode_keyframe(x)
                    strings, shape = output["strings"], output["shape"]
                else:
                    x_hat, output = self.model.encode_inter(x, reference)
                    strings = [string for part in _PARTS for string in output["strings"][part]]
                    shape = output["shape"][_PARTS[0]]
            reference = x_hat.clamp(0, 1)
            # Or the end of the encoder's work on a GPU would count as the decoder's time.
            torch.get_device_module(self.device).synchronize(self.device)
            size = form.width, form.height
            check = self._check(symbols.encoded_sum(container.strings_in(strings)), *size)
            stream = container.CodedImage(*size, strings, tuple(shape), {}, self._model_id, check)
            return Packet(container.pack(stream), container.payload_bytes(strings), intra)

        return encode

    def decoder(self, form: ClipFormat) -> Decoder:
        reference = None

        def decode(data: bytes) -> Tensor:
            nonlocal reference
            stream = container.unpack(data)
            strings, shape = stream.strings, stream.shape
            with self._coding(*self.padding.size(form.height, form.width)) as symbols:
                if len(strings) == _INTRA_STRINGS:
                    x_hat = self.model.decode_keyframe(strings, shape)
                else:
                    parts = dict(zip(_PARTS, (strings[:2], strings[2:]), strict=True))
                    x_hat = self.model.decode_inter(reference, parts, dict.fromkeys(_PARTS, shape))
            if stream.symbol_check != self._check(symbols.decoded_sum(), form.width, form.height):
                raise UndecodableError("the decoded symbols are not the encoder's.")
            reference = x_hat.clamp(0, 1)
            return self.padding.crop(reference[0], form.height, form.width).cpu()

        return decode

    def forward(self, x: Tensor) -> dict[str, Any]:
        """Run the model on two copies of a frame, for the trials of size and memory."""
        output = self.model([x, x])
        return {**output, "x_hat": output["x_hat"][-1]}

    def _costs(self, item: Any) -> dict[str, Cost]:
        """Count the clip's second frame, which is an inter frame unless all are intra."""
        self.prepare()
        encode, decode, costs = self.encoder(item.form), self.decoder(item.form), {}
        for planes in item.frames(stop=2):
            with Cost() as costs["encoder"]:
                data = encode(planes).data
            with Cost() as costs["decoder"]:
                decode(data)
        return costs

    def prepare(self) -> None:
        _ = self._digest

    @contextlib.contextmanager
    def _coding(self, height: int, width: int) -> Iterator[SymbolChecker]:
        """Set up coding on all threads, since the process that makes a packet also decodes it."""
        symbols = SymbolChecker(MAX_SYMBOLS_PER_PIXEL * height * width)
        with self.exact(), symbols.installed():
            yield symbols
