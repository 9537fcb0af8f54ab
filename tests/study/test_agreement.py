"""One study goes through a researcher's changes, and every output must tell the same story."""

import csv
import json
import re
from pathlib import Path

import bjontegaard
import pytest
import skimage.data
from helpers import Crash, CrashAfter, record
from PIL import Image

from compressai_runner import bd_rate, evaluate, load_config, report, run_config, run_sweep
from compressai_runner.experiment import run_stage
from compressai_runner.reports import report as reporting
from compressai_runner.support.errors import InputError
from compressai_runner.training.checkpoints.stage import Stage

STUDY = """\
name: s
steps: 6
model: {{type: lapped-dct, N: 4}}
loaders:
  train: {{path: {photos}, crop: 64, batch_size: 2, workers: 0}}
  infer: {{path: faces}}
optimizers: {{net: {{type: adam, lr: 0.1}}}}
schedulers: {{net: null}}
engine: {{device: cpu, compile: false, fast_layers: false}}
loggers: {{aim: null, tensorboard: null, csv: null}}
callbacks: {{provenance: null, pictures: null, rd_plot: null, model_summary: null}}
sweep:
  task.lmbda: [0.0003, 0.003, 0.03]
  model.M: [96, 192]
study: {{anchors: [jpeg], jobs: 1, baseline: {{model.M: 192}}}}
"""
LAMBDAS = (0.0003, 0.003, 0.03)
PCHIP = {"method": "pchip", "require_matching_points": False, "min_overlap": 0}


def member(m, lmbda):
    return Path(f"runs/s/model.M={m},task.lmbda={lmbda}")


def read(path):
    return json.loads(Path(path).read_text())


def table(folder, name):
    with open(f"{folder}/tables/{name}.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def study(photos, started, monkeypatch):
    """Returns a function that sweeps, and then checks all outputs against the members' files."""
    monkeypatch.setattr(reporting, "pdf", lambda chart: b"")  # drawing and crops take seconds
    monkeypatch.setattr(reporting, "build_gallery", lambda *_: reporting.Gallery())
    for name, photo in {"faces": skimage.data.astronaut(), "cats": skimage.data.chelsea()}.items():
        Path(name).mkdir()
        Image.fromarray(photo[64:192, 160:288]).save(f"{name}/a.png")
    Path("s.yaml").write_text(STUDY.format(photos=photos))
    return lambda *overrides: run_sweep("s.yaml", overrides)


def expected(lambdas, m=96):
    """The BD-rate on `faces` against JPEG, by another package, from scores made afresh."""
    curves = [
        evaluate(sources, "faces", metrics=["psnr-rgb"])["results"]
        for sources in (
            "jpeg:1,3,5,7,10,15,25,40,60,80,90,97",
            [member(m, lmbda) / "checkpoints/last.pt" for lmbda in lambdas],
        )
    ]
    return bjontegaard.bd_rate(*(c[key] for c in curves for key in ("bpp", "psnr-rgb")), **PCHIP)


def assert_agreement(printed, lambdas, left_out=None):
    """`printed` is the sweep's output, or None if the runs have changed since the last sweep."""
    percent = pytest.approx(expected(lambdas), abs=0.006)
    found = bd_rate("jpeg", "runs/s@faces@model.M=96")
    assert found.rate == percent and found.points[1] == len(lambdas)
    report("runs", "jpeg", "out")
    scored = evaluate(sorted(Path("runs/s").glob("model.M=96*")), "faces", "96.json", force=True)
    assert bd_rate("jpeg", "96.json").rate == percent
    told = [" ".join(found.notes), " ".join(scored.get("notes", ()))]
    for folder in ["out", "runs/s/report/infer"] if printed else ["out"]:
        rates = {r["Curve"]: r["BD-rate (%)"] for r in table(folder, "faces-bd-rate-psnr-rgb")}
        assert float(rates["model.M=96"]) == percent
        assert table(folder, "faces-ablation-psnr-rgb")[0]["Variant"] == "model.M=192"
        told += [file.read_text() for file in Path(folder).glob("tables/faces-*")]
    if printed:
        line = re.search(r"model.M=96 against JPEG \(measured\), PSNR: (\S+)%", printed.out)
        assert float(line[1]) == percent
        logged = read("runs/s/summary/hparams.json")["bd_rates"]
        wanted = {"curve": "model.M=96", "anchor": "JPEG (measured)", "images": "faces"}
        assert next(r["percent"] for r in logged if wanted.items() <= r.items()) == percent
        told += [printed.err, record("runs/s/summary")["description"]]
    for text in told:
        assert left_out in text if left_out else "left out:" not in text


@pytest.mark.slow
def test_sweep_bdrate_report_evaluate_and_aim_agree_through_a_studys_changes(study, capsys):
    def swept(*overrides):
        capsys.readouterr()
        study(*overrides)
        return capsys.readouterr()

    def train(lmbda, *overrides):
        return load_config(member(96, lmbda) / "config.yaml", overrides)

    assert_agreement(swept(), LAMBDAS)
    with pytest.raises(InputError, match=r"2 variants.*'model.M=96', 'model.M=192'"):
        evaluate([member(96, 0.003), member(192, 0.03)], "faces")

    low = f"{member(96, 0.0003)}"
    assert_agreement(swept("sweep.task.lmbda=[0.003,0.03]"), LAMBDAS[1:], f"{low}")
    assert_agreement(swept(), LAMBDAS)

    for lmbda in LAMBDAS[:2]:
        run_config(train(lmbda, "phase=infer", "loaders.infer.path=cats"))
    assert_agreement(None, LAMBDAS)
    (row,) = table("out", "cats-curves")[:1]
    assert (row["Curve"], row["Points"]) == ("model.M=96", "2")
    assert "0.03 is left out: not scored on cats" in Path("out/tables/cats-points.md").read_text()

    longer = train(0.03, "steps=9")
    with pytest.raises(Crash):
        run_stage(longer, longer, Stage(), {"crash": CrashAfter(7)})
    high = f"{member(96, 0.03)} is left out"
    assert_agreement(None, LAMBDAS[:2], f"{high}: failed at step 6 of 9")

    run_config(longer)
    assert_agreement(swept(), LAMBDAS[:2], f"{high}: trained for 9 steps instead of 6")
    assert Path("runs/s/report/infer/tables/cats-points.md").exists()
