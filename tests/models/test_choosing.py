"""Checkpoints as other people's scripts save them."""

import argparse
import collections
import datetime
import sys
import types
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch
from coding import lively, photo
from compressai.models import ScaleHyperprior
from torch import nn

from compressai_runner import MODELS, InputError
from compressai_runner.codecs.sources import open_source
from compressai_runner.models.weights.state_dicts import load_weights
from compressai_runner.store.checkpoint import read_checkpoint

NAME = "bmshj2018-hyperprior"
SIZED = "{type: reads-its-sizes, width: 6, depth: 12}"


@MODELS.register("reads-its-sizes")
class Reader(ScaleHyperprior):
    def __init__(self, width, depth):
        super().__init__(width, depth)

    @classmethod
    def from_state_dict(cls, weights):
        model = cls(len(weights["g_a.0.weight"]), len(weights["g_a.6.weight"]))
        model.load_state_dict(weights)
        return model


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def opened(content, model=NAME, **options):
    torch.save(content, "w.pth")
    return open_source("w.pth", model, **options)[0]


def optimizer_state():
    optimizer = torch.optim.Adam([weight := nn.Parameter(torch.ones(2))])
    weight.sum().backward()
    optimizer.step()
    return optimizer.state_dict()


PLAIN_DATA = {
    "args": argparse.Namespace(out=Path("a"), old=PureWindowsPath("C:/a"), lr=np.float32(1)),
    "history": collections.defaultdict(list, loss=[np.float64(1), np.arange(3), np.int8(1)]),
    "more": [datetime.datetime.now(), types.SimpleNamespace(a=range(3)), torch.__version__],
    "best_loss": torch.tensor(1.0),
}
FORMS = {
    "beside plain data": lambda w: {"state_dict": w, **PLAIN_DATA},
    "Lightning": lambda w: {
        "state_dict": prefixed("model.", w) | {"criterion.vgg.0.weight": torch.ones(1)},
        "optimizer_states": [optimizer_state()],
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(1.0), "path": "a"}},
    },
    "under net": lambda w: {"net": prefixed("module.", w), "optim": optimizer_state()},
    "nested": lambda w: {"nets": {"codec": w, "critic": {"0.weight": torch.ones(1)}}},
    "prefixed": lambda w: prefixed("codec._orig_mod.", w),
    "among numbers": lambda w: w | {"epoch": 3},
}


@pytest.mark.slow
@pytest.mark.parametrize("model", [NAME, "reads-its-sizes", SIZED])
@pytest.mark.parametrize("form", FORMS)
def test_weights_give_the_same_codec_however_they_are_wrapped(form, model):
    weights = lively().state_dict()
    assert opened(FORMS[form](weights), model).identity() == opened(weights, model).identity()


def test_a_type_that_another_package_has_allowed_is_still_read_as_its_stand_in():
    """torch takes any one of the entries that share a name, so there are many here."""
    torch.save({"args": argparse.Namespace(lr=1)}, "w.pth")
    theirs = [(type(f"Real{n}", (), {}), "argparse.Namespace") for n in range(64)]
    with torch.serialization.safe_globals(theirs):
        before = set(torch.serialization.get_safe_globals())
        assert not vars(read_checkpoint(Path("w.pth"))["args"])
        assert set(torch.serialization.get_safe_globals()) == before


def test_safetensors_give_the_same_codec():
    safetensors.torch.save_file(weights := lively().state_dict(), "w.SafeTensors")
    assert open_source("w.SafeTensors", NAME)[0].identity() == opened(weights).identity()
    Path("cut.safetensors").write_bytes(Path("w.SafeTensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        open_source("cut.safetensors", NAME)


def test_of_keys_that_share_a_tensor_one_is_enough():
    model = nn.Sequential(layer := nn.Linear(1, 1, bias=False), layer)
    load_weights(model, {"1.weight": torch.full((1, 1), 3.0)}, "file")
    assert model[0].weight == 3


@pytest.mark.slow
@pytest.mark.parametrize("model", [NAME, "reads-its-sizes"])
@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16])
def test_weights_in_16_bits_keep_the_models_constants_and_get_whole_tables(model, kind):
    exact = lively()
    for parameter in exact.parameters():
        parameter.data = parameter.data.to(kind).float()
    exact.update()
    halved = {key: value.to(kind) for key, value in exact.state_dict().items()}
    assert opened(halved, model).identity() == opened(exact.state_dict(), model).identity()


@pytest.mark.slow
@pytest.mark.parametrize("model", [NAME, "reads-its-sizes"])
@pytest.mark.parametrize(
    ("form", "names"),
    [
        (lambda a, b: {"net": a, "ema": b}, "'net', 'ema'"),
        (lambda a, b: {"net": a, "ema": {"module": b}}, "'net', 'ema'"),
        (lambda a, b: a | prefixed("ema.", b), r"'\.', 'ema'"),
        (
            lambda a, b: {"state_dict": prefixed("model.", a) | prefixed("ema.", b)},
            "'state_dict.model', 'state_dict.ema'",
        ),
    ],
)
def test_two_candidates_are_named_and_a_key_picks_one(form, names, model):
    first, second = lively().state_dict(), lively(seed=1).state_dict()
    with pytest.raises(InputError, match=f"{names}. Choose one, as in --weights-key") as caught:
        opened(form(first, second), model)
    for key, weights in ((str(caught.value).split()[-1], first), ("ema", second)):
        picked = opened(form(first, second), model, weights_key=key)
        assert picked.identity() == opened(weights, model).identity()
    with pytest.raises(InputError, match=f"under 'emma'. Choose from: {names}"):
        opened(form(first, second), model, weights_key="emma")


def test_the_usual_key_is_taken_before_another_with_a_warning(capsys):
    first, second = lively().state_dict(), lively(seed=1).state_dict()
    assert opened({"ema": second, "state_dict": first}).identity() == opened(first).identity()
    assert "not those under 'ema'. To take others, add --weights-key" in capsys.readouterr().err


def test_a_dict_of_another_package_loads_without_that_package(monkeypatch):
    package = types.ModuleType("easydict")
    package.EasyDict = type("EasyDict", (dict,), {"__module__": "easydict"})
    content = package.EasyDict(net=(weights := lively().state_dict()))
    content.step = 3
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "easydict", package)
        torch.save(content, "easy.pth")
    assert open_source("easy.pth", NAME)[0].identity() == opened(weights).identity()


def test_any_other_object_is_refused_by_name():
    with pytest.raises(
        InputError, match=r"a compressai.models.google.ScaleHyperprior, which could"
    ):
        opened({"model": lively()})


def test_an_average_of_the_parameters_alone_gets_the_other_sets_buffers(capsys):
    raw, average = lively(), lively(seed=1)
    content = {"net": raw.state_dict(), "ema": dict(average.named_parameters())}
    assert (
        opened(content, SIZED, weights_key="ema").identity()
        == opened(average.state_dict(), SIZED).identity()
    )
    assert "that those lack from 'net'" in capsys.readouterr().out
    opened({"state_dict": raw.state_dict(), "ema": {"shadow_params": [*average.parameters()]}})
    assert "not those under 'ema'" in capsys.readouterr().out


def test_weights_that_the_model_lacks_can_be_skipped():
    weights = lively().state_dict()
    content = prefixed("module.", weights | {"unused.0.weight": torch.ones(1)})
    with pytest.raises(InputError, match=r"add --weights-skip unused$"):
        opened(content)
    assert opened(content, weights_skip=["unused"]).identity() == opened(weights).identity()


def test_what_a_models_own_loading_derives_from_its_weights_is_there():
    @MODELS.register("derives")
    class Derives(ScaleHyperprior):
        def load_state_dict(self, weights):
            super().load_state_dict(weights)
            self.total = self.g_a[0].bias.sum()

    weights = lively().state_dict()
    assert opened(weights, "derives").model.total == weights["g_a.0.bias"].sum()


def later_layout(key):
    """As CompressAI's main branch names the weights of its hyperprior codec."""
    key = key.replace("hyper.entropy_bottleneck", "z.entropy_bottleneck")
    return key.replace("hyper.h_a", "h_a").replace("hyper.h_s", "h_s")


@pytest.mark.parametrize(
    ("name", "model", "respelt"),
    [
        (NAME, NAME, lambda key: key.replace(".", "._orig_mod.", key[:2] in ("g_", "h_"))),
        (NAME, NAME, lambda key: "module." + key.replace("g_a.", "g_a.module.")),
        (NAME, "reads-its-sizes", lambda key: key.replace("g_a.", "g_a._orig_mod.")),
        ("cheng2020-anchor-checkerboard", "cheng2020-anchor-checkerboard", later_layout),
    ],
)
def test_wrapped_parts_and_the_later_layout_give_the_file_of_the_plain_weights(
    name, model, respelt
):
    weights = lively(name).state_dict()
    other = {respelt(key): value for key, value in weights.items()}
    assert other.keys() != weights.keys()
    torch.save(weights, "plain.pth")
    torch.save({"state_dict": other}, "other.pth")
    [plain], [found] = open_source("plain.pth", name), open_source("other.pth", model)
    assert found.encode(photo(64, 64)) == plain.encode(photo(64, 64))
