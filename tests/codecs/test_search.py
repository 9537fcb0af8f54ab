"""The search at encode time. Losses are worked out here, from files and their decoded pixels."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from coding import lively, photo, ready, save
from compressai.models import ScaleHyperprior
from helpers import REPO, checkpoint
from pytorch_msssim import ms_ssim
from small_ssf import Small

from compressai_runner import evaluate, export, load_bundle
from compressai_runner.cli import main
from compressai_runner.codecs.learned.coding import tiles
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.search.descent import quantiser_steps
from compressai_runner.codecs.learned.search.rounding import Rounding, about_last_means, soft_round
from compressai_runner.codecs.learned.search.settings import searching
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.codecs.sources import open_source
from compressai_runner.models.built_in.lapped import LappedDct, LappedDctVbr
from compressai_runner.models.restoring import rescale_activations
from compressai_runner.reports.report import report
from compressai_runner.support import memory
from compressai_runner.support.errors import InputError

pytestmark = pytest.mark.usefixtures("untried_exports")
LMBDA = 0.013


def searched(codec, steps=8, lmbda=LMBDA, distortion="mse"):
    return searching([codec], steps, lmbda, distortion)[0]


def error_of(decoder, data, pixels):
    peak = decoder.medium.samples.peak
    return ((decoder.decode(data).float() - pixels) / peak).square().mean().item()


def loss_of(decoder, data, pixels, lmbda=LMBDA):
    return 8 * len(data) / pixels[0].numel() + lmbda * 255**2 * error_of(decoder, data, pixels)


def gain(codec, pixels, lmbda=LMBDA, steps=8):
    """The share of the loss that a search saves. The plain codec decodes both files."""
    files = (each.encode(pixels).data for each in (codec, searched(codec, steps, lmbda)))
    before, after = (loss_of(codec, data, pixels, lmbda) for data in files)
    return 1 - after / before


def lapped(**keys):
    """It codes well without any training."""
    return LearnedCodec.from_task(ready(LappedDct(8, 96, keys.get("channels"))), keys)


def spread(model, side=64):
    """Make an untrained model's latents span a few integers, and its pictures a few levels."""
    with torch.no_grad():
        rescale_activations(model.eval(), lambda: model(photo(side, side)[None] / 255))
        synthesis = model.g_s if hasattr(model, "g_s") else model.dec
        last = [m for m in synthesis.modules() if hasattr(m, "out_channels")][-1]
        last.weight *= 0.05  # or most pixels would be clamped
        last.bias.fill_(0.5)
    return model


def gain_untrained(codec):
    """A photo is beyond a random decoder, so this codes a picture that the decoder has drawn."""
    return gain(codec, codec.decode(codec.encode(photo(64, 64)).data), lmbda=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "coder"),
    [
        ("bmshj2018-factorized", "own"),
        ("bmshj2018-hyperprior", "portable"),
        ("mbt2018", "portable"),
        ("cheng2020-attn", "fast"),
        ("mbt2018-mean-vbr", "fast"),
    ],
)
def test_compressais_models_get_a_lower_loss(name, coder):
    model, kind = ready(spread(lively(name))), LearnedCodec
    if "vbr" in name:  # whose offsets from the bins' centres are small once it is trained
        kind = VariableRateCodec
        model.QuantABCD[-1].weight.data.zero_()
        model.QuantABCD[-1].bias.data.fill_(0.05)
    assert gain_untrained(kind(model).using(coder)) > 0.1


@pytest.mark.slow
def test_models_with_their_own_rounding_get_a_lower_loss(monkeypatch, forget):
    for folder in ("windows", "checkerboard"):
        monkeypatch.syspath_prepend(REPO / "tests/papers" / folder)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    from two_pass.codec import TwoPassCodec
    from window_codec import WindowCodec, get_scale_table

    two_pass = spread(TwoPassCodec(SimpleNamespace(N=6, M=8, context=SimpleNamespace(kernel=3))))
    two_pass.update(get_scale_table())
    for codec in (
        LearnedCodec(ready(spread(lively("elic2022-official")))),
        LearnedCodec.from_task(ready(spread(WindowCodec(), 256)), {"pad_multiple": 256}),
        LearnedCodec(two_pass),
    ):
        assert gain_untrained(codec) > 0.2, type(codec.model)


def rounded_without_gradient(x):
    with torch.no_grad():
        symbols = x.round()
    return symbols + (x - x.detach())


@pytest.mark.parametrize(
    "written",
    [
        torch.round,
        lambda x: x.clone().round_(),
        lambda x: x + (x.round() - x).detach(),
        lambda x: torch.round(x) - x.detach() + x,
        rounded_without_gradient,
    ],
)
def test_each_way_to_write_a_rounding_gets_the_stand_ins_slope(written):
    x = torch.tensor([0.3, 1.7], requires_grad=True)
    with Rounding(torch.sin):
        y = written(x)
    assert torch.allclose(y, x.sin())
    assert torch.allclose(torch.autograd.grad(y.sum(), x)[0], x.cos())


def test_soft_rounding_hardens_into_rounding():
    x, generator = torch.tensor([-1.3, 0.1, 0.7]).repeat(500), torch.Generator().manual_seed(0)
    warm, cold = (soft_round(x, temperature, generator) for temperature in (1, 0.02))
    assert ((x.floor() <= warm) & (warm <= x.ceil())).all()
    assert (warm - x.round()).abs().mean() > 0.2
    assert torch.allclose(cold, x.round(), atol=1e-4)


@torch.no_grad()
def test_an_autoregressive_forward_comes_to_give_the_coders_picture():
    model, x = ready(spread(lively("mbt2018"))), photo(64, 64)[None] / 255
    coded = model.decompress(**model.compress(x))["x_hat"]
    assert (model(x)["x_hat"].clamp(0, 1) - coded).abs().max() > 0.05
    with about_last_means(model):
        for _ in range(17):  # a call settles at least one of the 16 positions
            x_hat = model(x)["x_hat"]
    assert torch.allclose(x_hat.clamp(0, 1), coded, atol=1e-3)


def test_the_steps_follow_a_levels_gain():
    codec = VariableRateCodec(ready(lively("bmshj2018-hyperprior-vbr")))
    for level in (0, 7):
        y, z = quantiser_steps(codec.at(level)).values()
        assert torch.allclose(y, 1 / codec.model.Gain[level]) and (z == 1).all()


@pytest.mark.slow
def test_a_search_repeats_and_leaves_the_model_and_the_random_state_alone():
    codec = lapped()
    plain, state = codec.encode(photo()).data, torch.get_rng_state()
    first = searched(codec).encode(photo()).data
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(5)
    with torch.inference_mode():
        assert searched(codec).encode(photo()).data == first != plain
    assert codec.encode(photo()).data == plain
    assert all(p.requires_grad and p.grad is None for p in codec.model.parameters())


def test_the_plain_file_is_kept_if_forward_misleads_the_search(capsys):
    codec = lapped()
    forward = codec.model.forward
    codec.model.forward = lambda x: (output := forward(x)) | {"x_hat": 1 - output["x_hat"]}
    assert searched(codec, 3).encode(photo()).data == codec.encode(photo()).data
    assert "no better file" in capsys.readouterr().err


def test_other_bands_depths_and_ranges_are_searched_in_their_own_units():
    codec = lapped(channels=1, peak=4095, pixel_range=[-1, 1], pad_side="bottom-right")
    assert gain(codec, photo()[:1].int() * 16, steps=12) > 0.05


@pytest.mark.slow
def test_each_distortion_is_best_served_by_its_own_search():
    codec, pixels = lapped(), photo(170, 170)
    for_mse = searched(codec).encode(pixels).data
    for_ms_ssim = searched(codec, 8, 16.0, "ms-ssim").encode(pixels).data

    def loss(data):
        similarity = ms_ssim(codec.decode(data)[None].float(), pixels[None].float())
        return 8 * len(data) / 170**2 + 16 * (1 - similarity)

    assert loss(for_ms_ssim) < loss(for_mse)
    assert loss_of(codec, for_mse, pixels) < loss_of(codec, for_ms_ssim, pixels)
    with pytest.raises(InputError, match="ms-ssim needs sides of 161"):
        searched(codec, 8, 16.0, "ms-ssim").encode(photo())


@pytest.mark.slow
def test_a_large_image_is_searched_in_windows_for_nearly_the_same_gain(monkeypatch):
    codec, pixels, widths = lapped(), photo(60, 350), []
    whole = gain(codec, pixels)
    monkeypatch.setattr(tiles, "TILE", 128)
    codec.model.g_s.register_forward_hook(
        lambda _, __, x_hat: widths.append(x_hat.shape[3]) if x_hat.requires_grad else None
    )
    assert gain(codec, pixels) > 0.9 * whole > 0.02
    assert max(widths) == 256


def test_a_search_is_refused_if_a_window_would_not_fit_into_memory(monkeypatch):
    codec = lapped()
    monkeypatch.setattr(memory, "free_memory", lambda *_: 2e7)
    codec.check_size(768, 512)
    with pytest.raises(InputError, match="a search in an image of 768x512 needs about"):
        searched(codec).check_size(768, 512)


def test_a_model_that_does_not_round_by_torch_is_refused():
    model = ready(ScaleHyperprior(4, 6))
    model.forward = lambda x: {"x_hat": model.g_s((model.g_a(x) + 0.5).floor()), "bpp": 1}
    with pytest.raises(InputError, match="finds no latents in ScaleHyperprior"):
        searched(LearnedCodec(model)).encode(photo())
    model.forward = lambda x: {"loss": model.g_a(x).round().sum()}
    with pytest.raises(InputError, match="that returns 'x_hat'"):
        searched(LearnedCodec(model)).encode(photo())


@pytest.fixture
def bare():
    torch.save(LappedDct(8, 96).state_dict(), "w.pth")
    save(photo(), "a.png")
    return "lapped-dct:w.pth"


@pytest.mark.slow
def test_one_rate_meets_a_size_below_the_plain_files_or_refuses(bare, capsys):
    export(bare, "b", task={"lmbda": LMBDA})
    limit = int(0.8 * len(load_bundle("b").encode(photo()).data))
    words = ["encode", "b", "a.png", "--search", "8", "--max-bytes"]
    assert main([*words[:3], "a.bin", *words[3:], str(limit)]) == 0
    assert 0.9 * limit < Path("a.bin").stat().st_size <= limit
    assert main(["decode", "b", "a.bin", "out.png"]) == 0
    with pytest.raises(InputError, match="found no file of 5 bytes"):  # as when alpha takes more
        load_bundle("b", search=1).encode_within(photo(), 5, beside=50)
    assert main([*words[:3], "b.bin", "--search", "2", "--max-bytes", "20"]) == 2
    assert "found no file of 20 bytes" in capsys.readouterr().err and not Path("b.bin").exists()


@pytest.mark.slow
def test_a_variable_rate_gives_a_better_picture_in_the_same_size():
    torch.save(LappedDctVbr(8, 96).state_dict(), "w.pth")
    export("lapped-dct-vbr:w.pth", "b", task={"type": "variable_rate", "lmbdas": [0.002, 0.256]})
    plain, codec = load_bundle("b"), load_bundle("b", search=8)
    assert codec.at(2.5).describe()["search"]["lmbda"] == pytest.approx(0.002 * 2**2.5)
    limit = len(plain.at(2).encode(photo()).data) + 10
    before, after = (c.encode_file(save(photo(), "a.png"), limit).data for c in (plain, codec))
    assert len(after) <= limit
    assert error_of(plain, after, photo()) < error_of(plain, before, photo())


def loss_searched(source, **keys):
    found = searching(open_source(source), 1, **keys)[0].describe()["search"]
    return found["lmbda"], found["distortion"]


@pytest.mark.slow
def test_a_run_and_its_bundle_know_their_loss(train, fit):
    train("task.lmbda=0.02", "steps=1")
    assert loss_searched("runs/tiny") == loss_searched(export("runs/tiny", "b")) == (0.02, "mse")
    assert loss_searched("b", lmbda=0.1) == (0.1, "mse")
    train("name=steered", "task.target_bpp=5", "steps=3")
    steered = 0.013 * checkpoint("runs/steered")["callbacks"]["_target_bpp"]["gain"].item()
    assert loss_searched("runs/steered")[0] == pytest.approx(steered) != 0.013
    fit(task={"type": "image", "lmbda": 0.03}, steps=1, logdir="python")
    assert loss_searched("bmshj2018-hyperprior:python/checkpoints/last.pt") == (0.03, "mse")
    train("name=own", "task.loss=RateDistortionLoss", "steps=1")
    with pytest.raises(InputError, match="Give --lmbda"):
        loss_searched("runs/own")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lapped-dct:w.pth --search 2", "Give --lmbda"),
        ("lapped-dct:w.pth --search 2 --pad-mode edge", "Give --lmbda"),
        (f"{REPO}/tests/released/codec-3/codec.bundle --search 2", "Give --lmbda"),
        ("lapped-dct:w.pth --lmbda 0.01", "Add --search"),
        ("lapped-dct:w.pth --search 2 --lmbda 0.01,0.02", "2 values for 1 rate point"),
        ("lapped-dct:w.pth --search 2 --lmbda high", "lmbda: "),
        ("lapped-dct:w.pth --search 2 --lmbda 16", "Give both --lmbda and --distortion"),
        ("lapped-dct:w.pth --search 2 --lmbda 1 --distortion psnr", "no distortion 'psnr'"),
        ("webp:50 --search 2", "--search is for learned image codecs .* webp:50 is none"),
    ],
)
def test_what_cannot_be_searched_is_refused(bare, words, message, capsys):
    assert main(["evaluate", *words.split(), "--data", "a.png", "--out", "r.json"]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.slow
def test_a_video_codec_refuses_a_search():
    torch.save(Small().state_dict(), "w.pth")
    with pytest.raises(InputError, match="--search is for learned image codecs"):
        evaluate("w.pth", save(photo(), "a.png"), model="small_ssf.Small", search=2, lmbda=0.01)


@pytest.mark.slow
def test_a_result_says_that_it_was_searched_and_is_kept_apart(bare, capsys):
    export(bare, "b", task={"lmbda": LMBDA})
    words = ["evaluate", "b", "--data", "a.png", "--coder", "portable", "--out"]
    assert main([*words, "plain.json"]) == main([*words, "r.json", "--search", "8"]) == 0
    assert main(["encode", "b", "a.png", "a.bin", "--search", "8"]) == 0
    plain, result = (json.loads(Path(name).read_text()) for name in ("plain.json", "r.json"))
    (point,), (row,) = result["points"], result["images"]
    assert result["name"] == "lapped-dct (search 8)"
    assert point["search"] == {"steps": 8, "lmbda": LMBDA, "distortion": "mse"}
    assert row["bytes"] == Path("a.bin").stat().st_size != plain["images"][0]["bytes"]
    assert point["key"] != plain["points"][0]["key"]
    assert "bpp-estimate" not in row and "kmacs_encoder" not in point["complexity"]

    capsys.readouterr()
    for other in (["plain.json", "--search", "8"], ["r.json"], ["r.json", "--search", "9"]):
        assert main([*words, *other]) == 2
        assert "a point of other weights or settings" in capsys.readouterr().err
    with pytest.raises(InputError, match="differ in their search"):
        evaluate([load_bundle("b"), load_bundle("b", search=2)], "a.png")
    page = report("r.json", "plain.json", "out").read_text(encoding="utf-8")
    assert 'alt="lapped-dct (search 8)"' in page  # a crop, which must have the row's PSNR


def test_hyper_latents_that_carry_nothing_are_left_as_they_are():
    model = spread(lively("bmshj2018-hyperprior"))
    model.h_a[-1].weight.data.zero_()
    codec = LearnedCodec(ready(model))
    pixels = codec.decode(codec.encode(photo(128, 128)).data)
    plain, found = (
        container.unpack(each.encode(pixels).data).strings
        for each in (codec, searched(codec, lmbda=1))
    )
    assert found[0] != plain[0] and found[1] == plain[1]
