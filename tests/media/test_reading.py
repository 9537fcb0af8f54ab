import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import png
import pytest
import skimage.data
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile

from compressai_runner import InputError
from compressai_runner.media.images.reading import from_pillow, read_header, read_image

PHOTO = skimage.data.chelsea()[:40, :60]
DEEP = np.random.default_rng(0).integers(0, 65536, (9, 14, 4), dtype=np.uint16)
DEEP[0, :2] = [[65535], [0]]
REDUCED, GRAY = "reduced to 8 bits", "gray repeated as RGB"


def read(name):
    picture = read_image(Path(name))
    return picture.pixels.permute(1, 2, 0).numpy(), picture.conversions


def scaled(samples, white=65535):
    return np.round(samples / white * 255)


def write_png(name, samples, **options):
    height, width, channels = samples.shape
    kind = {"greyscale": channels < 3, "alpha": channels in (2, 4), "bitdepth": 16}
    with open(name, "wb") as file:
        png.Writer(width, height, **kind | options).write(
            file, samples.reshape(height, -1).tolist()
        )


def write_tiff(name, samples, **options):
    colour = {"photometric": "rgb" if samples.shape[2] > 2 else "minisblack"}
    tifffile.imwrite(name, samples.squeeze(), **colour | options)


def write_ppm(name, samples, white=65535, plain=False):
    height, width, channels = samples.shape
    header = f"P{(2 if plain else 5) + (channels == 3)} {width} {height} {white}\n".encode()
    text = " ".join(map(str, samples.flat)).encode()
    Path(name).write_bytes(header + (text if plain else samples.astype(">u2").tobytes()))


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.ppm", "a.tiff", "a.webp", "a.jp2"])
def test_any_lossless_form_gives_the_same_pixels(name):
    Image.fromarray(PHOTO).save(name, lossless=True)
    pixels, conversions = read(name)
    assert (pixels == PHOTO).all() and conversions == ()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("write", "options"),
    [
        (write_png, {}),
        (write_png, {"interlace": True}),
        (write_ppm, {}),
        (write_ppm, {"plain": True}),
        (write_tiff, {"byteorder": "<", "rowsperstrip": 2}),
        (write_tiff, {"byteorder": ">"}),
        (write_tiff, {"byteorder": ">", "compression": "zlib", "predictor": True}),
        (write_tiff, {"compression": "zlib", "tile": (16, 16)}),
        (write_tiff, {"compression": "lzw"}),
    ],
)
def test_sixteen_bits_are_scaled_and_rounded_alike_in_each_form(write, options, channels, caplog):
    write("a", DEEP[..., :channels], **options)
    pixels, conversions = read("a")
    assert (pixels == scaled(DEEP[..., :channels])).all()
    assert conversions == (REDUCED, GRAY)[: 2 if channels == 1 else 1]
    assert read_header("a") == (14, 9, (REDUCED,))
    assert not [record for record in caplog.records if record.name in ("imagecodecs", "tifffile")]


@pytest.mark.parametrize(("write", "channels"), [(write_png, 2), (write_png, 4), (write_tiff, 4)])
def test_sixteen_bits_with_alpha_give_the_same_colours(write, channels):
    write("a", DEEP[..., :channels])
    pixels, conversions = read("a")
    same = pixels == scaled(DEEP[..., : channels - 1])
    assert same[scaled(DEEP[..., channels - 1]) > 0].all() and "alpha dropped" in conversions


def test_a_datasets_own_deep_image_is_read_as_its_file_is():
    write_png("a.png", DEEP[..., :3])
    assert (from_pillow(Image.open("a.png"))[0].permute(1, 2, 0).numpy() == read("a.png")[0]).all()


def test_a_datasets_page_of_a_deep_tiff_and_its_edits_to_it_are_kept():
    pages = np.stack([DEEP[..., :3], DEEP[..., 1:]])
    tifffile.imwrite("a.tif", pages, photometric="rgb", compression="zlib")
    with Image.open("a.tif") as image:
        image.seek(1)
        assert (from_pillow(image)[0].permute(1, 2, 0).numpy() == scaled(pages[1])).all()
        image.paste((1, 2, 3), (0, 0, 1, 1))
        assert from_pillow(image)[0][:, 0, 0].tolist() == [1, 2, 3]


def test_a_deep_image_without_a_file_is_scaled():
    pixels, conversions = from_pillow(Image.fromarray(DEEP[..., 0]))
    assert (pixels.numpy() == scaled(DEEP[..., 0])).all() and conversions == (REDUCED, GRAY)


def test_compressed_planes_and_premultiplied_alpha_keep_their_high_byte():
    planes = np.moveaxis(DEEP[..., :3], 2, 0)
    write_tiff("a.tif", planes, planarconfig="separate", compression="zlib")
    opaque = np.dstack([DEEP[..., :3], np.full(DEEP.shape[:2], 65535, np.uint16)])
    write_tiff("b.tif", opaque, extrasamples=[1])
    for name in ("a.tif", "b.tif"):
        assert (read(name)[0] == DEEP[..., :3] >> 8).all()


@pytest.mark.parametrize("bits", [10, 12])
def test_the_depth_of_jpeg2000_and_avif_is_found_in_their_headers(bits):
    samples = DEEP[..., :3] >> 16 - bits
    Path("a.jp2").write_bytes(imagecodecs.jpeg2k_encode(samples[..., 0], bitspersample=bits))
    Path("a.avif").write_bytes(imagecodecs.avif_encode(samples, bitspersample=bits))
    assert (read("a.jp2")[0] == scaled(samples[..., :1], 2**bits - 1)).all()
    assert read_header("a.jp2") == read_header("a.avif") == (14, 9, (REDUCED,))


@pytest.mark.parametrize("write", [write_png, write_ppm, write_tiff])
def test_a_truncated_deep_file_has_a_header_but_is_refused(write):
    write("cut", DEEP[..., :3])
    Path("cut").write_bytes(Path("cut").read_bytes()[:-100])
    assert read_header("cut") == (14, 9, (REDUCED,))
    with pytest.raises(InputError, match=r"^cut cannot be read: .*truncated"):
        read("cut")


@pytest.mark.slow
def test_headers_and_eight_bit_files_are_read_without_importing_the_deep_decoders():
    write_png("deep.png", DEEP[..., :3])
    Image.fromarray(PHOTO).save("a.tif")
    script = (
        "import pathlib, sys; from compressai_runner.media.images import reading;"
        "reading.read_header('deep.png'); reading.read_image(pathlib.Path('a.tif'));"
        "assert not {'imagecodecs', 'tifffile'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("channels", [1, 3])
def test_ten_bits_are_scaled_by_their_own_white(channels):
    write_ppm("a.ppm", DEEP[..., :channels] >> 6, 1023)
    assert (read("a.ppm")[0] == scaled(DEEP[..., :channels] >> 6, 1023)).all()


def test_a_tiff_may_have_twelve_bits_or_zero_for_white():
    write_tiff("a.tif", DEEP[..., :1], photometric="miniswhite")
    assert (read("a.tif")[0] == 255 - scaled(DEEP[..., :1])).all()
    tifffile.imwrite("b.tif", np.frombuffer(b"\xff\xf8\x00\x00", "<u2")[None])
    with tifffile.TiffFile("b.tif", mode="r+") as file:
        file.pages[0].tags["BitsPerSample"].overwrite(12)
    assert read("b.tif")[0][0, :, 0].tolist() == [255, 128]  # 0xfff and 0x800


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_each_exif_orientation_is_undone(name, mode):
    upright = np.asarray(Image.fromarray(PHOTO).convert(mode).convert("RGB"))
    across = upright.swapaxes(0, 1)
    stored = [upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [across, np.rot90(upright), across[::-1, ::-1], np.rot90(upright, -1)]
    for orientation, samples in enumerate(stored, 2):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(samples).convert(mode).save(name, exif=exif, lossless=True)
        pixels, conversions = read(name)
        assert (pixels == upright).all() and "turned upright by its EXIF tag" in conversions


@pytest.mark.parametrize("orientation", range(2, 9))
def test_sixteen_bits_are_turned_as_eight_bits_are(orientation):
    tag = [(274, "H", 1, orientation)]
    write_tiff("a.tif", DEEP[..., :3], extratags=tag)
    write_tiff("b.tif", scaled(DEEP[..., :3]).astype("u1"), extratags=tag)
    assert np.array_equal(read("a.tif")[0], read("b.tif")[0])


def test_a_deep_image_is_turned_too():
    write_tiff("a.tif", np.rot90(DEEP[..., :3]), extratags=[(274, "H", 1, 6)])
    assert (read("a.tif")[0] == scaled(DEEP[..., :3])).all()


@pytest.mark.parametrize(("alpha", "said"), [(255, ()), (100, ("alpha dropped",))])
def test_alpha_is_mentioned_only_if_it_held_something(alpha, said):
    Image.fromarray(np.dstack([PHOTO, np.full(PHOTO.shape[:2], alpha, np.uint8)])).save("a.png")
    pixels, conversions = read("a.png")
    assert (pixels == PHOTO).all() and conversions == said


def test_a_profile_other_than_srgb_is_not_applied_and_is_mentioned():
    for space, said in (("sRGB", ()), ("LAB", ("colour profile ignored",))):
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile(space)).tobytes()
        Image.fromarray(PHOTO).save("a.png", icc_profile=profile)
        pixels, conversions = read("a.png")
        assert (pixels == PHOTO).all() and conversions == said


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif"])
def test_an_animation_gives_its_first_frame(name):
    frames = [Image.fromarray(PHOTO), Image.fromarray(255 - PHOTO)]
    frames[0].save(name, save_all=True, append_images=frames[1:], lossless=True)
    pixels, conversions = read(name)
    assert (pixels == PHOTO).all() and conversions == ("first frame only",)


def test_cmyk_is_inverted_ink_and_is_mentioned():
    ink = np.dstack([255 - PHOTO, np.zeros(PHOTO.shape[:2], np.uint8)])
    tifffile.imwrite("a.tif", ink, photometric="separated")
    pixels, conversions = read("a.tif")
    assert (pixels == PHOTO).all() and conversions == ("CMYK converted to RGB",)


def encoded(kind, **options):
    Image.fromarray(PHOTO).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    data = encoded("PNG")
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def deep_jpeg2000():
    data = bytearray(encoded("JPEG2000", no_jp2=True))
    data[42:51:3] = [15] * 3
    return data


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda f: write_tiff(f, DEEP[..., :1].astype("f4")), "floats"),
        (lambda f: write_tiff(f, DEEP[..., :3].astype("f4")), "floats"),
        (lambda f: write_tiff(f, DEEP[..., :1].astype("i1")), "signed"),
        (lambda f: write_tiff(f, DEEP[..., :3].T, planarconfig="separate"), "16-bit planes"),
        (
            lambda f: write_tiff(f, DEEP[..., :2], photometric="minisblack", extrasamples=[2]),
            "2 ch",
        ),
        (lambda f: f.write_bytes(deep_jpeg2000()), "16-bit colour"),
        (lambda f: f.write_bytes(claiming(12_000, 11_000)), "over 128,000,000 pixels"),
        (lambda f: f.write_bytes(claiming(10**6, 10**6)), "over 128,000,000 pixels"),
        (lambda f: f.write_text("<html>404</html>"), "no image"),
        (lambda f: f.touch(), "empty"),
        (lambda f: f.symlink_to("moved.png"), "link to moved.png"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_by_its_header_with_name_and_cause(make, cause):
    make(Path("bad.tif"))
    for reader in (read_header, read):
        with pytest.raises(InputError, match=rf"^bad\.tif cannot be read: .*{cause}"):
            reader("bad.tif")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000"])
def test_half_a_download_is_refused_even_if_a_models_file_told_pillow_otherwise(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encoded(kind)
    Path("cut").write_bytes(data[: len(data) * 3 // 4])
    with pytest.raises(InputError, match="cut cannot be read"):
        read("cut")
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@given(st.sampled_from(["PNG", "JPEG", "TIFF", "GIF"]), st.integers(0, 150), st.integers(0, 255))
def test_a_damaged_header_gives_a_picture_or_an_input_error(tmp_path_factory, kind, place, byte):
    data = bytearray(encoded(kind))
    data[place] = byte
    (file := tmp_path_factory.getbasetemp() / "damaged").write_bytes(data)
    try:
        assert read(file)[0].shape[2] == 3
    except InputError as error:
        assert str(file) in str(error)


def test_the_png_suite_is_read_as_pypng_reads_it(outside_data):
    files = sorted((outside_data / "formats/pngsuite").glob("*.png"))
    for file in files:
        reader = png.Reader(bytes=file.read_bytes())
        reader.preamble()
        reader.sbit = None  # only a hint, by which pypng would shift the samples
        width, height, rows, info = reader.asDirect()
        white = 2 ** info["bitdepth"] - 1
        samples = np.array(list(rows)).reshape(height, width, -1)
        pixels, conversions = read(file)
        alpha = scaled(samples[..., -1], white) if info["alpha"] else np.full((height, width), 255)
        same = pixels == scaled(samples[..., : 1 if info["greyscale"] else 3], white)
        assert same[alpha > 0].all(), file
        hides = alpha.min() < 255
        said = {REDUCED: white > 255, GRAY: info["greyscale"], "alpha dropped": hides}
        said["hidden pixels filled in"] = not alpha.all()
        assert set(conversions) == {note for note, applies in said.items() if applies}, file
    assert len(files) > 40


def test_other_peoples_files_are_read_as_ffmpeg_reads_them_or_refused(outside_data):
    av = pytest.importorskip("av")
    root = outside_data / "formats"
    refused = {"rgb32f_color.tiff": "floats", "hpredict_cmyk.tiff": "5 channels"}
    for kind in ("bmp", "jpeg", "ppm", "tiff", "webp"):
        for file in (root / kind).iterdir():
            if file.name in refused:
                with pytest.raises(InputError, match=f"{file.name}.*{refused[file.name]}"):
                    read(file)
            elif file.name != "animated.webp":  # which FFmpeg cannot decode
                with av.open(str(file)) as opened:
                    theirs = next(opened.decode()).to_ndarray(format="rgb24")
                is_visible = np.array(Image.open(file).convert("RGBA"))[..., 3] > 0
                error = (read(file)[0] - theirs.astype(int))[is_visible]
                exact = kind == "bmp" or file.name in ("testorig.ppm", "lossless.webp")
                # It dithers 16 bits and enlarges chroma in another way, which leaves luma alone.
                assert np.abs(error @ [0.299, 0.587, 0.114]).mean() <= 1.5 * (not exact), file
                assert np.abs(error).mean() <= 6 * (not exact), file


def test_a_cameras_rotated_photos_come_out_as_the_upright_one(outside_data):
    for file in (outside_data / "formats/exif").glob("*_[2-8].jpg"):
        upright = read(file.with_name(f"{file.name[:-5]}1.jpg"))[0].astype(int)
        assert np.abs(read(file)[0] - upright).mean() < 4, file  # each has its own number on it
