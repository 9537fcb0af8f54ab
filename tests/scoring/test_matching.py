import io

import pytest
from coding import photo
from PIL import Image

from compressai_runner.codecs.standard.pillow import PillowCodec
from compressai_runner.scoring.matching import matched

AREA = 70 * 90


@pytest.mark.parametrize("bpp", [0.01, 1.5, 2.5, 99])
def test_no_other_quality_comes_nearer_to_the_rate(bpp):
    image, sizes = Image.fromarray(photo().permute(1, 2, 0).numpy()), []
    for quality in range(101):
        image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=0)
        sizes.append(file.tell())
    codec, encoded = matched("jpeg:20:subsampling=444", photo(), bpp)
    assert len(encoded.data) == min(sizes, key=lambda size: abs(8 * size / AREA - bpp))
    assert codec.origin["source"] == f"jpeg:{codec.quality}:subsampling=444"


@pytest.mark.parametrize("source", ["hevc:50", "jpeg2000:100:tune=ffmpeg"])
def test_a_setting_that_falls_as_the_rate_rises_is_found_too(source):
    codec, encoded = matched(source, photo(), 2)
    assert 8 * len(encoded.data) / AREA == pytest.approx(2, rel=0.07)
    assert codec.decode(encoded.data).shape == photo().shape


def test_it_takes_few_encodes(monkeypatch):
    calls, encode = [], PillowCodec.encode
    monkeypatch.setattr(PillowCodec, "encode", lambda *a: calls.append(1) or encode(*a))
    matched("webp:50", photo(), 1)
    assert len(calls) <= 7


@pytest.mark.parametrize("source", ["x264:30", "runs/first", "zoo:mbt2018:1"])
def test_other_sources_are_not_matched(source):
    assert matched(source, photo(), 1) is None
