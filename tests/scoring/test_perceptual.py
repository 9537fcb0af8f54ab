"""The perceptual metrics in results, runs and comparisons. tests/perceptual has their values."""

import json
from pathlib import Path

import clips
import numpy as np
import pytest
import skimage.data
import torch
from helpers import record, rows
from PIL import Image

from compressai_runner import METRICS, InputError, bd_rate, evaluate, report
from compressai_runner.media.clips.reading import open_clip
from compressai_runner.media.images.reading import read_image
from compressai_runner.perceptual import inception, scores, sets
from compressai_runner.perceptual.vmaf import Vmaf

CPU = torch.device("cpu")


def write_photos(count, side):
    Path("photos").mkdir()
    for n in range(count):
        piece = skimage.data.astronaut()[60 * n : 60 * n + side, 150 : 150 + side]
        Image.fromarray(piece).save(f"photos/{n}.png")


def pixels_in(folder):
    return [read_image(file).pixels for file in sorted(Path(folder).glob("**/*.png"))]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_lpips_and_dists_are_measured_on_request_and_name_their_weights(workers):
    write_photos(2, 48)
    assert "lpips" not in evaluate("jpeg:20", "photos")["results"]
    result = evaluate("jpeg:20", "photos", metrics=["LPIPS", "dists"], keep="k", workers=workers)
    pairs = list(zip(pixels_in("photos"), pixels_in("k"), strict=True))
    for name in ("lpips", "dists"):
        expected = [scores.score(name, *pair, CPU) for pair in pairs]
        assert [row[name] for row in result["images"]] == pytest.approx(expected)
        assert result["results"][name] == pytest.approx([np.mean(expected)])
        assert "timm/vgg16.tv_in1k" in result["protocol"]["perceptual"][name]["weights"]


@pytest.mark.slow
def test_fid_and_kid_are_of_the_whole_set_say_that_it_is_small_and_are_kept(capsys, monkeypatch):
    write_photos(3, 256)
    arguments = {"metrics": ["fid", "kid"], "keep": "k", "workers": 2}
    result = evaluate("jpeg:5", "photos", "a.json", **arguments)
    real, fake = (
        torch.cat([inception.patch_features(each, CPU) for each in pixels_in(folder)])
        for folder in ("photos", "k")
    )
    assert result["results"]["fid"] == pytest.approx([sets.fid(real, fake)], rel=1e-4)
    assert result["results"]["kid"] == pytest.approx([sets.kid(real, fake)], rel=1e-4)
    assert "fid" not in result["images"][0]
    facts = result["protocol"]["perceptual"]["fid"]
    assert facts["patches"] == 3 and "not comparable" in facts["note"]
    assert facts["too_small"] in " ".join(capsys.readouterr().err.split())

    calls, features = [], inception.patch_features
    monkeypatch.setattr(inception, "patch_features", lambda *a: calls.append(1) or features(*a))
    more = evaluate("jpeg:5,50", "photos", "a.json", **arguments)["results"]["fid"]
    assert more[0] == result["results"]["fid"][0] > more[1] and len(calls) == 6
    Path("photos/2.png").unlink()
    fewer = evaluate("jpeg:5", "photos", "a.json", force=True, **arguments)
    assert fewer["results"]["fid"] != more[:1]


def test_vmaf_is_measured_for_each_frame_of_a_clip():
    clips.write("clips/a_80x64_30fps.yuv", clips.moving(4))
    result = evaluate("x264:30,45", "clips", metrics=["vmaf"], keep="k", workers=2)
    original = open_clip(Path("clips/a_80x64_30fps.yuv"), "a")
    (file,) = Path("k", result["points"][0]["kept"]).glob("*.y4m")
    with Vmaf(original.form) as vmaf:
        for pair in zip(original.frames(), open_clip(file, "b").frames(), strict=True):
            vmaf.add(*pair)
        expected = vmaf.finish()
    assert [frame["vmaf"] for frame in result["images"][0]["frames"]] == pytest.approx(expected)
    low, high = result["results"]["vmaf"]
    assert low == pytest.approx(np.mean(expected)) and low < high


def test_a_metric_of_the_other_medium_is_refused():
    write_photos(1, 48)
    clips.write("clips/a_80x64_30fps.yuv", clips.moving())
    with pytest.raises(InputError, match="vmaf is a measure of video"):
        evaluate("jpeg:20", "photos", metrics=["vmaf"])
    with pytest.raises(InputError, match="fid is a measure of images"):
        evaluate("x264:30", "clips", metrics=["fid"])


@pytest.mark.parametrize("name", ["lpips", "FID", "psnr", "ms_ssim", "max-error", "bpp"])
def test_a_metric_cannot_take_a_built_in_name(name):
    with pytest.raises(ValueError, match=f"Choose another name, such as 'my-{name}'"):
        METRICS.register(name)


@pytest.mark.slow
def test_a_run_logs_and_ranks_by_the_metrics_that_its_loader_names(train):
    write_photos(2, 48)
    keys = "loaders.infer={path: photos, every: 1}", "callbacks.best.monitor=infer.dists"
    with pytest.raises(InputError, match=r"there is no 'infer\.dists'"):
        train(*keys)
    with pytest.raises(InputError, match=r"loaders\.infer\.metrics: vmaf is a measure of video"):
        train(*keys, "loaders.infer.metrics=vmaf")
    runner = train(*keys, "loaders.infer.metrics=[dists, fid]")
    logged = [row["dists"] for row in rows("runs/tiny", loader="infer")]
    assert record("runs/tiny")["best"]["value"] == min(logged) < max(logged)
    assert runner.results["infer"]["results"]["dists"] == pytest.approx(logged[-1:])
    assert runner.results["infer"]["results"]["fid"] == [None]  # no image holds a patch
    assert len(list(Path("runs/tiny").glob("**/rate_distortion_dists*"))) == 2


def test_a_bd_rate_in_a_lower_is_better_metric_needs_the_same_weights():
    write_photos(2, 48)
    anchor = evaluate("jpeg:10,30,60,90", "photos", "a.json", metrics=["lpips"], workers=1)
    for name, values in (("fid", [90, 50, 30, 20]), ("kid", [0.03, 0.01, -0.01, -0.02])):
        anchor["results"][name] = values
    Path("a.json").write_text(json.dumps(anchor))
    anchor["name"], anchor["results"]["bpp"] = "half", [r / 2 for r in anchor["results"]["bpp"]]
    Path("b.json").write_text(json.dumps(anchor))
    for name in ("lpips", "fid", "kid"):
        found = bd_rate("a.json", "b.json", metric=name)
        assert found.rate == pytest.approx(-50) and not found.left_out
    page = report("b.json", "a.json", "report", crops=False).read_text()
    assert all(f"{name} (lower is better)" in page for name in ("LPIPS", "FID", "KID"))
    assert "timm/vgg16.tv_in1k" in page
    anchor["protocol"]["perceptual"]["lpips"]["weights"] = "mine.pth, sha256 0123"
    Path("b.json").write_text(json.dumps(anchor))
    with pytest.raises(InputError, match="same weights"):
        bd_rate("a.json", "b.json", metric="lpips")
