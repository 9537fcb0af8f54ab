"""The built-in step on a CPU. Its graphs are tested in tests/gpu."""

import pytest
import pytorch_msssim
import skimage.data
import torch
from compressai.models import ScaleHyperprior
from helpers import QUIET, assert_alike, assert_identical, classification
from torch import nn

from compressai_runner import BaseRunner, CompressionRunner, ImageTask, Task
from compressai_runner.codecs.learned.losses import ms_ssim


@pytest.mark.filterwarnings("ignore:.*(use_reentrant|None of the inputs)")
def test_torchs_default_checkpointing_trains_as_the_plain_model_does(fit, capsys):
    class Recomputed(nn.Sequential):
        def forward(self, y):
            return torch.utils.checkpoint.checkpoint(super().forward, y)

    class Thrifty(ScaleHyperprior):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.h_s = Recomputed(*self.h_s)
            self.g_s = Recomputed(*self.g_s)

    # No optimiser holds h_a or the quantiles.
    net = {"type": "adam", "lr": 3e-3, "only": ["g_*", "h_s"]}
    more = {"optimizer": {"net": net}, "accumulate": 2, "steps": 3}
    thrifty = fit(Thrifty, **more)
    assert "Thrifty: " not in capsys.readouterr().err
    assert_alike(thrifty, fit(**more))
    assert all(p.grad is None for p in thrifty.model.h_a.parameters())


def test_a_model_that_the_fast_layers_do_not_suit_trains_without_them(fit, capsys):
    class Penalised(ImageTask):
        def loss(self, batch):
            if not torch.is_grad_enabled():
                return super().loss(batch)
            x = (batch / 255).requires_grad_()
            (slope,) = torch.autograd.grad(self.model.g_a(x).square().sum(), x, create_graph=True)
            slope.square().sum().backward()  # the fast GDN has no second derivative
            return super().loss(batch)

    assert fit(task=Penalised, steps=2).step == 2
    assert "engine: no fast layers: RuntimeError at " in capsys.readouterr().out


def test_without_a_c_compiler_the_run_is_the_uncompiled_one(capsys, monkeypatch, tmp_path):
    class Noisy(Task):
        def __init__(self, model):
            self.model = model

        def loss(self, batch):
            return {"loss": self.model(batch + torch.rand_like(batch)).tanh().mean()}

    def weights(compiled):
        runner = CompressionRunner(engine={"device": "cpu", "compile": compiled})
        loaders = {"train": torch.ones(3, 2, 4)}
        runner.train(model=lambda: nn.Linear(4, 1), task=Noisy, loaders=loaders, callbacks=QUIET)
        return runner.model.state_dict()

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert_identical(weights(True), weights(False))
    assert "engine: not compiled: InvalidCxxCompiler" in capsys.readouterr().out


def test_on_a_cpu_the_compiler_may_not_choose_channels_last(train, monkeypatch):
    from torch._inductor import config

    seen = []
    monkeypatch.setattr(
        torch, "compile", lambda f, **_: seen.append(config.layout_optimization) or f
    )
    train("engine.compile=true", "steps=1", "loaders.valid=null")
    assert seen == [False] and config.layout_optimization


@pytest.mark.parametrize(("seed", "may_time"), [("0", False), ("null", True)])
def test_only_a_run_without_a_seed_lets_the_compiler_time_kernels(
    train, monkeypatch, seed, may_time
):
    seen, real = [], torch.compile

    def compile(function, **settings):
        seen.append(real(function, **settings).get_compiler_config()["deterministic"])
        return function

    monkeypatch.setattr(torch, "compile", compile)
    train("engine.compile=true", "steps=1", "loaders.valid=null", f"seed={seed}")
    assert seen == [not may_time]


def test_a_step_of_ones_own_is_told_that_it_is_not_compiled(fit, capsys):
    class Own(CompressionRunner):
        def train_step(self, batch):
            self.update(self.task.loss(batch)["loss"])

    fit(runner=Own, engine={"compile": True}, steps=1)
    BaseRunner().train(**classification(), engine={"compile": True})
    assert capsys.readouterr().err.count("call model.compile()") == 2
    fit(runner=Own, steps=1)
    assert "compile" not in capsys.readouterr().err


@pytest.mark.parametrize("size", [(192, 192), (161, 203)])
def test_the_ms_ssim_of_the_loss_has_the_librarys_value_and_gradient(size):
    photo = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1) / 255
    x = torch.stack([photo[:, top : top + size[0], : size[1]] for top in (0, 200)])
    x_hat = (x + 0.1 * torch.randn_like(x)).requires_grad_()
    ours, theirs = ms_ssim(x_hat, x).mean(), pytorch_msssim.ms_ssim(x_hat, x, data_range=1)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)
    slopes = (torch.autograd.grad(value, x_hat) for value in (ours, theirs))
    torch.testing.assert_close(*slopes, rtol=1e-4, atol=1e-9)


def test_an_ms_ssim_that_is_clamped_to_zero_still_leads_towards_the_image():
    x = torch.from_numpy(skimage.data.astronaut()[:176, :176]).permute(2, 0, 1)[None] / 255
    x_hat = torch.full_like(x, -0.1).requires_grad_()
    theirs = pytorch_msssim.ms_ssim(x_hat, x, data_range=1)
    assert (
        theirs == ms_ssim(x_hat, x).mean() == 0 and not torch.autograd.grad(theirs, x_hat)[0].any()
    )
    optimizer = torch.optim.Adam([x_hat], lr=0.05, maximize=True)
    for _ in range(15):
        optimizer.zero_grad()
        ms_ssim(x_hat, x).mean().backward()
        optimizer.step()
    assert pytorch_msssim.ms_ssim(x_hat, x, data_range=1) > 0.3
