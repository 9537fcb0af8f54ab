"""The built-in model `lapped-dct`, and its variable-rate sibling."""

import math
from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import scipy.stats
import torch
from coding import photo, ready, save
from helpers import QUIET, Crash, CrashAfter, assert_identical, checkpoint

from compressai_runner import MODELS, CompressionRunner, InputError, load_config, run_config
from compressai_runner.cli import main
from compressai_runner.codecs.learned.coding import tiles
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.opening.loading import load_bundle, load_codec
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.media.item import Picture
from compressai_runner.models.built_in.lapped import LappedDct, LappedDctVbr
from compressai_runner.models.built_in.lapped_context import LaplaceConditional
from compressai_runner.models.built_in.lapped_transform import (
    Analysis,
    Synthesis,
    lowest_frequencies,
)
from compressai_runner.models.weights.architectures import is_stock
from compressai_runner.tasks.checks.plan import Plan
from compressai_runner.tasks.image import ImageTask
from compressai_runner.tasks.variable_rate import VariableRateTask

PIXELS = photo(64, 128)
X = PIXELS[None] / 255


def stirred(cls=LappedDct, M=40):
    """Untrained, but with every weight in use, so that the scales depend on the earlier passes."""
    model = cls(4, M)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.03 * torch.randn(parameter.shape, generator=generator)
    return ready(model)


def psnr(a, b):
    return 10 * math.log10(255**2 / (a.float() - b.float()).square().mean())


def test_one_block_gets_scipys_dct_over_colours_rows_and_columns():
    block = X[..., :16, :16]
    expected = scipy.fft.dctn(block[0].numpy() - 0.5, norm="ortho").flatten()
    found = Analysis(768)(block).detach().flatten()
    np.testing.assert_allclose(found, expected[lowest_frequencies(768)[0]], atol=1e-5)


def test_the_mean_colour_comes_first_and_then_the_lowest_frequencies_of_brightness():
    assert lowest_frequencies(9)[0].tolist() == [0, 256, 512, 1, 16, 17, 2, 32, 18]


@pytest.mark.parametrize("size", [(16, 16), (16, 48), (64, 128)])
def test_with_all_coefficients_the_synthesis_inverts_the_analysis(size):
    x = X[..., : size[0], : size[1]]
    torch.testing.assert_close(Synthesis(768)(Analysis(768)(x)), x, rtol=0, atol=1e-5)


def test_the_overlap_keeps_a_flat_image_in_the_means_and_smooths_a_ramp_of_them():
    assert Analysis(768)(torch.full((1, 3, 48, 48), 0.9))[:, 1:].abs().max() < 1e-5
    ramp = torch.linspace(0, 1, 96).expand(1, 3, 16, 96)
    jumps = Synthesis(3)(Analysis(3)(ramp)).diff()[..., 16:-16]
    assert jumps.abs().max() < 0.25 * 16 / 95  # blocks alone would jump by 16 of the ramp's steps


def test_the_likelihoods_are_those_of_scipys_laplace_distribution():
    symbols, scales = torch.tensor([0.0, 0, -1, 3, -40]), torch.tensor([0.11, 2, 0.5, 4, 100])
    laplace = scipy.stats.laplace(scale=scales.numpy() / 2)
    expected = laplace.cdf(symbols.numpy() + 0.5) - laplace.cdf(symbols.numpy() - 0.5)
    np.testing.assert_allclose(LaplaceConditional().eval()(symbols, scales)[1], expected, rtol=1e-4)


@pytest.mark.parametrize(("coder", "M"), [("portable", 160), ("fast", 3), ("own", 12)])
def test_a_file_has_the_size_and_the_picture_that_forward_predicts(coder, M):
    codec = LearnedCodec(stirred(M=M)).using(coder)
    encoded, estimate = codec.encode(PIXELS), codec.estimate(PIXELS)
    assert encoded.payload_bytes == pytest.approx(estimate.bits / 8, rel=0.02, abs=10)
    assert (codec.decode(encoded.data).int() - estimate.reconstruction).abs().max() <= 1
    assert codec.scheme.float64 == (coder == "portable")


@torch.no_grad()
def test_a_batch_is_coded_image_by_image_and_only_once_there_are_tables():
    model, batch = stirred(), torch.cat(X[..., :16, :96].chunk(2, dim=3))
    decoded = model.decompress(**model.compress(batch))["x_hat"]
    torch.testing.assert_close(decoded, model(batch)["x_hat"].clamp(0, 1))
    with pytest.raises(ValueError, match="update"):
        LappedDct(4, 12).compress(X)


def test_training_sees_the_real_rate_and_picture():
    model = stirred()
    torch.testing.assert_close(model.train()(X), model.eval()(X))


@pytest.mark.parametrize(("lmbda", "sign"), [(0.0003, 1), (0.2, -1)])
def test_the_gain_is_pulled_towards_that_of_the_lambda(lmbda, sign):
    model = LappedDct(4, 320)
    ImageTask(model, lmbda=lmbda).loss(X)["loss"].backward()
    assert model.log_gain.grad.sign() == sign


def test_each_level_takes_more_bytes_for_a_better_picture():
    codec = VariableRateCodec(ready(LappedDctVbr(4, 320)))
    files = [codec.at(level).encode(PIXELS).data for level in (0, 2.5, 3, 7)]
    scores = [psnr(codec.decode(file), PIXELS) for file in files]
    assert (np.diff(list(map(len, files))) > 0).all() and (np.diff(scores) > 0).all()
    assert scores[-1] > 35


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "task"), [(LappedDct, ImageTask), (LappedDctVbr, VariableRateTask)]
)
def test_it_passes_the_check_that_a_users_subclass_gets(cls, task):
    subclass = type("Mine", (cls,), {"__module__": __name__})(4, 12)
    assert is_stock(cls(4, 12)) and not is_stock(subclass)
    assert task(subclass).check_model(Plan({}, True, "infer")) == []


def test_a_large_image_is_coded_in_tiles_with_the_same_picture(monkeypatch):
    pixels, codec = photo(256, 320), LearnedCodec(stirred()).using("portable")
    whole = codec.estimate(pixels).reconstruction
    monkeypatch.setattr(tiles, "MAX_WHOLE", 50_000)
    monkeypatch.setattr(tiles, "TILE", 128)
    assert psnr(codec.decode(codec.encode(pixels).data).float() + 1e-3, whole) > 55
    assert [each.module for each in codec._tiles.transforms] == [codec.model.g_a, codec.model.g_s]


def test_its_operations_are_counted():
    counted = LearnedCodec(stirred()).complexity(Picture("face", PIXELS))
    # For each of a pixel's colours: a product with 3 colours, and two with 16 pixels for the DCT.
    assert 3 * (3 + 2 * 16) < 1000 * counted["kmacs_decoder"] < 300


@pytest.mark.parametrize("given", [{"M": 2}, {"M": 769}, {"N": 0}, {"N": 10**6}])
def test_a_size_out_of_range_is_named(given):
    with pytest.raises(InputError, match=rf"model\.{next(iter(given))}: expected"):
        MODELS.build({"type": "lapped-dct"} | given, "model")


def test_bare_weights_show_their_sizes():
    torch.save(stirred().state_dict(), path := Path("bare.pt"))
    assert load_codec(path, "lapped-dct").model.log_channel_gains.shape == (40,)


@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one(photos):
    def train(folder, **callbacks):
        CompressionRunner().train(
            model={"type": "lapped-dct", "N": 4, "M": 12},
            loaders={"train": {"path": str(photos), "crop": 64, "batch_size": 1, "workers": 0}},
            optimizer={"net": "adam"},
            steps=4,
            steps_per_epoch=2,
            logdir=folder,
            callbacks=QUIET | callbacks,
            loggers={"tensorboard": None},
        )

    train("whole")
    with pytest.raises(Crash):
        train("broken", crash=CrashAfter(3))
    train("broken")
    assert_identical(checkpoint("broken")["models"], checkpoint("whole")["models"])


@pytest.mark.slow
@pytest.mark.parametrize("preset", [["studies/small", "sweep=null"], ["variable-rate"]])
def test_a_presets_run_and_bundle_open_with_no_flag_for_code(preset, untried_exports, capsys):
    quiet = [f"callbacks.{name}=null" for name in QUIET]
    quiet += [f"{key}=null" for key in ("loaders.valid", "loaders.infer", "loggers.aim")]
    small = ["name=run", "model.N=8", "model.M=12", "steps=2", "loaders.train.workers=0"]
    run_config(load_config(preset[0], [*preset[1:], *small, *quiet]))
    assert load_codec(Path("runs/run"), run_code=False).model.context.width == 8
    assert main(["export", "runs/run", "--out", "codec.bundle"]) == 0
    assert main(["encode", "codec.bundle", str(save(PIXELS, "face.png")), "face.bin"]) == 0
    assert psnr(load_bundle("codec.bundle").decode(Path("face.bin").read_bytes()), PIXELS) > 20
    printed = "".join(capsys.readouterr())
    assert "--import" not in printed and "warning" not in printed
