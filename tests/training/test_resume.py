import os
import re
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from catalyst import dl
from helpers import (
    Crash,
    CrashAfter,
    Scripted,
    assert_identical,
    assert_same_run,
    checkpoint,
    classification,
    record,
    rows,
    with_callbacks,
)

from compressai_runner import CALLBACKS, BaseRunner, InputError, RunError, load_config, run_config

PLAN = {}


@CALLBACKS.register("trouble")
class Trouble:
    """Signals this process, or crashes it, at the place that PLAN names."""

    def on_batch_end(self, runner):
        if PLAN.get("at") == (runner.loader_key, runner.step):
            del PLAN["at"]
            if PLAN["how"] == "crash":
                raise Crash
            os.kill(os.getpid(), signal.SIGUSR1)


EVERYTHING = (
    *("steps=15", "steps_per_epoch=5", "accumulate=2", "callbacks.trouble={}"),
    *("callbacks.ema.decay=0.9", "callbacks.early_stop={}", "callbacks.best.top_k=2"),
)


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    config = load_config(tiny, [*EVERYTHING, f"root={tmp_path_factory.mktemp('unbroken')}"])
    run_config(config)
    return config.folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "at"),
    [
        ("signal", ("train", 7)),
        ("signal", ("train", 10)),
        ("signal", ("valid", 5)),
        ("signal", ("valid", 15)),
        ("crash", ("train", 3)),
        ("crash", ("train", 8)),
    ],
)
def test_a_broken_run_ends_bit_identical_with_another_worker_count(train, unbroken, how, at):
    PLAN.update(how=how, at=at)
    with pytest.raises(Crash if how == "crash" else SystemExit):
        train(*EVERYTHING)
    assert record("runs/tiny")["status"] == {"crash": "failed", "signal": "interrupted"}[how]
    if how == "signal":
        assert checkpoint("runs/tiny")["step"] == at[1]
    train(*EVERYTHING, "loaders.train.workers=2")
    assert_same_run("runs/tiny", unbroken)
    assert record("runs/tiny")["status"] == "finished"


@pytest.mark.slow
def test_a_crash_in_inference_costs_no_step(train, photos):
    settings = [*EVERYTHING, f"loaders.infer={{path: {photos}, limit: 1, every: 2}}"]
    settings += ["callbacks.pictures=null", "callbacks.rd_plot=null"]
    PLAN.update(how="crash", at=("infer", 10))
    with pytest.raises(Crash):
        train(*settings)
    assert checkpoint("runs/tiny")["step"] == 10
    ours, unbroken = train(*settings), train(*settings, "name=unbroken")
    assert_identical(ours.model.state_dict(), unbroken.model.state_dict())
    assert record("runs/tiny")["best"] == record("runs/unbroken")["best"]
    places = [[(r["loader"], r["step"]) for r in rows(f"runs/{n}")] for n in ("tiny", "unbroken")]
    assert places[0] == places[1]


@pytest.mark.slow
def test_the_clock_saves_in_mid_epoch(train, unbroken):
    PLAN.update(how="crash", at=("train", 9))
    with pytest.raises(Crash):
        train(*EVERYTHING, "checkpoint_minutes=1e-9")
    assert checkpoint("runs/tiny")["step"] == 8
    train(*EVERYTHING)
    assert_same_run("runs/tiny", unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("seed", [3, None])
def test_a_plain_pipeline_resumes_exactly_in_a_shuffled_pass(precision, seed):
    class Epochs:
        count = 0

        def on_epoch_start(self, runner):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    def attempt(logdir, **callbacks):
        given = with_callbacks(classification(0.3, shuffle=True), epochs=Epochs(), **callbacks)
        runner = BaseRunner(engine={"device": "cpu", "precision": precision})
        scheduler = {"type": "StepLR", "step_size": 1, "gamma": 0.5}
        runner.train(**given, scheduler=scheduler, num_epochs=3, seed=seed, logdir=logdir,
                     checkpoint_minutes=1e-9)  # fmt: skip
        return runner

    with pytest.raises(Crash):
        attempt("broken", crash=CrashAfter(2))
    shutil.copytree("broken", "once")  # without a seed, only runs that began together can agree
    attempt("once" if seed is None else "whole")
    with pytest.raises(Crash):
        attempt("broken", crash=CrashAfter(9))
    assert attempt("broken")["epochs"].count == 3
    assert_same_run("broken", "once" if seed is None else "whole")


def files_of(run):
    return {f: (f.read_bytes(), f.stat().st_mtime_ns) for f in Path(run).rglob("*") if f.is_file()}


def test_a_finished_run_says_so_and_changes_nothing(train, capsys):
    train()
    before = files_of("runs")
    train()
    assert "finished, at step 6" in capsys.readouterr().out
    assert files_of("runs") == before


def test_a_kill_right_after_the_last_checkpoint_still_ends_with_the_right_best(train):
    @CALLBACKS.register("dies")
    class Dies:
        order = 0

        def after_checkpoint(self, runner):
            if runner.step == 6:
                raise Crash

    with pytest.raises(Crash):
        train("callbacks.dies={}")
    assert checkpoint("runs/tiny", "best")["step"] == 3
    CALLBACKS.register("dies")(Trouble)
    train("callbacks.dies={}")
    assert checkpoint("runs/tiny", "best")["step"] == 6
    assert record("runs/tiny")["status"] == "finished"


@pytest.mark.slow
def test_more_steps_extend_a_run_as_if_it_had_been_longer(train):
    constant = "schedulers.net=null"
    train(constant, "name=long", "steps=9")
    train(constant, "steps=4")
    train(constant, "steps=9")
    assert_identical(checkpoint("runs/tiny")["models"], checkpoint("runs/long")["models"])
    assert [row["step"] for row in rows("runs/tiny", loader="valid")] == [3, 4, 6, 9]


def test_other_settings_are_refused_with_the_difference(train):
    train()
    before = files_of("runs")
    with pytest.raises(InputError, match=re.escape("task.lmbda: 0.013 -> 0.5")):
        train("task.lmbda=0.5", "steps=9")
    assert files_of("runs") == before


@pytest.mark.slow
def test_data_may_move_but_not_change(train, photos):
    train()
    shutil.copytree(photos, "moved")
    train("loaders.train.path=moved", "steps=7")
    Path("moved/train/3.png").unlink()
    with pytest.raises(InputError, match=r"then: 10 images.*now: 9 images"):
        train("loaders.train.path=moved", "steps=8")
    assert record("runs/tiny")["status"] == "finished"


def test_a_folder_that_is_not_our_run_is_left_alone(train):
    Path("runs/tiny/checkpoints").mkdir(parents=True)
    Path("runs/tiny/checkpoints/best.pt").write_text("a week of somebody's work")
    before = files_of("runs")
    with pytest.raises(InputError, match="is not a run"):
        train()
    assert files_of("runs") == before


def test_a_run_whose_checkpoints_are_gone_does_not_start_over(train):
    train()
    shutil.rmtree("runs/tiny/checkpoints")
    with pytest.raises(InputError, match="damaged or gone"):
        train()
    assert len(rows("runs/tiny", per="step")) == 6


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["cut", "one bit"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, unbroken, capsys, damage):
    PLAN.update(how="crash", at=("train", 13))
    with pytest.raises(Crash):
        train(*EVERYTHING)
    last = Path("runs/tiny/checkpoints/last.pt")
    content = bytearray(last.read_bytes())
    content[
        content.find(checkpoint("runs/tiny")["models"]["model"]["g_a.2.weight"].numpy().tobytes())
    ] ^= 1
    last.write_bytes(content[:9999] if damage == "cut" else content)
    train(*EVERYTHING)
    output = capsys.readouterr()
    assert "last.pt is damaged" in output.err and "Resuming from step 5" in output.out
    assert_same_run("runs/tiny", unbroken)


@pytest.mark.slow
def test_a_write_that_runs_out_of_room_leaves_the_good_checkpoint(train):
    train("steps=3")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        with pytest.raises(RunError, match="The checkpoint before is intact"):
            train("steps=6")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint("runs/tiny")["step"] == 3
    assert not list(Path("runs/tiny/checkpoints").glob(".*"))
    assert train("steps=6").step == 6


@pytest.mark.slow
def test_load_from_takes_all_state_and_init_from_the_weights_alone(train):
    constant = "schedulers.net=null"
    train(constant, "name=whole")
    train(constant, "name=half", "steps=3")
    train(constant, "name=rest", "load_from=runs/half")
    assert_identical(checkpoint("runs/rest")["models"], checkpoint("runs/whole")["models"])
    assert [row["step"] for row in rows("runs/rest", per="step")] == [4, 5, 6]
    assert checkpoint("runs/rest", "best")["step"] == 6
    train("name=warm", "init_from=runs/half", "steps=1")  # SOAP's first step only looks
    warm, half = checkpoint("runs/warm"), checkpoint("runs/half")
    assert warm["step"] == 1
    assert_identical(
        warm["models"]["model"]["g_a.0.weight"], half["models"]["model"]["g_a.0.weight"]
    )
    with pytest.raises(InputError, match="the state of SOAP, not Adam"):
        train("name=other", "load_from=runs/half", "optimizers.net.type=adam")
    with pytest.raises(InputError, match="at step 6 already"):
        train("name=none", "load_from=runs/whole")


def test_resume_is_honoured_for_our_checkpoints_and_for_catalysts():
    whole, rest = classification(), classification()
    BaseRunner().train(**whole, num_epochs=3)
    BaseRunner().train(**classification(), num_epochs=1, logdir="first")
    BaseRunner().train(**rest, num_epochs=3, resume="first/checkpoints/last.pt", logdir="second")
    assert_identical(rest["model"].state_dict(), whole["model"].state_dict())
    with pytest.raises(InputError, match="did not start there"):
        BaseRunner().train(**rest, num_epochs=4, resume="second", logdir="first")
    torch.save(whole["model"].state_dict(), "model.last.pth")
    still = classification(lr=0.0)
    BaseRunner().train(**still, resume="model.last.pth")
    assert_identical(still["model"].state_dict(), whole["model"].state_dict())


def test_a_checkpoint_that_would_run_code_is_refused(train):
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"state_dict": Payload()}, "theirs.pt")
    with pytest.raises(InputError, match="more than tensors"):
        train("init_from=theirs.pt")
    assert not Path("ran").exists()


def test_state_that_cannot_be_saved_fails_before_the_first_step():
    class Keeper:
        def state_dict(self):
            return {"where": Path()}

    runner = BaseRunner()
    with pytest.raises(InputError, match=r"callbacks\.keeper\.where is a PosixPath"):
        runner.train(**with_callbacks(classification(), keeper=Keeper()), logdir="run")
    assert runner.step == 0


def test_a_with_block_saves_and_closes_after_an_error():
    closed = []

    class Closing:
        def close_log(self):
            closed.append(True)

    given = with_callbacks(classification(), crash=CrashAfter(4))
    with pytest.raises(Crash), BaseRunner() as runner:
        runner.train(**given, loggers={"closing": Closing()}, logdir="run")
    assert closed == [True] and checkpoint("run")["step"] == 4
    assert_identical(checkpoint("run")["models"]["model"], given["model"].state_dict())
    with BaseRunner() as runner:
        runner.train(**classification(), loggers={"closing": Closing()}, logdir="run")
        runner.log_artifact("afterwards.txt", "still open")
        assert closed == [True]
    assert closed == [True, True] and Path("run/artifacts/afterwards.txt").exists()
    assert [row["step"] for row in rows("run", per="step")] == [1, 2, 3, 4, 5, 6]


def test_an_earlier_checkpoint_can_be_scored_but_never_rewinds_its_run():
    given = with_callbacks(classification(), script=Scripted([1, 0, 0]))
    BaseRunner().train(**given, num_epochs=3, logdir="run", valid_metric="score",
                       minimize_valid_metric=False)  # fmt: skip
    history, table = rows("run"), Path("run/csv/valid_epochs.csv").read_text()
    best = {"logdir": "run", "resume": "run/checkpoints/best.pt"}
    with pytest.raises(InputError, match="would overwrite this run, which is at step 18"):
        BaseRunner().train(**classification(), num_epochs=2, **best)
    scorer = BaseRunner()
    scorer.train(**classification() | {"loaders": {"valid": given["loaders"]["valid"]}}, **best)
    assert scorer.epoch_metrics["valid"]["loss"] == rows("run", loader="valid")[0]["loss"]
    assert rows("run")[: len(history)] == history and checkpoint("run")["step"] == 18
    assert Path("run/csv/valid_epochs.csv").read_text().startswith(table)


def test_a_phase_without_validation_leaves_best_alone(train):
    train()
    train("steps=9", "phase=train")
    assert checkpoint("runs/tiny", "best")["step"] == 6


@pytest.mark.slow
def test_load_from_follows_its_own_freeze_and_says_which_settings_stay(train, capsys):
    train("name=first", "steps=3", "freeze=g_s")
    runner = train("load_from=runs/first", "freeze=g_a", "optimizers.net.lr=0.5")
    assert {name.split(".")[0] for name in runner.frozen_names()} == {"g_a"}
    assert "optimizers.net.lr stays 0.001" in capsys.readouterr().err
    assert rows("runs/tiny", per="step")[0]["lr"] == 0.001


def test_what_code_froze_and_stock_patience_survive_a_resume():
    class Freeze:
        def after_step(self, runner):
            if runner.step == 2:
                runner.freeze("0")

    def attempt(**callbacks):
        stop = dl.EarlyStoppingCallback(2, "valid", "loss", minimize=True, min_delta=99)
        runner = BaseRunner()
        given = with_callbacks(classification(), stop=stop, freeze=Freeze(), **callbacks)
        runner.train(**given, num_epochs=9, logdir="run")
        return runner

    with pytest.raises(Crash):
        attempt(crash=CrashAfter(13))
    resumed = attempt()
    assert resumed.epoch_step == 3 and resumed.frozen_names() == ["0.weight", "0.bias"]


@pytest.mark.slow
def test_a_finished_run_hands_back_the_same_results_and_a_model_that_codes(train, photos):
    infer = f"loaders.infer={{path: {photos}, limit: 1}}"
    first, again = train(infer), train(infer)
    assert again.results == first.results
    x = torch.rand(1, 3, 64, 64)
    assert again.model.compress(x)["strings"] == first.model.compress(x)["strings"]


def test_a_checkpoint_stops_growing_with_the_number_of_epochs(monkeypatch):
    monkeypatch.setattr("compressai_runner.training.state.MAX_EPOCHS_REMEMBERED", 2)
    runner = BaseRunner()
    runner.train(**classification(), num_epochs=4, logdir="run")
    assert list(runner.experiment_metrics) == [1, 2, 3, 4]
    assert list(checkpoint("run")["counters"]["experiment_metrics"]) == [3, 4]
