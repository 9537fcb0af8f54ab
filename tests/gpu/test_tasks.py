"""Variable rate and video, with graphs asked for."""

from pathlib import Path

import pytest
import skimage.data
import torch
from compressai.models import ScaleHyperprior
from helpers import ADAM, assert_alike, replays, rows
from PIL import Image
from stateful import Whole

from compressai_runner.models.built_in.discriminator import PatchDiscriminator

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.slow
@pytest.mark.parametrize(("model", "steps"), [("mbt2018-mean-vbr", 13), ("mbt2018-vbr", 5)])
def test_a_replayed_step_draws_its_own_level(fit, photos, capsys, model, steps):
    more = ADAM | {"model": {"type": model, "N": 4, "M": 6}, "task": "variable_rate"}
    more |= {"loaders": {"train": {"path": str(photos), "crop": 64, "batch_size": 1, "workers": 0}}}
    runner = fit(logdir="replayed", steps=steps, **more)
    if model == "mbt2018-vbr":  # its loop over positions copies from the host
        assert "no CUDA graph for the forward and backward pass" in capsys.readouterr().out
    else:
        assert replays(runner) == (steps - 3, steps - 3)
    fit(logdir="plain", graph=False, steps=steps, **more)
    plain, replayed = (rows(run, per="step") for run in ("plain", "replayed"))
    assert len({row["level"] for row in replayed[-4:]}) > 1
    for key in ("level", "loss"):
        assert [row[key] for row in replayed] == pytest.approx([row[key] for row in plain], 1e-4)


class Stepped(ScaleHyperprior):
    def forward(self, x, qp):
        gain = 1 + (qp.view(-1, 1, 1, 1) if isinstance(qp, torch.Tensor) else qp)
        output = super().forward(x * gain)
        return output | {"x_hat": output["x_hat"] / gain}


@pytest.mark.slow
@pytest.mark.parametrize("as_tensor", [True, False])
def test_a_rate_argument_is_drawn_anew_in_each_step_with_or_without_a_graph(fit, as_tensor):
    task = {"type": "variable_rate", "lmbdas": [0.01, 0.02, 0.04], "rate_tensor": as_tensor}
    runner = fit(Stepped, logdir="replayed", task=task, steps=9, **ADAM)
    assert replays(runner)[0] == 6 * as_tensor
    fit(Stepped, logdir="plain", task=task, steps=9, graph=False, **ADAM)
    plain, replayed = (rows(run, per="step") for run in ("plain", "replayed"))
    assert len({row["level"] for row in replayed[-5:]}) > 1
    for key in ("level", "loss"):
        assert [row[key] for row in replayed] == pytest.approx([row[key] for row in plain], 1e-4)


@pytest.mark.slow
def test_ssf2020_leaves_a_cuda_graph_and_trains_as_without_one(fit, capsys):
    Path("frames").mkdir()
    for n in range(3):
        piece = skimage.data.coffee()[n : n + 130, 200 + 2 * n : 340 + 2 * n]
        Image.fromarray(piece).save(f"frames/{n}.png")
    frames = {"path": "frames", "frames": 2, "crop": 128, "batch_size": 1, "workers": 0}
    more = ADAM | {"model": "small_ssf.Small", "task": "video", "loaders": {"train": frames}}
    assert replays(fit(logdir="asked", steps=4, **more)) == (0, 1)
    assert "no CUDA graph for the forward and backward pass: it waits" in capsys.readouterr().out
    fit(logdir="plain", graph=False, steps=4, **more)
    asked, plain = ([row["loss"] for row in rows(name, per="step")] for name in ("asked", "plain"))
    assert asked == pytest.approx(plain, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "replayed"),
    [({}, 3), ({"gradient": "frame"}, 15), ({"activation_checkpointing": True}, 0)],
)
@pytest.mark.parametrize("optimizer", [ADAM, {}], ids=["adam", "soap"])
def test_a_video_step_is_replayed_unless_it_checkpoints(fit, keys, replayed, optimizer):
    def train(**more):
        torch.manual_seed(0)
        clips = list(torch.rand(6, 2, 5, 3, 16, 16))
        task = {"type": "video", "frame_weights": [0.5, 1.5], "pad_multiple": 8, **keys}
        return fit(
            {"model": Whole()}, task=task, loaders={"train": clips}, steps=6, **optimizer, **more
        )

    runner = train()
    assert replays(runner)[0] == replayed
    assert_alike(runner, train(graph=False))


@pytest.mark.slow
def test_an_adversarial_step_is_replayed_with_each_new_lambda_and_waits_for_nothing(fit):
    class NoWaiting:
        def before_step(self, runner):
            torch.cuda.set_sync_debug_mode("error" if runner.step == 11 else "default")

    def train(**more):
        torch.manual_seed(0)
        models = {"model": ScaleHyperprior(4, 6), "discriminator": PatchDiscriminator(4)}
        task = {"type": "adversarial", "target_bpp": 1.0}
        return fit(models, task=task, log_every=12, **ADAM, **more)

    replayed = train(callbacks={"no_waiting": NoWaiting()})
    assert replays(replayed) == (9, 9)
    assert replayed.step_metrics["lmbda"] > 0.1
    assert_alike(replayed, train(graph=False))
