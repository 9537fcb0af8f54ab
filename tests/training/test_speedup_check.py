"""A speed-up is used only if the step computes with it what it does without."""

import functools
import random

import numpy as np
import pytest
import torch
from compressai.entropy_models import EntropyBottleneck
from compressai.models import ScaleHyperprior
from helpers import (
    ADAM,
    QUIET,
    Crash,
    CrashAfter,
    assert_identical,
    checkpoint,
    record,
    rows,
)
from torch import nn

from compressai_runner import CompressionRunner, ImageTask, Task
from compressai_runner.models.speed import fast
from compressai_runner.training.step import built_in as step
from compressai_runner.training.step import speedup_check

PLAIN = {"fast_layers": False, "compile": False, "precision": "fp32"}


@pytest.fixture
def fit(fit):
    return functools.partial(fit, **ADAM, steps=3)


@pytest.fixture
def quick_compiler(monkeypatch):
    """Traces as the real one does, forward and backward, and only leaves out the C++."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


@pytest.fixture
def wrong_gdn(monkeypatch):
    """A fast layer with the right output, and 3% too large a gradient. Gives the right one."""
    right = fast.gdn

    def gdn(layer, x):
        y = right(layer, x)
        return y + 0.03 * (y - y.detach())

    monkeypatch.setattr(fast, "gdn", gdn)
    return right


class Regression(Task):
    def __init__(self, model):
        self.model = model

    def loss(self, batch):
        return {"loss": self.model(batch + torch.rand_like(batch)).square().mean()}


def regress(model, name, task=Regression, steps=3, **engine):
    runner = CompressionRunner(engine={"device": "cpu"} | engine)
    batches = torch.linspace(-1, 1, steps * 32).view(steps, 8, 4)
    more = {"callbacks": QUIET, "loggers": {"tensorboard": None}, "logdir": name}
    runner.train(model=model, task=task, loaders={"train": batches}, optimizer="adam", **more)
    return runner.model.state_dict()


class OtherOnceCompiled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1.1 if torch.compiler.is_compiling() else 1)


@pytest.mark.slow
def test_a_model_that_computes_something_else_once_compiled_is_not_compiled(capsys):
    model = functools.partial(OtherOnceCompiled, 4, 2)
    assert_identical(regress(model, "asked", compile=True), regress(model, "plain"))
    said = capsys.readouterr().out
    assert "engine: not compiled: against the plain step, the loss differs by 21%" in said
    used = record("asked")["engine"]
    assert used["asked"]["compile"] and not used["compile"]
    assert used["checks"]["compile"]["loss"] == pytest.approx(1.1**2 - 1, abs=1e-5)


@pytest.mark.slow
def test_a_step_with_random_numbers_matches_once_compiled_and_is_compiled_once(capsys):
    from torch._dynamo.utils import counters

    def model():
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2))

    before = counters["stats"]["unique_graphs"]
    torch.testing.assert_close(regress(model, "asked", compile=True), regress(model, "plain"))
    assert "engine: fp32, fast layers, compiled" in capsys.readouterr().out
    assert counters["stats"]["unique_graphs"] == before + 1


def test_an_older_compiler_is_told_that_each_draw_comes_after_the_last(monkeypatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    from compressai_runner.training.step import random_order

    monkeypatch.delattr(random_order.post_grad, "_chain_random_ops_for_ordering", raising=False)
    graph = make_fx(lambda x: (torch.rand_like(x), torch.randn_like(x)))(torch.ones(2)).graph
    random_order.eager_random_numbers()["post_grad_custom_post_pass"](graph)
    first, second = graph.output_node().args[0]
    assert first in second.all_input_nodes


def test_a_compiled_backward_pass_keeps_an_entropy_model_in_float32(quick_compiler):
    class Own(EntropyBottleneck):
        def _logits_cumulative(self, x, stop_gradient):  # so it keeps its matrix products
            return super()._logits_cumulative(x, stop_gradient)

    class Rate(Regression):
        def loss(self, batch):
            return {"loss": -self.model(5 * batch[..., None])[1].log2().mean()}

    regress(lambda: Own(4), "run", Rate, compile=True, precision="bf16")
    assert record("run")["engine"]["checks"]["compile"]["gradient"] < 1e-5


def test_fast_layers_with_a_wrong_gradient_are_dropped(fit, wrong_gdn, capsys):
    checked = fit()
    said = capsys.readouterr().out
    assert "engine: no fast layers: against the plain step, the gradient of g_a." in said
    assert "where 0.5% is allowed" in said and "engine: fp32\n" in said
    assert_identical(checked.model.state_dict(), fit(engine=PLAIN).model.state_dict())


def test_the_key_turns_the_fast_layers_off(fit, monkeypatch):
    monkeypatch.setattr(fast, "gdn", lambda *_: pytest.fail("it was used"))
    fit(type("Mine", (ScaleHyperprior,), {}), engine={"fast_layers": False}, logdir="run")
    assert record("run")["engine"].items() >= {"fast_layers": False, "checks": {}}.items()


class Cancelling(ScaleHyperprior):
    """It adds nothing to the picture in float32. bf16 has too few bits for the sum."""

    def forward(self, x):
        output, features = super().forward(x), self.g_a[0](x)
        return output | {"x_hat": output["x_hat"] + (features + 300 - 300 - features).abs().mean()}


class ThroughNumpy(ScaleHyperprior):
    def forward(self, x):
        self.g_a(x).detach().cpu().numpy()  # NumPy has no bf16
        return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "reason"), [(Cancelling, "against the plain step, "), (ThroughNumpy, "TypeError")]
)
def test_automatic_half_precision_is_dropped_where_it_does_harm(
    fit, stand_in, capsys, model, reason
):
    automatic = fit(model, engine={"precision": "auto"}, graph=False)
    assert f"engine: float32: {reason}" in capsys.readouterr().out
    assert_identical(automatic.model.state_dict(), fit(model, graph=False).model.state_dict())


def test_a_precision_that_is_named_only_warns(fit, capsys):
    fit(Cancelling, engine={"precision": "bf16"}, logdir="run")
    said = capsys.readouterr()
    assert "keeping half precision, since the config names it, but against the" in said.err
    assert (
        "engine: bf16, fast layers" in said.out and record("run")["engine"]["precision"] == "bf16"
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_passes_on_a_sound_model(fit, capsys, precision):
    fit(engine={"precision": precision})
    said = capsys.readouterr()
    assert "match the plain step's with fast layers, half precision" in said.out
    assert "keeping" not in said.err


@pytest.mark.parametrize(
    ("capability", "steps", "expected"),
    [((9, 0), 10_000, ("bf16", True)), ((7, 0), 9_999, ("fp32", False))],
)
def test_auto_needs_a_recent_gpu_for_bf16_and_a_long_run_to_compile(
    fit, stand_in, capability, steps, expected
):
    stand_in.capability = capability
    with pytest.raises(Crash):
        more = {"callbacks": {"crash": CrashAfter(1)}, "engine": {"precision": "auto"}}
        fit(logdir="run", steps=steps, **more)
    used = record("run")["engine"]
    assert (used["precision"], used["compile"]) == expected


class Stateful(ScaleHyperprior):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.g_a.append(nn.BatchNorm2d(sizes[1]))
        self.generator, self.calls = np.random.default_rng(0), 0

    def forward(self, x):
        self.calls += 1
        gain = self.generator.uniform(0.5, 1) * random.uniform(0.5, 1) + 1 / self.calls
        return super().forward(x.mul_(0.9) * gain if self.training else x)


@pytest.mark.slow
def test_the_check_does_not_change_training(fit, monkeypatch):
    checked = fit(Stateful, logdir="checked", engine={"precision": "bf16"})
    assert not record("checked")["engine"]["checks"]["fast_layers"]["problem"]
    monkeypatch.setattr(step, "check_speedups", lambda *given: speedup_check.Verdict(given[3]))
    unchecked = fit(Stateful, logdir="unchecked", engine={"precision": "bf16"})
    assert_identical(checked.model.state_dict(), unchecked.model.state_dict())
    assert rows("checked", per="step") == rows("unchecked", per="step")


def test_a_step_that_differs_from_itself_is_named_as_the_cause(fit, capsys):
    class Unrepeatable(ScaleHyperprior):
        def forward(self, x):
            # The check cannot put a file back. Random gains would now and then match by chance.
            with open("calls", "a") as calls:
                calls.write(".")
                return super().forward(x * 2.5 * 1.2 ** (calls.tell() % 11))

    fit(Unrepeatable)
    assert "it cannot be checked, since the plain step differs from" in capsys.readouterr().out


def test_a_first_batch_that_is_not_finite_leaves_the_check_to_the_next(fit, wrong_gdn):
    class Poison:
        def input_proc(self, runner, batch):
            return batch * torch.nan if runner.step == 1 else batch

    fit(callbacks={"poison": Poison()}, logdir="run")
    assert "the gradient of" in record("run")["engine"]["checks"]["fast_layers"]["problem"]


def test_a_batch_that_fits_only_with_the_speedups_is_checked_in_part(fit, photos):
    sizes = []

    class Greedy(ImageTask):
        def loss(self, batch):
            if len(batch) > 2 and "forward" not in vars(self.model.g_a[1]):
                raise MemoryError
            sizes.append(len(batch))
            return super().loss(batch)

    loaders = {"train": {"path": str(photos), "crop": 64, "batch_size": 8}}
    fit(task=Greedy, loaders=loaders, logdir="run")
    assert sizes[-4:] == [2, 8, 8, 8] and record("run")["engine"]["fast_layers"]


def test_a_sample_that_fits_only_in_half_precision_trains_with_a_warning(fit, capsys):
    class Greedy(ImageTask):
        def loss(self, batch):
            if torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
                raise MemoryError
            return super().loss(batch)

    assert fit(task=Greedy, engine={"precision": "bf16"}).step == 3
    assert "keeping fast layers, since the run may not fit otherwise" in capsys.readouterr().err


def test_a_run_that_goes_on_in_another_folder_keeps_its_choices(fit, wrong_gdn, monkeypatch):
    fit(logdir="first")
    monkeypatch.setattr(fast, "gdn", wrong_gdn)
    fit(logdir="second", resume="first", steps=4)
    assert not record("second")["engine"]["fast_layers"]


def crash_and_resume(fit, change, **resumed):
    more = {"steps": 4, "steps_per_epoch": 2, "logdir": "run"}
    with pytest.raises(Crash):
        fit(callbacks={"crash": CrashAfter(2)}, **more)
    change()
    fit(**more | resumed)
    return checkpoint("run")["engine"]


def test_a_resumed_run_stays_without_what_it_dropped(fit, wrong_gdn, monkeypatch, capsys):
    used = crash_and_resume(fit, lambda: monkeypatch.setattr(fast, "gdn", wrong_gdn))
    assert not used["fast_layers"] and capsys.readouterr().out.count("no fast layers: ") == 2
    fit(steps=4, steps_per_epoch=2, logdir="plain", engine=PLAIN)
    assert_identical(checkpoint("run")["models"], checkpoint("plain")["models"])


def test_a_resumed_run_keeps_what_it_began_with_and_warns(fit, request, capsys):
    assert crash_and_resume(fit, lambda: request.getfixturevalue("wrong_gdn"))["fast_layers"]
    assert "keeping fast layers, since the run began so, but" in capsys.readouterr().err


def test_on_another_machine_a_resumed_run_must_pass_the_check_again(fit, request, monkeypatch):
    def move():
        request.getfixturevalue("wrong_gdn")
        monkeypatch.setattr(step, "device_name", lambda device: "another")

    assert not crash_and_resume(fit, move)["fast_layers"]


def test_a_changed_key_overrules_what_the_run_began_with(fit):
    assert not crash_and_resume(fit, lambda: None, engine={"fast_layers": False})["fast_layers"]
