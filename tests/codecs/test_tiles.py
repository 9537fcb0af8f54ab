"""A large image is transformed in tiles, with the same result. Here, `large` is made small."""

import pytest
import torch
from coding import lively, photo, ready, stock_round_trip
from torch import nn

from compressai_runner.codecs.learned.coding import tiles
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.media.item import Picture

PIXELS = photo(400, 330)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "MAX_WHOLE", 100_000)
    monkeypatch.setattr(tiles, "TILE", 128)


class Squeeze(nn.Module):
    def forward(self, x):
        return x * (1 + x.abs().mean((2, 3), keepdim=True))


def tallest_inputs(codec):
    """Return the most rows of pixels that each transform got in a round trip, and its picture."""
    codec.check_size(2000, 2000)  # the trials come first
    codec.prepare()
    rows = {"g_a": [], "g_s": []}
    codec.model.g_a[0].register_forward_hook(lambda m, i, o: rows["g_a"].append(i[0].shape[2]))
    codec.model.g_s[-1].register_forward_hook(lambda m, i, o: rows["g_s"].append(o.shape[2]))
    encoded = codec.encode(PIXELS)
    decoded = codec.decode(encoded.data)
    codec.estimate(PIXELS)
    tallest = max(rows["g_a"]), max(rows["g_s"])
    size, expected = stock_round_trip(codec.model, PIXELS)
    # A tile's sums have another order, so now and then a latent rounds the other way.
    assert abs(encoded.payload_bytes - size) <= 4
    assert ((decoded.int() - expected).abs() > 1).float().mean() < 0.01 < expected.float().std()
    return tallest


@pytest.mark.slow
@pytest.mark.parametrize("coder", ["fast", "portable"])
def test_a_convolutional_model_gives_compressais_size_and_picture_in_tiles(coder):
    assert tallest_inputs(LearnedCodec(ready(lively())).using(coder)) == (256, 256)


@pytest.mark.slow
def test_a_transform_that_sees_further_gets_more_overlap_and_one_that_sees_all_gets_no_tiles():
    model = lively()
    model.g_a.append(nn.Conv2d(12, 12, 3, padding=4, dilation=4))
    model.g_s.insert(2, Squeeze())
    assert tallest_inputs(LearnedCodec(ready(model))) == (384, 448)


class Conditioned(nn.Sequential):
    def forward(self, y, z):
        return super().forward(y + nn.functional.interpolate(z, y.shape[2:]))


def test_a_transform_with_a_second_input_that_grows_with_the_image_gets_no_tiles():
    model = lively()
    model.g_s = Conditioned(*model.g_s)
    model.g_s.register_forward_pre_hook(lambda m, given: (*given, given[0][..., ::4, ::4]))
    assert tallest_inputs(LearnedCodec(ready(model))) == (256, 448)


@pytest.mark.slow
def test_the_own_coder_is_not_tiled_and_tiles_add_nothing_to_the_operations():
    codec = LearnedCodec(ready(lively()))
    assert tallest_inputs(codec.using("own")) == (448, 448)
    item = Picture("a", torch.cat([PIXELS] * 3, 1))
    tiled, whole = (codec.using(name).complexity(item) for name in ("fast", "own"))
    assert tiled["kmacs_decoder"] == pytest.approx(whole["kmacs_decoder"])
    assert tiled["peak_memory_bytes"] < whole["peak_memory_bytes"]
