"""The linear start of a model by itself. tests/training/test_linear_runs.py has it in runs."""

import math

import numpy as np
import pytest
import scipy.fft
import skimage.data
import torch
import torch.nn.functional as F
from compressai.entropy_models import EntropyBottleneck
from compressai.layers import GDN, ResidualBlock, conv1x1, conv3x3, subpel_conv3x3
from compressai.models import ScaleHyperprior
from compressai.models.utils import conv, deconv
from compressai.registry import MODELS
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from compressai_runner import ImageTask
from compressai_runner.models.linear_start.path import UnsuitedError
from compressai_runner.models.linear_start.start import start_linear
from compressai_runner.tasks.variable_rate import VariableRateTask


def crops(photo, side=64):
    pixels = torch.from_numpy(photo).permute(2, 0, 1)[:, :256, :384] / 255
    return pixels.unfold(1, side, side).unfold(2, side, side).flatten(1, 2).transpose(0, 1)


TRAIN, TEST = crops(skimage.data.coffee()), crops(skimage.data.chelsea())


def started(model, task=ImageTask, steps=0, images=TRAIN, **keys):
    task = task(model, **keys)
    facts = start_linear(model, lambda batch: task.loss(batch)["loss"], images.split(8), steps)
    return task, facts


@torch.no_grad()
def psnr(task, images=TEST):
    task.model.eval()
    return -10 * math.log10(task.loss(images)["mse"])


def psnr_of_dct(images, count, side=16):
    """Keeps the `count` strongest coefficients of a DCT over the colours and a block."""
    blocks = F.unfold(images, side, stride=side).mT.reshape(-1, 3, side, side).numpy()
    energies = (scipy.fft.dctn(blocks, axes=(1, 2, 3), norm="ortho") ** 2).mean(0)
    return -10 * math.log10(np.sort(energies, axis=None)[:-count].sum() / energies.size)


class Codec(nn.Module):
    def __init__(self, down, up, latents):
        super().__init__()
        self.down, self.up = nn.ModuleList(down), nn.ModuleList(up)
        self.density = EntropyBottleneck(latents)

    def forward(self, x):
        for layer in self.down:
            x = layer(x)
        x, likelihoods = self.density(x)
        for layer in self.up:
            x = layer(x)
        return {"x_hat": x, "likelihoods": {"y": likelihoods}}


def shuffling(bands=3, kind=Codec):
    """It keeps all of each 4x4 block, so its only error is the quantiser's."""
    wide = 16 * bands
    down, up = (
        [nn.PixelUnshuffle(4), conv1x1(wide, wide)],
        [conv1x1(wide, wide), nn.PixelShuffle(4)],
    )
    return kind(down, up, wide)


SIZES = {
    "bmshj2018-factorized": {"N": 16, "M": 16},
    "bmshj2018-factorized-relu": {"N": 16, "M": 16},
    "bmshj2018-hyperprior": {"N": 16, "M": 16},
    "mbt2018-mean": {"N": 16, "M": 16},
    "mbt2018": {"N": 16, "M": 16},
    "cheng2020-anchor": {"N": 16},
    "cheng2020-attn": {"N": 16},
    "cheng2020-anchor-checkerboard": {"N": 16},
    "elic2022-official": {"N": 16, "M": 16, "groups": [4, 12]},
    "elic2022-chandelier": {"N": 16, "M": 16, "groups": [4, 12]},
}


@pytest.mark.parametrize("name", SIZES)
def test_compressais_architectures_start_about_as_good_as_a_dct_of_their_size(name):
    model = MODELS[name](**SIZES[name])
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    task, facts = started(model, lmbda=0.05, steps=2)
    assert (facts.block, facts.channels) == (16, 16)
    assert facts.is_lapped == (not name.startswith("cheng"))
    assert psnr(task) > psnr_of_dct(TEST, 16) - 2
    assert {key: value.shape for key, value in model.state_dict().items()} == shapes


UNUSUAL = {
    "4x4 kernels and GELU": lambda: Codec(
        [nn.Conv2d(3, 16, 4, 2, 1), nn.GELU(), nn.Conv2d(16, 16, 4, 2, 1)],
        [nn.ConvTranspose2d(16, 16, 4, 2, 1), nn.SiLU(), nn.ConvTranspose2d(16, 3, 4, 2, 1)],
        16,
    ),
    "one step down, and two up": lambda: Codec(
        [nn.Conv2d(3, 16, 4, 4), ResidualBlock(16, 16), nn.Conv2d(16, 16, 3, padding="same")],
        [subpel_conv3x3(16, 12, 2), nn.ReLU(), subpel_conv3x3(12, 3, 2)],
        16,
    ),
    "shuffles between layers": lambda: Codec(
        [conv3x3(3, 8), nn.PixelUnshuffle(2), conv3x3(32, 12), conv(12, 16)],
        [conv3x3(16, 48), nn.PixelShuffle(2), GDN(12, inverse=True), deconv(12, 3)],
        16,
    ),
    "no biases": lambda: Codec(
        [nn.Conv2d(3, 16, 4, 4, bias=False)], [nn.ConvTranspose2d(16, 3, 4, 4, bias=False)], 16
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", UNUSUAL)
def test_layers_are_found_whatever_their_names_and_order(name):
    task, facts = started(UNUSUAL[name](), lmbda=10)
    assert facts.block == 4
    assert psnr(task) > psnr_of_dct(TEST, 16, side=4) - 8 > 30


@settings(max_examples=8)
@given(st.floats(0.01, 0.2), st.integers(1, 3), st.sampled_from([1, 255, (-1, 1)]))
def test_the_quantiser_step_is_theorys_for_the_lambda_bands_and_range(lmbda, bands, pixel_range):
    torch.manual_seed(0)
    images, keys = torch.rand(16, bands, 32, 32), {"channels": bands, "pixel_range": pixel_range}
    task, _ = started(shuffling(bands), images=images, lmbda=lmbda, pad_multiple=4, **keys)
    # A sample costs -log2(step) bits, and adds step^2 / 12 to the error of its band.
    step = 1.25 * math.sqrt(6 * bands / (math.log(2) * lmbda * 255**2))
    assert psnr(task, images) == pytest.approx(-10 * math.log10(step**2 / 12), abs=1)


def test_a_models_own_loss_may_weigh_the_rate_instead():
    class WeighsRate(Codec):
        def forward(self, x):
            output = super().forward(x)
            bpp = -output["likelihoods"]["y"].log2().sum() / x[:, 0].numel()
            mse = F.mse_loss(output["x_hat"], x)
            return output | {"loss": bpp / (0.05 * 255**2) + mse, "mse": mse}

    own, _ = started(shuffling(kind=WeighsRate), own_loss=True)
    usual, _ = started(shuffling(), lmbda=0.05)
    assert psnr(own) == pytest.approx(psnr(usual), abs=0.2)


@pytest.mark.parametrize("level", [0, 5])
def test_a_variable_rate_model_starts_right_whichever_level_is_drawn(level):
    model = MODELS["bmshj2018-hyperprior-vbr"](N=16, M=16)
    started(model, VariableRateTask, levels=[level])
    fixed, _ = started(ScaleHyperprior(16, 16), lmbda=model.lmbda[2])
    with torch.no_grad():
        ratio = (model.g_a(TEST) * model.Gain[2])[:, 0].std() / fixed.model.g_a(TEST)[:, 0].std()
    assert ratio == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["bmshj2018-factorized", "mbt2018", "cheng2020-attn"])
def test_the_fit_lowers_the_rate_and_leaves_the_transforms_alone(name):
    rates, weights = [], []
    for steps in (0, 15):
        torch.manual_seed(0)
        task, _ = started(model := MODELS[name](**SIZES[name]), steps=steps)
        model.eval()
        rates.append(task.loss(TEST)["bpp_estimate"].item())
        weights.append([*model.g_a.parameters(), *model.g_s.parameters()])
    assert rates[1] < 0.9 * rates[0]
    assert all(map(torch.equal, *weights))


@pytest.mark.slow
def test_the_fit_leaves_none_of_a_hyperpriors_scales_dead():
    started(model := ScaleHyperprior(16, 16), steps=100)
    with torch.no_grad():
        scales = model.h_s(model.h_a(model.g_a(TRAIN).abs()))
    assert (scales.amax((0, 2, 3)) > 0).all()


class Squashed(Codec):
    def forward(self, x):
        output = super().forward(x)
        return output | {"x_hat": output["x_hat"].sigmoid()}


def around(layer, kind=Codec):
    return kind([conv(3, 12), layer, conv(12, 16)], [deconv(16, 12), deconv(12, 3)], 16)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: around(nn.GroupNorm(1, 12)), "down.1, a GroupNorm"),
        (lambda: around(nn.Conv2d(12, 12, 3, padding=1, groups=12)), "down.1, a Conv2d"),
        (lambda: around(nn.InstanceNorm2d(12)), "between down.0 and down.2"),
        (lambda: around(weight_norm(conv3x3(12, 12))), "x_hat is not the picture"),
        (lambda: around(nn.Sigmoid()), "between down.0 and down.2"),
        (lambda: around(nn.Identity(), Squashed), "x_hat is not the picture .* up.1"),
        (lambda: Codec([conv(3, 3), nn.AvgPool2d(2), conv(3, 8)], [deconv(8, 3)], 8), "down.2"),
    ],
)
def test_a_model_that_cannot_hold_it_is_refused_by_the_name_of_a_layer(build, reason):
    model = build()

    def loss(batch):
        output = model(batch)
        error = F.mse_loss(F.interpolate(output["x_hat"], 64), batch)
        return 800 * error - output["likelihoods"]["y"].log2().sum() / batch[:, 0].numel()

    with pytest.raises(UnsuitedError, match=reason):
        start_linear(model, loss, TRAIN.split(8), 0)
