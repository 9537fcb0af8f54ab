"""Finds out whether weights were trained on another range of pixels than they are given."""

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.media.folders import list_images
from compressai_runner.media.images.reading import read_image
from compressai_runner.models.outputs import predicted_bits
from compressai_runner.models.pixel_range import PixelRange
from compressai_runner.support.errors import InputError, is_out_of_memory

_RANGES = {"1": (0, 1), "255": (0, 255), "[-1,1]": (-1, 1)}
# On the trial's photo, untrained weights have up to 11 dB, and briefly trained ones over 25.
_USELESS_DB = 15
_FAR_BETTER_DB = 6
# A linear model gives a better picture of any larger input, but at a rate that no codec has.
_MAX_BPP = 5


def check_range(codec: LearnedCodec, source: str, cure: str) -> None:
    """Raise InputError if the weights fail in the codec's range of pixels, and work in another.

    `cure` says how to set the range, with `{}` for its value.
    """
    own = codec.arguments.pixel_range
    if not codec.codes_in_one_call or not (found := _trial(codec, own)) or found[0] > _USELESS_DB:
        return
    needed = max(_USELESS_DB, found[0] + _FAR_BETTER_DB)
    for typed, (low, high) in _RANGES.items():
        other = PixelRange(low, high, own.colour)
        better = None if other == own else _trial(codec, other)
        if better and better[0] > needed and better[1] < _MAX_BPP:
            raise InputError(
                f"the weights in {source} expect pixels from {other.low:g} to {other.high:g}. A "
                f"trial photo has {better[0]:.1f} dB with those, and {found[0]:.1f} dB with pixels "
                f"from {own.low:g} to {own.high:g}. {cure.format(typed)}"
            )


def _trial(codec: LearnedCodec, pixel_range: PixelRange) -> tuple[float, float] | None:
    """Return the PSNR and the estimated bpp of a piece of a photo, if the model gives them."""
    root, names, _ = list_images("sample:test", "infer")
    samples, photo = codec.medium.samples, read_image(root / names[0]).pixels[:, 64:192, 160:288]
    x = samples.to_float(codec.padding.pad(samples.from_photo(photo)[None].to(codec.device)))
    try:
        with codec.exact():
            output = codec.forward(pixel_range.to_model(x))
        error = pixel_range.from_model(output["x_hat"]).clamp(0, 1) - x
        bits = predicted_bits(output, x)
    except Exception as failure:  # it asserts its range, or has a fault that other checks name
        if is_out_of_memory(failure):
            raise
        return None
    psnr = -10 * codec.padding.crop(error, *photo.shape[1:]).square().mean().log10().item()
    return None if bits is None else (psnr, bits.item() / x[0, 0].numel())
