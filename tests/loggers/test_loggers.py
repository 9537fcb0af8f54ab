import csv
import json
import math
import sys
import zipfile
from pathlib import Path

import numpy as np
import plotly.graph_objects as go
import pytest
import torch
from catalyst import dl
from helpers import Crash, CrashAfter, classification, read_aim, record, rows, run, with_callbacks
from matplotlib.figure import Figure
from PIL import Image

from compressai_runner import AimLogger, BaseRunner
from compressai_runner.cli import main
from compressai_runner.loggers.console import format_metrics
from compressai_runner.training.engine import Engine


class Shows:
    def on_loader_end(self, runner):
        if runner.is_valid_loader:
            plot = Figure(figsize=(1, 1))
            plot.subplots().plot([1, 2])
            runner.log_image("../hot", torch.tensor([1.02, -1, math.nan]).view(3, 1, 1))
            runner.log_figure("curve", go.Figure(go.Scatter(x=np.arange(3), y=np.ones(3))))
            runner.log_figure("plot", plot)
            runner.log_distribution("curve", torch.tensor([1.0, 2, math.nan, math.inf]))
            runner.log_artifact("notes.txt", "<b>text</b>")
            runner.log_hparams({"where": Path("x"), "size": np.int64(3)})
            if runner.epoch_step > 1:
                runner.loader_metrics["late, new"] = 1


@pytest.mark.slow
def test_everything_reaches_every_logger_and_aim_can_be_rebuilt_from_the_folder():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def attempt(**callbacks):
        given = with_callbacks(classification(), shows=Shows(), **callbacks)
        loggers = {"aim": AimLogger(repo="runs", experiment="study")}
        BaseRunner().train(
            **given, loggers=loggers, num_epochs=2, logdir="runs/a", hparams={"n": 1}
        )

    with pytest.raises(Crash):
        attempt(crash=CrashAfter(9))
    attempt()

    losses = [[row["step"], row["loss"]] for row in rows("runs/a", per="step")]
    assert [step for step, _ in losses] == list(range(1, 13))
    table = list(csv.DictReader(Path("runs/a/csv/train_steps.csv").read_text().splitlines()))
    assert [[int(row["step"]), float(row["loss"])] for row in table] == losses
    table = csv.DictReader(Path("runs/a/csv/valid_epochs.csv").read_text().splitlines())
    assert [row["late, new"] for row in table] == ["", "1.0"]

    board = EventAccumulator("runs/a/tensorboard", {"scalars": 0, "images": 0}).Reload()
    assert [event.step for event in board.Scalars("train_per_step/loss")] == list(range(1, 13))
    assert len(board.Tags()["images"]) == 2 and board.Histograms("valid/curve")

    folder = Path("runs/a/images/valid/00000012")
    assert Image.open(folder / "%2E./hot.png").getpixel((0, 0)) == (255, 0, 0)
    assert json.loads((folder / "curve.figure.json").read_text())["data"][0]["x"] == [0, 1, 2]

    (name, live), *others = read_aim("runs").items()
    assert (name, live["hash"], live["experiment"], others) == (
        "a",
        record("runs/a")["aim_hash"],
        "study",
        [],
    )
    assert live["metrics"]["loss train step"] == losses
    own = {"n": 1, "stats": {"num_params": 58}, "where": "x", "size": 3}
    assert own.items() <= live["hparams"].items()
    assert live["hparams"]["optimizers"]["net"]["lr"] == 0.05
    assert (live["images"], live["figures"], live["distributions"]) == (
        ["../hot", "plot"],
        ["curve"],
        ["curve"],
    )
    assert live["texts"] == ["model.txt", "notes.txt"]

    assert main(["rebuild", "runs"]) == 0
    rebuilt = read_aim("runs")["a"]
    assert rebuilt == live and list(Path("runs").glob(".aim-until-*"))


@pytest.mark.slow
def test_the_aim_logger_serves_a_stock_catalyst_runner():
    given = classification() | {"callbacks": None, "engine": Engine("cpu")}
    logger = AimLogger(repo="repo", experiment="stock", name="plain")
    dl.SupervisedRunner().train(**given, loggers={"aim": logger}, hparams={"a": 1})
    found = read_aim("repo")["plain"]
    assert len(found["metrics"]["loss train step"]) == 6 and found["hparams"] == {"a": 1}


def test_a_broken_aim_repo_or_logger_costs_one_warning_each(train, capsys):
    Path("runs/.aim").mkdir(parents=True)
    Path("runs/.aim/run_metadata.sqlite").write_text("not a database" * 99)
    Path("faulty.py").write_text(
        "class Late:\n    def log_metrics(self, **k): 1 / 0\n"
        "class Early:\n    def __init__(self): raise ConnectionError\n"
    )
    runner = train("loggers.aim={}", "loggers.late=faulty.Late", "loggers.early=faulty.Early")
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert runner.step == 6 and len(rows("runs/tiny", per="step")) == 6
    assert [sum(word in line for line in warnings) for word in ("Aim", "'late'", "'early'")] == [
        1,
        1,
        1,
    ]


def test_a_catalyst_logger_named_in_the_config_gets_the_runs_folder(train):
    train("loggers.stock.type=catalyst.loggers.CSVLogger")
    assert len(Path("runs/tiny/valid.csv").read_text().splitlines()) == 3


def test_the_console_shows_significant_digits():
    assert format_metrics({"mse": 4.1234e-4, "psnr": 33.8471}) == "mse 0.0004123  psnr 33.85"


TWO_ATTEMPTS = """
import sys
from compressai_runner.cli import main
sys.exit(main(sys.argv[1:]) or main([*sys.argv[1:], "steps=9"]))
"""


@pytest.mark.slow
def test_a_resumed_run_goes_on_in_its_comet_experiment_by_optimiser_step(tiny):
    quiet = "log_env_details: false, log_code: false, log_git_metadata: false, log_git_patch: false"
    quiet += ", log_env_network: false"  # which Comet's class for resuming does not take
    comet = f"loggers.comet={{comet_mode: offline, offline_directory: comet, {quiet}}}"
    done = run([sys.executable, "-c", TWO_ATTEMPTS, "train", "--config", tiny, comet])
    assert done.returncode == 0 and "warning: logger" not in done.stderr, done.stderr
    keys, steps = [], []
    for file in Path("comet").glob("*.zip"):
        with zipfile.ZipFile(file) as archive:
            keys.append(json.loads(archive.read("experiment.json"))["offline_id"])
            for line in archive.read("messages.json").splitlines():
                metric = json.loads(line)["payload"].get("metric") or {}
                steps += [metric["step"]] if metric.get("metricName") == "valid_loader_psnr" else []
    assert keys == [record("runs/tiny")["comet"]["key"]] * 2 and sorted(steps) == [3, 6, 9]
