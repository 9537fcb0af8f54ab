"""W&B offline and MLflow on a file store. conftest.py turns their telemetry off."""

import json
import os
import re
import shutil
import struct
import sys
from pathlib import Path

import plotly.graph_objects as go
import pytest
import torch
from catalyst import dl
from helpers import Crash, CrashAfter, classification, record, rows, run, with_callbacks
from PIL import Image

from compressai_runner import BaseRunner

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    before = dict(os.environ)
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()
    for name in os.environ.keys() - before:  # MLflow keeps its store and experiment there
        del os.environ[name]


class Shows:
    def on_loader_end(self, runner):
        if runner.is_valid_loader:
            runner.log_image("photo/decoded", torch.full((3, 2, 2), runner.step, dtype=torch.uint8))
            runner.log_figure("curve", go.Figure(go.Scatter(x=[0, 1], y=[1, 2])))
            runner.log_distribution("errors", torch.arange(9))
            runner.log_artifact("git/work.diff", "a change")


def attempt(logger, epochs=2, logdir="run", **callbacks):
    given = with_callbacks(classification(), shows=Shows(), **callbacks)
    loggers = {"tracker": logger, "tensorboard": None}
    with BaseRunner() as runner:
        runner.train(**given, loggers=loggers, num_epochs=epochs, logdir=logdir, hparams={"n": 1})


def crash_and_resume(make, capsys):
    """Steps 7 to 9 are trained twice. Returns the losses by step, from the run's own folder."""
    with pytest.raises(Crash):
        attempt(make(), crash=CrashAfter(9))
    shutil.copy("run/checkpoints/previous.pt", "run/checkpoints/last.pt")
    attempt(make())
    assert "warning: logger" not in capsys.readouterr().err
    return {row["step"]: row["loss"] for row in rows("run", per="step")}


def wandb_records(folder):
    """Read an offline run's file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, whole = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % 32768) and left < 7:
            place += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, place)
        whole, place = whole + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(whole)
            whole = b""


def as_dict(items):
    return {"/".join(each.nested_key) or each.key: json.loads(each.value_json) for each in items}


WANDB = {
    "an object": lambda: dl.WandbLogger("codecs", tags=["mine"], log_batch_metrics=True),
    "its class": lambda: {"type": "catalyst.dl.WandbLogger", "project": "codecs", "tags": ["mine"]},
}


@pytest.mark.filterwarnings("ignore:Wandb does NOT support")
@pytest.mark.parametrize("way", WANDB)
def test_wandb_gets_everything_by_optimiser_step_in_one_run(way, capsys):
    losses = crash_and_resume(WANDB[way], capsys)
    folders = sorted(Path("wandb").glob(f"offline-run-*-{record('run')['wandb']['key']}*"))
    # The constructor of Catalyst's object starts a run, which stays empty on a resume.
    assert len(folders) == 2 == len([*Path("wandb").glob("offline-run-*")]) - (way == "an object")
    found = [each for folder in folders for each in wandb_records(folder)]

    def of_kind(kind):
        return [getattr(each, kind) for each in found if each.HasField(kind)]

    assert {(each.project, *each.tags) for each in of_kind("run")} == {("codecs", "mine")}
    assert [each.exit_code for each in of_kind("exit")] == [1, 0]
    assert any(as_dict(each.update).get("n") == 1 for each in of_kind("config"))
    history = [as_dict(each.item) for each in of_kind("history")]
    assert [row["step"] for row in history] == [*range(1, 10), *range(7, 13)]
    assert {row["step"]: row["loss_batch/train"] for row in history} == losses
    for name in ("loss_epoch/valid", "valid/photo/decoded", "valid/curve", "valid/errors"):
        having = (row for row in history if any(key.startswith(name) for key in row))
        assert [row["_step"] for row in having] == [6, 12]
    picture = folders[1] / "files" / history[-1]["valid/photo/decoded/path"]
    assert Image.open(picture).getpixel((0, 0)) == (12, 12, 12)
    entries = (entry for each in of_kind("artifact") for entry in each.manifest.contents)
    files = {entry.path: Path(entry.local_path).read_bytes() for entry in entries}
    assert files["work.diff"] == b"a change"
    assert files["checkpoint"] == Path("run/checkpoints/last.pt").read_bytes()


def test_one_wandb_object_serves_a_longer_run_and_then_another():
    logger = dl.WandbLogger("codecs")
    keys = []
    for epochs, logdir in (1, "run"), (2, "run"), (1, "other"):
        attempt(logger, epochs, logdir)
        keys.append(record(logdir)["wandb"]["key"])
        history = [each for each in wandb_records(Path(logger.run.dir).parent) if each.history.item]
        assert [as_dict(each.history.item)["step"] for each in history] == [6 * epochs]
    assert keys[0] == keys[1] != keys[2]


def store():
    return Path("mlruns").absolute().as_uri()


MLFLOW = {
    "an object": lambda: dl.MLflowLogger("codecs", tracking_uri=store(), log_batch_metrics=True),
    "its name": lambda: {"type": "mlflow", "experiment": "codecs", "tracking_uri": store()},
}


@pytest.mark.parametrize("way", MLFLOW)
def test_mlflow_gets_everything_by_optimiser_step_in_one_run(way, capsys):
    import mlflow

    losses = crash_and_resume(MLFLOW[way], capsys)
    client = mlflow.MlflowClient(store())
    experiments = [client.get_experiment_by_name("codecs").experiment_id]
    (found,) = client.search_runs(experiments)
    assert found.info.status == "FINISHED" and (way == "an object" or found.info.run_name == "run")
    assert (found.data.params["n"], found.data.params["stats/num_params"]) == ("1", "58")
    key = found.info.run_id
    assert {m.step: m.value for m in client.get_metric_history(key, "loss/train/batch")} == losses
    assert [m.step for m in client.get_metric_history(key, "loss/valid/epoch")] == [6, 12]
    files = Path(client.download_artifacts(key, ""))
    for step in (6, 12):
        (picture,) = (f for f in files.glob("images/*.png") if re.search(rf"step.{step}\D", f.name))
        assert Image.open(picture).getpixel((0, 0)) == (step, step, step)
        assert (files / f"figures/valid/{step:08d}/curve.html").is_file()
    assert (files / "git/work.diff").read_text() == "a change"
    assert (files / "checkpoint").read_bytes() == Path("run/checkpoints/last.pt").read_bytes()

    shutil.copytree("run", "copy")
    with pytest.raises(Crash):
        attempt(MLFLOW[way](), 3, "copy", crash=CrashAfter(13))
    statuses = {each.info.run_id: each.info.status for each in client.search_runs(experiments)}
    assert statuses == {key: "FINISHED", record("copy")["mlflow"]["key"]: "FAILED"}


def test_mlflow_goes_on_with_a_longer_run_and_after_its_run_was_deleted(train):
    import mlflow

    logger = f"loggers.mlflow.tracking_uri={store()}"
    train(logger, "steps=3")
    train(logger)
    client, key = mlflow.MlflowClient(store()), record("runs/tiny")["mlflow"]["key"]
    data = client.get_run(key).data
    assert (data.params["steps"], data.tags["steps"]) == ("3", "6")
    client.delete_run(key)
    train(logger, "steps=9")
    again = record("runs/tiny")["mlflow"]["key"]
    assert [m.step for m in client.get_metric_history(again, "loss/valid/epoch")] == [9]


CATALYST_FIRST = """
from catalyst import dl
from comet_ml.loggers import mlflow_logger

started = []
mlflow_logger._create_experiment = lambda *names: started.append(names)  # so that none really does

def log():
    logger = dl.MLflowLogger("codecs", tracking_uri="mlruns")
    logger.log_hparams({"n": 1})
    logger.close_log()
    print(bool(started))
    started.clear()

log()
import compressai_runner
log()
"""


def test_mlflow_does_not_start_comet_which_catalyst_has_imported(monkeypatch):
    monkeypatch.delenv("COMET_DISABLE_AUTO_LOGGING")
    done = run([sys.executable, "-c", CATALYST_FIRST])
    assert done.stdout.split() == ["True", "False"], done.stderr
