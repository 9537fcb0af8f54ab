import io
import json

import numpy as np
import pytest
import skimage.data
import skimage.io
import skimage.metrics
import torch
from coding import lively, stock_round_trip
from compressai.models import FactorizedPrior, ScaleHyperprior
from compressai.models.utils import conv, deconv
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from compressai_runner import ImageTask
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.standard.pillow import PillowCodec
from compressai_runner.curves.compare.bdrate import rate_at
from compressai_runner.curves.result.image_sets import ImageSet
from compressai_runner.curves.result.result import RatePoint, Result
from compressai_runner.media.images.medium import images_of
from compressai_runner.media.images.reading import read_image
from compressai_runner.media.item import Picture
from compressai_runner.media.padding import Padding
from compressai_runner.media.samples import SampleFormat
from compressai_runner.scoring.scorer import Scorer


def photo(height, width):
    pixels = torch.from_numpy(skimage.data.astronaut()[:height, :width]).permute(2, 0, 1)
    return Picture("a.png", pixels.contiguous())


def score(codec, picture):
    return Scorer([codec]).score(0, picture)


def scorer_of(pictures, *codecs):
    scorer = Scorer(codecs)
    for picture in pictures:
        scorer.add(picture)
    return scorer


def test_jpeg_is_scored_as_pillow_and_scikit_image_score_it():
    original, file = skimage.data.astronaut()[:200, :300], io.BytesIO()
    Image.fromarray(original).save(file, "JPEG", quality=30)
    size = file.tell()
    psnr = skimage.metrics.peak_signal_noise_ratio(original, skimage.io.imread(file))
    row, _ = score(PillowCodec("JPEG", 30), photo(200, 300))
    assert (row["bytes"], row["bpp"], row["psnr-rgb"]) == (
        size,
        size * 8 / 60_000,
        pytest.approx(psnr),
    )


@pytest.mark.slow
def test_webp_on_kodak_gives_the_published_point(outside_data):
    published = json.loads((outside_data / "curves/kodak/webp.json").read_text())["results"]
    kodak = map(read_image, (outside_data / "kodak").glob("*.png"))
    ours = scorer_of(kodak, PillowCodec("WebP", 5)).result("WebP").as_json()["results"]
    for key in ("bpp", "psnr-rgb", "ms-ssim-rgb"):
        assert ours[key][0] == pytest.approx(published[key][0], abs=1e-3)


def test_an_odd_size_is_padded_cropped_back_and_charged_to_its_own_pixels():
    model = lively()
    model.update()
    codec, picture = LearnedCodec(model), photo(400, 500)
    row, decoded = score(codec, picture)
    payload, theirs = stock_round_trip(model, picture.pixels)
    assert decoded.shape == (3, 400, 500) and torch.equal(decoded, theirs)
    assert row["bpp"] == 8 * len(codec.encode(picture.pixels).data) / 200_000
    assert row["bpp-payload"] == 8 * payload / 200_000
    assert row["bytes"] == row["header_bytes"] + row["payload_bytes"]
    assert 0 < row["header_bytes"] <= 20


@pytest.mark.parametrize("compresses", [True, False])
def test_output_is_clamped_and_rounded_before_any_metric(compresses):
    output = torch.tensor([-0.3, 100.6 / 255, 1.4]).view(1, 3, 1, 1)

    class Overshooting(ScaleHyperprior):
        def forward(self, x):
            return super().forward(x) | {"x_hat": output.expand_as(x)}

        def decompress(self, strings, shape):
            return {"x_hat": output.expand_as(super().decompress(strings, shape)["x_hat"])}

    class Unfinished(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, x):
            return self.inner(x)

    model = Overshooting(4, 6).eval()
    model.update()
    model = model if compresses else Unfinished()
    picture, expected = photo(170, 170), np.full((170, 170, 3), [0, 101, 255], np.uint8)
    row, decoded = score(LearnedCodec(model), picture)
    assert (decoded.permute(1, 2, 0).numpy() == expected).all()
    psnr = skimage.metrics.peak_signal_noise_ratio(skimage.data.astronaut()[:170, :170], expected)
    assert row["psnr-rgb"] == pytest.approx(psnr) and (row["bytes"] is not None) == compresses


def test_a_tasks_sample_format_reaches_its_codec_and_the_metrics():
    class DepthTask(ImageTask):
        medium = images_of(SampleFormat(channels=1, depth=16))

    model = FactorizedPrior(4, 6).eval()
    model.g_a[0], model.g_s[-1] = conv(1, 4), deconv(4, 1)
    model.update()
    depths = 257 * skimage.data.camera()[:100, :90].astype(np.int32)
    row, decoded = score(DepthTask(model).codec(), Picture("a", torch.from_numpy(depths)[None]))
    assert np.abs(depths - decoded[0].numpy()).max() > 2**15.5  # whose square overflows int32
    psnr = skimage.metrics.peak_signal_noise_ratio(depths, decoded[0].numpy(), data_range=65535)
    assert row["psnr"] == pytest.approx(psnr)


def test_ms_ssim_is_absent_for_a_small_image_and_the_count_is_kept():
    codecs = PillowCodec("JPEG", 30), PillowCodec("JPEG", 60)
    scorer = scorer_of([photo(160, 200), photo(161, 200)], *codecs)
    (small, large), result = scorer.rows[0], scorer.result("x").as_json()
    assert small["ms-ssim-rgb"] is None
    assert result["results"]["ms-ssim-rgb"][0] == large["ms-ssim-rgb"]
    assert (result["data"]["count"], result["data"]["ms-ssim-count"]) == (2, 1)
    assert scorer.problems() == ["1 of 2 images are too small for MS-SSIM"]


def test_the_fingerprint_follows_pixels_and_not_names_or_order():
    def fingerprint(*pictures):
        return scorer_of(pictures, PillowCodec("JPEG", 30)).result("x").images.fingerprint

    a, b = photo(20, 30), photo(30, 20)
    assert fingerprint(a, b) == fingerprint(b, Picture("other.bmp", a.pixels)) != fingerprint(a, a)


def test_a_reference_is_read_on_a_log_scale_and_never_beyond_its_ends():
    points = [{"psnr-rgb": psnr, "bpp": bpp} for psnr, bpp in [(20, 0.1), (26, 0.4), (32, 1.6)]]
    curve = Result("jpeg", "", tuple(map(RatePoint, points)), ImageSet())
    assert rate_at(curve, 23) == pytest.approx(0.2)
    assert rate_at(curve, 19.9) is None


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([16, 64]))
def test_padding_is_compressais_and_comes_off_again(height, width, multiple):
    from compressai.ops import compute_padding

    x = torch.arange(1.0, height * width + 1).view(1, 1, height, width)
    theirs = torch.nn.functional.pad(x, compute_padding(height, width, min_div=multiple)[0])
    assert torch.equal(Padding(multiple).pad(x), theirs)
    assert torch.equal(Padding(multiple).crop(theirs, height, width), x)


SIZES = st.tuples(st.integers(0, 9999), st.integers(0, 9999))


@given(
    st.recursive(st.binary(max_size=300), lambda inner: st.lists(inner, max_size=3), max_leaves=6),
    SIZES | st.dictionaries(st.text(max_size=5), SIZES, max_size=3),
)
def test_any_strings_and_shape_come_out_of_the_container_as_they_went_in(strings, shape):
    stream = container.CodedImage(500, 400, strings, shape)
    assert container.unpack(container.pack(stream)) == stream
