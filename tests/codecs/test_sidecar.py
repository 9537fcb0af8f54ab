"""What `encode` takes comes out of `decode`: alpha, the colour space and tags. Or it is refused."""

import io
import lzma
import struct
import tracemalloc
import zlib
from pathlib import Path

import imagecodecs
import msgpack
import numpy as np
import png
import pytest
import tifffile
import torch
from coding import lively, photo
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, PngImagePlugin

from compressai_runner import InputError, evaluate, export, load_bundle
from compressai_runner.cli import main
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.media.images.originals import read_original
from compressai_runner.media.images.reading import from_pillow, read_image
from compressai_runner.media.images.sidecar import Sidecar
from compressai_runner.media.images.writing import write_image
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.models.weights.tables import make_tables

RGB = photo(60, 70).permute(1, 2, 0).numpy()
ALPHA = np.tile(np.linspace(-200, 400, 70).clip(0, 255).astype(np.uint8), (60, 1))
PHOTO, CUT_OUT = Image.fromarray(RGB), Image.fromarray(np.dstack([RGB, ALPHA]))
D65 = 0.3127, 0.329, 1.0
P3 = imagecodecs.cms_profile(
    "rgb", whitepoint=D65, primaries=[0.68, 0.32, 1, 0.265, 0.69, 1, 0.15, 0.06, 1], gamma=2.2
)
GRAY = imagecodecs.cms_profile("gray", whitepoint=D65, gamma=1.8)
SRGB = imagecodecs.cms_profile("srgb")
DEEP = SampleFormat.from_keys({"channels": 1, "peak": 65535})


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sidecar")
    torch.save(lively("bmshj2018-factorized").state_dict(), folder / "w.pth")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("compressai_runner.codecs.exporting.try_bundle", lambda *_: None)
        return str(export(f"bmshj2018-factorized:{folder / 'w.pth'}", folder / "b"))


@pytest.fixture(scope="module")
def codec(bundle):
    return load_bundle(bundle)


def back(codec, name, ending=None):
    return codec.decode_file(codec.encode_file(name).data, ending)


def opened(data):
    return Image.open(io.BytesIO(data))


def with_chunks(name, image=PHOTO, **chunks):
    info = PngImagePlugin.PngInfo()
    for kind, data in chunks.items():
        info.add(kind.encode(), data)
    image.save(name, pnginfo=info)


def test_a_folder_comes_back_with_its_alpha_and_profile_and_without_its_book(bundle, codec, capsys):
    Path("in").mkdir()
    CUT_OUT.save("in/cut.png")
    PHOTO.save("in/p3.jpg", icc_profile=P3)
    PHOTO.save("in/book.tif", save_all=True, append_images=[PHOTO.rotate(9)])
    assert main(["encode", bundle, "in", "coded"]) == 2
    said = capsys.readouterr()
    assert "book.tif" in said.err and "Save each in its own file" in said.err
    assert "cut.png" not in said.err and "p3.jpg" not in said.err
    assert f"cut.bin: {Path('coded/cut.bin').stat().st_size:,} bytes" in said.out
    assert main(["decode", bundle, "coded", "out"]) == 0
    assert np.array_equal(imagecodecs.imread("out/cut.png")[..., 3], ALPHA)
    assert Image.open("out/p3.png").info["icc_profile"] == P3
    assert Path("out/cut.png").read_bytes() == back(codec, "in/cut.png")
    assert np.array_equal(codec.decode(Path("coded/cut.bin").read_bytes())[3], ALPHA)
    assert main(["decode", bundle, "coded/cut.bin", "cut.bmp"]) == 2
    assert "must keep the alpha. End its name in .png" in capsys.readouterr().err


@given(arrays(np.uint8, st.tuples(st.integers(1, 9), st.integers(1, 9), st.just(4))), st.data())
def test_nothing_of_a_hidden_pixel_is_read_and_all_of_a_visible_one(rgba, data):
    hidden = data.draw(arrays(bool, rgba.shape[:2]))
    rgba[hidden, 3] = 0
    other = rgba.copy()
    other[hidden, :3] ^= 0xAA
    first, second = (from_pillow(Image.fromarray(x))[0].permute(1, 2, 0) for x in (rgba, other))
    assert torch.equal(first, second)
    assert np.array_equal(first.numpy()[rgba[..., 3] > 0], rgba[rgba[..., 3] > 0, :3])


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2)))
def test_any_alpha_is_stored_without_loss(alpha):
    assert np.array_equal(Sidecar.unpack(Sidecar(alpha).pack(), *alpha.shape[::-1]).alpha, alpha)


def test_a_secret_under_the_alpha_changes_no_coded_byte_and_no_score(codec):
    CUT_OUT.save("a.png")
    Image.fromarray(np.dstack([np.where(ALPHA[..., None], RGB, ~RGB), ALPHA])).save("b.png")
    assert codec.encode_file("a.png").data == codec.encode_file("b.png").data
    a, b = (evaluate("jpeg:50", name) for name in ("a.png", "b.png"))
    assert a["results"]["psnr-rgb"] == b["results"]["psnr-rgb"]
    assert a["images"][0]["conversions"] == ["alpha dropped", "hidden pixels filled in"]
    assert "alpha 0 are filled in" in a["protocol"]["originals"]


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif", "a.gif", "a.avif", "a.jp2"])
@pytest.mark.parametrize("ending", [".png", ".tif"])
def test_alpha_comes_back_from_each_format_to_each_that_holds_it(codec, name, ending):
    CUT_OUT.save(name)
    expected = Image.open(name).convert("RGBA").getchannel("A")
    assert np.min(expected) < 9
    assert np.array_equal(opened(back(codec, name, ending)).getchannel("A"), expected)


@pytest.mark.parametrize("depth", [2, 4, 8, 16])
def test_a_gray_that_is_marked_as_clear_is_so_at_each_depth(codec, depth):
    samples = np.resize([2, 1, 3, 2**depth - 1, 2 ** (depth - 1) + 1], (9, 11))
    with open("a.png", "wb") as file:
        png.Writer(11, 9, greyscale=True, bitdepth=depth, transparent=2).write(
            file, samples.tolist()
        )
    assert np.array_equal(opened(back(codec, "a.png")).getchannel("A"), 255 * (samples != 2))


def test_the_png_suite_keeps_the_alpha_and_gamma_that_pypng_reads_or_is_refused(outside_data):
    kept = 0
    for file in (outside_data / "formats/pngsuite").glob("*.png"):
        (reader := png.Reader(bytes=file.read_bytes())).preamble()
        reader.sbit = None
        width, height, rows, info = reader.asRGBA()
        alpha = np.array(list(rows)).reshape(height, width, 4)[..., 3] * 255.0
        alpha /= 2 ** info["bitdepth"] - 1
        if (alpha % 1).any():
            with pytest.raises(InputError, match="alpha has over 8 bits"):
                read_original(file, RGB8)
            continue
        picture, sidecar = read_original(file, RGB8)
        write_image(Path(file.name), picture.pixels, RGB8, sidecar)
        assert np.array_equal(Image.open(file.name).convert("RGBA").getchannel("A"), alpha), file
        gamma = Image.open(file.name).info.get("gamma", 0.45455)
        assert gamma == pytest.approx(info.get("gamma", 0.45455), abs=1e-3), file
        kept += alpha.min() < 255
    assert kept > 8


def test_the_alpha_is_turned_upright_with_the_picture(codec):
    (exif := Image.Exif())[274] = 6
    CUT_OUT.save("a.png", exif=exif)
    decoded = opened(back(codec, "a.png"))
    assert np.array_equal(decoded.getchannel("A"), np.rot90(ALPHA, -1)) and not decoded.getexif()


@pytest.mark.parametrize("ending", [".png", ".tif"])
@pytest.mark.parametrize(
    ("mode", "profile"), [("RGB", P3), ("L", GRAY), ("LA", GRAY)], ids=["RGB", "L", "LA"]
)
def test_a_profile_comes_back_on_pixels_that_it_fits(codec, mode, profile, ending):
    CUT_OUT.convert(mode).save("a.png", icc_profile=profile)
    decoded = opened(back(codec, "a.png", ending))
    assert (decoded.mode, decoded.info["icc_profile"]) == (mode, profile)
    for other in (".ppm", ".bmp", ".npy"):
        with pytest.raises(InputError, match=r"End its name in \.png, \.tif"):
            back(codec, "a.png", other)


def test_a_profile_is_judged_by_its_colours_and_not_by_its_name():
    linear = SRGB.replace(b"para\0\0\0\0\0\3", b"para\0\0\0\0\0\0")  # a plain power
    PHOTO.save("a.png", icc_profile=linear)
    assert read_original(Path("a.png"), RGB8)[1].profile == linear != SRGB


@pytest.mark.parametrize(
    "chunks",
    [
        {"gAMA": struct.pack(">I", 100000)},
        {"cHRM": struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)},
        {"cICP": bytes([9, 16, 0, 1])},
    ],
)
def test_a_pngs_other_statements_of_colour_come_back_in_a_png_only(codec, chunks):
    with_chunks("a.png", **chunks)
    found = {kind.decode(): data for kind, data in png.Reader(bytes=back(codec, "a.png")).chunks()}
    assert chunks.items() <= found.items()
    with pytest.raises(InputError, match=r"colour space\. End its name in \.png\."):
        back(codec, "a.png", ".tif")


def test_a_cameras_adobe_rgb_and_an_avifs_primaries_come_back(codec):
    (exif := Image.Exif())[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    PHOTO.save("a.jpg", exif=exif)
    assert opened(back(codec, "a.jpg")).info["chromaticity"][4:6] == (0.21, 0.71)
    PHOTO.save("a.avif")
    Path("b.avif").write_bytes(Path("a.avif").read_bytes().replace(b"nclx\0\1", b"nclx\0\x0c"))
    assert (b"cICP", bytes([12, 13, 0, 1])) in png.Reader(bytes=back(codec, "b.avif")).chunks()


def thumbnailed(name):
    with tifffile.TiffWriter(name) as tiff:
        tiff.write(RGB)
        tiff.write(RGB[::4, ::4], subfiletype=1)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("opaque.png", PHOTO.convert("RGBA").save),
        ("srgb.jpg", lambda name: PHOTO.save(name, icc_profile=SRGB)),
        ("kodak.png", lambda name: with_chunks(name, gAMA=struct.pack(">I", 45455), sRGB=b"\0")),
        ("gamma.png", lambda name: with_chunks(name, gAMA=struct.pack(">I", 45454))),
        ("plain.avif", PHOTO.save),
        ("phone.jpg", lambda name: PHOTO.save(name, "MPO", save_all=True, append_images=[PHOTO])),
        ("thumbnail.tif", thumbnailed),
    ],
)
def test_an_opaque_photo_in_srgb_gains_no_byte_and_no_warning(codec, capsys, name, make):
    make(name)
    assert codec.encode_file(name).data == codec.encode(read_image(Path(name)).pixels).data
    assert not capsys.readouterr().err


def stereo(name):
    PHOTO.save(name, "MPO", save_all=True, append_images=[PHOTO])
    size = Image.open(name).mpinfo[0xB002][0]["Size"]
    primary, disparity = (struct.pack("<II", kind, size) for kind in (0x030000, 0x020002))
    Path(name).write_bytes(Path(name).read_bytes().replace(primary, disparity))


def several(name):
    PHOTO.save(name, save_all=True, append_images=[PHOTO.rotate(9)])


@pytest.mark.parametrize(
    ("name", "make", "cure"),
    [
        *((f"a.{kind}", several, "Save each") for kind in ("tif", "gif", "png", "webp")),
        ("a.mpo", stereo, "Save each"),
        ("a.jpg", lambda name: PHOTO.convert("CMYK").save(name, icc_profile=P3), "Convert it"),
    ],
)
def test_what_a_coded_file_cannot_keep_is_refused_with_the_cure(codec, name, make, cure):
    make(name)
    with pytest.raises(InputError, match=f"{name}.*{cure}"):
        codec.encode_file(name)


def test_the_sidecar_counts_towards_a_target_size():
    make_tables(model := lively("bmshj2018-hyperprior-vbr"), "model")
    codec = VariableRateCodec(model)
    CUT_OUT.save("a.png", icc_profile=P3)
    least, most = (len(codec.at(level).encode_file("a.png").data) for level in (0, 7))
    assert least <= len(codec.encode_file("a.png", most - 1).data) < most
    with pytest.raises(InputError, match=f"{least - 1:,} bytes. The lowest needs {least:,}"):
        codec.encode_file("a.png", least - 1)


def test_a_file_with_a_sidecar_has_the_documented_layout_and_a_checksum_over_all(codec):
    CUT_OUT.save("a.png")
    data = codec.encode_file("a.png").data
    assert data[0] == 4 and data[1:5] == zlib.crc32(data[:1] + data[5:]).to_bytes(4, "big")
    stored, inner = data[6 : 6 + data[5]], data[6 + data[5] :]
    assert inner == codec.encode(read_image(Path("a.png")).pixels).data
    packed = lzma.decompress(stored, lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2}])
    steps = (np.diff(ALPHA.astype(int), prepend=0) % 256).astype(np.uint8).tobytes()
    assert msgpack.unpackb(packed) == [steps, b"", False, {}, {}]
    for place in range(8 + data[5]):
        with pytest.raises(InputError, match="cut or altered"):
            codec.decode(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        lambda: [bytes(59 * 70), b"", False, {}, {}],
        lambda: [b"", "text", False, {}, {}],
        lambda: [b"", b"", False, {b"IDAT": b""}, {}],
        lambda: [b"", bytes(2**26), False, {}, {}],
        lambda: 7,
    ],
)
def test_a_sidecar_that_encode_did_not_write_is_refused_in_bounded_memory(codec, content):
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 0}]
    stored = lzma.compress(msgpack.packb(content()), lzma.FORMAT_RAW, filters=filters)
    data = container.with_sidecar(codec.encode(photo(60, 70)).data, stored)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="header is not valid"):
            codec.decode(data)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_imagery_keeps_its_place_on_earth_its_profile_and_which_end_is_white():
    scan = RGB[..., 0].astype(np.uint16) * 250
    geo = [(33550, "d", 3, (28.5, 28.5, 0)), (34735, "H", 4, (1, 1, 0, 0)), (42113, "s", 0, "-9")]
    geo += [(34737, "s", 0, "WGS 84 |"), (274, "H", 1, 3), (34675, 7, len(GRAY), GRAY)]
    tifffile.imwrite("a.tif", scan, photometric="miniswhite", byteorder=">", extratags=geo)
    picture, sidecar = read_original(Path("a.tif"), DEEP)
    write_image(Path("b.tif"), picture.pixels, DEEP, Sidecar.unpack(sidecar.pack(), 70, 60))
    with tifffile.TiffFile("a.tif") as before, tifffile.TiffFile("b.tif") as after:
        for code in (262, *(tag[0] for tag in geo)):
            assert after.pages[0].tags[code].value == before.pages[0].tags[code].value
    write_image(Path("b.png"), picture.pixels, DEEP, sidecar)
    assert Image.open("b.png").info["icc_profile"] == GRAY
    (exif := Image.Exif())[274] = 6
    Image.fromarray(scan).save("turned.png", exif=exif)
    write_image(Path("c.tif"), picture.pixels, DEEP, read_original(Path("turned.png"), DEEP)[1])
    assert Image.open("c.tif").tag_v2[274] == 6
    tifffile.imwrite("plain.tif", scan)
    assert not read_original(Path("plain.tif"), DEEP)[1].pack()


def test_imagery_with_clear_pixels_or_a_page_that_is_no_band_is_refused():
    scan = RGB[..., 0].astype(np.uint16) * 250
    Image.fromarray(scan).save("a.png", transparency=int(scan[0, 0]))
    for page in (scan, scan[:9]):
        tifffile.imwrite("a.tif", page, append=True)
    for name, cure in (("a.png", "without transparency"), ("a.tif", "Save each")):
        with pytest.raises(InputError, match=cure):
            read_original(Path(name), DEEP)


def test_a_png_with_megabytes_of_xmp_is_read_as_its_pixels_are():
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "<rdf:li>ancestor</rdf:li>" * 70_000, zip=True)
    PHOTO.save("a.png", pnginfo=info)
    picture = read_image(Path("a.png"))
    assert np.array_equal(picture.pixels.permute(1, 2, 0), RGB) and not picture.conversions
