"""Wraps a model that has CompressAI's interface as a Codec."""

import contextlib
import copy
import functools
import hashlib
import io
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from compressai_runner.codecs.codec import (
    Encoded,
    OtherSymbolsError,
    UndecodableError,
    WrongOutputError,
)
from compressai_runner.codecs.learned.coding import tiles
from compressai_runner.codecs.learned.coding.coders import CodingPath, Outcome, trial_fault
from compressai_runner.codecs.learned.coding.rans import SymbolChecker
from compressai_runner.codecs.learned.coding.transforms import wrapped
from compressai_runner.codecs.learned.formats import container, shapes
from compressai_runner.codecs.learned.formats.container import Scheme
from compressai_runner.codecs.learned.formats.findings import Findings, is_plain, releases
from compressai_runner.codecs.learned.model_codec import ModelCodec
from compressai_runner.codecs.learned.options import CodingOptions
from compressai_runner.codecs.learned.search.encoder import Search
from compressai_runner.codecs.learned.wrapper import compressed
from compressai_runner.media.images.originals import read_original
from compressai_runner.media.images.refusals import OtherSamples
from compressai_runner.media.images.writing import check_image_name, endings_for, save_image
from compressai_runner.media.item import Picture
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.models.complexity import Cost
from compressai_runner.models.faults import calling
from compressai_runner.models.outputs import as_decoded
from compressai_runner.models.statistics import count_parameters
from compressai_runner.models.weights.architectures import code_digest
from compressai_runner.models.weights.state_dicts import weights_digest
from compressai_runner.support.console import warn
from compressai_runner.support.devices import device_name
from compressai_runner.support.errors import InputError, blaming, describe, is_out_of_memory

# The task's keys that change what a model's strings mean.
_KEYS_IN_DIGEST = (
    *("compress", "decompress", "rate_argument", "rate_values"),
    *("channels", "peak", "pixel_range", "colour"),
)
# Bytes beyond these are payload too: a model may send a picture's worth of numbers as its `shape`.
_MAX_HEADER = 128
_OF_THE_ENCODER = "kmacs_encoder", "peak_memory_bytes"


class LearnedCodec(ModelCodec):
    """Codes images to files, with a model's `compress` and `decompress` and a short header."""

    #: What a bundle calls this class. A subclass that sets none cannot be exported.
    task_type = "image"
    #: The level at which a variable-rate codec encodes. It is None for other codecs.
    level: float | None = None
    #: Whether to warn, once, if symbols cannot be checked. A bundle's files may change machines.
    warns_if_unchecked = False
    #: The class or function that built the model, if the codec was opened from a file.
    factory: Any = None

    @classmethod
    def from_task(
        cls, model: Any, keys: Mapping[str, Any], *, trained_so: bool = True
    ) -> "LearnedCodec":
        """Make the codec that a task's keys describe. See `Task.codec_for`."""
        return cls(model, CodingOptions.from_keys(model, keys))

    @property
    def scheme(self) -> Scheme:
        """The scheme in which this codec writes, before any shift."""
        if self.coder == "own" or not self.writes_bytes:
            return Scheme()
        fronts = bool(self._path.loops)
        return Scheme(self.coder == "portable" and self.runs_in_float64, fronts=fronts)

    def encode(self, pixels: Tensor) -> Encoded:
        channels = self.medium.samples.channels
        if len(found := tuple(pixels.shape)) != 3 or found[0] != channels:
            cure = " For an image with alpha, use encode_file." if found[:1] == (4,) else ""
            raise InputError(f"pixels must be ({channels}, height, width), not {found}.{cure}")
        if (samples := self.medium.samples) != RGB8 and not samples.holds(pixels):
            wanted = f"{samples.dtype} from 0 to {samples.peak}"
            raise InputError(f"pixels must be {wanted}, which stand for {samples}.")
        return Search(self).encode(pixels) if self.search else self.encode_plainly(pixels)

    def encode_plainly(self, pixels: Tensor, wrapper: Any = None) -> Encoded:
        """Encode without a search. A `wrapper`, as for `wrapped`, may supply the latents."""
        return self._encode_input(self.model_input(pixels), pixels.shape[1:], wrapper)

    def encode_floats(self, x: Tensor) -> Encoded:
        """Encode a batch of one picture from 0 to 1, which is not rounded to pixels."""
        return self._encode_input(self.input_of_floats(x), x.shape[2:], None)

    def _encode_input(self, x: Tensor, size: Sequence[int], wrapper: Any) -> Encoded:
        self._require_coder()
        transforms = self.transforms if wrapper else ()

        def compress() -> Any:
            with calling(self.model, "compress"), wrapped(transforms, wrapper):
                return compressed(self.model, x, self.arguments_of)

        return self._encoded(compress, size, is_packet=False)[0]

    def _encoded(
        self, compress: Callable[[], Any], size: Sequence[int], is_packet: bool
    ) -> tuple[Encoded, Any]:
        """Call the model for a picture of this size, and return its file and the model's output.

        A clip's packet always has its `shape`, and leaves the padding to the clip's header.
        """
        height, width = size
        padded = self.padding.size(height, width)
        output, symbols, scheme = self._with_margin(compress, padded, self.scheme)
        strings, shape = output["strings"], shapes.as_stored(output["shape"])
        if not is_packet and self._shape_rule and shape == self._shape_rule.predict(*padded):
            shape = None
        note = None if is_packet else container.padding_note(self.padding, height, width)
        stream = container.CodedImage(width, height, strings, shape, self._extras(output))
        data = self._packed(replace(stream, level=self.level, padding=note, scheme=scheme), symbols)
        return Encoded(data, max(container.payload_bytes(strings), len(data) - _MAX_HEADER)), output

    def encode_file(self, path: str | Path, max_bytes: int | None = None) -> Encoded:
        """Compress an image's file as the command `encode` does, with its alpha and profile.

        Args:
            path: The image file.
            max_bytes: The size into which the file must fit, with a variable rate or a search.

        Returns:
            The coded file.

        Raises:
            InputError: If the file cannot be read, or has what a coded file cannot keep.
        """
        try:
            picture, sidecar = read_original(Path(path), self.medium.samples)
        except OtherSamples as error:
            cure = f"This bundle codes {self.medium.samples}; train another with those keys."
            raise InputError(f"{error}. {cure}") from None
        for change in picture.conversions:
            warn(f"{path}: {change}")
        with blaming(path):
            self.check_size(picture.width, picture.height)
            packed = sidecar.pack()
            if max_bytes is None:
                coded = self.encode(picture.pixels)
            else:
                beside = len(container.with_sidecar(b"", packed))
                coded = self.encode_within(picture.pixels, max_bytes, beside)
        return Encoded(container.with_sidecar(coded.data, packed), coded.payload_bytes)

    def encode_within(self, pixels: Tensor, max_bytes: int, beside: int = 0) -> Encoded:
        """Encode into `max_bytes`, of which `beside` are taken already, by a search."""
        if not self.search:
            cure = "For max_bytes, add a search, or train the task variable_rate."
            raise InputError(f"this codec has one rate. {cure}")
        coded = Search(self).encode(pixels, max_bytes - beside, fill=self.level is not None)
        if (least := len(coded.data) + beside) > max_bytes:
            raise InputError(
                f"the search found no file of {max_bytes:,} bytes. Its smallest has {least:,}. "
                "Give it more steps, or use a model for a lower rate."
            )
        return coded

    def check_size(self, width: int, height: int) -> None:
        super().check_size(width, height)
        if self.search:
            Search(self).check_size(width, height)

    def _packed(self, stream: container.CodedImage, symbols: SymbolChecker) -> bytes:
        """Return the file of a stream, with the model's id and the symbols' checksum."""
        check = self._check(symbols.encoded_sum(container.strings_in(stream.strings)), stream)
        return container.pack(replace(stream, model_id=self._model_id, symbol_check=check))

    def decode(self, data: bytes) -> Tensor:
        stream = self.unpacked(data)
        alpha, pixels = container.sidecar_of(stream).alpha, self.decode_pixels(stream)
        return pixels if alpha is None else torch.cat([pixels, torch.from_numpy(alpha)[None]])

    def decode_file(self, data: bytes, ending: str | None = None) -> bytes:
        """Restore an image's file as the command `decode` does, with its alpha and profile.

        Args:
            data: The coded file.
            ending: That of the format to give. The default is what `decode` writes to a folder.

        Returns:
            The bytes of the image's file.

        Raises:
            InputError: If the data cannot be decoded, or the format cannot hold all of the image.
        """
        samples, sidecar = self.medium.samples, container.sidecar_of(container.unpack(data))
        name, file = Path(f"image{ending or endings_for(samples, sidecar)[0]}"), io.BytesIO()
        check_image_name(name, samples, sidecar)
        save_image(file, name.suffix.lower(), self.decode(data), samples, sidecar)
        return file.getvalue()

    def unpacked(self, data: bytes) -> container.CodedImage:
        """Parse a file, and raise UndecodableError unless this model wrote it."""
        self._require_coder()
        stream = container.unpack(data)
        if stream.model_id not in (self._model_id, b""):
            raise UndecodableError(
                f"it was made by another model ({stream.model_id.hex()}, and this is "
                f"{self._model_id.hex()}). Use the bundle that encoded it."
            )
        return stream

    def decode_pixels(self, stream: container.CodedImage) -> Tensor:
        """Decode the image of a parsed file, without its alpha."""
        return self._rounded(self.reconstruct(stream)[0])

    def at_level_of(self, stream: container.CodedImage) -> Self:
        """Return the codec for the level that a file states."""
        return self

    def reconstruct(self, stream: container.CodedImage) -> Tensor:
        """Return the model's `x_hat` for a parsed file, without the padding."""
        if (codec := self.at_level_of(stream)).level != self.level:
            return codec.reconstruct(stream)
        padding = container.padding_of(stream, self.padding.multiple)
        size = padding.size(stream.height, stream.width)
        self._require_memory(size, stream.width, stream.height)
        shape = self._shape_for(stream, *size)
        with self._coding(size, stream.scheme) as symbols, decoding():
            arguments = stream.extras | self.arguments_of("decompress")
            output = as_decoded(self.model.decompress(stream.strings, shape, **arguments))
        self._require_same_symbols(stream, symbols)
        unchecked = symbols.decoded_bytes() < container.payload_bytes(stream.strings) / 2
        if unchecked and self.warns_if_unchecked:
            self.warns_if_unchecked = False
            warn(
                f"{type(self.model).__name__} has a coder of its own, whose symbols cannot be "
                "checked. If the file is from another kind of device, the picture may be wrong."
            )
        if not (isinstance(output, Mapping) and "x_hat" in output):
            kind = list(output) if isinstance(output, Mapping) else f"a {type(output).__name__}"
            raise WrongOutputError(
                f"decompress() must return the picture, or a dict with 'x_hat'. It returns {kind}."
            )
        wanted = [1, self.medium.samples.channels, *size]
        if (found := list(getattr(output["x_hat"], "shape", ()))) != wanted:
            raise WrongOutputError(
                f"decompress() gives an x_hat of the shape {found}, not {wanted}."
            )
        return padding.crop(output["x_hat"], stream.height, stream.width)

    def _require_same_symbols(self, stream: container.CodedImage, symbols: SymbolChecker) -> None:
        if stream.symbol_check not in (self._check(symbols.decoded_sum(), stream), b""):
            again = "" if stream.scheme.float64 else ", or encode it again with --coder portable"
            raise OtherSymbolsError(
                "the decoded symbols are not the encoder's, so its arithmetic was different. "
                f"Decode on the kind of device, and with the torch release, that encoded it{again}."
            )

    def describe(self) -> dict[str, Any]:
        float64 = self.scheme.float64
        name = "fast" if self.coder == "portable" and not float64 else self.coder
        coder = {"coder": name, "arithmetic": "float64" if float64 else "float32"}
        return {
            "codec": type(self.model).__name__,
            "model_digest": self.digest.hex()[:16],
            "padding": str(self.padding),
            **self.task_keys(),
            **({"search": self.search.describe(self.level)} if self.search else {}),
            "container_version": container.VERSION,
            **(coder if self.writes_bytes else {}),
            "device": device_name(self.device),
            "threads": torch.get_num_threads(),
        }

    def task_keys(self) -> dict[str, Any]:
        """Return the task's keys that a rate point states."""
        return self.options.task_keys()

    def task(self) -> dict[str, Any]:
        """Return the keys from which `from_task` makes this codec again, with their `type`."""
        return {"type": self.task_type, **self.task_keys()}

    def check_samples(self, samples: SampleFormat) -> None:
        raise InputError(
            f"this {type(self.model).__name__} codes {self.medium.samples}, and not {samples}. A "
            "bundle or a task of your own keeps its format. Leave out --channels and --peak."
        )

    def identity(self) -> str:
        return f"{self.digest.hex()} {code_digest(self.model)}"

    def complexity(self, item: Any, reader: Any = None) -> dict[str, float]:
        """Count the parameters, and the work and memory that coding this item really takes.

        `reader` is the twin that decodes, and which this warms up. By default, there is none.
        """
        if self.search:  # whose own work and memory are not counted, so the encoder has no figures
            plain = copy.copy(self)
            plain.search = None
            found = plain.complexity(item, reader)
            return {key: found[key] for key in found if key not in _OF_THE_ENCODER}
        reader, coder = reader or self, "fast" if self.coder == "portable" else None
        self.prepare()
        reader.prepare()
        counted, reader = self.using(coder), reader.using(coder)
        costs = macs = counted.costs(item, reader)
        area = math.prod(self.padding.size(item.height, item.width))
        if self._is_large(area):  # the overlap of its tiles is no work of the model's
            corner = Picture(item.name, item.pixels[:, : tiles.TILE, : tiles.TILE])
            macs = counted.costs(corner, reader)
            area = math.prod(self.padding.size(corner.height, corner.width))
        state = [value for value in self.model.state_dict().values() if isinstance(value, Tensor)]
        work = [cost for name, cost in costs.items() if name != "forward"] or [costs["forward"]]
        return {
            "parameters": count_parameters(self.model),
            **{f"kmacs_{name}": cost.macs / area / 1000 for name, cost in macs.items()},
            "peak_memory_bytes": sum(t.nbytes for t in state) + max(c.peak_bytes for c in work),
        }

    def costs(self, item: Any, reader: Any) -> dict[str, Cost]:
        """Run `compress` and `decompress` themselves, so that context models count as they work."""
        pixels, costs = item.pixels, {}
        with Cost() as costs["forward"]:
            self.estimate(pixels)
        if self.writes_bytes:
            with Cost() as costs["encoder"]:
                data = self.encode(pixels).data
            reader.check_size(item.width, item.height)  # so that its trial of tiles is not counted
            with Cost() as costs["decoder"]:
                reader.decode(data)
        return costs

    def prepare(self) -> None:
        """Run the trials that the first use would run, so that they are not counted as its cost."""
        _ = self.digest, self._bytes_per_pixel
        self.prepare_coding()

    def prepare_coding(self) -> None:
        """Run those of the trials that encode, which a twin then need not do."""
        if self.writes_bytes:
            _ = self.digest, self._path, self._shape_rule, self.scheme

    def findings(self) -> Findings | None:
        """Return what the trials find, for a model that runs in float64 and has plain shapes."""
        if not (self.writes_bytes and self.codes_in_one_call and self.runs_in_float64):
            return None
        found = Findings(releases=releases(), parts=self._path.parts(), shapes=self.trial_shapes)
        return found if is_plain(found.shapes) else None

    def take(self, found: Findings) -> None:
        """Use another process's findings for this model, in place of the trials."""
        self._path = CodingPath.of_parts(self.model, self._first_state, found.parts)
        self.trial_shapes = found.shapes
        if self.device.type == "cpu":  # another device may lack a kernel
            self.runs_in_float64 = True

    def encode_trial(self, pixels: Tensor) -> list[bytes]:
        """Code a trial of this medium that is made of one picture, for `decode_trial`."""
        return [self.encode_plainly(pixels).data]

    def decode_trial(self, files: list[bytes]) -> Tensor:
        """Return the trial's pixels."""
        return self.decode(files[-1])

    def _require_coder(self) -> None:
        if not self.writes_bytes:
            raise InputError(
                f"{type(self.model).__name__} has no compress() and decompress(), so it cannot "
                "write or read files. Add them, and export it again."
            )

    @functools.cached_property
    def digest(self) -> bytes:
        """A hash of the weights, and of the keys that change what the strings mean."""
        keys = {key: value for key, value in self.task_keys().items() if key in _KEYS_IN_DIGEST}
        text = json.dumps(keys, sort_keys=True, default=repr) if keys else ""
        settings = f"{self.padding.multiple}{text}".encode()
        return hashlib.sha256(weights_digest(self.model) + settings).digest()

    @property
    def _model_id(self) -> bytes:
        return self.digest[: container.MODEL_BYTES]

    def _check(self, symbol_sum: int, stream: container.CodedImage) -> bytes:
        # With the whole digest in it, this also tells apart two models of the same short id.
        level = "" if self.level is None else f" {self.level}"
        text = f"{stream.width} {stream.height} {symbol_sum}{level}{stream.padding or ''}"
        return hashlib.sha256(self.digest + text.encode()).digest()[: container.SYMBOL_BYTES]

    @functools.cached_property
    def trial_shapes(self) -> list[Any]:
        """The model's `shape` for two trial images, or none if it takes no small images."""
        unit, found = self.padding.length(64), []
        try:
            for size in ((unit, unit), (shapes.TALLER * unit, shapes.WIDER * unit)):
                with self._coding(size, Scheme()):
                    x = self.trial_input(*size)
                    output = self.model.compress(x, **self.arguments_of("compress"))
                found.append(output["shape"])
        except Exception:
            return []
        return found

    @functools.cached_property
    def _shape_rule(self) -> shapes.ShapeRule | None:
        return shapes.rule_of(self.padding.length(64), self.trial_shapes)

    def _shape_for(self, stream: container.CodedImage, height: int, width: int) -> Any:
        if (rule := self._shape_rule) is None:
            return stream.shape
        if stream.shape is None:
            return shapes.like(rule.example, rule.predict(height, width))
        if not rule.allows(stream.shape, height, width):
            raise UndecodableError("the shape of its latents does not fit the size of its image.")
        return shapes.like(rule.example, stream.shape)

    @functools.cached_property
    def runs_in_float64(self) -> bool:
        """Whether float64 gives the trial picture and size that float32 does. If not, it warns."""
        side = self.padding.length(64)
        pixels = self._rounded(self.trial_input(side, side)[0])
        trial = copy.copy(self)
        trial.coder, trial.warns_if_unchecked = "portable", False

        def round_trip(float64: bool) -> Outcome:
            trial.runs_in_float64 = float64
            files = trial.encode_trial(pixels)
            decoded = self.medium.samples.in_8_bit_levels(trial.decode_trial(files))
            return sum(map(len, files)), decoded

        try:
            usual = round_trip(False)
        except Exception:  # the model takes no small image, or a real one will show the same fault
            return True
        if fault := trial_fault(usual, functools.partial(round_trip, True)):
            warn(
                f"{type(self.model).__name__} cannot run in float64: {fault}. So its files may "
                "not decode on other machines, or with another torch release."
            )
        return not fault


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Turn an exception from the model into an UndecodableError, since the file may cause it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UndecodableError) or is_out_of_memory(error):
            raise
        raise UndecodableError(f"the model's decompress() fails: {describe(error)}") from error
