"""Crops that are not square, and crops of images that are shrunk first."""

import itertools

import numpy as np
import pytest
import skimage.data
import torch
from helpers import assert_identical
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from compressai_runner import InputError, load_config
from compressai_runner.cli import main
from compressai_runner.data.loaders import build_loader
from compressai_runner.data.streams import cached_stream
from compressai_runner.data.streams.cropping import Cropper

PHOTO = skimage.data.coffee()[100:220, 200:400]


@pytest.fixture(autouse=True)
def photo(in_own_folder):
    Image.fromarray(PHOTO).save("a.png")


def samples(start=0, count=24, **spec):
    stream = build_loader("train", {"path": "a.png", "batch_size": 2, "workers": 0} | spec)
    stream.prepare(torch.device("cpu"), count)
    return torch.cat(list(itertools.islice(stream.batches(7, start), count)))


def pixels(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def test_a_crop_is_height_by_width_and_validation_takes_the_centre():
    assert torch.equal(samples(crop=[120, 200], augment=[])[0], pixels(PHOTO))
    (batch,) = build_loader("valid", {"path": "a.png", "crop": [20, 100]})
    assert torch.equal(batch[0], pixels(PHOTO[50:70, 50:150]))


@pytest.mark.parametrize("factor", [0.5, 0.1])  # the photo allows no less than a half
def test_a_shrunk_crop_is_what_pillow_gives(factor):
    (found,) = samples(count=1, batch_size=1, crop=[60, 100], downscale=factor, augment=[])
    expected = pixels(Image.fromarray(PHOTO).resize((100, 60), Image.Resampling.BICUBIC))
    assert (found - expected).abs().mean() < 0.3 / 255  # Pillow rounds between its two passes


@pytest.mark.slow
@pytest.mark.parametrize("spec", [{"crop": [24, 40]}, {"crop": 32, "downscale": [0.4, 0.9]}])
def test_a_sample_depends_only_on_its_seed_and_number(spec, monkeypatch):
    monkeypatch.setattr(cached_stream, "room_on", lambda device: 10**9)
    expected = samples(cache=False, **spec)
    assert_identical(samples(**spec), expected)
    assert_identical(samples(6, 21, cache=False, workers=2, **spec), expected[6:])


@given(height=st.integers(8, 60), width=st.integers(12, 60), seed=st.integers(0, 999))
def test_a_shrunk_crop_lies_in_its_image_and_within_the_range(height, width, seed):
    window = Cropper((8, 12), [], [0.4, 0.8]).draw(height, width, np.random.default_rng(seed))
    rows, columns = window.span
    assert window.top + rows <= height and window.left + columns <= width
    assert min(10, height, width * 8 / 12) - 0.5 <= rows <= 20 and abs(columns - 1.5 * rows) <= 1.25


@pytest.mark.parametrize(
    ("name", "spec", "message"),
    [
        (
            "train",
            {"crop": [200, 120]},
            "200x120, smaller than the crop of 120 across and 200 down",
        ),
        ("train", {"crop": [32, 64], "augment": ["transpose"]}, "needs a square crop"),
        ("train", {"crop": "32x64"}, r"crop: expected one side, or \[height, width\]"),
        ("train", {"crop": [32, 0]}, "crop: expected greater than or equal to 1"),
        ("train", {"downscale": 2}, "downscale: expected less than or equal to 1"),
        ("valid", {"downscale": 0.5}, "valid loaders do not take it"),
    ],
)
def test_a_crop_that_cannot_be_is_refused(name, spec, message):
    with pytest.raises(InputError, match=message):
        build_loader(name, {"path": "a.png"} | spec)


@pytest.mark.slow
def test_a_run_trains_on_such_crops_and_each_side_is_checked(tiny, capsys):
    train = ["train", "--config", str(tiny), "loaders.train.downscale=[0.75,0.5]"]
    assert main([*train, "loaders.train.crop=[64,100]"]) == 2
    assert "Use a multiple of 64" in capsys.readouterr().err
    assert main([*train, "loaders.train.crop=[64,128]"]) == 0
    assert load_config("runs/tiny/config.yaml").data["loaders"]["train"]["crop"] == [64, 128]
    assert load_config(tiny, ["loaders.train.crop=[64,64]"]).data == load_config(tiny).data
