"""One project from its first study to a tuned learning rate, with every step counted."""

import csv
import json
from pathlib import Path

import pytest
import skimage.data
from helpers import read_aim, record, write_tree
from PIL import Image

from compressai_runner import bd_rate, evaluate
from compressai_runner.cli import main
from compressai_runner.reports import report as reporting

BASE = """\
name: s
steps: 4
model: {{type: lapped-dct, N: 4, M: 96}}
loaders:
  train: {{path: {photos}, crop: 64, batch_size: 2, workers: 0}}
  valid: {{path: faces}}
  infer: {{path: faces}}
optimizers: {{net: {{type: adam, lr: 0.02}}}}
divergence: {{factor: 100}}
schedulers: {{net: null}}
engine: {{device: cpu, compile: false, fast_layers: false}}
loggers: {{aim: null, tensorboard: null, csv: null}}
callbacks:
  count: {{type: counter.Count}}
  provenance: null
  pictures: null
  rd_plot: null
  model_summary: null
study: {{anchors: [jpeg], jobs: 1}}
"""
COUNTER = """\
import pathlib

class Count:
    def after_step(self, runner):
        own = runner.hparams
        what = own["task"]["lmbda"], own["seed"], own["model"]["M"], own["optimizers"]["net"]["lr"]
        with open("steps.txt", "a") as file:
            print(*what, runner.step, file=file)
        if what[0] == 0.3 and not pathlib.Path("mended").exists():
            raise OSError("the disk has gone")
"""


@pytest.fixture
def command(photos, started, monkeypatch, forget):
    """Returns a function that runs a command, and counts the steps that it has trained."""
    monkeypatch.setattr(reporting, "pdf", lambda chart: b"")  # drawing and crops take seconds
    monkeypatch.setattr(reporting, "build_gallery", lambda *_: reporting.Gallery())
    for name, photo in {"faces": skimage.data.astronaut(), "cats": skimage.data.chelsea()}.items():
        Path(name).mkdir()
        Image.fromarray(photo[100:164, 190:254]).save(f"{name}/a.png")
    write_tree({"s.yaml": BASE.format(photos=photos), "counter.py": COUNTER, "steps.txt": ""})

    def command(*words, status=0):
        before = len(steps())
        assert main(words) == status
        return len(steps()) - before

    return command


def steps():
    return Path("steps.txt").read_text().splitlines()


def column(file, heading):
    with open(file, newline="") as table:
        return [row[heading] for row in csv.DictReader(table)]


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.slow
def test_a_project_trains_no_step_twice(command):
    settings = ["sweep.task.lmbda=[0.0003,0.03]"]

    def sweep(*changes):
        settings.extend(changes)
        return command("sweep", "--config", "s.yaml", *settings)

    assert command("train", "--config", "s.yaml", "name=first", "task.lmbda=0.03") == 4
    assert sweep() == 4  # the other member is that run
    assert sweep("sweep.task.lmbda=[0.0003,0.003,0.03]") == 4
    assert sweep("sweep.seed=[0,1]") == 3 * 4
    assert sweep("steps=6") == 6 * 2
    assert record("runs/first")["step"] == 4
    Path("runs/s").rename("runs/paper")
    assert sweep("name=paper", "sweep.seed=null", "sweep.model.M=[96,192]") == 3 * 6

    assert command("evaluate", "runs/paper", "--data", "cats", "--out", "on-cats") == 0
    by_hand = evaluate([f"runs/paper/task.lmbda={n}" for n in (0.0003, 0.003, 0.03)], "cats")
    for folder in ("runs/paper/results/cats", "on-cats/results"):
        assert read(f"{folder}/model.M=96.json")["results"]["bpp"] == by_hand["results"]["bpp"]
    assert column("on-cats/tables/cats-ablation-psnr-rgb.csv", "Variant")[0] == "model.M=96"

    assert sweep("study.names={Baseline: 192, Ours: 96}", "study.baseline=Baseline") == 0
    for table in ("infer/tables/faces", "cats/tables/cats"):
        file = f"runs/paper/report/{table}-ablation-psnr-rgb.csv"
        assert column(file, "Variant") == ["Baseline", "Ours"]
    logged = read("runs/paper/summary/hparams.json")["bd_rates"]
    wanted = {"curve": "Ours", "anchor": "Baseline", "images": "cats"}
    percent = next(each["percent"] for each in logged if wanted.items() <= each.items())
    assert percent == bd_rate("runs/paper@cats@Baseline", "runs/paper@cats@Ours").rate

    search = ["tune.space.optimizers.net.lr=[0.002,0.02]", "task.lmbda=0.003", "steps=6"]
    assert command("tune", "--config", "s.yaml", "name=lr", *search) == 6  # 0.02 is in the study
    final = ["name=final", "sweep.task.lmbda=[0.003,0.01]", "study.anchors=[]"]
    assert command("sweep", "--config", "runs/lr/best.yaml", *final) == 6

    assert len(set(steps())) == len(steps())


@pytest.mark.slow
def test_aim_says_that_a_member_has_failed_and_what_each_figure_is_of(command, warm):
    study = ["sweep.task.lmbda=[0.0003,0.03,0.3]", "loggers.aim={}", "label=Ours"]
    command("sweep", "--config", "s.yaml", *study, status=1)
    command("evaluate", "runs/s", "--data", "cats")
    summary = record("runs/s/summary")
    assert summary["status"] == "failed"
    assert summary["error"] == "1 of 3 members failed, and are missing here: task.lmbda=0.3"
    lines = [line for line in summary["description"].splitlines() if "against JPEG" in line]
    assert sorted(line.partition(", PSNR: Ours")[0] for line in lines) == ["cats", "infer, faces"]
    assert all(line.endswith("from 2 points.") for line in lines)
    runs = read_aim("runs")
    assert "Ours: s/task.lmbda=0.03" in runs
    assert {each["images"] for each in runs["s"]["hparams"]["bd_rates"]} == {"cats", "faces"}


@pytest.mark.slow
def test_a_studys_other_set_follows_its_members_and_loses_no_earlier_curve(command, capsys):
    study = ["sweep", "--config", "s.yaml", "sweep.task.lmbda=[0.03]", "loaders.infer=null"]
    study += ["study.anchors=[]"]
    scoring = ["evaluate", "runs/s", "--data", "cats"]
    for length in (1, 2):
        command(*study, f"steps={length}")
        command(*scoring)
    assert "the scores on cats are not of the present members" in capsys.readouterr().err
    curves = map(read, Path("runs/s/results").rglob("curve.json"))
    assert sorted(curve["points"][0]["step"] for curve in curves) == [1, 2]
    command(*scoring, "--search", "3", status=2)
    command("evaluate", "runs/s/task.lmbda=0.03", "--data", "cats", status=2)
    said = capsys.readouterr().err
    assert "takes no search" in said and "--out result.json" in said
