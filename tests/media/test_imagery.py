"""Reading and writing images that are not 8-bit RGB, and refusing them as photos."""

from pathlib import Path

import imagecodecs
import numpy as np
import png
import pytest
import skimage.data
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from imagery import scene, write_tiff
from PIL import Image

from compressai_runner import InputError
from compressai_runner.media.folders import list_images
from compressai_runner.media.images.reading import read_header, read_image
from compressai_runner.media.images.stretching import stretched
from compressai_runner.media.images.writing import write_image
from compressai_runner.media.samples import RGB8, SampleFormat

SIX, GRAY = scene(), scene(1)


def form(channels=None, peak=None):
    return SampleFormat.from_keys({"channels": channels, "peak": peak})


def read(name, channels=None, peak=None):
    samples = form(channels, peak)
    picture, header = read_image(Path(name), samples=samples), read_header(name, samples)
    assert header[:2] == (picture.width, picture.height)
    return picture.pixels.permute(1, 2, 0).numpy()


def write_png(path, array, **options):
    writer = png.Writer(*array.shape[1::-1], greyscale=array.shape[2] < 3, bitdepth=16, **options)
    with open(path, "wb") as file:
        writer.write(file, array.reshape(len(array), -1).tolist())


def one_by_one(path, array):
    with tifffile.TiffWriter(path) as file:
        for band in np.moveaxis(array, 2, 0):
            file.write(band)


def with_overview(path, array):
    with tifffile.TiffWriter(path) as file:
        for step in (1, 2):
            keys = {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}
            file.write(array[::step, ::step], subfiletype=step - 1, **keys)


def save(path, array):
    with open(path, "wb") as file:
        np.save(file, array)


FIRST = SIX.transpose(2, 0, 1)
LAYOUTS = {
    "interleaved": write_tiff,
    "planes": lambda f, a: tifffile.imwrite(f, FIRST, photometric=1, planarconfig="separate"),
    "unlabelled, bands first": lambda f, a: tifffile.imwrite(f, FIRST),
    "unlabelled, bands last": tifffile.imwrite,
    "ImageJ": lambda f, a: tifffile.imwrite(f, FIRST, imagej=True),
    "pages": lambda f, a: tifffile.imwrite(f, FIRST, metadata=None),
    "rows as pages": lambda f, a: tifffile.imwrite(f, a, metadata=None),
    "BigTIFF": lambda f, a: tifffile.imwrite(f, a, photometric=1, planarconfig=1, bigtiff=True),
    "JPEG 2000": lambda f, a: Path(f).write_bytes(imagecodecs.jpeg2k_encode(a, planar=False)),
    "one by one": one_by_one,
    "overview": with_overview,
    "tiled, LZW, big-endian": lambda f, a: tifffile.imwrite(
        f, a, photometric=1, planarconfig=1, tile=(32, 32), compression="lzw", byteorder=">"
    ),
    "npy": save,
    "npy, bands first": lambda f, a: save(f, FIRST),
    "npy, a batch of one": lambda f, a: save(f, FIRST[None].astype(">i8")),
    "npy, whole floats": lambda f, a: save(f, np.asfortranarray(a, "f4")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_way_to_save_six_bands_gives_the_same_samples_and_none_passes_as_a_photo(layout):
    LAYOUTS[layout]("a", SIX)
    assert np.array_equal(read("a", 6, 4095), SIX)
    with pytest.raises(InputError, match=r"^a cannot be read: .*task\.channels=6"):
        read_image(Path("a"))


def test_gray_keeps_its_samples_in_each_format_and_without_bands_that_hold_nothing():
    write_png("plain.png", GRAY)
    write_png("no-data.png", GRAY, transparent=0)
    write_png("as-rgb.png", GRAY.repeat(3, 2))
    write_png("opaque.png", np.dstack([GRAY, np.full_like(GRAY, 65535)]), alpha=True)
    Image.fromarray(GRAY[..., 0]).save("lossless.jp2")
    Path("raw.pgm").write_bytes(b"P5 90 70 4095\n" + GRAY.astype(">u2").tobytes())
    for file in Path().glob("*.*"):
        assert np.array_equal(read(file, 1, 4095), GRAY), file
    Image.fromarray(skimage.data.camera()).save("gray.bmp")
    assert np.array_equal(read("gray.bmp", 1)[..., 0], skimage.data.camera())


@pytest.mark.parametrize(
    ("array", "channels", "peak", "cause"),
    [
        (SIX, 4, 4095, r"6 bands, and not 4\. Set task\.channels=6"),
        (SIX[..., :4], 3, 4095, "4 bands, and not 3"),
        (SIX[..., :3], 1, 4095, "3 bands, and not 1"),
        (GRAY, 1, 1023, r"from 0 to 4095, beyond 0 to 1023.* Set task\.peak"),
        (GRAY.astype("i2") - 9, 1, 4095, "from -9 to 4086, .* a range"),
        ((GRAY / 4095).astype("f4"), 1, 255, r"fractions.*\[0\.0, 1\.0\]"),
        (np.where(GRAY > 9, 0.5, np.nan), 1, [0, 1], "NaN"),
        ((GRAY >> 4).astype("u1"), 1, 4095, "it has 8 bits"),
        (np.zeros((6, 20, 6), "u2"), 6, 4095, "first or last"),
        (np.zeros((2, 6, 20, 30), "u2"), 6, 4095, "each image in a file of its own"),
        (GRAY.astype(complex), 1, 4095, "complex"),
        (np.array([[{}]]), 1, 4095, "objects"),
    ],
)
def test_samples_that_the_keys_do_not_describe_are_refused_by_cause(array, channels, peak, cause):
    np.save("a.npy", array)
    with pytest.raises(InputError, match=rf"(?s)^a\.npy cannot be read: .*{cause}"):
        read("a.npy", channels, peak)


@pytest.mark.parametrize("write", [write_tiff, save, lambda f, a: write_png(f, a[..., :1])])
def test_half_a_file_is_refused(write):
    write("a", SIX)
    Path("a").write_bytes(Path("a").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"^a cannot be read"):
        read("a", 1 if Path("a").read_bytes()[1:4] == b"PNG" else 6, 4095)


def test_an_array_past_the_limit_is_refused_by_its_header():
    np.lib.format.open_memmap("a.npy", "w+", "u1", (6, 9000, 9000))
    with pytest.raises(InputError, match=r"over 64,000,000 pixels\. Cut it"):
        read_header("a.npy", form(6))


def test_twelve_bits_in_sixteen_are_no_photo_but_a_dark_photo_is():
    for scan in (GRAY, GRAY + 32768, np.where(GRAY < 900, 65535, GRAY)):
        write_png("scan.png", scan)
        with pytest.raises(InputError, match=r" 1\d levels\. Set task\.channels=1 and task\.peak"):
            read("scan.png")
    write_png("exact.png", (GRAY >> 9) * 257)
    assert np.array_equal(read("exact.png")[..., :1], GRAY >> 9)
    write_png("dark.png", GRAY * 5)
    assert read("dark.png").max() == round(5 * 4095 / 257)


def test_a_fourth_band_that_a_tiff_calls_alpha_is_no_photo_but_a_mask_is():
    four = scene(4, high=255, dtype="u1")
    tifffile.imwrite("band.tif", four)
    with pytest.raises(InputError, match=r"4 bands.*task\.channels=4"):
        read("band.tif")
    assert np.array_equal(read("band.tif", 4), four)
    for mask in (255 * (four[..., 0] > 150), np.arange(90) + 50):
        four[..., 3] = mask
        tifffile.imwrite("mask.tif", four)
        assert (read("mask.tif") == four[..., :3])[tifffile.imread("mask.tif")[..., 3] > 0].all()


def test_a_tiffs_padding_and_mask_are_no_bands():
    photo = skimage.data.astronaut()[:70, :90]
    Image.fromarray(photo).convert("RGBX").save("padded.tif")
    assert np.array_equal(read("padded.tif"), photo)
    with tifffile.TiffWriter("masked.tif") as file:
        file.write(photo[..., 0], metadata=None)
        file.write(photo[..., 0] > 99, subfiletype=4, photometric="mask", metadata=None)
    assert np.array_equal(read("masked.tif")[..., 1], photo[..., 0])


@pytest.mark.parametrize(
    ("name", "channels", "peak"),
    [
        ("mr-12bit.png", 1, 4095),
        ("ct-signed.tif", 1, [-2000, 3000]),
        ("landsat-rgb-nir.tif", 4, 255),
        ("landsat-6-bands.tif", 6, 255),
    ],
)
def test_real_sensor_files_need_their_keys_and_are_saved_again_as_they_were(
    outside_data, name, channels, peak
):
    file, samples = outside_data / "sensors" / name, form(channels, peak)
    with pytest.raises(InputError, match=rf"task\.channels={channels}"):
        read_image(file)
    write_image(Path("copy.tif"), read_image(file, samples=samples).pixels, samples)
    theirs = np.array(Image.open(file)) if name.endswith("png") else tifffile.imread(file)
    assert np.array_equal(ours := tifffile.imread("copy.tif"), theirs)
    assert ours.dtype == theirs.dtype


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((each, 4095) for each in ("4095", 4095.0, [0, 4095], "[0, 4095]", np.uint16(4095))),
        ("1e4", 10_000),
        ("-2000,3000", [-2000, 3000]),
        *((each, [0.0, 1.0]) for each in (1, [0, 1], "[0.0,1.0]")),
        ([0, 100.0], [0.0, 100.0]),
        (2.5, [0.0, 2.5]),
    ],
)
def test_a_peak_means_the_same_however_it_is_typed(typed, meant):
    assert repr(form(1, typed).keys()["peak"]) == repr(meant)
    assert form(3, "255") == form() == RGB8


@pytest.mark.parametrize(
    "peak", [0, -5, [3, 3], [1, 2, 3], True, "12bit", "4,095", "nan", 2**24, {}]
)
def test_a_peak_that_is_none_is_refused(peak):
    with pytest.raises(InputError, match=r"task\.peak"):
        form(1, peak)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(-(2**23), 2**20), st.integers(3, 2**24 - 1), st.booleans())
def test_samples_survive_the_way_through_a_models_floats_and_back(low, width, are_floats):
    limits = [low / 7, (low + width) / 7] if are_floats else [low, low + width]
    samples = form(1, limits)
    stored = np.append(np.random.default_rng(width).uniform(*limits, 500), limits)[None, None]
    stored = stored if are_floats else stored.round()
    pixels = samples.from_stored(stored)
    assert (pixels.min(), pixels.max()) == (0, samples.peak)
    assert torch.equal(samples.quantize(samples.to_float(pixels)), pixels)
    error = np.abs(samples.to_stored(pixels) - stored).max()
    assert error <= are_floats * np.abs(limits).max() * 2**-22


def test_arrays_are_images_only_where_they_cannot_be_the_labels_of_photos():
    np.save("a.npy", SIX)
    assert list_images(".", "infer").names == ["a.npy"]
    write_png("b.png", GRAY)
    assert list_images(".", "infer").names == ["b.png"]
    assert list_images(".", "infer", arrays=True).names == ["a.npy", "b.png"]


def test_a_picture_is_stretched_between_the_originals_percentiles():
    original = torch.from_numpy(SIX.astype("i4")).permute(2, 0, 1) // 8
    low, high = np.percentile(original[:3], [2, 98], axis=(1, 2), keepdims=True)
    expected = (255 * (original[:3].numpy() + 20 - low) / (high - low)).clip(0, 255)
    assert np.abs(stretched(original + 20, original).numpy() - expected).max() < 0.51
    assert stretched(flat := original[:1] * 0, flat).shape == (3, 70, 90)
