"""Still images as a medium: photos, and imagery with other bands or samples."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from compressai_runner.curves.result.exact import marked
from compressai_runner.curves.result.measures import MAX_DB
from compressai_runner.curves.result.result import Row
from compressai_runner.media.folders import Listing, holds_clips, list_images
from compressai_runner.media.images import stretching
from compressai_runner.media.images.reading import read_image
from compressai_runner.media.images.refusals import OtherSamples
from compressai_runner.media.images.writing import write_image
from compressai_runner.media.item import Item, Picture
from compressai_runner.media.medium import (
    Kept,
    Medium,
    MetricFunctions,
    RoundTrip,
    Scored,
    rate_columns,
)
from compressai_runner.media.quality import (
    MS_SSIM_MIN_SIDE,
    blank_psnrs,
    largest_error,
    psnr,
    spectral_angle,
)
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.outputs import Output

PROTOCOL = {
    "originals": "the first frame's stored colours, upright, with no profile applied and no alpha; "
    "pixels of alpha 0 are filled in from the visible ones",
    "bpp": "8 * bytes / (width * height) of the unpadded image; bytes = header + payload",
    "quality": "of the decoded image, cropped back, clamped and rounded to 8-bit RGB",
    "psnr": f"from the squared error over all three channels; at most {MAX_DB:g} dB",
    "ms-ssim": f"pytorch-msssim on RGB; null for an image with a side under {MS_SSIM_MIN_SIDE}",
    "means": "each image counts once; MS-SSIM in dB is -10 log10(1 - mean)",
    "left_out": "a mean PSNR leaves out exact pictures, and those whose original has one colour",
    "times": "seconds from pixels on the host to bytes and back, after one untimed round trip",
}
_IMAGERY_PROTOCOL = {
    "originals": "the stored samples of each band",
    "bits-per-sample": "bpp / channels",
    "quality": "of the decoded image, cropped back, clamped to the range and rounded to its type",
    "psnr": f"from the squared error over all bands, against the range; at most {MAX_DB:g} dB",
    "ms-ssim": f"pytorch-msssim, the mean over the bands; null under a side of {MS_SSIM_MIN_SIDE}",
    "max-error": "the largest error of any sample, in the file's units; for a set, of any image",
    "spectral-angle": "the mean angle in degrees between a pixel's bands and its decoded ones",
}
_NAMES = {"psnr-rgb": "psnr", "ms-ssim-rgb": "ms-ssim"}


@dataclass(frozen=True)
class ImageFile(Item):
    """An image that has been checked, and is read again whenever its pixels are needed."""

    noun = "image"
    path: Path
    name: str
    width: int
    height: int
    digest: str
    conversions: tuple[str, ...]
    samples: SampleFormat = RGB8

    @property
    def pixels(self) -> Tensor:
        if (picture := read_image(self.path, samples=self.samples)).digest != self.digest:
            raise InputError(f"{self.path} changed during the evaluation. Run the command again.")
        return picture.pixels


class ImageMedium(Medium):
    """Each image is coded whole, by `Codec.encode` and `Codec.decode`."""

    noun, kind = "image", "images"
    pad_multiple = 64
    references: ClassVar[tuple[str, ...]] = ("jpeg", "webp")
    usual_bpp = 1.0
    is_streamed = False
    suffix = ".png"

    @property
    def options(self) -> dict[str, Any]:
        return self.samples.keys()

    def changed(self, **options: Any) -> "ImageMedium":
        given = {key: value for key, value in options.items() if value is not None}
        if unknown := [key for key in given if key not in self.options]:
            raise InputError(f"{unknown[0]} is a setting for video, and these sources code images.")
        return images_of(SampleFormat.from_keys(self.options | given)) if given else self

    def find(self, path: str) -> Listing:
        if holds_clips(path):
            raise InputError(
                f"{path} is video. Its sources are runs of the video task, x264, x265, vtm and "
                "command."
            )
        return list_images(path, "infer", arrays=self.samples != RGB8)

    def open(self, path: Path, name: str, listed: Row | None = None) -> ImageFile:
        with for_scoring():
            found = read_image(path, samples=self.samples)
        facts = found.width, found.height, found.digest, found.conversions
        return ImageFile(path, name, *facts, self.samples)

    def score(
        self, codec: Any, item: Any, metrics: MetricFunctions, warm_up: bool, keep: Kept | None
    ) -> Scored:
        pixels, area = item.pixels, item.width * item.height
        row: Row = {"name": item.name, "width": item.width, "height": item.height}
        estimate, data = codec.estimate(pixels), None
        if codec.writes_bytes:
            for _ in range(2 if warm_up else 1):
                # The copy to the CPU also waits for a GPU.
                trip = RoundTrip(codec, codec.encode, lambda data: codec.decode(data).cpu(), pixels)
            data, decoded = trip.data, trip.decoded
            row |= rate_columns(len(data), trip.payload_bytes, area) | trip.times
        else:
            row |= {"bytes": None, "bpp": estimate.bits / area}
            decoded = estimate.reconstruction
        if estimate is not None:
            row["bpp-estimate"] = estimate.bits / area
        if decoded.shape != pixels.shape:
            shapes = f"{list(decoded.shape)}, not {list(pixels.shape)}"
            raise RunError(f"{item.name} was decoded to the shape {shapes}.")
        if decoded.dtype != pixels.dtype:
            raise RunError(f"{item.name} was decoded to {decoded.dtype}, not to {pixels.dtype}.")
        if keep:
            write_image(keep.decoded, decoded, self.samples)
        if keep and data is not None:
            Output(keep.bitstream, force=True).write(data)
        blank = blank_psnrs(pixels, _band_keys(pixels))
        row = marked(row | self._quality(row, pixels, decoded, metrics), blank)
        return Scored(row | {"digest": item.digest, "conversions": [*item.conversions]}, decoded)

    def show(self, item: Any) -> Picture:
        return Picture(item.name, item.pixels)

    def protocol(self, rows: Sequence[Row] = ()) -> dict[str, Any]:
        return PROTOCOL

    def _quality(self, row: Row, pixels: Tensor, decoded: Tensor, metrics: MetricFunctions) -> Row:
        return {name: metric(pixels, decoded) for name, metric in metrics.items()}


class ImageryMedium(ImageMedium):
    """Images that are not 8-bit RGB, such as scans and satellite scenes."""

    references = ("jpeg2000",)
    suffix = ".tif"

    def visible(self, pixels: Tensor, original: Tensor) -> Tensor:
        return stretching.stretched(pixels, original)

    @property
    def picture_note(self) -> str:
        return stretching.description(self.samples.channels)

    def protocol(self, rows: Sequence[Row] = ()) -> dict[str, Any]:
        return PROTOCOL | _IMAGERY_PROTOCOL | {"samples": self.options}

    def _quality(self, row: Row, pixels: Tensor, decoded: Tensor, metrics: MetricFunctions) -> Row:
        samples, found = self.samples, {"bits-per-sample": row["bpp"] / self.samples.channels}
        for name, value in super()._quality(row, pixels, decoded, metrics).items():
            found[_NAMES.get(name, name)] = value
        found["max-error"] = largest_error(pixels, decoded) * samples.step
        if samples.channels > 1:
            zero = -samples.span[0] / samples.step
            found["spectral-angle"] = spectral_angle(pixels, decoded, zero)
            for key, ours, theirs in zip(_band_keys(pixels), pixels, decoded, strict=True):
                found[key] = psnr(ours, theirs, samples.peak)
        return found


IMAGES = ImageMedium()


def images_of(samples: SampleFormat) -> ImageMedium:
    """Return the medium of still images in this format."""
    return IMAGES if samples == RGB8 else ImageryMedium(samples)


def _band_keys(pixels: Tensor) -> list[str]:
    return [f"psnr-band-{number}" for number in range(1, len(pixels) + 1)]


@contextlib.contextmanager
def for_scoring() -> Iterator[None]:
    """Add advice to the error of an unreadable image, since skipping it would change the mean."""
    try:
        yield
    except OtherSamples:
        raise
    except InputError as error:
        raise InputError(f"{error}. Mend or remove it: every image must be scored.") from None
