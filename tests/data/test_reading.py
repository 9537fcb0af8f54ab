from pathlib import Path

import numpy as np
import pytest
import skimage.data
import tifffile
from PIL import Image

from compressai_runner import InputError
from compressai_runner.data.reading import read_image

PHOTO = skimage.data.chelsea()[:40, :60]


def read(name):
    picture = read_image(Path(name))
    return picture.pixels.permute(1, 2, 0).numpy(), picture.conversions


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.ppm", "a.tiff", "a.webp"])
def test_any_lossless_form_gives_the_same_pixels(name):
    Image.fromarray(PHOTO).save(name, lossless=True)
    pixels, conversions = read(name)
    assert (pixels == PHOTO).all() and conversions == ()


@pytest.mark.parametrize("name", ["a.png", "a.pgm", "a.tiff"])
def test_sixteen_bit_gray_is_scaled_and_not_clipped(name):
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(ramp * 257).save(name)
    pixels, conversions = read(name)
    assert (pixels == ramp[..., None]).all()
    assert conversions == ("reduced to 8 bits", "gray repeated as RGB")


def test_sixteen_bit_colour_is_recorded_as_reduced():
    tifffile.imwrite("a.tiff", PHOTO.astype(np.uint16) * 257)
    pixels, conversions = read("a.tiff")
    assert (pixels == PHOTO).all() and conversions == ("reduced to 8 bits",)


def test_an_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PHOTO)).save("a.png", exif=exif)
    assert (read("a.png")[0] == PHOTO).all()


@pytest.mark.parametrize(("alpha", "said"), [(255, ()), (100, ("alpha dropped",))])
def test_alpha_is_mentioned_only_if_it_held_something(alpha, said):
    Image.fromarray(np.dstack([PHOTO, np.full(PHOTO.shape[:2], alpha, np.uint8)])).save("a.png")
    assert read("a.png")[1] == said


def test_floats_and_truncated_files_are_refused_by_name():
    Image.fromarray(np.ones((4, 4), np.float32)).save("floats.tiff")
    Image.fromarray(PHOTO).save("cut.png")
    Path("cut.png").write_bytes(Path("cut.png").read_bytes()[:999])
    for name in ("floats.tiff", "cut.png"):
        with pytest.raises(InputError, match=name):
            read(name)


def test_other_peoples_files_are_read_or_refused_by_name(outside_data):
    files = [f for f in (outside_data / "formats").rglob("*.*") if f.suffix != ".txt"]
    refused = []
    for file in files:
        try:
            assert read(file)[0].shape[2] == 3
        except InputError as error:
            assert file.name in str(error)
            refused.append(file.name)
    assert len(files) > 50 and set(refused) <= {"rgb32f_color.tiff", "hpredict_cmyk.tiff"}
