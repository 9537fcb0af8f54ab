import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from coding import photo
from compressai.losses import RateDistortionLoss
from compressai.models import ScaleHyperprior
from helpers import QUIET, Crash, CrashAfter, assert_identical, assert_same_run, checkpoint, rows
from PIL import Image
from torch import nn

from compressai_runner import (
    CompressionRunner,
    InputError,
    evaluate,
    export,
    load_bundle,
    load_config,
)
from compressai_runner.cli import main
from compressai_runner.models.built_in.discriminator import PatchDiscriminator

X = torch.stack([photo(64, 64), photo(64, 64, top=300)]) / 255


class WithLatent(ScaleHyperprior):
    def forward(self, x):
        return super().forward(x) | {"y": self.g_a(x)}


class OnLatent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3 + 6, 5, 3), nn.Conv2d(5, 1, 3)

    def forward(self, picture, y):
        both = torch.cat([picture, F.interpolate(y, scale_factor=16)], 1)
        return self.second(self.first(both).tanh())


def fit(model, batch=X, task=None, **more):
    runner = CompressionRunner(engine="cpu")
    task = {"type": "adversarial"} | (task or {})
    given = {"loaders": {"train": [batch]}, "callbacks": QUIET, "steps": 1}
    runner.train(model=model, task=task, **given | more)
    return runner


@pytest.mark.slow
@pytest.mark.parametrize("built_in", [True, False])
def test_one_backward_pass_gives_each_model_the_gradient_of_its_own_loss(built_in, monkeypatch):
    codec, critic = WithLatent(4, 6), PatchDiscriminator(4) if built_in else OnLatent()
    plain_codec, plain_critic = copy.deepcopy(codec), copy.deepcopy(critic)

    def loss_of(picture, label):
        logits = plain_critic(picture, X if built_in else output["y"].detach())
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    torch.manual_seed(5)
    output = plain_codec(X)
    critic_loss = loss_of(X, 1) + loss_of(output["x_hat"].detach(), 0)
    fooling = loss_of(output["x_hat"], 1)
    codec_loss = RateDistortionLoss(0.002)(output, X)["loss"] + 0.002 * 500 * 30 * fooling
    (codec_loss + plain_codec.aux_loss()).backward()
    plain_critic.zero_grad()
    critic_loss.backward()

    passes, backward = [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda *a, **k: passes.append(backward(*a, **k)))

    class Seeded:
        def before_step(self):
            torch.manual_seed(5)
            passes.clear()

    models = {"model": codec, "discriminator": critic}
    runner = fit(
        models,
        task={"lmbda": 0.002, "weight": 30},
        optimizer=torch.optim.SGD(nn.ModuleDict(models).parameters(), 1.0),
        divergence={"rollback": False},  # such a step ruins the weights
        clip=0,
        engine={"device": "cpu", "fast_layers": False},
        callbacks=QUIET | {"seeded": Seeded(), "gradients": (kept := Gradients())},
    )
    assert len(passes) == 1
    expected = [p.grad for each in (plain_codec, plain_critic) for p in each.parameters()]
    torch.testing.assert_close(kept.found, expected, rtol=1e-4, atol=1e-6)
    terms = {"loss": codec_loss, "adversarial_loss": fooling, "discriminator_loss": critic_loss}
    for name, value in terms.items():
        assert runner.step_metrics[name] == pytest.approx(value.item(), rel=1e-5)


class Gradients:
    def before_run(self, runner):
        def keep(optimizer, *_):
            self.found = [p.grad.clone() for p in optimizer.param_groups[0]["params"]]

        runner.optimizers["net"].register_step_pre_hook(keep)


class Crasher(CrashAfter):
    at = -1

    def __init__(self):
        super().__init__(self.at)


class Runner(CompressionRunner):
    def on_loader_start(self, runner):
        super().on_loader_start(runner)
        self.loader_metrics["second"] = 1


STAGES = [
    "task={lmbda: 0.5, target_bpp: 0.4, loss: rate_distortion, pad_mode: edge}",
    f"stages={{rd: {{steps: 2}}, gan: {{steps: 6, task: adversarial, runner: {__name__}.Runner}}}}",
    "stages.gan.models.discriminator={type: patch-discriminator, width: 4}",
    f"callbacks={{crash: {__name__}.Crasher, ema: {{decay: 0.5}}}}",
    "loaders.valid.limit=1",
]


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
def test_a_second_stage_brings_a_discriminator_resumes_exactly_and_exports_without_it(
    train, monkeypatch, photos
):
    assert type(train(*STAGES, "name=whole")) is Runner
    steps = rows("runs/whole", per="step")
    assert ["discriminator_loss" in row for row in steps] == [False] * 2 + [True] * 6
    assert steps[2]["lmbda"] == pytest.approx(0.5)
    assert list(checkpoint("runs/whole", "rd.last")["models"]) == ["model"]
    assert list(checkpoint("runs/whole")["optimizers"]) == ["net", "aux", "discriminator"]
    for step in (2, 7):
        monkeypatch.setattr(Crasher, "at", step)
        with pytest.raises(Crash):
            train(*STAGES, "name=broken")
    monkeypatch.setattr(Crasher, "at", -1)
    train(*STAGES, "name=broken")
    assert_same_run("runs/broken", "runs/whole")
    first, second = (checkpoint(f"runs/{name}")["optimizers"] for name in ("broken", "whole"))
    assert_identical(first["discriminator"]["state"], second["discriminator"]["state"])

    export("runs/whole", "gan.bundle")
    assert (
        torch.load("gan.bundle")["state_dict"].keys() == ScaleHyperprior(8, 12).state_dict().keys()
    )
    assert load_bundle("gan.bundle").padding.mode == "edge"
    image = str(photos / "test" / "1.png")
    assert main(["encode", "gan.bundle", image, "1.bin"]) == 0
    assert main(["decode", "gan.bundle", "1.bin", "1.png"]) == 0
    assert Image.open("1.png").size == Image.open(image).size
    (row,) = evaluate("runs/whole", image, metrics=["psnr-rgb"])["images"]
    assert row["bytes"] == Path("1.bin").stat().st_size


def test_the_type_alone_gives_a_discriminator_for_the_tasks_bands_that_learns():
    bands = torch.cat([X, X.flip(1)], 1)
    model = {"type": "bmshj2018-factorized", "N": 4, "M": 4}
    runner = fit(model, bands, {"channels": 6, "peak": 4095}, steps=12, logdir="run")
    first, *_, last = (row["discriminator_loss"] for row in rows("run", per="step"))
    assert last < 0.7 * first
    assert type(runner.optimizers["discriminator"]) is torch.optim.Adam


class Wordy(nn.Conv2d):
    def forward(self, picture):
        return {"logits": super().forward(picture)}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("critic={type: patch-discriminator}", "needs one. Give `critic` this name"),
        (f"discriminator={__name__}.OnLatent", r"needs `y` after the picture.*\(original\)"),
        ("discriminator={type: patch-discriminator, channels: 1}", "fails on pictures of shape"),
        (
            f"discriminator={{type: {__name__}.Wordy, in_channels: 3, out_channels: 1, "
            "kernel_size: 1}",
            "Wordy must return logits",
        ),
    ],
)
def test_a_discriminator_that_cannot_work_is_refused_before_the_run(train, model, message):
    with pytest.raises(InputError, match=f"models.discriminator: .*{message}"):
        train("task.type=adversarial", f"models.{model}")
    assert not Path("runs").exists()


class WithLoss(ScaleHyperprior):
    def forward(self, x):
        output = super().forward(x)
        return output | {"loss": F.l1_loss(output["x_hat"], x), "l1": F.l1_loss(output["x_hat"], x)}


def l1(output, x):
    return dict.fromkeys(["loss", "l1"], F.l1_loss(output["x_hat"], x))


@pytest.mark.slow
@pytest.mark.parametrize("own", [{"loss": l1}, {"own_loss": True}])
def test_the_adversarial_term_is_added_to_a_users_loss(own, capsys):
    found = fit(WithLoss(4, 6), task={"lmbda": 0.002, **own}).step_metrics
    expected = found["l1"] + 0.002 * 0.1 * 500 * found["adversarial_loss"]
    assert found["loss"] == pytest.approx(expected, rel=1e-5)
    assert "does nothing" not in capsys.readouterr().err


def test_the_type_alone_keeps_the_loss():
    keys = ["task.loss=own.L1", "task.type=adversarial"]
    assert load_config("quickstart", keys).data["task"]["loss"] == "own.L1"


@pytest.mark.slow
def test_another_discriminator_starts_anew_where_it_is_skipped(train):
    keys = "task.type=adversarial", "steps=1", "phase=train"
    train(*keys)
    wider = "models.discriminator={type: patch-discriminator, width: 8}", "init_from=runs/tiny"
    with pytest.raises(InputError, match=r"(?s)models.discriminator: .*init.skip=.discriminator."):
        train(*keys, *wider, "name=next")
    runner = train(*keys, *wider, "name=next", "init.skip=[discriminator]", "freeze=[g_a]")
    first = checkpoint("runs/tiny")["models"]["model"]["g_a.0.weight"]
    assert torch.equal(runner.models["model"].g_a[0].weight, first)
