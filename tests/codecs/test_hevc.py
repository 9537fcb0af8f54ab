from pathlib import Path

import av
import numpy as np
import pytest
from coding import photo
from skimage.metrics import peak_signal_noise_ratio

from compressai_runner import evaluate
from compressai_runner.codecs.sources import open_source


@pytest.mark.slow
def test_a_kodak_image_gets_the_points_with_which_the_set_matches_bpg(outside_data):
    """tools/bpg_test.py compares the whole set with the published curve, and takes a minute."""
    image = outside_data / "kodak/kodim23.png"
    ours = evaluate("hevc:22,32,42", image, metrics=["psnr-rgb"], workers=1)["results"]
    assert ours["bpp"] == pytest.approx([0.06573, 0.2308, 0.7149], rel=0.01)
    assert ours["psnr-rgb"] == pytest.approx([30.50, 36.04, 41.27], abs=0.03)


@pytest.mark.parametrize("size", [(1, 1), (3, 70), (65, 67)])
@pytest.mark.parametrize("options", ["depth=10", "depth=8,subsampling=420,preset=veryslow"])
def test_any_size_is_decoded_from_the_bytes_alone(size, options):
    pixels, source = photo(*size), f"hevc:10:{options}"
    decoded = open_source(source)[0].decode(open_source(source)[0].encode(pixels).data)
    assert decoded.shape == pixels.shape
    assert (decoded.float() - pixels).square().mean().sqrt() < 4


@pytest.mark.parametrize("height", [20, 71])
def test_ffmpeg_shows_the_file_in_the_same_colours(height):
    (codec,), pixels = open_source("hevc:20"), photo(height, 90)
    Path("a.hevc").write_bytes(data := codec.encode(pixels).data)
    with av.open("a.hevc") as file:
        (frame,) = file.decode()
    assert (frame.format.name, frame.color_range, frame.colorspace) == ("yuv444p10le", 2, 6)
    theirs = frame.to_ndarray(format="rgb48le", src_color_range="JPEG", dst_color_range="JPEG")
    ours = codec.decode(data).permute(1, 2, 0).numpy()
    assert peak_signal_noise_ratio(ours / 255, theirs[:height] / 65535) > 48


def test_a_gray_image_stays_gray_in_8_bits():
    (codec,), gray = open_source("hevc:20:depth=8"), photo()[:1].repeat(3, 1, 1)
    assert not np.ptp(codec.decode(codec.encode(gray).data).numpy(), axis=0).any()
