"""Encodes an image file to a coded file with a bundle, and decodes it again."""

from pathlib import Path

from PIL import Image, PngImagePlugin
from torch import Tensor

from compressai_runner.codecs.codec import UndecodableError
from compressai_runner.codecs.learned import container
from compressai_runner.codecs.learned.loading import load_bundle
from compressai_runner.codecs.learned.model_spec import ModelName
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.media.folders import CLIP_SUFFIXES
from compressai_runner.media.images.reading import MAX_PIXELS, read_image
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import atomic_writer

_LOSSLESS = {".png": "PNG", ".ppm": "PPM", ".bmp": "BMP", ".tif": "TIFF", ".tiff": "TIFF"}
_SOFTWARE = "compressai-runner"
_MAX_BYTES = 4 * MAX_PIXELS


def encode_file(
    bundle: Path,
    image: Path,
    file: Path,
    model: ModelName,
    device: str,
    force: bool,
    level: float | None = None,
    max_bytes: int | None = None,
    run_code: bool = False,
) -> tuple[int, container.CodedImage]:
    """Encode `image` to `file` with a bundle, and return the file's size and parsed content."""
    if _holds_something(file, bundle, image) and not force and not _is_stream(file):
        raise InputError(
            f"{file} exists, and `encode` did not write it. Add --force to replace it."
        )
    if image.suffix.lower() in CLIP_SUFFIXES:
        raise InputError(f"{image} is video, and `encode` takes images. `evaluate` codes clips.")
    picture = read_image(image)
    codec = load_bundle(bundle, model=model, device=device, run_code=run_code)
    codec.check_size(picture.width, picture.height)
    for change in picture.conversions:
        warn(f"{image}: {change}")
    if level is None and max_bytes is None:
        data = codec.encode(picture.pixels).data
    elif not isinstance(codec, VariableRateCodec):
        raise InputError(
            f"{bundle} has one rate. For --level and --max-bytes, train the task variable_rate."
        )
    elif level is not None:
        data = codec.at(level).encode(picture.pixels).data
    elif max_bytes is not None:
        data = codec.encode_within(picture.pixels, max_bytes).data
    with atomic_writer(file) as writer:
        writer.write(data)
    return len(data), container.unpack(data)


def decode_file(
    bundle: Path,
    file: Path,
    image: Path,
    model: ModelName,
    device: str,
    force: bool,
    run_code: bool = False,
) -> Tensor:
    """Decode `file` with a bundle, save it losslessly as `image`, and return the pixels."""
    if image.suffix.lower() not in _LOSSLESS:
        raise InputError(f"{image} must keep each pixel. End its name in {', '.join(_LOSSLESS)}.")
    if _holds_something(image, bundle, file) and not force and not _is_decoded(image):
        raise InputError(
            f"{image} exists, and `decode` did not write it. Add --force to replace it."
        )
    if not file.is_file():
        raise InputError(f"there is no file {file}. Check the path.")
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise UndecodableError("it is larger than any file that `encode` writes.")
        data = file.read_bytes()
        container.unpack(data)  # before the model, which takes seconds to load
        pixels = load_bundle(bundle, model=model, device=device, run_code=run_code).decode(data)
    except UndecodableError as error:
        raise UndecodableError(f"cannot decode {file}: {error}") from None
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", _SOFTWARE)
    with atomic_writer(image) as writer:
        decoded = Image.fromarray(pixels.permute(1, 2, 0).numpy())
        decoded.save(writer, _LOSSLESS[image.suffix.lower()], pnginfo=mark)
    return pixels


def _holds_something(out: Path, *inputs: Path) -> bool:
    if not out.exists():
        return False
    if not out.is_file():
        raise InputError(f"{out} is not a plain file. Name a file to write.")
    if any(each.exists() and out.samefile(each) for each in inputs):
        raise InputError(f"{out} is an input too. Name another file to write.")
    return out.stat().st_size > 0


def _is_stream(path: Path) -> bool:
    return path.stat().st_size <= _MAX_BYTES and container.is_intact(path.read_bytes())


def _is_decoded(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.info.get("Software") == _SOFTWARE
    except (OSError, Image.DecompressionBombError):
        return False
