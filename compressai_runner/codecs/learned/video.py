"""Wraps a video model, which passes a state from frame to frame, as a VideoCodec."""

import copy
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from compressai_runner.codecs.codec import Encoded, Estimate, UndecodableError
from compressai_runner.codecs.learned.coding.coders import CodingPath, Outcome, find_path
from compressai_runner.codecs.learned.coding.transforms import ssf_transforms
from compressai_runner.codecs.learned.formats import clip_file, container
from compressai_runner.codecs.learned.formats.container import CodedImage, Scheme
from compressai_runner.codecs.learned.image import LearnedCodec, decoding
from compressai_runner.codecs.learned.intra import KEY, Intra
from compressai_runner.codecs.learned.model_codec import MAX_SYMBOLS_PER_PIXEL
from compressai_runner.codecs.learned.options import CodingOptions
from compressai_runner.codecs.learned.rate_control import checked_levels, has_levels, rate_control
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.codecs.video import Decoder, Encoder, FileWriter, Packet, VideoCodec
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.medium import CLIPS
from compressai_runner.media.clips.reading import Planes
from compressai_runner.media.clips.schedule import Group, Schedule
from compressai_runner.models.complexity import Cost
from compressai_runner.models.faults import calling
from compressai_runner.models.video import interface
from compressai_runner.support.errors import InputError, blaming

#: A frame's height and width.
Size = tuple[int, int]
_SCORED_LEVELS = 4


class LearnedVideoCodec(VideoCodec, LearnedCodec):
    """Codes clips with a learned video model. Each packet has the layout of a coded image.

    The codec holds no state: `encode_group` and `decode_group` take one, and return the next.
    """

    task_type = "video"
    codes_in_one_call = False
    #: What codes the intra frames, if the model does not.
    intra: Intra | None = None

    def __init__(self, model: Any, options: CodingOptions | None = None, **levels: Any) -> None:
        interface.require_methods(model, "forward")
        super().__init__(model, options or CodingOptions.from_keys(model, {}, CLIPS), **levels)
        self.frames_per_call = interface.frames_per_call(model)

    @classmethod
    def from_task(
        cls, model: Any, keys: Mapping[str, Any], *, trained_so: bool = True
    ) -> "LearnedVideoCodec":
        """Make the codec that a task's keys describe. Their `intra` must have been opened."""
        options = CodingOptions.from_keys(model, keys, CLIPS)
        if has_levels(keys):
            control = rate_control(model, keys, trained_so)
            codec: LearnedVideoCodec = VariableRateVideoCodec(
                model, options, levels=keys.get("levels"), control=control
            ).scored_at(keys.get("scored_levels"))
        else:
            codec = LearnedVideoCodec(model, options)
        codec.intra = keys.get("intra")
        return codec

    # A clip.

    def encoder(self, form: ClipFormat) -> Encoder:
        self._require_coder()
        self.prepare()
        size, state = (form.height, form.width), None

        def encode(frames: Iterable[Planes], group: Group) -> Packet:
            nonlocal state
            encoded, state = self.encode_group(self._padded(frames, form), size, group, state)
            # Or the end of the encoder's work on a GPU would count as the decoder's time.
            torch.get_device_module(self.device).synchronize(self.device)
            return Packet(encoded.data, encoded.payload_bytes, group.is_intra)

        return encode

    def decoder(self, form: ClipFormat) -> Decoder:
        size, state = (form.height, form.width), None

        def decode(data: bytes, group: Group) -> Tensor:
            nonlocal state
            pictures, state = self.decode_group(data, size, group, state)
            return self.padding.crop(pictures, *size).float().cpu()

        return decode

    def estimator(self, form: ClipFormat) -> Callable[[Iterable[Planes], Group], Estimate]:
        """Return a function like an encoder, for a model that has only `forward_frame`."""
        state = None

        def estimate(frames: Iterable[Planes], group: Group) -> Estimate:
            nonlocal state
            bits, pictures, state = self.estimate_group(self._padded(frames, form), group, state)
            return Estimate(bits, self.padding.crop(pictures, form.height, form.width).cpu())

        return estimate

    def _padded(self, frames: Iterable[Planes], form: ClipFormat) -> Tensor:
        colour = self.medium.settings.colour(form)
        return self.padding.pad(torch.stack([*map(colour.to_rgb, frames)]).to(self.device))

    def check_form(self, form: ClipFormat) -> None:
        self.check_settings(codes=True)
        super().check_form(form)
        if self.intra:
            height, width = self.padding.size(form.height, form.width)
            self._intra_codec().check_size(width, height)

    def check_settings(self, codes: bool) -> None:
        """Raise InputError if the model lacks a method that the settings, or coding, need."""
        if codes and any(interface.method_of(self.model, m) for m in ("compress", "decompress")):
            self._require_coder()
            if self.intra and not self.intra.codec.writes_bytes:
                raise InputError("its model has no compress(), so it cannot code a frame.", KEY)
        if self.medium.settings.reset_period and not self._can_reset:
            raise InputError(
                f"{type(self.model).__name__} has no state_from(x_hat), which makes a new state of "
                "a decoded picture. Add it, or set reset_period to 0.",
                "model",
            )

    def file_writer(self, file: IO[bytes], form: ClipFormat, length: int) -> FileWriter:
        return clip_file.writing(file, self.header(form, length))

    def header(self, form: ClipFormat, length: int) -> clip_file.Header:
        """Return what the decoder of a clip needs beside its packets."""
        matrix, used = self.medium.settings.matrix_of(form), self.medium.settings.range_of(form)
        padding = container.padding_note(self.padding, form.height, form.width)
        return clip_file.Header(form, matrix, used, padding, self.schedule(length))

    # A group of frames.

    def encode_group(self, x: Tensor, size: Size, group: Group, state: Any) -> tuple[Encoded, Any]:
        """Code padded RGB frames, and return their packet and the next state."""
        if group.is_intra and self.intra:
            encoded, after = self._intra_codec().encode_floats(x), None
        else:
            frames = self.arguments.pixel_range.to_model(x)[None]
            given, arguments = None if group.is_intra else state, self.arguments_of("compress")

            def compress() -> Any:
                with calling(self.model, "compress"):
                    return interface.compress_frames(self.model, frames, given, arguments)

            encoded, output = self._encoded(compress, size, is_packet=True)
            after = output["state"]
        if self._restarts_after(group):  # from the decoder's very picture
            _, after = self.decode_group(encoded.data, size, group, state)
        return encoded, after

    def decode_group(self, data: bytes, size: Size, group: Group, state: Any) -> tuple[Tensor, Any]:
        """Decode a packet, and return its padded RGB frames and the next state."""
        padded, pixel_range = self.padding.size(*size), self.arguments.pixel_range
        if group.is_intra and self.intra:
            stream = (intra := self._intra_codec()).unpacked(data)
            self._require_fit(stream, padded, group)
            pictures = intra.arguments.pixel_range.picture(intra.reconstruct(stream))
        else:
            stream = self.unpacked(data)
            self._require_fit(stream, size, group)
            output = self.at_level_of(stream).decompressed(stream, group, state)
            pictures, state = pixel_range.picture(output["x_hat"][0]), output["state"]
        if self._restarts_after(group):
            scheme, last = Scheme(stream.scheme.float64), pixel_range.to_model(pictures[-1:])
            with self._coding(padded, scheme), calling(self.model, "state_from"):
                state = interface.state_from(self.model, last.float())  # float64 overrules that
        return pictures, state

    def estimate_group(self, x: Tensor, group: Group, state: Any) -> tuple[float, Tensor, Any]:
        """Return the bits that padded RGB frames would take, their pictures and the next state."""
        codec = self._intra_codec() if group.is_intra and self.intra else self
        given = codec.input_of_floats(x)
        with codec.exact(), calling(codec.model, "forward"):
            if codec is self:
                output = self.forward_group(given[None], None if group.is_intra else state)
            else:
                output = codec.forward(given)
        bits, state = codec.predicted_bits(output, given), output.get("state")
        x_hat = codec.padding.crop(output["x_hat"].reshape(given.shape), *x.shape[2:])
        pictures = codec.arguments.pixel_range.picture(x_hat)
        if self._restarts_after(group):
            last = self.arguments.pixel_range.to_model(pictures[-1:])
            with self.exact(), calling(self.model, "state_from"):
                state = interface.state_from(self.model, last)
        return bits, pictures, state

    def decompressed(self, stream: CodedImage, group: Group, state: Any) -> dict[str, Any]:
        """Return what `decompress_frame` makes of a packet of this codec's level."""
        padded = self.padding.size(stream.height, stream.width)
        coded, size = (stream.strings, stream.shape), (1, group.length, 3, *padded)
        given = None if group.is_intra else state
        with self._coding(padded, stream.scheme) as symbols, decoding():
            arguments = stream.extras | self.arguments_of("decompress")
            output = interface.decompress_frames(self.model, coded, size, given, arguments)
        self._require_same_symbols(stream, symbols)
        return output

    def _require_fit(self, stream: CodedImage, size: Size, group: Group) -> None:
        """Refuse a packet that would take more memory than a group of this clip."""
        most = MAX_SYMBOLS_PER_PIXEL * self.frames_per_call * math.prod(self.padding.size(*size))
        is_size = (stream.height, stream.width) == size and group.length <= self.frames_per_call
        if not is_size or _elements(stream.shape) > most:
            raise UndecodableError("the size of a frame or its latents does not fit the clip's.")

    def _restarts_after(self, group: Group) -> bool:
        return group.resets or (group.is_intra and self.intra is not None)

    @property
    def _can_reset(self) -> bool:
        return bool(self.intra or interface.method_of(self.model, "state_from"))

    @property
    def level_count(self) -> int:
        return 1

    def _intra_codec(self) -> LearnedCodec:
        """Return the intra codec, at this level and in this arithmetic."""
        assert self.intra
        codec = copy.copy(self.intra.at(self.level, self.level_count))
        fell_back = self.coder == "portable" and not self.scheme.float64
        codec.coder = "fast" if fell_back else self.coder
        codec.decisions, codec.checks = self.decisions, self.checks
        return codec

    def _require_coder(self) -> None:
        interface.require_methods(self.model, "compress", "decompress")

    def decode(self, data: bytes) -> Tensor:
        raise InputError("a video codec decodes clips. Use `compressai-runner decode`.")

    # What results and bundles record.

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        if self.intra:
            own = self._intra_codec().describe()
            described["intra"] = {key: own.get(key) for key in ("codec", "model_digest", "level")}
        return described

    def identity(self) -> str:
        return super().identity() + (f" {self.intra.codec.identity()}" if self.intra else "")

    def task(self) -> dict[str, Any]:
        settings = self.medium.settings.recorded()
        return super().task() | {key: value for key, value in settings.items() if key != "frames"}

    @functools.cached_property
    def digest(self) -> bytes:
        own = super().digest
        return hashlib.sha256(own + self.intra.codec.digest).digest() if self.intra else own

    def costs(self, item: Any, reader: Any) -> dict[str, Cost]:
        """Count the clip's second packet, which has inter frames unless all are intra."""
        run: Any = (self.encoder if self.writes_bytes else self.estimator)(item.form)
        decode = reader.decoder(item.form)
        frames, costs = self.medium.planes(item), {}
        for group in itertools.islice(self.schedule(item.length), 2):
            planes = list(itertools.islice(frames, group.length))
            with Cost() as costs["encoder" if self.writes_bytes else "forward"]:
                coded = run(planes, group)
            if self.writes_bytes:
                with Cost() as costs["decoder"]:
                    decode(coded.data, group)
        for cost in costs.values():
            cost.macs //= 1 if group.is_intra else self.frames_per_call
        return costs

    # Trials.

    def prepare(self) -> None:
        self.prepare_coding()

    def prepare_coding(self) -> None:
        if self.writes_bytes:
            _ = self.digest, self._path, self.scheme
        if self.intra:
            self.intra.codec.prepare_coding()

    def forward(self, x: Tensor) -> dict[str, Any]:
        """Run the model on a still clip of these pictures, and return its last frame's output."""
        state = self.first_state(x)
        for _ in range(2):
            output = self.forward_group(x[:, None], state)
            state = output.pop("state")
        return output | ({"x_hat": output["x_hat"][:, 0]} if "x_hat" in output else {})

    def first_state(self, x: Tensor) -> Any:
        """Return the state after an intra frame. For a trial, another codec's is taken as exact."""
        if self.intra:
            return interface.state_from(self.model, x.detach())
        return self.forward_group(x[:, None], None)["state"]

    def forward_group(self, x: Tensor, state: Any) -> dict[str, Any]:
        """Run the model on frames of (N, frames, 3, height, width), which are in its range."""
        return interface.forward_frames(self.model, x, state, self.arguments_of("forward", len(x)))

    def trial_clip(self, pixels: Tensor) -> Iterator[tuple[Tensor, Group]]:
        """Yield the padded frames of each group of a clip in which the picture moves right."""
        x = self.medium.samples.to_float(self.padding.pad(pixels).to(self.device))
        for group in self._trial_schedule:
            numbers = range(group.start, group.start + group.length)
            yield torch.stack([x.roll(2 * number, 2) for number in numbers]), group

    @property
    def _trial_schedule(self) -> Schedule:
        """An intra frame, two groups, a reset if the model has one, and one more frame."""
        size = self.frames_per_call
        return Schedule(2 + 2 * size, size, reset_period=2 * size if self._can_reset else 0)

    def trial_packets(self, pixels: Tensor) -> Iterator[bytes]:
        state = None
        for x, group in self.trial_clip(pixels):
            encoded, state = self.encode_group(x, (x.shape[2], x.shape[3]), group, state)
            yield encoded.data

    def encode_trial(self, pixels: Tensor) -> list[bytes]:
        return list(self.trial_packets(pixels))

    def decode_trial(self, files: Iterable[bytes]) -> Tensor:
        state, frames = None, []
        for data, group in zip(files, self._trial_schedule, strict=True):
            stream = container.unpack(data)
            pictures, state = self.decode_group(data, (stream.height, stream.width), group, state)
            frames.append(pictures[-1])
        return self.medium.samples.quantize(torch.cat(frames, dim=1)).cpu()

    @functools.cached_property
    def _path(self) -> CodingPath:
        """Only what the encoder alone runs is a transform: a decoder's state sets probabilities."""
        if interface.is_adapted(self.model):  # whose hyperpriors depend on no earlier frame
            return CodingPath(self.model, self._first_state, ssf_transforms(self.model))
        size = self.padding.length(64), self.padding.length(64) + self.padding.multiple
        x, model = self.trial_input(*size), self.model

        def round_trip(encoding: Any, decoding: Any) -> Outcome:
            states, packets = list[Any](), list[Any]()
            with self._checking(size):
                first = interface.state_from(model, x) if self.intra else None
                with encoding:
                    for _ in range(3):
                        states.append(packets[-1]["state"] if packets else first)
                        given = states[-1], self.arguments_of("compress")
                        packets.append(interface.compress_frames(model, x[:, None], *given))
                with decoding:
                    for packet, state in zip(packets, states, strict=True):
                        coded, shape = (packet["strings"], packet["shape"]), x[:, None].shape
                        given = state, self._extras(packet) | self.arguments_of("decompress")
                        x_hat = interface.decompress_frames(model, coded, shape, *given)["x_hat"]
                    interface.state_from(model, x)
            payload = container.payload_bytes([packet["strings"] for packet in packets])
            return payload, self.medium.samples.in_8_bit_levels(self._rounded(x_hat[0, 0]))

        return find_path(model, self._first_state, size, round_trip).with_exact_pictures()


class VariableRateVideoCodec(LearnedVideoCodec, VariableRateCodec):  # type: ignore[misc]
    """Codes clips at any level of a video model, and is scored at a few of them."""

    task_type = "video"
    scored: Sequence[int]

    def scored_at(self, levels: Sequence[float] | None) -> "VariableRateVideoCodec":
        """Return a codec whose points are these levels. By default, four are spread over all."""
        if levels is None:
            places = np.linspace(0, len(self.levels) - 1, _SCORED_LEVELS).round()
            levels = [self.levels[int(place)] for place in places]
        codec = copy.copy(self)
        with blaming(key="task.scored_levels"):
            codec.scored = checked_levels(self.control.count, levels)
            for level in codec.scored:
                self.require_level(level)
        return codec

    def points(self) -> Sequence[VariableRateCodec]:
        return [self] if self.is_point else [self.at(level) for level in self.scored]

    @property
    def level_count(self) -> int:
        return self.control.count

    def task(self) -> dict[str, Any]:
        return super().task() | {"scored_levels": list(self.scored)}


def _elements(shape: Any) -> int:
    """Return the most elements that a tensor can have whose sides are somewhere in `shape`."""
    parts = shape.values() if isinstance(shape, dict) else shape
    if not isinstance(shape, dict | tuple):
        return 0
    sides = [part for part in parts if type(part) is int]
    return max([math.prod(sides), *map(_elements, parts)])
