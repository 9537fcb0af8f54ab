"""Weights that were trained on pixels in another range than 0 to 1."""

import pytest
import torch
from coding import lively, photo, save
from helpers import rows

from compressai_runner import MODELS, InputError, evaluate, export, load_bundle

NAME = "bmshj2018-factorized"
SPEC = f"model={{type: {NAME}, N: 3, M: 3}}"


def thumbnails(low=0, high=1):
    """A stock codec that works untrained: it codes the mean of each block of 16x16 pixels."""
    torch.manual_seed(0)
    model = MODELS.build({"type": NAME, "N": 3, "M": 3}, "")
    box = torch.zeros(3, 3, 5, 5)
    box[range(3), range(3), 2:4, 2:4] = 1
    with torch.no_grad():
        for layer in (*model.g_a[1::2], *model.g_s[1::2]):
            layer.gamma.copy_(layer.gamma_reparam.init(torch.zeros(3, 3)))
        for down, up in zip(model.g_a[::2], model.g_s[::2], strict=True):
            down.weight.copy_(box / 4), up.weight.copy_(box), down.bias.zero_(), up.bias.zero_()
        model.g_a[0].weight *= 32 / (high - low)
        model.g_a[0].bias -= 32 * low / (high - low)
        model.g_s[-1].weight *= (high - low) / 32
        model.g_s[-1].bias += low
    torch.save(model.state_dict(), file := f"{low}-{high}.pth")
    return file


@pytest.fixture
def image():
    return str(save(photo(64, 128), "a.png"))


@pytest.mark.usefixtures("untried_exports")
def test_weights_for_0_to_255_are_refused_with_the_key_that_sets_the_range(image, train):
    file, cause = thumbnails(0, 255), "expect pixels from 0 to 255"
    with pytest.raises(InputError, match=f"{cause}.*--task '{{pixel_range: 255}}'"):
        evaluate(file, image, model=NAME)
    with pytest.raises(InputError, match=cause):
        export(file, "b", model=NAME)
    with pytest.raises(InputError, match=f"{cause}.*task.pixel_range=255"):
        train(SPEC, f"init_from={file}")


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
@pytest.mark.parametrize(("limits", "typed"), [((0, 255), "255"), ((-1, 1), "[-1, 1]")])
def test_weights_in_their_range_score_and_code_as_their_twin_for_0_to_1(image, limits, typed):
    twin = evaluate(thumbnails(), image, model=NAME)["results"]
    options = {"model": NAME, "task": f"{{pixel_range: {typed}}}"}
    result = evaluate(thumbnails(*limits), image, **options)
    assert result["points"][0]["pixel_range"] == list(limits)
    for key in ("bpp", "bpp-estimate", "psnr-rgb"):
        assert result["results"][key] == pytest.approx(twin[key], rel=1e-3)
    codec = load_bundle(export(thumbnails(*limits), "b", **options))
    error = codec.decode(codec.encode(photo(64, 128)).data) / 255 - photo(64, 128) / 255
    assert [-10 * error.square().mean().log10()] == pytest.approx(twin["psnr-rgb"], rel=1e-3)
    assert torch.load("b")["bundle_version"] == 5


@pytest.mark.slow
def test_they_train_with_their_twins_loss_and_their_run_remembers_the_range(image, train):
    keys = SPEC, "steps=1", "log_every=1", "loaders.valid.limit=1", "optimizers.net.lr=1e-12"
    train(*keys, "name=twin", f"init_from={thumbnails()}")
    train(*keys, f"init_from={thumbnails(-1, 1)}", "task.pixel_range=[-1, 1]")
    for loader in ("train", "valid"):
        ours, twins = (rows(f"runs/{n}", loader=loader)[0]["loss"] for n in ("tiny", "twin"))
        assert ours == pytest.approx(twins, rel=1e-3)
    assert evaluate("runs/tiny", image)["points"][0]["pixel_range"] == [-1, 1]
    with pytest.raises(InputError, match=r"task.pixel_range: .*Set it to \[-1.0, 1.0\]"):
        train(*keys, "name=next", "init_from=runs/tiny")


def test_untrained_and_bad_weights_are_scored(image):
    torch.save(lively(NAME).state_dict(), "untrained.pth")
    bad = torch.load(thumbnails())
    bad["g_s.6.weight"] *= 0.4
    torch.save(bad, "dark.pth")
    scores = evaluate(["untrained.pth", "dark.pth"], image, model=NAME)["results"]["psnr-rgb"]
    assert max(scores) < 15


@pytest.mark.parametrize("value", ["0", "[1, -1]", "white", "[0, 1, 2]"])
def test_a_range_that_is_none_is_refused(train, value):
    with pytest.raises(InputError, match=r"task\.pixel_range"):
        train(f"task.pixel_range={value}")
