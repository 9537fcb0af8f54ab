"""Steps that are replayed from CUDA graphs train as plain ones do."""

import contextlib
import gc
import math
import random
import shutil
import weakref

import pytest
import torch
from compressai.models import ScaleHyperprior
from helpers import (
    ADAM,
    Crash,
    CrashAfter,
    assert_alike,
    assert_identical,
    checkpoint,
    record,
    replays,
    rows,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from compressai_runner import CALLBACKS, InputError
from compressai_runner.support.memory import free_memory, require_memory
from compressai_runner.training.step import replay
from compressai_runner.training.step.cuda_graph import CudaGraphs

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [{}, ADAM | {"accumulate": 3}, ADAM | {"callbacks": {"ema": {"decay": 0.5}}}],
    ids=["soap", "accumulation", "ema"],
)
def test_replayed_steps_train_as_plain_ones_do(fit, more):
    replayed, plain = fit(**more), fit(graph=False, **more)
    assert replays(replayed) == (12 * more.get("accumulate", 1) - 3, 9)
    assert_alike(replayed, plain)


@pytest.mark.slow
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
    replayed, plain = (fit({"type": name, **sizes}, graph=graph, **more) for graph in (True, False))
    assert replays(replayed) == (6, 6)
    assert_alike(replayed, plain)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["soap", "adam"])
def test_a_replayed_nan_step_is_skipped_and_counted(fit, optimizer):
    class Poison:
        def input_proc(self, runner, batch):
            return batch * math.nan if runner.step in (1, 8) else batch

    replayed, plain = (
        fit(graph=graph, callbacks={"poison": Poison()}, optimizer=optimizer, steps=9)
        for graph in (True, False)
    )
    assert min(replays(replayed)) >= 2 and replayed.epoch_metrics["_epoch_"]["skipped_steps"] == 2
    assert_alike(replayed, plain)


@pytest.mark.slow
def test_the_loss_scale_backs_off_under_replay(fit):
    more = ADAM | {"engine": {"precision": "fp16"}, "steps": 16}
    replayed, plain = fit(**more), fit(graph=False, **more)
    skipped = replayed.epoch_metrics["_epoch_"]["skipped_steps"]
    assert 3 < skipped < 16 and skipped == plain.epoch_metrics["_epoch_"]["skipped_steps"]
    assert replayed.engine.grad_scaler.get_scale() == 2 ** (16 - skipped)
    assert replays(replayed) == (13, 13)


@pytest.mark.slow
def test_a_replayed_run_resumes_exactly(fit):
    more = {"steps": 14, "steps_per_epoch": 7}
    fit(logdir="whole", **more)
    with pytest.raises(Crash):
        fit(logdir="broken", callbacks={"crash": CrashAfter(9)}, **more)
    assert min(replays(fit(logdir="broken", **more))) > 0
    assert_identical(checkpoint("broken")["models"], checkpoint("whole")["models"])
    assert rows("broken", per="step") == rows("whole", per="step")


def set_lambda(runner):
    runner.task.criterion.lmbda = 1e-4


def set_betas(runner):
    runner.optimizers["net"].param_groups[0]["betas"] = (0.1, 0.5)


def move_a_weight(runner):
    runner.model.g_a[0].weight.data = runner.model.g_a[0].weight.data / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [set_lambda, set_betas, move_a_weight, lambda runner: runner.freeze("g_s")]
)
def test_what_a_callback_changes_in_mid_run_takes_effect(fit, change):
    class Once:
        def before_step(self, runner):
            if runner.step == 6:
                change(runner)

    replayed, plain = (
        fit(graph=graph, callbacks={"once": Once()}, **ADAM) for graph in (True, False)
    )
    assert min(replays(replayed)) > 0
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


@pytest.mark.slow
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
    replayed, plain = (fit(model, graph=graph, steps=8, **ADAM) for graph in (True, False))
    assert f"no CUDA graph for the forward and backward pass: {reason}" in capsys.readouterr().out
    assert replays(replayed) == (0, 5)
    assert_alike(replayed, plain)


@pytest.mark.slow
def test_another_optimiser_steps_outside_the_graph(fit, capsys):
    more = {"optimizer": {"type": "sgd", "momentum": 0.9}, "scheduler": "warmup_decay", "steps": 6}
    replayed, plain = fit(**more), fit(graph=False, **more)
    assert "no CUDA graph for the update: optimizers.net is not soap" in capsys.readouterr().out
    assert replays(replayed) == (3, 0)
    assert_alike(replayed, plain)


@pytest.mark.slow
def test_a_failed_capture_costs_no_step(fit, capsys, monkeypatch):
    def refuse(self, function):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(CudaGraphs, "capture", refuse)
    assert_alike(fit(steps=5, **ADAM), fit(graph=False, steps=5, **ADAM))
    assert capsys.readouterr().out.count("RuntimeError") == 2


@pytest.mark.slow
def test_a_graph_that_outlives_a_failed_capture_keeps_drawing_what_a_checkpoint_holds(fit, capsys):
    class Uncapturable(torch.optim.SGD):
        def step(self):
            if torch.cuda.is_current_stream_capturing():
                self.param_groups[0]["params"][0].sum().item()
            super().step()

    def sgd(params):
        return Uncapturable(params, lr=1e-3)

    more = {"optimizer": sgd, "steps": 18, "steps_per_epoch": 9}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "compressai_runner.training.step.replayed_update.ReplayedUpdate._obstacle",
            lambda _: None,
        )
        survivor = fit(logdir="replayed", **more)
    assert "no CUDA graph for the update: " in capsys.readouterr().out
    assert replays(survivor) == (11, 0)
    fit(logdir="plain", graph=False, **more)
    replayed, plain = checkpoint("replayed"), checkpoint("plain")
    assert_identical(replayed["rng"][0]["cuda"], plain["rng"][0]["cuda"])
    assert_identical(replayed["models"], plain["models"])


@pytest.mark.slow
def test_the_update_is_still_replayed_after_inference_has_dropped_the_other_graph(fit, photos):
    train = {"path": str(photos), "crop": 64, "batch_size": 2, "workers": 0}
    loaders = {"train": train, "infer": {"path": str(photos), "every": 1, "limit": 1}}
    assert replays(fit(loaders=loaders, steps=12, steps_per_epoch=6)) == (3, 9)


@pytest.mark.slow
def test_a_finished_run_frees_its_graphs_without_the_garbage_collector(fit, monkeypatch):
    made, make = [], torch.cuda.CUDAGraph

    def noted():
        made.append(weakref.ref(graph := make()))
        return graph

    monkeypatch.setattr(torch.cuda, "CUDAGraph", noted)
    gc.disable()
    try:
        runner = fit(steps=5, **ADAM)
        assert replays(runner) == (2, 2) and [graph() for graph in made] == [None, None]
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_step_with_ms_ssim_is_replayed(fit, photos):
    more = ADAM | {"task": {"type": "image", "distortion": "ms-ssim", "lmbda": 8.73}, "steps": 5}
    loaders = {"train": {"path": str(photos), "crop": 192, "batch_size": 1, "workers": 0}}
    assert replays(fit(loaders=loaders, **more)) == (2, 2)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="Triton needs a C compiler")
def test_every_speedup_holds_and_nothing_waits_between_log_points(train, gpu, capsys):
    steps = 100 if gpu == "real" else 36

    class NoWaiting:
        def before_step(self, runner):
            torch.cuda.set_sync_debug_mode("error" if 25 < runner.step < steps else "default")

    CALLBACKS.register(f"no_waiting_{gpu}")(NoWaiting)
    runner = train(
        "engine={device: cuda, compile: true}",
        f"callbacks={{no_waiting_{gpu}: {{}}, ema: {{}}}}",
        *(f"{key}={steps}" for key in ("steps", "steps_per_epoch", "log_every")),
        *("loaders.valid=null", "loaders.train.batch_size=2", "schedulers.net.warmup=1"),
    )
    said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("engine")]
    assert said == ["engine: bf16, fast layers, compiled, CUDA graph"]
    assert replays(runner) == (steps - 3, steps - 3)
    used = {"precision": "bf16", "fast_layers": True, "compile": True}
    used |= {"graph": True, "update_graph": True}
    assert record("runs/tiny")["engine"].items() >= used.items()
    # Crops differ too much for one step's loss to be held against another's.
    first, last = (row["aux_loss"] for row in rows("runs/tiny", per="step"))
    assert last < first


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["soap", "adam"])
def test_few_operations_of_a_step_run_outside_the_graphs(fit, optimizer):
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
            result = kernel(*args, **kwargs or {})
            tensors = [each for each in tree_leaves([args, result]) if torch.is_tensor(each)]
            if not kernel.is_view and any(tensor.is_cuda for tensor in tensors):
                operations.append(kernel.overloadpacket.__name__)
            return result

    class OneStep:
        def after_step(self, runner):
            if runner.step == 12:
                counting.enter_context(Count())
            if runner.step == 13:
                counting.close()

    operations, counting = [], contextlib.ExitStack()
    fit(callbacks={"one step": OneStep()}, optimizer=optimizer, steps=14, log_every=100)
    assert 0 < len(operations) <= 30, " ".join(operations)


def test_a_graphs_pool_is_free_only_once_the_graph_is_gone(gpu, monkeypatch):
    device, size = torch.device("cuda", 0), 2**28 if gpu != "stand-in" else 2**10
    before, graphs = free_memory(device), CudaGraphs(device)
    graph = [graphs.capture(lambda: torch.zeros(size // 4, device=device).sum())]
    if gpu == "stand-in":  # as torch's allocator: a pool is reserved until it is dead and emptied
        pool = [size]
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: sum(pool))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (before - sum(pool), before))
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: graph or pool.clear())
    with pytest.raises(InputError, match="GB of CUDA memory"):
        require_memory(before - size / 2, "an image", device)
    graph.clear()
    require_memory(before - size / 2, "an image", device)


@pytest.mark.slow
def test_a_seeded_run_repeats_when_it_is_compiled_anew(fit, gpu, monkeypatch, tmp_path):
    def weights(cache):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / cache))
        torch.compiler.reset()
        runner = fit(engine={"compile": True}, logdir=cache, steps=5)
        assert record(cache)["engine"]["compile"]
        return runner.model.state_dict()

    if gpu == "stand-in":
        pytest.skip("the stand-in cannot compile")
    assert_identical(weights("first"), weights("second"))
