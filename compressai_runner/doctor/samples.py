"""Makes the files for trial runs from the quick start's photos."""

from pathlib import Path

from PIL import Image, ImageOps

from compressai_runner.media.folders import list_images
from compressai_runner.media.images.reading import from_pillow
from compressai_runner.media.images.writing import write_image
from compressai_runner.media.samples import RGB8, SampleFormat

# A frame is cut this many pixels further along than the one before.
_MOTION = 2
HELD_OUT = (256, 192)


def write_training_images(folder: Path, crop: int, frames: int, samples: SampleFormat) -> None:
    """Write a folder of numbered frames for each photo. With one frame, they serve as images."""
    root, names, _ = list_images("sample:train", "train")
    for number, name in enumerate(names):
        (clip := folder / str(number)).mkdir(parents=True, exist_ok=True)
        for index, frame in enumerate(_frames(root / name, (crop + 32, crop + 32), frames)):
            _save(frame, clip / str(index), samples)


def write_held_out(folder: Path, is_video: bool, samples: SampleFormat) -> Path:
    """Write one image, or one clip of two frames, and return its path."""
    root, (name, *_), _ = list_images("sample:test", "infer")
    frames = _frames(root / name, HELD_OUT, 2)
    if not is_video:
        return _save(frames[0], folder / "held-out", samples)
    planes = (b"".join(p.tobytes() for p in each.convert("YCbCr").split()) for each in frames)
    header = "YUV4MPEG2 W{} H{} F30:1 C444\n".format(*HELD_OUT).encode()
    (file := folder / "held-out.y4m").write_bytes(b"FRAME\n".join([header, *planes]))
    return file


def _save(photo: Image.Image, stem: Path, samples: SampleFormat) -> Path:
    """Save a photo in the task's sample format, uncompressed, and return the file."""
    file = stem.with_suffix(".ppm" if samples == RGB8 else ".tif")
    write_image(file, samples.from_photo(from_pillow(photo)[0]), samples)
    return file


def _frames(photo: Path, size: tuple[int, int], count: int) -> list[Image.Image]:
    width, height = size
    with Image.open(photo) as image:
        whole = ImageOps.fit(image.convert("RGB"), (width + _MOTION * count, height))
    return [whole.crop((_MOTION * n, 0, _MOTION * n + width, height)) for n in range(count)]
