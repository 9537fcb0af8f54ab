import contextlib
import copy
import math
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from catalyst import dl
from helpers import assert_identical, checkpoint, classification, points, rows, with_callbacks
from torch import nn

from compressai_runner import BaseRunner, InputError


def trained(arguments, runner=None, **more):
    runner = runner or BaseRunner()
    runner.train(**arguments | more)
    return runner


def plain_loop(epochs=2, accumulate=1, gamma=1.0):
    given = classification()
    model, optimizer = given["model"], given["optimizer"]
    for _ in range(epochs):
        batches = list(given["loaders"]["train"])
        for first in range(0, len(batches), accumulate):
            group = batches[first : first + accumulate]
            (sum(F.cross_entropy(model(x), y) for x, y in group) / len(group)).backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= gamma
    return model


def test_stock_callbacks_and_loggers_train_as_a_plain_loop_does():
    given = classification()
    callbacks = [
        dl.CriterionCallback("logits", "targets", "loss"),
        dl.BackwardCallback("loss"),
        dl.OptimizerCallback("loss"),
        dl.AccuracyCallback("logits", "targets"),
        dl.SchedulerCallback(),
    ]
    runner = trained(
        given,
        callbacks=callbacks,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(given["optimizer"], 0.5),
        loggers={"stock": dl.CSVLogger("stock"), "board": dl.TensorboardLogger("board")},
        engine=dl.CPUEngine(),
        num_epochs=2,
        logdir="run",
        valid_loader="valid",
        valid_metric="accuracy01",
        minimize_valid_metric=False,
    )
    expected, (x, y) = plain_loop(gamma=0.5), points(10)
    assert isinstance(runner, dl.Runner)
    assert_identical(given["model"].state_dict(), expected.state_dict())
    accuracy = (expected(x).argmax(1) == y).float().mean().item()
    assert runner.epoch_metrics["valid"]["accuracy01"] == pytest.approx(accuracy)
    assert len(Path("stock/valid.csv").read_text().splitlines()) == 3
    assert checkpoint("run", "best")["step"] in (6, 12)


@pytest.mark.parametrize("stock", [[], [dl.BackwardCallback], [dl.OptimizerCallback]])
def test_whatever_the_stock_callbacks_leave_undone_is_done(stock):
    given = classification()
    trained(given, callbacks=[kind("loss") for kind in stock], num_epochs=2)
    assert_identical(given["model"].state_dict(), plain_loop().state_dict())


def test_a_runner_written_for_catalyst_runs_by_its_get_methods():
    given = classification()

    class Mine(BaseRunner):
        num_epochs = 2

        def get_loaders(self):
            return given["loaders"]

        def get_model(self):
            return given["model"]

        def get_optimizer(self, model):
            return given["optimizer"]

        def handle_batch(self, batch):
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            if self.is_train_loader:
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()

    Mine(engine="cpu").run()
    assert_identical(given["model"].state_dict(), plain_loop().state_dict())


def test_accumulation_averages_its_batches_even_in_a_short_last_step():
    given = classification()
    runner = trained(given, accumulate=4, num_epochs=2)
    torch.testing.assert_close(given["model"].state_dict(), plain_loop(accumulate=4).state_dict())
    assert runner.step == 4


class Means(BaseRunner):
    def handle_batch(self, batch):
        x = (
            batch["x"]
            if isinstance(batch, dict)
            else batch[0]
            if isinstance(batch, tuple)
            else batch
        )
        self._update_batch_metrics({"mean": x.mean(), "one": 1})


FORMS = {
    "tensors": lambda x: torch.tensor(x),
    "arrays": lambda x: x,
    "tuples": lambda x: (x, np.arange(len(x))),
    "dicts": lambda x: {"name": np.array([b"id"] * len(x)), "x": x},
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sized", [True, False])
def test_meters_weigh_any_batch_by_its_true_size_before_callbacks_look(form, sized):
    batches = [FORMS[form](np.full((size, 3, 2, 2), value)) for size, value in [(5, 1.0), (1, 7.0)]]
    seen = []

    class Reader(dl.Callback):
        def on_loader_end(self, runner):
            seen.append((runner.epoch_metrics["_epoch_"]["epoch"], dict(runner.loader_metrics)))

    loaders = {"train": batches if sized else lambda: iter(batches), "valid": batches[1:]}
    Means().train(model=nn.Identity(), loaders=loaders, callbacks=[Reader(0)], num_epochs=2)
    assert seen == [(n, {"mean": mean, "one": 1}) for n in (1, 2) for mean in (2.0, 7.0)]


def test_a_spent_generator_and_a_misnamed_loader_are_explained():
    with pytest.raises(InputError, match="give the function that makes it"):
        Means().train(model=nn.Identity(), loaders={"train": iter([torch.ones(2)])}, num_epochs=2)
    with pytest.raises(InputError, match="Did you mean 'infer'"):
        Means().train(model=nn.Identity(), loaders={"test": [torch.ones(2)]})


def test_steps_draw_on_an_endless_stream_and_validate_at_intervals():
    def endless():
        while True:
            yield torch.ones(2)

    loaders = {"train": endless(), "valid": [torch.ones(2)]}
    Means().train(model=nn.Identity(), loaders=loaders, steps=7, steps_per_epoch=3, logdir="run")
    assert [row["step"] for row in rows("run", loader="valid")] == [3, 6, 7]


def test_the_model_is_updated_by_force_before_each_inference_loader():
    events = []

    class Codec(nn.Linear):
        def update(self, force=False):
            events.append(force)

    class Noting(BaseRunner):
        def handle_batch(self, batch):
            events.append(self.loader_key)

    loaders = dict.fromkeys(["train", "valid", "infer", "infer_b"], (torch.ones(1),))
    Noting().train(model=nn.DataParallel(Codec(1, 1)), loaders=loaders, num_epochs=2, logdir="run")
    assert events == ["train", "valid", True, "infer", True, "infer_b"] * 2


def test_model_module_sees_through_every_wrapper():
    model = nn.Linear(1, 1)
    assert BaseRunner(model=torch.compile(nn.DataParallel(model))).model_module is model
    assert BaseRunner(model={"model": nn.DataParallel(torch.compile(model))}).model_module is model


@pytest.mark.parametrize(
    ("phase", "ran"),
    [
        ("train", "train"),
        ("train_valid", "train valid"),
        ("infer", "infer"),
        ("all", "train valid infer"),
    ],
)
def test_a_phase_chooses_the_loaders(phase, ran):
    runner = BaseRunner()
    runner.add_loader("infer", [points(3)[0]])
    trained(classification(), runner, phase=phase)
    assert list(runner.epoch_metrics) == ["_epoch_", *ran.split()]


def test_a_later_run_keeps_the_engine_unless_a_flag_asks_for_another():
    runner = BaseRunner()
    trained(classification(), runner, engine={"precision": "bf16"})
    trained(classification(), runner, cpu=False)
    assert runner.engine.precision == "bf16"
    trained(classification(), runner, fp16=True)
    assert runner.engine.precision == "fp16"


def test_outputs_are_kept_only_for_an_end_method_that_wants_them():
    kept = {}

    class Mine(BaseRunner):
        def valid_step(self, batch):
            return len(batch[0])

        def valid_end(self, outputs):
            kept["valid"] = outputs

        def on_batch_end(self, runner):
            kept[self.loader_key] = list(self.run_state.outputs)

    trained(classification(), Mine())
    assert kept == {"train": [], "valid": [4, 4, 2]}


def test_what_an_end_method_returns_joins_its_loaders_metrics(capsys):
    class Mine(BaseRunner):
        def valid_end(self, outputs):
            return {"samples": torch.tensor(sum(map(len, outputs))), "loss": 7, "note": "text"}

        def train_end(self, outputs):
            return len(outputs)

    runner = Mine()
    runner.train(**classification(), logdir="run")
    assert runner.epoch_metrics["valid"] == {"samples": 10, "loss": 7}
    assert checkpoint("run")["callbacks"]["best"]["ranking"] == [(7, 6)]
    assert "train_end must return metrics by name" in capsys.readouterr().err


def test_leaving_a_with_block_gives_the_loggers_the_checkpoint_and_a_runner_describes_itself():
    heard = []

    class Keeper(dl.ILogger):
        def log_artifact(self, tag, path_to_artifact, **more):
            heard.append((tag, torch.load(path_to_artifact)["step"]))

        def close_log(self):
            heard.append("closed")

    given = classification() | {"loggers": {"keeper": Keeper(False, False)}}
    given["callbacks"]["model_summary"] = None
    with BaseRunner() as runner:
        assert repr(runner) == "BaseRunner(step=0, epoch=0)"
        runner.train(**given, logdir="run")
        assert not heard
    assert heard == [("checkpoint", 6), "closed"]
    assert repr(runner) == (
        "BaseRunner(model=Sequential, step=6/6, epoch=1, loaders=['train', 'valid'], device=cpu, "
        "logdir='run')"
    )


def test_a_train_step_that_never_updates_gets_a_warning(capsys):
    class Forgetful(BaseRunner):
        def train_step(self, batch):
            return self.model(batch[0]).sum()

    trained(classification(), Forgetful())
    assert "call self.update(loss)" in capsys.readouterr().err


def test_an_update_reaches_only_the_optimisers_that_it_names():
    class Two(BaseRunner):
        def train_step(self, batch):
            a, b = self.models["a"], self.models["b"]
            self.update(b(a(batch)).sum(), "a")
            assert b.weight.grad is None
            self.update(b(batch).sum(), "b")

    models = {name: nn.Linear(1, 1, bias=False) for name in "ab"}
    for model in models.values():
        nn.init.constant_(model.weight, 3)
    sgds = {"a": {"type": "sgd", "lr": 0.1}, "b": lambda params: torch.optim.SGD(params, 1.0)}
    halving = {"b": {"type": "ExponentialLR", "gamma": 0.5, "interval": "step"}}
    Two().train(
        model=models, optimizer=sgds, scheduler=halving, loaders={"train": [torch.ones(1, 1)] * 2}
    )
    assert [model.weight.item() for model in models.values()] == pytest.approx([2.5, 1.5])


def test_a_seed_repeats_a_run_and_none_does_not():
    def weights(seed):
        given = classification(dropout=0.5, shuffle=True)
        trained(given, seed=seed)
        assert torch.backends.cudnn.benchmark == (seed is None)
        return given["model"][0].weight.tolist()

    assert weights(1) == weights(1) != weights(2)
    assert weights(None) != weights(None)


def test_a_part_frozen_in_mid_run_stands_still_until_it_is_unfrozen():
    seen = []

    class Thaw:
        def on_epoch_start(self, runner):
            seen.append(runner.model[0].weight.tolist())
            (runner.freeze if runner.epoch_step == 2 else runner.unfreeze)("0")

    trained(with_callbacks(classification(), thaw=Thaw()), num_epochs=4)
    assert seen[0] != seen[1] == seen[2] != seen[3]


def test_hooks_run_in_order_and_get_what_they_name():
    calls = []

    class Doubler:
        factor = 2

        def input_proc(self, batch):
            return batch * self.factor

    class Watcher:
        def on_reset(self, memo):
            memo["steps"] = 0

        def before_run(self, doubler):
            calls.append(f"run x{doubler.factor}")

        def before_step(self, memo):
            memo["steps"] += 1

        @contextlib.contextmanager
        def batch_context(self, batch):
            calls.append(f"enter {batch.item()}")
            yield
            calls.append("leave")

        def output_proc(self, output):
            return -output

        def after_step(self, runner):
            calls.append(f"step {runner.step} gave {runner.output.item()}")

        def should_continue(self, batch):
            return batch.item() == 2

        def should_break(self, memo):
            return memo["steps"] == 2

        def on_checkpoint(self, checkpoint):
            checkpoint["mine"] = np.float32(1.5)

        def after_run(self):
            calls.append("done")

    runner = BaseRunner()
    doubler = runner.extend(Doubler(), "doubler")
    runner.extend(Watcher())
    runner.train(model=nn.Identity(), loaders={"train": torch.arange(1, 9)[:, None]}, logdir="run")
    assert calls == [
        "run x2",
        "enter 2",
        "leave",
        "step 1 gave -2",
        "enter 6",
        "leave",
        "step 2 gave -6",
        "done",
    ]
    assert runner["doubler"] is doubler and checkpoint("run")["mine"] == 1.5
    with pytest.raises(InputError, match="asks for 'doubler'"):
        runner.remove_extension("doubler")
    runner.remove_extension("Watcher")
    runner.train(loaders={"train": [torch.ones(1)]})
    assert calls.count("done") == 1 and runner.output.item() == 2


def test_a_hook_that_asks_for_the_unknown_fails_when_it_is_added():
    class Typo:
        def after_step(self, runer):
            pass

    runner = BaseRunner()
    with pytest.raises(InputError, match=re.escape("Did you mean 'runner'?")):
        runner.extend(Typo())
    assert "Typo" not in runner


def test_a_stop_inside_a_loader_ends_the_run_after_validation():
    class Stop(dl.Callback):
        def on_batch_end(self, runner):
            runner.need_early_stop |= runner.step == 8

    runner = trained(classification(), callbacks=[Stop(0)], num_epochs=9, logdir="run")
    assert (runner.step, checkpoint("run")["step"], rows("run", loader="valid")[-1]["step"]) == (
        8,
        8,
        8,
    )


def test_catalysts_own_switches_still_work():
    runner = trained(classification(), num_epochs=9, check=True, timeit=True, verbose=True)
    assert (runner.epoch_step, runner.step) == (3, 9)
    assert "_timer/data_time" in runner.batch_metrics
    trained(classification(), profile=True, logdir="run")
    assert list(Path("run/tb_profile").iterdir())
    metrics = BaseRunner().evaluate_loader(
        classification()["loaders"]["valid"],
        [dl.AccuracyCallback("logits", "targets")],
        runner.model,
    )
    assert 0 < metrics["accuracy01"] <= 1


def test_stock_checkpoint_stopping_and_loader_callbacks_still_work():
    scoring = {"loader_key": "valid", "metric_key": "loss", "minimize": True}
    callbacks = [
        dl.CheckpointCallback("theirs", **scoring),
        dl.EarlyStoppingCallback(patience=2, min_delta=99, **scoring),
        dl.TqdmCallback(),
        dl.AUCCallback("logits", "targets"),
    ]
    runner = trained(classification(), callbacks=callbacks, num_epochs=9, logdir="run")
    assert runner.epoch_step == 3 and 0.5 < runner.epoch_metrics["valid"]["auc"] <= 1
    assert_identical(torch.load("theirs/model.last.pth"), runner.model.state_dict())
    periodic = [dl.PeriodicLoaderCallback("valid", "loss", minimize=True, valid=2)]
    trained(classification(), callbacks=periodic, num_epochs=4, logdir="other", overfit=True)
    assert [row["epoch"] for row in rows("other", loader="valid")] == [2, 4]


def test_a_dry_run_takes_a_few_small_batches_into_its_own_folder(monkeypatch):
    monkeypatch.setenv("DRY_RUN", "1")
    sizes = []

    class Sizes:
        def on_batch_start(self, runner):
            sizes.append((runner.loader_key, runner.batch_size))

    trained(with_callbacks(classification(), sizes=Sizes()), num_epochs=50, logdir="runs/real")
    assert sizes == [("train", 2)] * 3 + [("valid", 2)] * 3
    assert not Path("runs/real").exists() and list(Path("runs/dry-runs").glob("real-*/run.json"))


def test_running_out_of_memory_gets_advice(capsys):
    class Greedy(BaseRunner):
        def train_step(self, batch):
            torch.empty(2**58)

    with pytest.raises(RuntimeError, match="allocate"):
        trained(classification(), Greedy())
    assert "raise `accumulate`" in capsys.readouterr().err


def test_the_timers_add_up_to_the_run():
    def slow():
        time.sleep(0.2)
        yield torch.ones(2)

    runner = Means()
    runner.train(model=nn.Identity(), loaders={"train": slow, "valid": slow}, num_epochs=2)
    times = runner.epoch_metrics["_epoch_"]
    assert times["time_data"] >= 0.2 and times["time_eval"] >= 0.2 and times["time_step"] > 0
    assert times["time_run"] >= 0.4 + times["time_data"] + times["time_step"] + times["time_eval"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++ on a CPU")
def test_a_task_can_be_compiled():
    from compressai_runner import CompressionRunner, Task

    class Shrink(Task):
        def __init__(self, model):
            self.model = model

        def loss(self, batch):
            compiling = torch.tensor(float(torch.compiler.is_compiling()))
            return {"loss": self.model(batch).square().mean(), "compiling": compiling}

    model, results = nn.Linear(4, 1), []
    for flag in (False, True):
        runner = trained(
            {
                "model": copy.deepcopy(model),
                "task": Shrink,
                "loaders": {"train": [points()[0]] * 3},
            },
            CompressionRunner(engine={"device": "cpu", "compile": flag}),
        )
        results.append(runner.epoch_metrics["train"])
    assert [result["compiling"] for result in results] == [0, 1]
    assert math.isclose(results[0]["loss"], results[1]["loss"], rel_tol=1e-4)


def test_validation_scores_the_epochs_own_weights_whatever_the_loaders_order():
    given = classification()
    runner = trained(given, loaders=dict(reversed(given["loaders"].items())))
    x, y = points(10)
    loss = F.cross_entropy(given["model"](x), y).item()
    assert runner.epoch_metrics["valid"]["loss"] == pytest.approx(loss)


def test_catalysts_way_with_meters_works_with_early_stopping():
    from catalyst.metrics import AdditiveMetric

    class Classic(BaseRunner):
        def on_loader_start(self, runner):
            super().on_loader_start(runner)
            self.batch_meters["theirs"] = AdditiveMetric(compute_on_call=False)

        def handle_batch(self, batch):
            self._update_batch_metrics({"theirs": 1.0, "ours": 2.0})

        def on_loader_end(self, runner):
            self.loader_metrics["loss"] = sum(m.compute()[0] for m in self.batch_meters.values())
            super().on_loader_end(runner)

    runner = trained(
        with_callbacks(classification(), early_stop={"patience": 1}), Classic(), num_epochs=9
    )
    assert runner.epoch_step == 2
    assert runner.epoch_metrics["valid"] == {"theirs": 1, "ours": 2, "loss": 3}


def test_a_callbacks_change_to_the_weights_during_validation_stays():
    class Prune:
        def on_loader_end(self, runner):
            if runner.is_valid_loader:
                nn.init.zeros_(runner.model[0].weight)

    assert not trained(with_callbacks(classification(), prune=Prune())).model[0].weight.any()


def test_a_lazy_model_trains_resumes_and_predicts():
    for epochs in (1, 2):
        runner = trained(classification(), model=nn.LazyLinear(2), optimizer="sgd",
                         num_epochs=epochs, logdir="run")  # fmt: skip
    (prediction,) = runner.predict_loader(loader=[points()])
    assert runner.step == 12 and torch.equal(prediction["logits"], runner.model(points()[0]))
