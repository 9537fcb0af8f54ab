"""The built-in step. Graphs are CUDA's where there is a GPU, and also the recorder's on the CPU."""

import math
import random
import shutil
from dataclasses import replace

import pytest
import torch
from compressai.models import ScaleHyperprior
from compressai.registry import MODELS
from helpers import Crash, CrashAfter, assert_identical, checkpoint, rows
from recorder import Recorder
from torch import nn

from compressai_runner import CompressionRunner, ImageTask, Task
from compressai_runner.core import levels, replay
from compressai_runner.runners import compression

QUIET = dict.fromkeys(["provenance", "model_summary", "pictures", "rd_plot"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def fit(request, photos, monkeypatch):
    """Trains with graphs or without. In both cases `runner.replays` counts those of each half."""

    def with_recorder(engine, *rest):
        chosen = levels.choose_levels(engine, *rest)
        return (
            replace(chosen, graphs=chosen.graphs or Recorder()) if engine.config.graph else chosen
        )

    monkeypatch.setattr(compression, "choose_levels", with_recorder)

    def fit(graph, model=None, callbacks=None, engine=None, **more):
        torch.manual_seed(0)
        runner = CompressionRunner()
        given = {
            "model": model() if model else ScaleHyperprior(4, 6),
            "loaders": {"train": {"path": str(photos), "crop": 64, "batch_size": 2}},
            "steps": 12,
            "callbacks": QUIET | (callbacks or {}),
            "loggers": {"tensorboard": None},
            "engine": {"device": request.param, "precision": "fp32", "graph": graph}
            | (engine or {}),
        }
        runner.train(**given | more)
        step = runner._step
        runner.replays = (step.gradients.replays, step.update.replayed.replays) if graph else None
        return runner

    return fit


def assert_alike(a, b):
    """A graph takes the learning rate as float32, and SOAP magnifies a last bit."""
    torch.testing.assert_close(a.named_parameters(), b.named_parameters(), rtol=0, atol=2e-4)
    assert a.epoch_metrics["train"] == pytest.approx(b.epoch_metrics["train"], rel=1e-4)


ADAM = {"optimizer": {"net": {"type": "adam", "lr": 3e-3}, "aux": "adam"}}
ADAM |= {"scheduler": "warmup_decay"}


@pytest.mark.parametrize(
    "more",
    [{}, ADAM | {"accumulate": 3}, ADAM | {"callbacks": {"ema": {"decay": 0.5}}}],
    ids=["soap", "accumulation", "ema"],
)
def test_replayed_steps_train_as_plain_ones_do(fit, more):
    replayed, plain = fit(True, **more), fit(False, **more)
    assert replayed.replays == (12 * more.get("accumulate", 1) - 3, 9)
    assert_alike(replayed, plain)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mbt2018", {"N": 4, "M": 6}),
        ("cheng2020-anchor", {"N": 6}),
        ("elic2022-official", {"N": 4, "M": 6, "groups": [2, 4]}),
    ],
)
def test_context_models_are_replayed_across_validation(fit, photos, name, sizes):
    loaders = {
        kind: {"path": str(photos), "crop": 64, "batch_size": 1} for kind in ("train", "valid")
    }
    more = ADAM | {"loaders": loaders, "steps": 9, "steps_per_epoch": 5}
    replayed, plain = (fit(graph, lambda: MODELS[name](**sizes), **more) for graph in (True, False))
    assert replayed.replays == (6, 6)
    assert_alike(replayed, plain)


@pytest.mark.parametrize("optimizer", ["soap", "adam"])
def test_a_replayed_nan_step_is_skipped_and_counted(fit, optimizer):
    class Poison:
        def input_proc(self, runner, batch):
            return batch * math.nan if runner.step in (1, 8) else batch

    replayed, plain = (
        fit(graph, callbacks={"poison": Poison()}, optimizer=optimizer, steps=9)
        for graph in (True, False)
    )
    assert min(replayed.replays) >= 2 and replayed.epoch_metrics["_epoch_"]["skipped_steps"] == 2
    assert_alike(replayed, plain)


def test_the_loss_scale_backs_off_under_replay(fit):
    more = ADAM | {"engine": {"precision": "fp16"}, "steps": 16}
    replayed, plain = fit(True, **more), fit(False, **more)
    skipped = replayed.epoch_metrics["_epoch_"]["skipped_steps"]
    assert 3 < skipped < 16 and skipped == plain.epoch_metrics["_epoch_"]["skipped_steps"]
    assert replayed.engine.grad_scaler.get_scale() == 2 ** (16 - skipped)
    assert replayed.replays == (13, 13)


def test_a_replayed_run_resumes_exactly(fit):
    more = {"steps": 14, "steps_per_epoch": 7}
    fit(True, logdir="whole", **more)
    with pytest.raises(Crash):
        fit(True, logdir="broken", callbacks={"crash": CrashAfter(9)}, **more)
    assert min(fit(True, logdir="broken", **more).replays) > 0
    assert_identical(checkpoint("broken")["models"], checkpoint("whole")["models"])
    assert rows("broken", per="step") == rows("whole", per="step")


def set_lambda(runner):
    runner.task.criterion.lmbda = 1e-4


def set_betas(runner):
    runner.optimizers["net"].param_groups[0]["betas"] = (0.1, 0.5)


def move_a_weight(runner):
    runner.model.g_a[0].weight.data = runner.model.g_a[0].weight.data / 2


@pytest.mark.parametrize(
    "change", [set_lambda, set_betas, move_a_weight, lambda runner: runner.freeze("g_s")]
)
def test_what_a_callback_changes_in_mid_run_takes_effect(fit, change):
    class Once:
        def before_step(self, runner):
            if runner.step == 6:
                change(runner)

    replayed, plain = (fit(graph, callbacks={"once": Once()}, **ADAM) for graph in (True, False))
    assert min(replayed.replays) > 0
    assert_alike(replayed, plain)


class Counting(ScaleHyperprior):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x * (1 + self.calls / 20))


class Dicing(ScaleHyperprior):
    def forward(self, x):
        return super().forward(x * random.random())


class Reading(ScaleHyperprior):
    def forward(self, x):
        return super().forward(x / x.max().item())


def hooked(*sizes):
    model = ScaleHyperprior(*sizes)
    model.g_a.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Counting, "model.calls keeps changing"),
        (Dicing, "it draws random numbers on the host"),
        (Reading, "it waits for the GPU at "),
        (hooked, "there is a hook inside the step (g_a)"),
    ],
)
def test_a_model_that_a_graph_would_get_wrong_runs_without_one(
    fit, capsys, monkeypatch, model, reason
):
    monkeypatch.setattr(replay, "_MAX_WASTED_IN_A_ROW", 2)
    replayed, plain = (fit(graph, lambda: model(4, 6), steps=8, **ADAM) for graph in (True, False))
    assert f"no CUDA graph for the forward and backward pass: {reason}" in capsys.readouterr().out
    assert replayed.replays == (0, 5)
    assert_alike(replayed, plain)


def test_another_optimiser_steps_outside_the_graph(fit, capsys):
    more = {"optimizer": {"type": "sgd", "momentum": 0.9}, "scheduler": "warmup_decay", "steps": 6}
    replayed, plain = fit(True, **more), fit(False, **more)
    assert "no CUDA graph for the update: optimizers.net is not soap" in capsys.readouterr().out
    assert replayed.replays == (3, 0)
    assert_alike(replayed, plain)


def test_a_failed_capture_costs_no_step(fit, capsys, monkeypatch):
    def refuse(self, function):
        raise RuntimeError("operation not permitted when stream is capturing")

    for kind in (Recorder, levels.CudaGraphs):
        monkeypatch.setattr(kind, "capture", refuse)
    assert_alike(fit(True, steps=5, **ADAM), fit(False, steps=5, **ADAM))
    assert capsys.readouterr().out.count("RuntimeError") == 2


@pytest.mark.filterwarnings("ignore:.*(use_reentrant|None of the inputs)")
def test_torchs_default_checkpointing_trains_as_the_plain_model_does(fit, capsys):
    class Recomputed(nn.Sequential):
        def forward(self, y):
            return torch.utils.checkpoint.checkpoint(super().forward, y)

    class Thrifty(ScaleHyperprior):
        def __init__(self):
            super().__init__(4, 6)
            self.h_s = Recomputed(*self.h_s)
            self.g_s = Recomputed(*self.g_s)

    # No optimiser holds h_a or the quantiles.
    net = {"type": "adam", "lr": 3e-3, "only": ["g_*", "h_s"]}
    more = {"optimizer": {"net": net}, "accumulate": 2, "steps": 3}
    thrifty = fit(False, Thrifty, **more)
    assert "Thrifty: " not in capsys.readouterr().err
    assert_alike(thrifty, fit(False, **more))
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

    assert fit(False, task=Penalised, steps=2).step == 2
    assert "engine: no fast layers: RuntimeError at " in capsys.readouterr().out


def test_a_model_that_needs_float32_gets_it_unless_half_was_asked_for(fit, capsys, monkeypatch):
    class ThroughNumpy(ImageTask):
        def forward(self, x):
            self.model.g_a(x).detach().cpu().numpy()
            return super().forward(x)

    monkeypatch.setattr(compression, "choose_levels", lambda *_: levels.Levels("bf16", False, True))
    assert fit(False, task=ThroughNumpy, steps=2, engine={"precision": "auto"}).step == 2
    assert [line[:15] for line in capsys.readouterr().out.splitlines() if "engine" in line] == [
        "engine: float32"
    ]
    with pytest.raises(TypeError, match="BFloat16"):
        fit(False, task=ThroughNumpy, steps=2, engine={"precision": "bf16"})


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


def test_only_a_long_gpu_run_is_compiled_and_an_older_gpu_stays_in_float32(capsys, monkeypatch):
    from compressai_runner.core.engine import Engine

    engine = Engine("cpu")
    assert str(levels.choose_levels(engine, 100_000, True)) == "fp32, fast layers"
    engine = Engine("cpu", graph=False)
    engine._device = torch.device("cuda", 0)
    for capability, batches, built_in, chosen in [
        ((9, 0), 100_000, True, "bf16, fast layers, compiled"),
        ((9, 0), 500, True, "bf16, fast layers"),
        ((7, 5), None, True, "fp32, fast layers, compiled"),
        ((9, 0), 100_000, False, "fp32"),
    ]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, found=capability: found)
        assert str(levels.choose_levels(engine, batches, built_in)) == chosen
    said = capsys.readouterr().out
    assert said.count("this GPU has no bf16") == said.count("too short a run to repay") == 1


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("cc"), reason="Triton needs a C compiler")
def test_on_a_gpu_every_level_holds_and_nothing_waits_between_log_points(train, capsys):
    class NoWaiting:
        def before_step(self, runner):
            torch.cuda.set_sync_debug_mode("error" if 30 < runner.step < 90 else "default")

    from compressai_runner import CALLBACKS

    CALLBACKS.register("no_waiting")(NoWaiting)
    settings = ["engine={device: cuda, compile: true}", "callbacks={no_waiting: {}, ema: {}}"]
    runner = train(*settings, "steps=100", "steps_per_epoch=100", "log_every=100")
    said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("engine")]
    assert said == ["engine: bf16, fast layers, compiled, CUDA graph"]
    assert runner._step.gradients.replays > 90 and runner._step.update.replayed.replays > 90
    losses = [row["loss"] for row in rows("runs/tiny", per="step")]
    assert losses[-1] < losses[0] / 2
