"""What CompressAI's main branch does differently from 1.2.8, on stand-ins."""

import importlib
import pkgutil
import shutil
import sys
from pathlib import Path

import compressai.models
import pytest
import torch
from coding import lively, photo, ready, stock_round_trip
from compressai import registry
from compressai.entropy_models import GaussianConditional
from compressai.latent_codecs import (
    EntropyBottleneckLatentCodec,
    HyperLatentCodec,
    HyperpriorLatentCodec,
    RasterScanLatentCodec,
)
from compressai.layers import MaskedConv2d
from compressai.zoo.image import model_architectures
from torch import nn

from compressai_runner import MODELS, ImageTask, InputError, export, load_bundle
from compressai_runner.codecs.learned.coding import wavefront
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.models.speed import layout
from compressai_runner.models.weights.architectures import is_stock, is_tested, stock_models
from compressai_runner.models.weights.state_dicts import load_weights
from compressai_runner.tasks.checks.plan import Plan

MODULE = "compressai.models.later"


class OnFirstUse:
    def __init__(self, name):
        self.name = name

    def __getattr__(self, attribute):
        return getattr(pkgutil.resolve_name(self.name), attribute)


@pytest.fixture
def later(monkeypatch):
    """The zoo lists a model whose module `compressai.models` does not import."""
    (folder := Path("site-packages").resolve()).mkdir()
    shutil.copy(Path(__file__).with_name("later_models.py"), folder / "later.py")
    monkeypatch.setattr(compressai.models, "__path__", [*compressai.models.__path__, str(folder)])
    monkeypatch.setitem(model_architectures, "later", OnFirstUse(f"{MODULE}:Later"))
    importlib.invalidate_caches()

    def unload():
        registry.MODELS.pop("later", None)
        sys.modules.pop(MODULE, None)

    yield unload
    unload()


def test_the_models_of_this_release_are_all_tested():
    assert [name for name, cls in stock_models().items() if not is_tested(cls)] == []


@pytest.mark.usefixtures("untried_exports")
def test_a_later_model_is_built_by_its_own_rule_and_its_bundle_needs_no_code(later, capsys):
    model = MODELS.build({"type": "Later", "N": 3, "latent_channels": 8, "depth": 2}, "model")
    torch.save(model.state_dict(), "w.pth")
    later()
    export("later:w.pth", "b")
    later()
    codec, pixels = load_bundle("b"), photo(384, 384)  # large enough for channels_last
    data = codec.encode(pixels).data
    assert container.unpack(data).scheme.float64
    assert (codec.decode(data).int() - stock_round_trip(codec.model, pixels)[1]).abs().max() <= 1
    assert capsys.readouterr() == ("", "")


def test_a_later_model_is_checked_and_keeps_its_memory_layout(later):
    model = MODELS.build("later", "model")
    assert not is_stock(model) and not layout.is_block(model.g_a) and layout.is_block(model.g_s)
    model.spare = nn.Conv2d(1, 1, 1)
    [warning] = ImageTask(model).check_model(Plan({}))
    assert "no gradient to spare" in warning


def test_a_later_models_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(model_architectures, "tcm", OnFirstUse("not_timm:TCM"))
    with pytest.raises(InputError, match=r"CompressAI's tcm needs not_timm\. Install it"):
        MODELS.build("tcm", "model")


def test_a_file_of_this_release_decodes_when_the_hyperprior_has_the_later_layout():
    name = "cheng2020-anchor-checkerboard"
    ours, theirs = ready(lively(name)), lively(name, seed=1)
    codec, hyper = theirs.latent_codec, theirs.latent_codec.hyper
    assert isinstance(codec, HyperpriorLatentCodec) and isinstance(hyper, HyperLatentCodec)
    del codec.hyper  # which still codes, from the plain dict that holds it too
    codec.h_a, codec.h_s = hyper.h_a, hyper.h_s
    codec.z = EntropyBottleneckLatentCodec(entropy_bottleneck=hyper.entropy_bottleneck)
    load_weights(theirs.eval(), ours.state_dict(), "")
    assert "latent_codec.z.entropy_bottleneck.quantiles" in theirs.state_dict()
    data = LearnedCodec(ours).encode(photo(64, 64)).data
    assert torch.equal(LearnedCodec(theirs).decode(data), LearnedCodec(ours).decode(data))


def test_fronts_give_and_take_the_later_shape_of_a_raster_scan(monkeypatch):
    monkeypatch.setattr(wavefront, "_SHAPE_LACKS_CHANNELS", False)
    parts = {"entropy_parameters": nn.Conv2d(8, 4, 1)}
    parts["context_prediction"] = MaskedConv2d(2, 4, 5, padding=2)
    codec = RasterScanLatentCodec(GaussianConditional(None), **parts).eval()
    codec.gaussian_conditional.update_scale_table([0.2, 1, 5])
    y, params = 3 * torch.randn(1, 2, 3, 5), torch.randn(1, 4, 3, 5)
    with torch.no_grad(), wavefront.by_fronts(wavefront.serial_loops(codec)):
        coded = codec.compress(y, params)
        decoded = codec.decompress(coded["strings"], coded["shape"], params)
    assert coded["shape"] == (2, 3, 5) and torch.equal(decoded["y_hat"], coded["y_hat"])
