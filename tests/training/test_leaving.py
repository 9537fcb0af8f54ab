"""Whatever ends a run while its state is whole, it saves first. What is lost or changed is said."""

import contextlib
import json
import multiprocessing
import os
import pty
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from faults import After, Flaky
from helpers import (
    Crash,
    CrashAfter,
    assert_identical,
    assert_same_run,
    checkpoint,
    classification,
    record,
    with_callbacks,
)

from compressai_runner import BaseRunner, InputError, RunError, list_runs
from compressai_runner.store.run_folder import RunFolder

QUICK = {"loggers": {"tensorboard": None}, "num_epochs": 3}


def classify(logdir="run", **callbacks):
    runner = BaseRunner()
    runner.train(**with_callbacks(classification(0.3), **callbacks), logdir=logdir, **QUICK)
    return runner


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU])
def test_a_signal_that_would_end_the_process_saves_unless_it_is_ignored(number):
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            classify(stop=After(8, lambda _: signal.raise_signal(number)))
        assert checkpoint("run")["step"] == 8 and record("run")["status"] == "interrupted"
        signal.signal(number, signal.SIG_IGN)  # as under nohup
        assert classify(stop=After(9, lambda _: signal.raise_signal(number))).step == 18
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("connect", [os.pipe, pty.openpty], ids=["pipe", "terminal"])
def test_a_run_goes_on_when_nobody_reads_its_output(connect):
    reader, writer = connect()
    with open(writer, "w", buffering=1) as stream:
        with contextlib.redirect_stdout(stream):
            classify(
                close=After(4, lambda _: os.close(reader)), talk=After(5, lambda _: print("mine"))
            )
        print("and the flush at exit", file=stream)
    assert record("run")["status"] == "finished"
    assert "epoch 3 step 18 valid" in Path("run/train.log").read_text()


def test_a_stop_at_an_epochs_last_step_leaves_train_end_its_outputs():
    class Counting(BaseRunner):
        def train_end(self, outputs):
            return {"batches": len(outputs)}

    stop = After(6, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        Counting().train(**with_callbacks(classification(), stop=stop), logdir="run", **QUICK)
    assert checkpoint("run")["counters"]["epoch_metrics"]["train"]["batches"] == 6


@pytest.mark.parametrize(("name", "batch", "step"), [("train", 10, 4), ("valid", 5, 6)])
def test_a_loader_that_fails_costs_no_step(name, batch, step, capsys):
    def run(logdir, batch):
        given = classification(0.3)
        given["loaders"][name] = Flaky(given["loaders"][name], batch)
        BaseRunner().train(**given, logdir=logdir, accumulate=2, **QUICK)

    with pytest.raises(Crash):
        run("broken", batch)
    assert f"Stopped by an error, and saved at step {step}." in capsys.readouterr().out
    assert record("broken")["status"] == "failed" and "Crash" in record("broken")["error"]
    run("broken", 0)
    run("whole", 0)
    assert_same_run("broken", "whole")


@pytest.mark.slow
def test_a_killed_worker_of_ones_own_dataloader_does_not_end_the_run(monkeypatch, capsys):
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.2)

    def kill_workers(runner):
        for worker in set(multiprocessing.active_children()) - earlier:
            worker.kill()
        time.sleep(0.2)  # SIGCHLD comes while the step is open

    def run(logdir, action):
        given = with_callbacks(classification(0.3), kill=After(8, action))
        data = given["loaders"]["train"].dataset
        given["loaders"]["train"] = torch.utils.data.DataLoader(data, 4, True, num_workers=1)
        BaseRunner().train(**given, logdir=logdir, **QUICK)

    earlier = set(multiprocessing.active_children())
    run("broken", kill_workers)
    assert "exited unexpectedly. The pass is read again" in capsys.readouterr().err
    run("whole", lambda _: None)
    assert_same_run("broken", "whole")


@pytest.mark.slow
def test_a_validation_folder_that_is_gone_for_a_while_costs_no_step(train, photos):
    shutil.copytree(photos / "test", "held")
    settings = ["loaders.valid.path=held", "loaders.valid.crop=64"]
    train(*settings, "name=whole")
    Path("away.py").write_text(
        "import os\n"
        "class Away:\n"
        "    def after_step(self, runner):\n"
        "        if runner.step == 5:\n"
        "            os.rename('held', 'away')\n"
    )
    with pytest.raises((InputError, RunError), match="held"):
        train(*settings, "callbacks.away=away.Away")
    assert checkpoint("runs/tiny")["step"] == 6
    os.rename("away", "held")
    train(*settings, "callbacks.away=away.Away")
    assert_same_run("runs/tiny", "runs/whole")


@pytest.mark.slow
def test_a_resume_with_other_source_says_so_and_records_it(train, forget, capsys):
    Path("layers_of_mine.py").write_text("GAIN = 1.0\n")
    Path("net.py").write_text(
        "from compressai.models import ScaleHyperprior\n"
        "from layers_of_mine import GAIN\n"
        "class Net(ScaleHyperprior):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x * GAIN)\n"
    )
    settings = ["model={type: net.Net, N: 8, M: 12}", "loaders.valid=null"]
    train(*settings, "steps=2")
    Path("net.py").write_bytes(Path("net.py").read_bytes().replace(b"\n", b"\r\n"))
    train(*settings, "steps=3")
    assert "changed" not in capsys.readouterr().err
    Path("layers_of_mine.py").write_text("GAIN = 0.99\n")
    forget()
    train(*settings, "steps=4")
    assert "layers_of_mine.py has changed since step 3" in capsys.readouterr().err
    train(*settings, "steps=5")
    assert "changed" not in capsys.readouterr().err
    change = {"attempt": 3, "step": 3, "files": ["layers_of_mine.py"]}
    assert record("runs/tiny")["source_changes"] == [change]


def test_a_missing_last_checkpoint_is_said(capsys):
    with pytest.raises(Crash):
        classify(crash=CrashAfter(14))
    Path("run/checkpoints/last.pt").unlink()
    resumed = classify()
    assert "last.pt is missing; falling back to previous.pt" in capsys.readouterr().err
    assert_identical(resumed.model.state_dict(), classify("whole").model.state_dict())


@pytest.mark.slow
def test_a_lost_record_is_rebuilt(train, capsys):
    settings = ["steps=null", "loaders.valid.crop=64", "stages={a: {steps: 1}, b: {steps: 1}}"]
    train(*settings)
    before, file = record("runs/tiny"), Path("runs/tiny/run.json")
    file.unlink()
    assert RunFolder("runs/tiny").read_record()["step"] == 2
    for content in (b"", bytes(300), cut := b'{"format_version": 1, "na'):
        file.write_bytes(content)
        (listed,) = list_runs("runs")
        assert (listed.status, listed.step, listed.best) == ("finished", 2, before["best"])
    train(*settings, "stages.b.steps=2")
    assert "run.json was damaged or missing, and is rebuilt" in capsys.readouterr().err
    after = record("runs/tiny")
    assert (after["step"], after["stage"], after["status"]) == (3, "b", "finished")
    assert after.keys() >= before.keys()
    assert Path("runs/tiny/run.json.damaged").read_bytes() == cut


def test_another_programs_record_is_left_alone(train):
    Path("runs/tiny").mkdir(parents=True)
    Path("runs/tiny/run.json").write_text(text := json.dumps({"tool": "other"}))
    with pytest.raises(InputError, match=r"holds run\.json, but is not a run"):
        train()
    assert Path("runs/tiny/run.json").read_text() == text
