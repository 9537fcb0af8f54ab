import argparse
import hashlib
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from coding import lively, photo, save, stock_round_trip
from compressai.models import FactorizedPrior
from compressai.zoo import image_vbr
from compressai.zoo.image import model_urls
from helpers import checkpoint

from compressai_runner.codecs.sources import export, open_source
from compressai_runner.scoring.evaluate import evaluate
from compressai_runner.support.errors import InputError

HYPERPRIOR = "bmshj2018-hyperprior"
NO_FIGURES = ("callbacks.rd_plot=null", "callbacks.pictures=null")
OWN = """
from compressai.models import FactorizedPrior

class Mine(FactorizedPrior):
    def __init__(self, width):
        super().__init__(width, 6)
"""


def in_old_spelling(weights):
    def old(key):
        return re.sub(r"\.(matrices|biases|factors)", r"._\1", key).replace("skip", "downsample")

    return {f"module.{old(key)}": value for key, value in weights.items()}


WRAPPERS = {
    "example script": lambda w: {"epoch": 3, "state_dict": w, "loss": np.float64(1.5)},
    "Catalyst": lambda w: {"model_state_dict": w, "epoch_step": 3},
    "a paper's": lambda w: {"model": w, "args": argparse.Namespace(lr=1e-4)},
    "old keys": in_old_spelling,
}


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    download = torch.hub.download_url_to_file

    def offline(url, *arguments, **options):
        if not url.startswith("file:"):
            raise OSError("no network")
        download(url, *arguments, **options)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    monkeypatch.setattr(sys, "path", [*sys.path])


def decoded_by(codec, pixels):
    return codec.decode(codec.encode(pixels).data)


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
def test_a_run_its_checkpoint_and_its_bundle_score_as_its_inference_loader_did(train, photos):
    train(f"loaders.infer.path={photos}", "loaders.valid=null", *NO_FIGURES)
    own = json.loads(Path("runs/tiny/eval/infer.json").read_text())
    shutil.copy("runs/tiny/checkpoints/last.pt", "loose.pt")
    result = evaluate(["runs/tiny", "loose.pt", export("runs/tiny", "tiny.bundle")], photos)
    for key in ("bpp", "psnr-rgb", "ms-ssim-rgb"):
        assert result["results"][key] == 3 * own["results"][key]
    assert result["data"] == own["data"] | {"path": str(photos / "test")}
    assert result["name"] == "tiny"
    assert [(p["step"], p["model"]["N"]) for p in result["points"]] == 3 * [(6, 8)]
    assert ["config" in point for point in result["points"]] == [True, True, False]
    assert result["points"][0]["source"] == str(Path("runs/tiny/checkpoints/last.pt").absolute())


@pytest.mark.slow
def test_a_run_may_name_own_code_but_a_loose_checkpoint_may_not(train):
    Path("run_models.py").write_text(OWN)
    train("model={type: run_models.Mine, width: 5}", "steps=1", "loaders.valid=null")
    [codec] = open_source("runs/tiny")
    assert torch.equal(
        codec.model.g_a[0].bias, checkpoint("runs/tiny")["models"]["model"]["g_a.0.bias"]
    )
    shutil.copy("runs/tiny/checkpoints/last.pt", "loose.pt")
    with pytest.raises(InputError, match=r"--model run_models\.Mine"):
        open_source("loose.pt")
    assert open_source("loose.pt", model="run_models.Mine")[0].model.N == 5


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_other_peoples_checkpoints_decode_as_in_compressai(wrapper):
    name = "cheng2020-anchor-checkerboard" if wrapper == "old keys" else "bmshj2018-factorized"
    model = lively(name)
    torch.save(WRAPPERS[wrapper](model.state_dict()), "theirs.pth.tar")
    [codec] = open_source("theirs.pth.tar", model=name)
    model.update()
    assert torch.equal(decoded_by(codec, photo()), stock_round_trip(model, photo())[1])
    assert open_source(codec.origin["source"])[0].identity() == codec.identity()


def test_quantiles_that_were_never_trained_do_not_cost_bits():
    model = lively("bmshj2018-factorized")
    model.entropy_bottleneck.quantiles.data /= 10
    torch.save(model.state_dict(), "w.pth")
    result = evaluate("bmshj2018-factorized:w.pth", save(photo(128, 128), "a.png"))["results"]
    assert result["bpp-payload"] == pytest.approx(result["bpp-estimate"], rel=0.03)


def test_weights_without_or_with_a_wrong_architecture_get_the_cure():
    torch.save(lively().state_dict(), "w.pth")
    with pytest.raises(InputError, match="Add --model"):
        open_source("w.pth")
    with pytest.raises(InputError, match=r"missing: entropy_parameters\.0\.weight"):
        open_source("w.pth", model="mbt2018")
    with pytest.raises(InputError, match=f"Did you mean '{HYPERPRIOR}'"):
        open_source("w.pth", model="bmshj2018-hyperpior")


class Needs256(FactorizedPrior):
    def forward(self, x):
        return super().forward(x.unflatten(3, (-1, 256)).flatten(3))


def test_a_pad_multiple_that_does_not_fit_is_named_and_the_right_one_recorded(monkeypatch):
    from compressai.registry import MODELS

    monkeypatch.setitem(MODELS, "needs256", Needs256)
    torch.save(Needs256(4, 6).state_dict(), "w.pth")
    with pytest.raises(InputError, match="--pad-multiple 256"):
        open_source("w.pth", model="needs256")
    result = evaluate("w.pth", save(photo(), "a.png"), model="needs256", pad_multiple=256)
    assert result["points"][0]["pad_multiple"] == 256


def in_the_zoo(weights, urls, key, monkeypatch):
    """Makes a file of these weights the zoo's, under a name with its hash."""
    torch.save(weights, "weights")
    digest = hashlib.sha256(Path("weights").read_bytes()).hexdigest()
    file = Path("weights").rename(f"model-{digest[:8]}.pth.tar").absolute()
    monkeypatch.setitem(urls, key, file.as_uri())
    return file, Path(torch.hub.get_dir(), "checkpoints", file.name)


def test_the_zoo_comes_from_torchs_cache_and_codes_with_compressais_own_bytes(monkeypatch):
    from compressai.zoo import bmshj2018_hyperprior

    model = lively()
    model.update(update_quantiles=True)
    file, cached = in_the_zoo(model.state_dict(), model_urls[HYPERPRIOR]["ms-ssim"], 2, monkeypatch)
    cached.parent.mkdir(parents=True)
    file.rename(cached)
    [codec] = open_source(f"zoo:{HYPERPRIOR}:2:ms-ssim")
    theirs = bmshj2018_hyperprior(2, "ms-ssim", pretrained=True).eval()
    size, pixels = stock_round_trip(theirs, photo())
    assert codec.encode(photo()).payload_bytes == size
    assert torch.equal(decoded_by(codec, photo()), pixels)
    assert codec.objective.model_dump() == {"lmbdas": [4.58], "distortion": "ms-ssim"}
    cached.unlink()
    with pytest.raises(InputError, match=f"cannot download .* put it in {cached.parent}"):
        open_source(f"zoo:{HYPERPRIOR}:2:ms-ssim")


def test_a_zoo_file_with_another_hash_is_refused_and_not_kept(monkeypatch):
    file, cached = in_the_zoo(lively().state_dict(), model_urls[HYPERPRIOR]["mse"], 1, monkeypatch)
    open_source(f"zoo:{HYPERPRIOR}:1")
    for each in (file, cached):
        torch.save(lively(seed=1).state_dict(), each)
    with pytest.raises(InputError, match=r"SHA-256 does not start with .* Delete it"):
        open_source(f"zoo:{HYPERPRIOR}:1")
    cached.unlink()
    with pytest.raises(InputError, match="invalid hash value"):
        open_source(f"zoo:{HYPERPRIOR}:1")
    assert not list(cached.parent.iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
def test_a_variable_rate_zoo_model_has_its_levels(monkeypatch):
    for name, urls in reversed(image_vbr.model_urls.items()):
        model = lively(name, **({} if name == "mbt2018-vbr" else {"vr_entbttlnck": True}))
        in_the_zoo(model.state_dict() | {"QuantOffset": torch.zeros(8)}, urls, "mse", monkeypatch)
        assert [codec.level for codec in open_source(f"zoo:{name}")] == list(range(8))
    low, high = open_source(f"zoo:{name}:0,7")
    [again] = open_source(high.origin["source"], **high.origin["options"])
    data = again.encode(photo(60, 60)).data
    assert data == high.encode(photo(60, 60)).data != low.encode(photo(60, 60)).data
    assert len(open_source(export(f"zoo:{name}", "codec.bundle"))) == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("webp:high", "give numbers"),
        ("webp:101", "from 0 to 100"),
        ("jpeg:nan", "from 0 to 100"),
        ("jpeg:50.5", "whole number"),
        ("zoo:mbt2018:9", "qualities 1 to 8"),
        ("zoo:mbt2018-vbr::ms-ssim", "no metric 'ms-ssim'"),
        ("zoo:mbt208:1", "Did you mean 'mbt2018'"),
        ("runs/absent", "no run or file runs/absent"),
        (".", "has no checkpoints/last.pt"),
    ],
)
def test_a_wrong_source_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        open_source(text)


def test_jpeg_xl_without_its_plugin_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_jxl", None)
    with pytest.raises(InputError, match="pip install 'pillow-jxl-plugin"):
        open_source("jxl:50")
