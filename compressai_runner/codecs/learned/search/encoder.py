"""Codes an image with the latents that a search finds, if their real file is the better one."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compressai_runner.codecs.codec import Encoded
from compressai_runner.codecs.learned.coding import tiles
from compressai_runner.codecs.learned.losses import MIN_SIDES, RateDistortion
from compressai_runner.codecs.learned.search.descent import (
    Latents,
    Loss,
    descend,
    giving,
    noting,
    quantiser_steps,
    trial,
)
from compressai_runner.config.distortion import weights_of
from compressai_runner.data.workers import progress
from compressai_runner.models.complexity import Cost
from compressai_runner.perceptual import distances
from compressai_runner.support.allocator import keep_freed_memory
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.memory import require_memory

# For a size: the most searches, the share of it that is near enough, and a first guess at the power
# of lambda that sizes follow.
_TRIES, _NEAR, _POWER = 6, 0.97, 0.25
_TRIAL_SIDE, _OVERLAP = 256, 64
#: The index of a rectangle in a picture, or in latents.
Area = tuple[Any, slice, slice]


class Candidate(NamedTuple):
    """A file, with the distortion of its decoded pixels and its loss."""

    file: Encoded
    distortion: float
    loss: float


class Search:
    """Searches for the latents of one image at a time, with a `LearnedCodec` that has settings."""

    def __init__(self, codec: Any) -> None:
        self._codec, self._steps = codec, codec.search.steps
        self._lmbda = codec.search.objective.lmbda_at(codec.level)
        self._criterion = RateDistortion(1, codec.search.objective.distortion)
        with torch.inference_mode(False):
            self._sizes = quantiser_steps(codec)

    @torch.inference_mode(False)
    def check_size(self, width: int, height: int) -> None:
        """Refuse an image that is too small for the distortion, or too large for the memory."""
        self._check_distortion(height, width)
        windows = self._windows(*self._codec.padding.size(height, width))
        area = max((r.stop - r.start) * (c.stop - c.start) for (_, r, c), _ in windows)
        if area > _TRIAL_SIDE**2:
            x, latents = trial(self._codec, _TRIAL_SIDE)
            loss = self._loss(x, torch.ones(x.shape[2:], dtype=torch.bool), self._lmbda)
            with Cost() as cost:
                descend(self._codec, x, latents, self._sizes, loss, 1)
            tensors = cost.peak_bytes / x[0, 0].numel() * area
            needed = 1.5 * tensors + min(2 * tensors, 2**30)  # with workspaces, and freed blocks
            require_memory(needed, f"a search in an image of {width}x{height}", self._codec.device)

    @torch.inference_mode(False)
    def encode(self, pixels: Tensor, room: float = math.inf, fill: bool = False) -> Encoded:
        """Return the file of the least loss that fits into `room` bytes, or else the smallest.

        Lambda is lowered as far as that takes. To `fill` the room, it may also be doubled, and the
        file of the least distortion is returned.
        """
        self._check_distortion(*pixels.shape[1:])
        keep_freed_memory()
        latents: Latents = {}
        found = [self._judged(pixels, noting, latents)]
        latents = {of: each.float() for of, each in latents.items()}  # a coder's may be float64
        factor, most, power = 1.0, 2 if fill else 1, _POWER
        for tried in range(_TRIES):
            last, size = factor, len(found[-1].file.data)
            wanted = min(max(room * (1 + _NEAR) / 2 / size, 0.1), 2)
            factor = min(most, factor * wanted ** (1 / power))
            if tried and size <= room and (size >= _NEAR * room or last == most):
                break
            self._improve(latents, pixels, self._lmbda * factor)
            found.append(self._judged(pixels, giving, latents))
            if tried and factor != last:
                growth = len(found[-1].file.data) / size
                power = min(max(math.log(growth, factor / last), 0.1), 1)
        if not (fitting := [each for each in found if len(each.file.data) <= room]):
            return min((each.file for each in found), key=lambda file: len(file.data))
        best = min(fitting, key=lambda each: each.distortion if fill else each.loss)
        if best is found[0]:
            warn("the search found no better file than the plain one, which is kept")
        return best.file

    def _judged(self, pixels: Tensor, wrapper: Any, latents: Latents) -> Candidate:
        """Code the image with a wrapper round the transforms, and score what the file gives."""
        codec = self._codec
        file = codec.encode_plainly(pixels, functools.partial(wrapper, latents))
        decoded, area, distortion = codec.decode(file.data), pixels[0].numel(), 0.0
        with codec.exact():
            for _, own in self._windows(*pixels.shape[1:]):  # a whole image might not fit
                x_hat, x = (self._floats(each[own]) for each in (decoded, pixels))
                value = self._criterion({"x_hat": x_hat, "bpp": 0}, x)["loss"].item()
                distortion += value * x[0, 0].numel() / area
        return Candidate(file, distortion, 8 * len(file.data) / area + self._lmbda * distortion)

    def _improve(self, latents: Latents, pixels: Tensor, lmbda: float) -> None:
        """Search each window in turn, with the latents around it held as they are by then."""
        padding = self._codec.padding
        padded = padding.pad(pixels)
        is_image = torch.zeros(padded.shape[1:], dtype=torch.bool)
        padding.crop(is_image, *pixels.shape[1:]).fill_(True)
        windows = self._windows(*is_image.shape)
        with progress(None, "searching", total=self._steps * len(windows), unit=" steps") as bar:
            for seen, own in windows:
                parts, sizes = {}, {}
                for of, whole in latents.items():
                    outer, inner = (_in_latents(area, padded, whole) for area in (seen, own))
                    is_free = torch.zeros_like(whole[0, 0])
                    is_free[inner] = 1
                    parts[of], sizes[of] = whole[outer], self._sizes[of] * is_free[outer]
                x = self._codec.arguments.pixel_range.to_model(self._floats(padded[seen]))
                loss = self._loss(x, is_image[seen], lmbda)
                descend(self._codec, x, parts, sizes, loss, self._steps, bar.update)

    def _loss(self, x: Tensor, is_image: Tensor, lmbda: float) -> Loss:
        """Return the loss for a piece of a padded image. The padding's pixels do not count."""
        rows, columns = (is_image.any(other).nonzero() for other in (1, 0))
        image = ..., slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
        from_model = self._codec.arguments.pixel_range.from_model
        target = from_model(x[image])

        def loss(output: dict[str, Any]) -> Tensor:
            x_hat = from_model(output["x_hat"][image])
            x_hat = x_hat + (x_hat.clamp(0, 1) - x_hat).detach()  # as the decoder clamps it
            value = self._criterion({**output, "x_hat": x_hat}, target, lmbda)["loss"]
            return value * target[0, 0].numel()

        return loss

    def _windows(self, height: int, width: int) -> list[tuple[Area, Area]]:
        """Cut an image into windows: what the model sees, and within it, what is searched."""
        padding = self._codec.padding
        unit = math.lcm(64, padding.multiple)
        sizes = max(_OVERLAP, unit), max(tiles.TILE, 2 * padding.length(1)), unit
        return [
            ((..., slice(*r[:2]), slice(*c[:2])), (..., slice(*r[2:]), slice(*c[2:])))
            for r in tiles.spans(height, *sizes)
            for c in tiles.spans(width, *sizes)
        ]

    def _check_distortion(self, height: int, width: int) -> None:
        for name in weights_of(self._criterion.distortion):
            if min(height, width) < (least := MIN_SIDES.get(name, 0)):
                raise InputError(f"a search for {name} needs sides of {least} pixels or more.")
            if name in distances.NAMES and self._codec.medium.samples.channels not in (1, 3):
                raise InputError(f"{name} is for RGB or gray images. Search for mse or ms-ssim.")

    def _floats(self, pixels: Tensor) -> Tensor:
        return self._codec.medium.samples.to_float(pixels[None].to(self._codec.device))


def _in_latents(area: Area, image: Tensor, latents: Tensor) -> Area:
    sides = zip(area[1:], image.shape[1:], latents.shape[2:], strict=True)
    rows, columns = (slice(s.start * n // of, math.ceil(s.stop * n / of)) for s, of, n in sides)
    return ..., rows, columns
