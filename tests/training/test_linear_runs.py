"""Runs with `init: {transforms: klt}`."""

from pathlib import Path

import pytest
import torch
from compressai.models import ScaleHyperprior
from helpers import (
    Crash,
    CrashAfter,
    assert_identical,
    assert_same_run,
    checkpoint,
    classification,
    record,
    rows,
)
from ranks import torchrun
from torch.utils.data import DataLoader

from compressai_runner import CALLBACKS, BaseRunner, InputError, cli

KLT = "init.transforms=klt"
CRASH = CrashAfter(99)
CALLBACKS.register("linear_crash")(lambda: CRASH)


def first_step(run):
    return rows(run, per="step")[0]


@pytest.mark.slow
def test_the_first_step_is_of_a_working_codec_and_the_run_records_it(train):
    train(KLT)
    train("name=usual")
    assert first_step("runs/tiny")["psnr"] > 22 > 12 > first_step("runs/usual")["psnr"]
    layers = [f"g_{side}.{number}" for side in "as" for number in (0, 2, 4, 6)]
    facts = {"layers": layers, "block": 16, "channels": 12, "is_lapped": True, "entropy_steps": 6}
    assert record("runs/tiny")["linear_start"] == facts
    assert "linear_start" not in record("runs/usual")
    assert "lapped KLT of 16x16 blocks" in Path("runs/tiny/train.log").read_text()
    ScaleHyperprior.from_state_dict(checkpoint("runs/tiny")["models"]["model"])


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 4])  # before the first checkpoint, and after it
def test_a_run_that_crashes_ends_as_an_unbroken_one(train, monkeypatch, step):
    keys = KLT, "callbacks.linear_crash={}", "callbacks.ema={}"
    train(*keys, "name=whole")
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(CRASH, "step", step)
        train(*keys)
    train(*keys)
    assert_same_run("runs/tiny", "runs/whole")


def test_training_gets_the_batches_and_the_noise_that_it_would_without(fit):
    class Witness:
        def __init__(self):
            self.seen = []

        def input_proc(self, batch, runner):
            self.seen += [batch.clone(), torch.rand(1)]

    images = torch.rand(8, 3, 64, 64).cumsum(2) / 64
    witnesses = Witness(), Witness()
    for witness, init in zip(witnesses, ({"transforms": "klt"}, {}), strict=True):
        loaders = {"train": DataLoader(images, 2, shuffle=True)}
        fit(callbacks={"witness": witness}, loaders=loaders, init=init, steps=2)
    assert witnesses[0].seen
    assert_identical(witnesses[0].seen, witnesses[1].seen)


def test_weights_from_a_file_take_its_place(train, capsys):
    torch.save(weights := ScaleHyperprior(8, 12).state_dict(), "base.pth")
    train(KLT, "init_from=base.pth", "steps=1")  # SOAP's first step only looks
    saved = checkpoint("runs/tiny")["models"]["model"]
    assert_identical(saved["g_a.0.weight"], weights["g_a.0.weight"])
    assert "linear_start" not in record("runs/tiny")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "sweep"])
def test_a_model_that_cannot_have_it_is_refused_before_any_run_begins(tiny, capsys, command):
    lapped = "{type: lapped-dct, N: 8, M: 48}"
    both = f"sweep.model=[{{type: bmshj2018-hyperprior, N: 8, M: 12}}, {lapped}]"
    words = [command, "--config", str(tiny), KLT, both if command == "sweep" else f"model={lapped}"]
    assert cli.main(words) == 2
    said = capsys.readouterr().err
    assert "cannot start as a KLT" in said and "init.transforms=null" in said
    assert not list(Path("runs").rglob("run.json"))


def test_a_runner_without_a_task_refuses_it():
    with pytest.raises(InputError, match="transforms: it needs the task"):
        BaseRunner().train(**classification(), init={"transforms": "klt"})


@pytest.mark.slow
def test_every_rank_takes_its_first_step_from_the_same_start(tiny):
    Path("witness.py").write_text(
        "import torch\n"
        "class Witness:\n"
        "    def before_run(self, runner):\n"
        "        rank = runner.engine.process_index\n"
        "        torch.save(runner.model_module.state_dict(), f'{rank}.pt')\n"
    )
    done = torchrun(
        "-m", "compressai_runner.train", "--config", tiny, KLT, "callbacks.w=witness.Witness"
    )
    assert done.returncode == 0, done.stderr
    assert_identical(torch.load("0.pt"), torch.load("1.pt"))
    assert first_step("runs/tiny")["psnr"] > 22
