"""Runs a model that has CompressAI's interface, on padded images and with one of the coders."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from compressai_runner.codecs.codec import Codec, Estimate
from compressai_runner.codecs.learned.coding import arithmetic, tiles
from compressai_runner.codecs.learned.coding.coders import CodingPath, Outcome, find_path
from compressai_runner.codecs.learned.coding.float64 import state_of
from compressai_runner.codecs.learned.coding.margin import Margin
from compressai_runner.codecs.learned.coding.rans import SymbolChecker
from compressai_runner.codecs.learned.coding.transforms import Transform, wrapped
from compressai_runner.codecs.learned.formats.container import SHIFTS, Scheme, payload_bytes
from compressai_runner.codecs.learned.objective import Objective, SearchSettings
from compressai_runner.codecs.learned.options import CodingOptions
from compressai_runner.models import outputs
from compressai_runner.models.arguments import further_parameters
from compressai_runner.models.complexity import Cost
from compressai_runner.models.faults import calling
from compressai_runner.models.video.interface import method_of
from compressai_runner.support.cuda_on_cpu import cuda_on_cpu
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.memory import require_memory
from compressai_runner.support.stopwatch import Stopwatch
from compressai_runner.user_code.sources import names_cuda

# A latent of 320 channels at a sixteenth of the size has 1.25.
MAX_SYMBOLS_PER_PIXEL = 6
# Beyond the tensors: the kernels' own copies, and bytes a pixel for the coder's Python lists.
_WORKSPACE_FACTOR, _LIST_BYTES = 1.5, 100
# With tiles: the bytes for each pixel of the whole pictures, and for each of the latents.
_PICTURE_BYTES, _LATENT_BYTES = 40, 200
# torch unfolds the input of a convolution in float64, which matters without transforms.
_FLOAT64_FACTOR = 4
_SURELY_FITS = 768 * 512
_STRIP_ROWS = 512
_Codec = TypeVar("_Codec", bound="ModelCodec")


class ModelCodec(Codec):
    """The half of a learned codec that runs the model. `LearnedCodec` adds the files.

    The model must be in eval mode, with up-to-date coding tables, and must not change afterwards.
    """

    #: Whether the model's `forward`, `compress` and `decompress` each take one tensor whole, which
    #: tiles, the trial round trip and the maps of latents rely on.
    codes_in_one_call = True
    frames_per_call = 1
    #: One of `coders.CoderName`. Whichever it is, the codec decodes the files of all three.
    coder = "fast"
    #: If it is a list, it gets the values on which a float64 decoder decides. See `Margin`.
    decisions: list[Tensor] | None = None
    #: The loss that the model was trained for, if it is known, and the search that `encode` does.
    objective: Objective | None = None
    search: SearchSettings | None = None

    def __init__(self, model: Any, options: CodingOptions | None = None) -> None:
        options = options or CodingOptions.from_keys(model, {})
        self.model, self.medium = model, options.medium
        self.padding, self.arguments = options.padding, options.arguments
        self._names_cuda = names_cuda(model)
        self.device = next(model.parameters()).device
        self.writes_bytes = _has(model, "compress") and _has(model, "decompress")
        #: The time that the checks of symbols have taken, which coding times leave out.
        self.checks = Stopwatch()
        self._first_state = state_of(model)

    @property
    def options(self) -> CodingOptions:
        """The present options. A trial may have changed the padding, and a scorer the medium."""
        return CodingOptions(self.medium, self.padding, self.arguments)

    @property
    def transforms(self) -> Sequence[Transform]:
        """The parts of the model between its pixels and its latents."""
        return self._path.transforms

    def using(self: _Codec, coder: str | None) -> _Codec:
        """Return a codec that shares this model and has this coder. None means the same."""
        if coder in (None, self.coder):
            return self
        other = copy.copy(self)
        other.coder = coder or self.coder
        return other

    def as_reference(self: _Codec) -> _Codec:
        """Return a codec whose decoded pictures are exact enough to predict others from."""
        other = copy.copy(self)
        vars(other).pop("_tiles", None)
        other._path = self._path.with_exact_pictures()  # noqa: SLF001
        return other

    def estimate(self, pixels: Tensor, *, with_picture: bool = True) -> Estimate | None:
        """Run `forward`. Without the picture, the syntheses are skipped and give a blank one."""
        if self.search:  # `forward` would predict the plain file
            return None
        x = self.model_input(pixels)
        skipped = [] if with_picture else [t for t in self.transforms if t.is_synthesis]
        blank = x.new_zeros(()).expand_as(x)
        with (
            self._tiling(*x.shape[-2:]),
            wrapped(skipped, lambda *_: blank),
            self.exact(),
            calling(self.model, "forward"),
        ):
            output = self.forward(x)
        if self.writes_bytes and outputs.lacks(output):  # a model that returns its own loss
            return None
        bits = self.predicted_bits(output, x)
        del x  # before the pixels are made, since a large image's is hundreds of megabytes
        return Estimate(bits, self.pixels_of(output, *pixels.shape[1:]))

    def predicted_bits(self, output: Mapping[str, Any], x: Tensor) -> float:
        """Return the size that the output of `forward` predicts for `x`, whose picture it has."""
        predicted = outputs.predicted_bits(output, x)
        if predicted is None or "x_hat" not in output:
            raise InputError(
                f"{type(self.model).__name__} has no compress(), and its forward() returns no "
                f"'{outputs.lacks(output)}', so there is nothing to score. Add one of the two."
            )
        if not math.isfinite(bits := predicted.item()):
            raise RunError("the model gives NaN or infinite likelihoods, so it cannot code.")
        return bits

    def check_size(self, width: int, height: int) -> None:
        self._require_memory(self.padding.size(height, width), width, height)

    def forward(self, x: Tensor) -> dict[str, Any]:
        """Run the model's forward pass on a padded batch."""
        return self.arguments.named(self.model(x, **self.arguments_of("forward", len(x))))

    def arguments_of(self, method: str, images: int = 1) -> dict[str, Any]:
        """Return the keyword arguments of the model's `forward`, `compress` or `decompress`."""
        return self.arguments.of(method, self.model.training)

    @contextlib.contextmanager
    def exact(self) -> Iterator[None]:
        """Run the model with repeatable arithmetic inside the block, and on the codec's device."""
        with arithmetic.exact(self.device), cuda_on_cpu(self._names_cuda):
            yield

    def model_input(self, pixels: Tensor) -> Tensor:
        """Convert an image to a padded float batch of one, on the model's device."""
        x = self.medium.samples.to_float(self.padding.pad(pixels[None].to(self.device)))
        return self.arguments.pixel_range.to_model(x)

    def input_of_floats(self, x: Tensor) -> Tensor:
        """Pad a batch of pictures from 0 to 1, and convert it to the model's range and colours."""
        return self.arguments.pixel_range.to_model(self.padding.pad(x))

    def pixels_of(self, output: dict[str, Any], height: int, width: int) -> Tensor:
        """Crop the output's `x_hat` to the image's size, and round it to pixels on the CPU."""
        return self._rounded(self.padding.crop(output["x_hat"][0], height, width))

    def trial_input(self, height: int, width: int) -> Tensor:
        """Return a batch of one faint noise image, without touching the global random state."""
        shape = 1, self.medium.samples.channels, height, width
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(width))
        return self.arguments.pixel_range.to_model(0.4 + 0.2 * noise).to(self.device)

    def _rounded(self, x_hat: Tensor) -> Tensor:
        # The copy to the host also waits for the GPU, which is what makes coding times true.
        strips = x_hat.split(_STRIP_ROWS, dim=1)  # so that no second copy in floats is held
        scaled = map(self.arguments.pixel_range.from_model, strips)
        return torch.cat([self.medium.samples.quantize(strip) for strip in scaled], dim=1).cpu()

    def _extras(self, output: Mapping[str, Any]) -> dict[str, Any]:
        """Return what `compress` gave beside strings and shape, for `decompress` to take."""
        wanted = further_parameters(self.model, "decompress")
        known = self.arguments_of("decompress")
        return {name: output[name] for name in wanted if name in output and name not in known}

    def _with_margin(
        self, compress: Callable[[], Any], size: tuple[int, int], scheme: Scheme
    ) -> tuple[Any, SymbolChecker, Scheme]:
        """Call `compress`, and again with the next shift while a value is too near a boundary."""
        for shift in SHIFTS:
            margin, scheme = Margin(shift, watching=True), replace(scheme, shift=shift)
            with self._coding(size, scheme, margin) as symbols:
                output = compress()
            if margin.is_kept:
                return output, symbols, scheme
        raise RunError(
            "some value of the model always lies on a boundary, so the file might not decode on "
            "another machine. To write it all the same, add --coder fast."
        )

    @contextlib.contextmanager
    def _coding(
        self, size: tuple[int, int], scheme: Scheme, margin: Margin | None = None
    ) -> Iterator[SymbolChecker]:
        """Set the model up to code a padded image of this size. An encoder brings its `margin`."""
        margin = margin or Margin(scheme.shift, watching=False, record=self.decisions)
        path, tiling = self._path, self._tiling(*size)  # their trials come first
        with (
            self._checking(size) as symbols,
            path.in_channels_last(scheme.float64 and self.coder != "own", size),
            tiling,
            path.running(scheme, margin, shortcuts=self.coder != "own"),
            self._at_level(),
        ):
            yield symbols

    @contextlib.contextmanager
    def _checking(self, size: tuple[int, int]) -> Iterator[SymbolChecker]:
        most = MAX_SYMBOLS_PER_PIXEL * self.medium.samples.rgb_images * math.prod(size)
        most *= self.frames_per_call
        symbols = SymbolChecker(most, self.checks, trims_tables=self.coder != "own")
        clamping = self.arguments.pixel_range.clamping((self.medium.samples.channels, *size))
        with symbols.installed(), self.exact(), clamping:
            yield symbols

    def _at_level(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the model has the coding tables of this codec's level."""
        return contextlib.nullcontext()

    @functools.cached_property
    def _path(self) -> CodingPath:
        size = self.padding.length(64), self.padding.length(64) + self.padding.multiple

        def round_trip(encoding: Any, decoding: Any) -> Outcome:
            with self._checking(size), self._at_level():
                with encoding:
                    x = self.trial_input(*size)
                    output = self.model.compress(x, **self.arguments_of("compress"))
                with decoding:
                    arguments = self._extras(output) | self.arguments_of("decompress")
                    decoded = self.model.decompress(output["strings"], output["shape"], **arguments)
            pixels = self.pixels_of(outputs.as_decoded(decoded), *size)
            return payload_bytes(output["strings"]), self.medium.samples.in_8_bit_levels(pixels)

        return find_path(self.model, self._first_state, size, round_trip)

    def _is_large(self, area: int) -> bool:
        """Return whether a padded image of this area is coded in tiles, where it can be."""
        return area > tiles.MAX_WHOLE and self.coder != "own" and self.codes_in_one_call

    def _tiling(self, height: int, width: int) -> contextlib.AbstractContextManager[None]:
        is_large = self._is_large(height * width)
        return self._tiles.running(height) if is_large else contextlib.nullcontext()

    @functools.cached_property
    def _tiles(self) -> tiles.Tiles:
        side, transforms = self.padding.length(64), self._path.transforms
        with self.exact(), calling(self.model, "forward"):
            forward = functools.partial(self.forward, self.trial_input(side, side))
            return tiles.Tiles(transforms, forward, side, self.padding.multiple)

    def _require_memory(self, padded: tuple[int, int], width: int, height: int) -> None:
        if (area := math.prod(padded)) * self.medium.samples.rgb_images <= _SURELY_FITS:
            return
        picture_bytes = _PICTURE_BYTES * self.medium.samples.rgb_images
        what, working = f"an image of {width}x{height}", _WORKSPACE_FACTOR * self._bytes_per_pixel
        if self.coder == "portable" and not self._path.has_both_sides:
            working *= _FLOAT64_FACTOR
        needed = area * (working + _LIST_BYTES)
        if self._is_large(area):
            require_memory(area * picture_bytes, what, self.device)  # the trial takes seconds
            if self._path.has_both_sides and {*self._tiles.transforms} == {*self._path.transforms}:
                each = picture_bytes + _LATENT_BYTES * self._tiles.latents
                needed = area * each + self._tiles.area * working
        require_memory(needed, what, self.device)

    @functools.cached_property
    def _bytes_per_pixel(self) -> float:
        side = self.padding.length(256)
        with self.exact(), Cost() as cost, calling(self.model, "forward"):
            self.forward(self.trial_input(side, side))
        return cost.peak_bytes / side**2


def _has(model: Any, name: str) -> bool:
    """Return whether the model has this method, and it is not an empty or unimplemented stub."""
    method = method_of(model, name)
    code = getattr(method, "__code__", None)
    is_stub = code and not code.co_freevars and set(code.co_names) <= {"NotImplementedError"}
    return callable(method) and not is_stub
