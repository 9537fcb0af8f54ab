"""Folders of numbered images, which are scored as RGB clips."""

from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio
from small_ssf import Small

from compressai_runner import InputError, evaluate, report
from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.media.clips.colour import Colour
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.reading import open_clip
from compressai_runner.scoring.scorer import Scorer


def put(folder, numbers=(8, 9, 10), width=80):
    Path(folder).mkdir(parents=True, exist_ok=True)
    frames = [skimage.data.coffee()[100 + n :, 200 + 2 * n :][:64, :width] for n in numbers]
    for number, frame in zip(numbers, frames, strict=True):
        Image.fromarray(frame).save(f"{folder}/im{number}.png")
    return frames


@pytest.mark.parametrize("matrix", ["bt709", "bt601", "bt2020"])
@pytest.mark.parametrize("limited", [False, True])
def test_the_planes_hold_the_frames_without_loss(matrix, limited):
    values = torch.tensor([*range(0, 250, 3), 253, 254, 255])
    rgb = torch.cartesian_prod(values, values, values).T.reshape(3, len(values), -1) / 255
    form = ClipFormat(rgb.shape[2], rgb.shape[1], "444", 10, is_from_rgb=True)
    colour = Colour(form, matrix, limited)
    assert torch.equal(colour.to_rgb(colour.to_planes(rgb)), rgb)


def test_each_folder_is_a_clip_whose_psnr_is_of_its_own_8_bit_pixels():
    frames, _ = put("data/a_80x64_50"), put("data/b", (1, 2))
    result = evaluate("x264:24", "data", keep="kept", workers=1)
    first, second = result["images"]
    facts = [first[key] for key in ("name", "chroma", "bit_depth", "frame_count", "frame_rate")]
    assert facts == ["a_80x64_50", "rgb", 8, 3, 50] and second["frame_count"] == 2
    (kept,) = Path("kept").rglob("a_*.y4m")
    clip = open_clip(kept, "kept")
    for row, original, planes in zip(first["frames"], frames, clip.frames(), strict=True):
        rgb = Colour(clip.form, "bt709", False).to_rgb(planes).permute(1, 2, 0).numpy()
        decoded = np.clip(np.round(255 * rgb), 0, 255).astype(np.uint8)
        assert 30 < row["psnr-rgb"] == pytest.approx(peak_signal_noise_ratio(original, decoded))
    assert evaluate("x264:24", "data/b")["images"][0]["bytes"] == second["bytes"]


def test_a_model_is_given_the_frames_own_pixels_in_the_order_of_their_numbers():
    frames, model, seen = put("clip"), Small().eval(), []
    model.update()
    encode = model.encode_keyframe
    model.encode_keyframe = lambda x: seen.append(x) or encode(x)
    scorer = Scorer([codec := LearnedVideoCodec(model)], ["psnr-rgb"], intra_period=1)
    scorer.add(scorer.medium.open(Path("clip"), "clip"))
    for x, frame in zip(seen[-3:], frames, strict=True):
        expected = torch.from_numpy(frame.copy()).permute(2, 0, 1) / 255
        assert torch.equal(codec.padding.crop(x[0], 64, 80), expected)


@pytest.mark.slow
def test_a_report_measures_an_anchor_on_the_frames_and_shows_crops():
    put("data/a")
    evaluate("x264:24,36", "data", "ours.json", workers=1)
    page = report("ours.json", "x264:22,38:tune=psnr", "out").read_text()
    assert "x264 (psnr)" in page and "pixels from (" in page and "has no crops" not in page


@pytest.mark.parametrize(
    ("numbers", "width", "message"),
    [
        ((13,), 80, "im13.png is out of sequence"),
        ((11,), 96, "im8.png and im11.png differ in size"),
    ],
)
def test_a_folder_that_is_not_one_clip_is_refused(numbers, width, message):
    put("data"), put("data", numbers, width)
    with pytest.raises(InputError, match=message):
        evaluate("x264:30", "data")
    with pytest.raises(InputError, match="names only some of the images"):
        evaluate("x264:30", "data/im8.png")
