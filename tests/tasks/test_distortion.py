"""`task.distortion` as a weighted sum."""

import functools
from pathlib import Path

import pytest
import torch
from coding import photo
from compressai.models import ScaleHyperprior
from compressai.models.vbr import ScaleHyperpriorVbr
from helpers import checkpoint, rows
from pytorch_msssim import ms_ssim
from small_ssf import Small

from compressai_runner import ImageTask, InputError, evaluate, export
from compressai_runner.codecs.learned.losses import RateDistortion
from compressai_runner.perceptual import distances
from compressai_runner.support import snapshot
from compressai_runner.tasks.variable_rate import VariableRateTask
from compressai_runner.tasks.video import VideoTask
from compressai_runner.training.step.graph_guards import GraphGuards

CPU = torch.device("cpu")
loaded = functools.cache(distances.load_distance)


@pytest.fixture(autouse=True)
def loaded_once(monkeypatch):
    monkeypatch.setattr(distances, "load_distance", loaded)


def scored(distortion, lmbda, side=32, channels=3):
    x = photo(side, side)[None, :channels] / 255
    x_hat = (x.roll(1, 3) * 0.9).requires_grad_()
    return RateDistortion(lmbda, distortion)({"x_hat": x_hat, "bpp": 0.25}, x), x_hat, x


def test_the_loss_is_the_documented_sum_and_has_its_gradient():
    found, x_hat, x = scored({"mse": 2, "LPIPS": 0.5, "dists": 0.25}, 0.01)
    mse = (x_hat - x).square().mean()
    lpips, dists = (loaded(name, CPU)(x_hat, x)[0] for name in ("lpips", "dists"))
    loss = 0.25 + 0.01 * (2 * 65025 * mse + 250 * lpips + 125 * dists)
    expected = {"loss": loss, "bpp_loss": torch.tensor(0.25), "mse": mse}
    torch.testing.assert_close(found, expected | {"lpips": lpips, "dists": dists})
    gradients = (torch.autograd.grad(each, x_hat) for each in (found["loss"], loss))
    torch.testing.assert_close(*gradients)


def test_lambda_is_on_the_scale_of_ms_ssim_only_without_mse():
    mixed, x_hat, x = scored({"mse": 0, "ms_ssim": 1}, 0.013, side=161)
    error = 1 - ms_ssim(x_hat, x, data_range=1).item()
    assert mixed["loss"].item() == pytest.approx(0.25 + 16.64 * error, rel=1e-5)
    assert mixed["mse"] > 0  # logged, though it has no weight
    alone, *_ = scored({"ms-ssim": 2}, 16.64, side=161)
    assert alone["loss"].item() == pytest.approx(0.25 + 2 * 16.64 * error, rel=1e-5)


def test_one_band_is_gray_and_other_numbers_of_bands_are_refused():
    found, x_hat, x = scored("lpips", 0.01, channels=1)
    gray = loaded("lpips", CPU)(x_hat.repeat(1, 3, 1, 1), x.repeat(1, 3, 1, 1))
    assert found["loss"].item() == pytest.approx(0.25 + 5 * gray.item())
    task = ImageTask(ScaleHyperprior(4, 4), distortion={"mse": 1, "dists": 1}, channels=6)
    with pytest.raises(
        InputError, match=r"task.distortion: dists is for RGB or gray images, not 6"
    ):
        task.check({"train": []})


def test_variable_rate_and_video_take_weights_too():
    weights, x = {"mse": 1, "lpips": 0.5}, photo(32, 32)[None] / 255
    levels = VariableRateTask(ScaleHyperpriorVbr(4, 4).eval(), levels=[3], distortion=weights)
    video = VideoTask(Small().eval(), distortion=weights)
    with torch.no_grad():
        for found in (levels.loss(x), video.loss([x, x])):
            distortion = 65025 * found["mse"] + 250 * found["lpips"]
            torch.testing.assert_close(found["loss"], found["bpp_estimate"] + 0.013 * distortion)


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
def test_the_frozen_network_is_neither_stored_nor_copied_nor_needed_to_code(
    train, monkeypatch, photos
):
    copied, restorer = [], snapshot._tensor_restorer
    monkeypatch.setattr(snapshot, "_tensor_restorer", lambda t: copied.append(t) or restorer(t))
    keys = ["task.type=adversarial", "task.distortion.lpips=0.5", "callbacks.ema={}", "steps=1"]
    keys += ["loaders.train.batch_size=1", "loaders.valid={limit: 1, crop: 32}"]
    runner = train(*keys)
    assert all(row["lpips"] > 0 for row in rows("runs/tiny") if "mse" in row)
    frozen = set(loaded("lpips", CPU).parameters())
    guarded = [tensor for _, tensor in GraphGuards({"task": runner.task}).tensors]
    assert copied and guarded and frozen.isdisjoint([*copied, *guarded])
    assert all(p.grad is None for p in frozen)
    export("runs/tiny", "tiny.bundle")
    assert Path("runs/tiny/checkpoints/last.pt").stat().st_size < 5e6  # VGG-16 has 59 MB
    assert Path("tiny.bundle").stat().st_size < 1e6
    own = sum(p.numel() for p in ScaleHyperprior(8, 12).parameters())
    assert checkpoint("runs/tiny")["hparams"]["stats"]["num_params"] == own

    def missing(name, device):
        raise InputError("its weights are missing.")

    monkeypatch.setattr(distances, "load_distance", missing)
    export("runs/tiny", "tiny.bundle")
    assert evaluate("runs/tiny", photos / "test" / "0.png", metrics=["psnr-rgb"])["images"]
    with pytest.raises(InputError, match=r"task.distortion: its weights are missing"):
        train(*keys, "name=other")
    assert not Path("runs/other").exists()


def test_images_that_are_too_small_are_refused(train):
    with pytest.raises(InputError, match=r"loaders.valid: LPIPS needs sides over 15 pixels"):
        train("task.distortion=lpips", "loaders.train=null", "loaders.valid.crop=8")
