"""Wraps a model that has the interface of CompressAI's `ssf2020` as a VideoCodec."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import IO, Any

import torch
from torch import Tensor

from compressai_runner.codecs.codec import UndecodableError
from compressai_runner.codecs.learned.coding.coders import CodingPath
from compressai_runner.codecs.learned.coding.transforms import video_transforms
from compressai_runner.codecs.learned.formats import clip_file, container
from compressai_runner.codecs.learned.image import LearnedCodec, decoding
from compressai_runner.codecs.learned.options import CodingOptions
from compressai_runner.codecs.twin import twin
from compressai_runner.codecs.video import Encoder, FileWriter, Packet, VideoCodec
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.medium import CLIPS
from compressai_runner.media.clips.reading import Planes
from compressai_runner.models.attributes import ABSENT, assign, attributes, watching
from compressai_runner.models.complexity import Cost
from compressai_runner.models.faults import calling
from compressai_runner.models.weights.architectures import is_stock, is_video_model
from compressai_runner.support.errors import InputError

# An inter frame's strings are the latent's and the hyper-latent's of each.
_PARTS = ("motion", "residual")
_INTRA_STRINGS = 2


class LearnedVideoCodec(VideoCodec, LearnedCodec):
    """Codes clips with a learned video model.

    Each packet has the layout of a coded image. Reference frames are clamped, as in CompressAI.
    Each clip's encoder and decoder have a twin of the model each, so it may keep state on `self`.
    """

    task_type = "video"
    codes_in_one_call = False

    def __init__(self, model: Any, options: CodingOptions | None = None) -> None:
        if not is_video_model(model):
            raise InputError(f"{type(model).__name__} is no video model. Use ssf2020.", "model")
        super().__init__(model, options or CodingOptions.from_keys(model, {}, CLIPS))
        self.writes_bytes = True

    @classmethod
    def from_task(
        cls, model: Any, keys: Mapping[str, Any], *, trained_so: bool = True
    ) -> "LearnedVideoCodec":
        options = CodingOptions.from_keys(model, keys, CLIPS)
        # As they were before training, and are in a model that was just loaded.
        if leftovers := keys.get("leftovers"):
            assign(model := twin(model), leftovers)
        return cls(model, options)

    def unused(self) -> "LearnedVideoCodec":
        """Return a twin, to run in place of this codec, whose model so never holds a frame."""
        _ = self._digest, self._path
        codec = twin(self)
        codec.decisions = self.decisions
        return codec

    def leftovers(self) -> dict[str, Any]:
        """Return the present values of the attributes that each call of `forward` sets anew."""
        if is_stock(self.model):
            return {}
        model, x = twin(self.model).eval(), self.trial_input(*self.padding.size(1, 1))
        try:
            with self.exact():
                model([x, x])  # which may fill a cache, once
                changed = watching(model)
                model([x, x])
        except Exception:  # the model takes no small frame, or its loss will show the same fault
            return {}
        present, saved = attributes(twin(self.model)), model.state_dict()
        return {name: present.get(name, ABSENT) for name in changed() if name not in saved}

    def encoder(self, form: ClipFormat) -> Encoder:
        self.prepare()  # once, for all the twins
        return self.unused().own_encoder(form)

    def decoder(self, form: ClipFormat) -> Callable[[bytes], Tensor]:
        return self.unused().own_decoder(form)

    def own_encoder(self, form: ClipFormat) -> Encoder:
        """Return an encoder that runs this very model, and may leave its state there."""
        colour, numbers = self.medium.settings.colour(form), itertools.count()
        scheme, reference = self.scheme, None

        def encode(planes: Planes) -> Packet:
            nonlocal reference
            x = self.padding.pad(colour.to_rgb(planes)[None].to(self.device))
            number, period = next(numbers), self.medium.settings.intra_period
            intra = number % period == 0 if period else number == 0
            compress = functools.partial(self._compress, x, None if intra else reference)
            size = self.padding.size(form.height, form.width)
            (x_hat, strings, shape), symbols, used = self._with_margin(compress, size, scheme)
            reference = x_hat.float().clamp(0, 1)
            # Or the end of the encoder's work on a GPU would count as the decoder's time.
            torch.get_device_module(self.device).synchronize(self.device)
            stream = container.CodedImage(form.width, form.height, strings, (*shape,), scheme=used)
            return Packet(self._packed(stream, symbols), container.payload_bytes(strings), intra)

        return encode

    def _compress(self, x: Tensor, reference: Tensor | None) -> tuple[Tensor, Any, Any]:
        """Code a padded frame, and return its reconstruction, its strings and their shape."""
        if reference is None:
            with calling(self.model, "encode_keyframe"):
                x_hat, output = self.model.encode_keyframe(x)
                return x_hat, output["strings"], output["shape"]
        with calling(self.model, "encode_inter"):
            x_hat, output = self.model.encode_inter(x, reference)
            strings = [string for part in _PARTS for string in output["strings"][part]]
            return x_hat, strings, output["shape"][_PARTS[0]]

    def own_decoder(self, form: ClipFormat) -> Callable[[bytes], Tensor]:
        """Return a decoder that runs this very model, and may leave its state there."""
        size, reference = self.padding.size(form.height, form.width), None

        def decode(data: bytes) -> Tensor:
            nonlocal reference
            stream = self._unpacked(data)
            strings, shape = stream.strings, stream.shape
            if (stream.width, stream.height) != (form.width, form.height) or not _fits(shape, size):
                raise UndecodableError(
                    "the size of a frame or its latents does not fit the clip's."
                )
            with self._coding(size, stream.scheme) as symbols, decoding():
                if len(strings) == _INTRA_STRINGS:
                    x_hat = self.model.decode_keyframe(strings, shape)
                elif reference is None:
                    raise UndecodableError("it does not begin with an intra frame.")
                else:
                    parts = dict(zip(_PARTS, (strings[:2], strings[2:]), strict=True))
                    x_hat = self.model.decode_inter(reference, parts, dict.fromkeys(_PARTS, shape))
            self._require_same_symbols(stream, symbols)
            reference = x_hat.float().clamp(0, 1)
            return self.padding.crop(reference[0], form.height, form.width).cpu()

        return decode

    def decode(self, data: bytes) -> Tensor:
        raise InputError("a video codec decodes clips. Use `compressai-runner decode`.")

    def trial_clip(self, pixels: Tensor) -> tuple[ClipFormat, list[Planes]]:
        """Return the format and the planes of three frames, in which the picture moves right."""
        form = ClipFormat(pixels.shape[2], pixels.shape[1], "444", 8)
        frames = (self.medium.samples.to_float(pixels.roll(2 * n, 2)) for n in range(3))
        return form, [*map(self.medium.settings.colour(form).to_planes, frames)]

    def encode_trial(self, pixels: Tensor) -> list[bytes]:
        form, frames = self.trial_clip(pixels)
        return [packet.data for packet in map(self.encoder(form), frames)]

    def decode_trial(self, files: list[bytes]) -> Tensor:
        first = container.unpack(files[0])
        *_, last = map(self.decoder(ClipFormat(first.width, first.height, "444", 8)), files)
        return self.medium.samples.quantize(last)

    def task(self) -> dict[str, Any]:
        return super().task() | self.medium.settings.model_dump(exclude={"frames"})

    def file_writer(self, file: IO[bytes], form: ClipFormat) -> FileWriter:
        return clip_file.writing(file, self.header(form))

    def header(self, form: ClipFormat) -> clip_file.Header:
        """Return what the decoder of a clip of this format needs beside its packets."""
        settings, note = self.medium.settings, container.padding_note
        padding = note(self.padding, form.height, form.width)
        return clip_file.Header(form, settings.matrix, settings.range_of(form), padding)

    def forward(self, x: Tensor) -> dict[str, Any]:
        """Run the model on two copies of a frame, for the trials of size and memory."""
        output = twin(self.model)([x, x])
        return {**output, "x_hat": output["x_hat"][-1]}

    def costs(self, item: Any, reader: Any) -> dict[str, Cost]:
        """Count the clip's second frame, which is an inter frame unless all are intra."""
        encode, decode, costs = self.encoder(item.form), reader.decoder(item.form), {}
        for planes in self.medium.planes(item, stop=2):
            with Cost() as costs["encoder"]:
                data = encode(planes).data
            with Cost() as costs["decoder"]:
                decode(data)
        return costs

    def prepare(self) -> None:
        self.prepare_coding()

    def prepare_coding(self) -> None:
        _ = self._digest, self.scheme

    @functools.cached_property
    def _path(self) -> CodingPath:
        return CodingPath(self.model, self._first_state, video_transforms(self.model))


def _fits(shape: Any, size: tuple[int, int]) -> bool:
    """Return whether a file's `shape` is two sides, which latents of such a frame can have."""
    is_pair = isinstance(shape, tuple) and len(shape) == 2 and all(type(n) is int for n in shape)
    return is_pair and all(0 < n <= side // 8 for n, side in zip(shape, size, strict=True))
