import copy

import pytest
import torch
from compressai.entropy_models import EntropyBottleneck
from compressai.layers import (
    GDN,
    GDN1,
)
from compressai.models.utils import conv, deconv
from compressai.registry import MODELS
from helpers import assert_identical
from layers import LAYERS, assert_form_is_right, outputs_and_gradients, perturbed
from torch import nn
from torch.utils._pytree import tree_leaves

from compressai_runner import ImageTask
from compressai_runner.models.entropy import float32_entropy_models
from compressai_runner.models.speed import fast, layout

SMALL = {
    "bmshj2018-hyperprior": {"N": 4, "M": 6},
    "mbt2018": {"N": 4, "M": 6},
    "cheng2020-anchor": {"N": 6},
    "elic2022-official": {"N": 4, "M": 6, "groups": [2, 4]},
}


@pytest.fixture(autouse=True)
def packing_on_the_cpu(monkeypatch):
    monkeypatch.setattr(fast, "PACKING_DEVICES", ("cpu", "cuda"))


@pytest.mark.parametrize("size", [(8, 12), (7, 9)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_form_has_the_originals_outputs_and_gradients(name, size):
    assert_form_is_right(name, size, "cpu")


@pytest.mark.parametrize("size", [(8, 12), (7, 9)])
@pytest.mark.parametrize("name", ["rgb in", "rgb out", "rgb out, no bias", "grouped upsampling"])
def test_so_has_a_form_for_cpus(name, size, monkeypatch):
    monkeypatch.setattr(fast, "PACKING_DEVICES", ("cuda",))
    grouped = lambda: nn.ConvTranspose2d(4, 6, (3, 4), (2, 3), (1, 0), (1, 2), 2, dilation=2), 4
    make, channels, *_ = LAYERS.get(name, grouped)
    monkeypatch.setitem(LAYERS, name, (make, channels, fast.bias_apart))
    assert_form_is_right(name, size, "cpu")


@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_large_float32_block_has_the_originals_outputs_and_gradients(monkeypatch, traced):
    monkeypatch.setattr(fast, "PACKING_DEVICES", ("cuda",))
    torch.manual_seed(0)
    block = nn.Sequential(conv(3, 32), GDN(32), GDN(32, inverse=True), deconv(32, 3))
    block, x = perturbed(block).float(), torch.rand(2, 3, 64, 64)
    expected = outputs_and_gradients(copy.deepcopy(block), x)
    with fast.fast_forms([block]):
        if traced:
            whole = torch.compile(
                lambda x: layout.block(block, x), fullgraph=True, backend="aot_eager"
            )
            block.forward = whole
        found = outputs_and_gradients(block, x)
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("stop_gradient", [False, True])
def test_the_compilers_cumulative_is_the_originals(stop_gradient, monkeypatch):
    class Cumulative(nn.Sequential):
        def forward(self, x):
            return self[0]._logits_cumulative(x, stop_gradient)

    layer = Cumulative(perturbed(EntropyBottleneck(4, filters=(2, 5))))
    original, x = copy.deepcopy(layer), torch.randn(4, 1, 9).double()
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    with fast.fast_forms([layer]):
        torch.testing.assert_close(
            outputs_and_gradients(layer, x), outputs_and_gradients(original, x)
        )


def test_the_fast_layout_is_used_inside_compressais_blocks_and_reaches_no_other_code(monkeypatch):
    layouts = {}

    class Own(nn.Conv2d):
        def forward(self, x):
            layouts["own"].append(x.is_contiguous())
            return super().forward(x)

    def relu(x, inplace):
        layouts["known"].append(x.is_contiguous())
        return x

    def known():
        return nn.Sequential(conv(4, 4, 3, 1), GDN(4), nn.ReLU(), conv(4, 4, 3, 1))

    monkeypatch.setattr(nn.functional, "relu", relu)
    own, parts = lambda: Own(4, 4, 1), known()
    model = nn.Sequential(known(), own(), conv(4, 4), own(), GDN(4), own(), parts, own())
    layouts |= {"own": [], "known": []}
    with fast.fast_forms([model]):
        model(torch.rand(2, 4, 8, 8))
        assert layouts == {"own": [True] * 4, "known": [False] * 2}
        assert parts[1](parts[0](torch.rand(2, 4, 8, 8))).is_contiguous()  # called layer by layer


@pytest.mark.parametrize("name", SMALL)
def test_a_loss_gets_the_usual_layout_from_compressais_models(name):
    model = MODELS[name](**SMALL[name])
    with fast.fast_forms([model]):
        assert model(torch.rand(2, 3, 64, 64))["x_hat"].is_contiguous()
    transforms = [
        m for key, m in model.named_modules() if key.endswith(("g_a", "g_s", "h_a", "h_s"))
    ]
    assert [fast.form_for(transform) for transform in transforms] == [layout.block] * 4


def test_a_layer_with_a_forward_of_its_own_is_left_alone():
    patched = conv(3, 4)
    patched.forward = lambda x: x
    assert fast.form_for(GDN1(4)) is fast.form_for(patched) is None


@pytest.mark.parametrize("name", SMALL)
def test_outside_training_and_afterwards_the_model_is_the_stock_one(name):
    model, x = MODELS[name](**SMALL[name]).eval(), torch.rand(1, 3, 64, 64)
    expected, keys = model(x), [set(vars(layer)) for layer in model.modules()]
    with fast.fast_forms([model]):
        assert_identical(model(x), expected)
        MODELS[name](**SMALL[name]).load_state_dict(model.state_dict())
    assert [set(vars(layer)) for layer in model.modules()] == keys


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_forward_and_loss_are_one_graph_in_half_precision(name):
    model = MODELS[name](**SMALL[name])
    loss, x = ImageTask(model).loss, torch.rand(2, 3, 64, 64)
    expected = loss(x)["loss"].item()
    torch.compiler.reset()
    with (
        fast.fast_forms([model]),
        float32_entropy_models([model], "cpu"),
        torch.autocast("cpu", torch.bfloat16, cache_enabled=False),
    ):
        metrics = torch.compile(loss, fullgraph=True, backend="eager", dynamic=False)(x)
    metrics["loss"].backward()
    assert metrics["loss"].dtype == torch.float32
    assert metrics["loss"].item() == pytest.approx(expected, rel=0.02)
