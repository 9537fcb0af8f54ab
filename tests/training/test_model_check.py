"""The check before training, on small models with one fault each."""

import copy
import inspect
import math
import re
from pathlib import Path

import pytest
import torch
from compressai.models import MeanScaleHyperprior
from compressai.registry import MODELS
from helpers import assert_identical
from torch import nn

from compressai_runner import CompressionRunner, ImageTask, InputError
from compressai_runner.support import rng
from compressai_runner.tasks.checks.plan import Plan

QUIET = dict.fromkeys(["provenance", "model_summary", "pictures", "rd_plot"])


class Sound(MeanScaleHyperprior):
    def __init__(self):
        super().__init__(8, 8)

    def update(self, force=False):
        """A small table is quick to make."""
        return super().update(torch.logspace(math.log10(0.11), 1, 32), force)

    def quantise(self, y, y_hat):
        return y_hat

    def forward(self, x):
        y = self.g_a(x)
        z_hat, z_likelihoods = self.entropy_bottleneck(self.h_a(y))
        y_hat, y_likelihoods = self.gaussian_conditional(y, *self.h_s(z_hat).chunk(2, 1))
        x_hat = self.g_s(self.quantise(y, y_hat))
        return {"x_hat": x_hat, "likelihoods": {"y": y_likelihoods, "z": z_likelihoods}}


class RoundsAboutZero(Sound):
    def quantise(self, y, y_hat):
        return y + (y.round() - y).detach()


class RoundsHard(Sound):
    def quantise(self, y, y_hat):
        return y.round() if self.training else y_hat


class AlwaysNoisy(Sound):
    def quantise(self, y, y_hat):
        return y + torch.rand_like(y) - 0.5


class InPlace(Sound):
    def quantise(self, y, y_hat):
        gate = y.sigmoid()  # the line at fault
        gate += 1
        return y_hat + 0 * gate


class RootOfZero(Sound):
    def quantise(self, y, y_hat):
        return y_hat + (0 * y).sqrt()  # the line at fault


class ForgetsTheHyperLatent(Sound):
    def forward(self, x):
        output = super().forward(x)
        return {**output, "likelihoods": {"y": output["likelihoods"]["y"]}}


class GivesBits(Sound):
    def forward(self, x):
        output = super().forward(x)
        return {**output, "likelihoods": {k: -p.log2() for k, p in output["likelihoods"].items()}}


class WithSpareParts(Sound):
    def __init__(self):
        super().__init__()
        self.spare = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        self.g_s[0].unused = nn.Parameter(torch.ones(1))
        self.frozen = nn.Linear(1, 1).requires_grad_(False)


class OtherScales(Sound):
    def decompress(self, strings, shape):
        with self.h_s.register_forward_hook(lambda module, inputs, output: output + 0.3):
            return super().decompress(strings, shape)


class SwapsMeansAndScales(Sound):
    """Untrained, both are below the least scale, so only the scaled trial can tell."""

    def decompress(self, strings, shape):
        with self.h_s.register_forward_hook(lambda module, inputs, output: output.roll(8, 1)):
            return super().decompress(strings, shape)


class NoShape(Sound):
    def compress(self, x):
        return {"strings": super().compress(x)["strings"], "size": 1}


class WrongLayer(Sound):
    def decompress(self, strings, shape):
        return self.g_s(torch.zeros(1, 5, 4, 4))  # the line at fault


class OtherKey(Sound):
    def decompress(self, strings, shape):
        return {"picture": super().decompress(strings, shape)["x_hat"]}


class SmugglesTheLatent(Sound):
    def compress(self, x):
        return {**super().compress(x), "y": self.g_a(x)}

    def decompress(self, strings, shape, y):
        return {"x_hat": self.g_s(y)}


class BrokenUpdate(Sound):
    def update(self, force=False):
        return self.gaussian.update()  # the line at fault


class OnlySquares(Sound):
    def quantise(self, y, y_hat):
        return y_hat + 0 * y.transpose(2, 3)  # the line at fault


class NeedsGpu(Sound):
    def compress(self, x):
        raise AssertionError("Torch not compiled with CUDA enabled: " + type(self).__name__)


def faults(model, coding_loader=None):
    return ImageTask(model).check_model(Plan({}, True, coding_loader))


def line_at_fault(cls):
    lines, first = inspect.getsourcelines(cls)
    marked = [first + n for n, line in enumerate(lines) if "the line at fault" in line]
    return f"test_model_check.py:{marked[0]}" if marked else ""


WARNED = {
    RoundsAboutZero: "forward() and compress() quantise differently",
    RoundsHard: "no gradient leads from x_hat back to the image",
    AlwaysNoisy: "another picture at each call, even after eval()",
    RootOfZero: "its gradients are not finite",
    ForgetsTheHyperLatent: "where the likelihoods of forward() (y) predict",
    GivesBits: "They must be probabilities",
    WithSpareParts: "no gradient to g_s.0.unused, spare, which",
    OnlySquares: "forward() fails on an image of 128x192",
}
FATAL = {
    NeedsGpu: "compress() fails: AssertionError",
    SwapsMeansAndScales: "decompress() reads other symbols than compress() wrote",
    NoShape: "must return a dict with 'strings' and 'shape'. It returns ['strings', 'size']",
    WrongLayer: "(in g_s.0, a ConvTranspose2d that was given [1, 5, 4, 4])",
    OtherKey: "or a dict with 'x_hat'. It returns ['picture']",
    OtherScales: "decompress() reads other symbols than compress() wrote",
    SmugglesTheLatent: "compress() gives the decoder a Tensor",
    BrokenUpdate: "update() fails: AttributeError",
}


@pytest.mark.slow
@pytest.mark.parametrize("cls", WARNED, ids=lambda cls: cls.__name__)
def test_a_fault_that_training_can_live_with_is_explained_and_stops_nothing(cls):
    [found] = [text for text in faults(cls(), "infer") if WARNED[cls] in text]
    assert found.startswith(f"{cls.__name__}: ") and line_at_fault(cls) in found


@pytest.mark.slow
@pytest.mark.parametrize("cls", FATAL, ids=lambda cls: cls.__name__)
def test_a_model_that_cannot_code_is_stopped_if_the_run_would_ask_it_to(cls):
    with pytest.raises(InputError, match=re.escape(FATAL[cls])) as caught:
        faults(cls(), "infer_kodak")
    assert line_at_fault(cls) in str(caught.value)
    assert "loaders.infer_kodak=null" in str(caught.value)


def test_a_backward_pass_that_fails_is_traced_to_its_line_of_forward():
    with pytest.raises(InputError, match=f"inplace operation.*{line_at_fault(InPlace)}"):
        faults(InPlace())


def test_a_missing_key_is_named_beside_those_that_are_there():
    class Renamed(Sound):
        def forward(self, x):
            return {"x_hat": super().forward(x)["x_hat"], "bpp": 1}

    with pytest.raises(InputError, match=re.escape("['x_hat', 'bpp'], without 'likelihoods'")):
        ImageTask(Renamed()).check({"valid": []})


def test_a_sound_model_gets_no_word():
    assert faults(Sound(), "infer") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("bmshj2018-factorized", {"N": 6, "M": 8}),
        ("bmshj2018-hyperprior", {"N": 6, "M": 8}),
        ("cheng2020-attn", {"N": 6}),
        ("elic2022-official", {"N": 6, "M": 8, "groups": [2, 6]}),
    ],
)
def test_a_subclass_of_compressais_own_gets_no_false_alarm(name, sizes):
    class Mine(MODELS[name]):
        def update(self, force=False):
            return super().update(torch.logspace(math.log10(0.11), 1, 32), force)

    assert faults(Mine(**sizes), "infer") == []


class Stateful(Sound):
    """Each call leaves a trace of every kind that could reach a later step."""

    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.seen = nn.BatchNorm2d(8), 0, []
        self.register_buffer("drift", torch.zeros(()), persistent=False)

    def quantise(self, y, y_hat):
        if not self.training:
            return y_hat
        self.calls += 1
        self.seen.append(y.shape)
        self.drift += 0.01
        return y_hat + self.norm(y) / (self.calls + len(self.seen)) + self.drift


def fit(model, photos, *held_out, **more):
    runner = CompressionRunner(engine="cpu")
    loaders = {"train": {"path": str(photos), "crop": 64, "batch_size": 2}}
    loaders |= {name: {"path": str(photos), "limit": 1} for name in held_out}
    given = {"steps": 2, "callbacks": QUIET, "loggers": {"tensorboard": None}}
    runner.train(model=model, loaders=loaders, **given | more)
    return runner


def test_the_check_leaves_weights_tables_attributes_and_random_state_as_they_were():
    model, cpu = Stateful().train(), torch.device("cpu")
    before, draws = (
        copy.deepcopy(model.state_dict()),
        rng.host_fingerprint(cpu),
    )
    generator = torch.get_rng_state()
    assert faults(model, "infer") == []
    assert_identical(model.state_dict(), before)
    assert (model.calls, model.seen, model.drift, model.training) == (0, [], 0, True)
    assert all(p.grad is None for p in model.parameters())
    assert rng.host_fingerprint(cpu) == draws and torch.equal(torch.get_rng_state(), generator)


@pytest.mark.slow
def test_a_run_is_the_one_that_it_would_be_with_no_check_at_all(photos, monkeypatch):
    checked = fit(Stateful, photos).model
    monkeypatch.setattr(ImageTask, "check_model", lambda *_: [])
    monkeypatch.setattr(ImageTask, "check", lambda *_: {})
    assert_identical(checked.state_dict(), fit(Stateful, photos).model.state_dict())
    assert checked.calls == 2


@pytest.mark.slow
def test_a_layer_that_completes_itself_at_its_first_call_stays_complete(photos):
    class Late(Sound):
        def quantise(self, y, y_hat):
            if not hasattr(self, "shift"):
                self.register_buffer("shift", torch.randn(1) / 1e6)
            return y_hat + self.shift

    fit(Late, photos, logdir="run")
    assert fit(Late, photos, logdir="run", steps=3).step == 3


@pytest.mark.slow
def test_a_faulty_coder_only_warns_a_run_without_inference_and_only_at_its_first_start(photos):
    fit(NoShape, photos, logdir="run")
    assert fit(NoShape, photos, logdir="run", steps=3).step == 3
    assert Path("run/train.log").read_text().count("warning: NoShape: compress() must") == 1


@pytest.mark.slow
def test_unlike_quantisers_are_named_before_the_first_step_and_each_rate_has_its_name(photos):
    runner = fit(RoundsAboutZero, photos, "valid", "infer", logdir="run")
    log = Path("run/train.log").read_text()
    assert log.index("quantise differently") < log.index("bpp_noisy")
    rates = [[key for key in runner.epoch_metrics[name] if "bpp" in key] for name in runner.loaders]
    assert rates == [["bpp_noisy"], ["bpp_estimate"], ["bpp", "bpp_estimate"]]


class Wrapped(Sound):
    """Layers that torch has wrapped or rewritten, each in its way."""

    def __init__(self):
        super().__init__()
        self.parts = nn.Sequential(
            nn.LazyConv2d(8, 1),
            torch.jit.script(nn.Conv2d(8, 8, 1)),
            nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 1)),
            nn.utils.spectral_norm(nn.Conv2d(8, 8, 1)),
        )
        self.links = torch.eye(2).to_sparse()
        self.g_a.append(self.parts)


@pytest.mark.slow
def test_lazy_scripted_and_reparametrised_layers_pass_the_check_and_train(photos, capsys):
    assert fit(Wrapped, photos, "infer", optimizer="adam").step == 2
    assert "Wrapped:" not in capsys.readouterr().err
