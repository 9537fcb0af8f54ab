"""Sweeps of the tasks whose members are more than one point on images."""

import json
import re
from pathlib import Path

import pytest
from clips import moving, write
from coding import photo, save

from compressai_runner.cli import main
from compressai_runner.reports import report
from compressai_runner.scoring.evaluate import evaluate
from compressai_runner.study import local, scheduling, worker

pytestmark = pytest.mark.slow

LIGHT = """\
steps: 2
optimizers: {net: {type: adam, lr: 3e-3}}
callbacks: {pictures: null, rd_plot: null, best: null}
"""
VIDEO = """\
model: {type: small_ssf.Small}
task: {type: video, intra_period: 2}
loaders:
  train: {path: frames, frames: 2, crop: 128, batch_size: 1}
  valid: null
  infer: {path: clips, frames: 3}
sweep: {task.lmbda: [0.01, 0.02]}
"""
VARIABLE = """\
model: {type: bmshj2018-hyperprior-vbr, N: 4, M: 6}
task: {type: variable_rate, levels: [0, 7]}
loaders: {valid: null, infer: {path: photo.png}}
sweep: {model.M: [6, 8]}
study: {anchors: [jpeg]}
"""


@pytest.fixture
def sweep(tiny, monkeypatch):
    def start(self, member, config):
        self._codes[member] = worker.work(config, member.code)

    def run(text, *overrides):
        Path("s.yaml").write_text(f"base: {tiny}\n{LIGHT}{text}")
        return main(["sweep", "--config", "s.yaml", *overrides])

    monkeypatch.setattr(local.LocalLauncher, "start", start)
    monkeypatch.setattr(scheduling, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(report, "pdf", lambda chart: b"")  # drawing takes seconds
    return run


def read(path):
    return json.loads(Path("runs/tiny/results", path).read_text())


def crops():
    page = Path("runs/tiny/report/infer/index.html").read_text()
    return re.findall(r'<img src="data:image/png[^"]*" alt="([^"]*)"', page)


def test_a_sweep_over_video_is_reported_beside_x264_with_the_same_settings(sweep, capsys):
    Path("frames").mkdir()
    for n in range(2):
        save(photo(128, 128, top=100 + n), f"frames/{n}.png")
    write("clips/a_80x64_30fps_420_8bit.yuv", moving(4))
    assert sweep(VIDEO, "sweep.task.matrix=[bt709, 601]") == 2
    assert "task.matrix: members that differ" in capsys.readouterr().err
    for key in ("task.intra_period", "loaders.infer.frames"):
        assert sweep(VIDEO, f"sweep.{key}=[1, 2]") == 2
        assert f"{key}: members that differ in it have other protocols" in capsys.readouterr().err
    assert not Path("runs").exists()

    assert sweep(VIDEO) == 0
    curve, (file,) = read("infer/curve.json"), Path("runs/tiny/results/anchors").iterdir()
    assert [row["frame_count"] for row in curve["images"]] == [3, 3]
    assert crops() == ["Original", "tiny", "x264 (psnr, measured)"]
    assert "Decoder (kMACs/pixel)" in Path("runs/tiny/report/infer/index.html").read_text()
    by_hand = evaluate("x264:27", "clips", "three.json", frames=3, intra_period=2)
    assert by_hand["results"]["bpp"][0] in json.loads(file.read_text())["results"]["bpp"]

    anchors = "study.anchors=[jpeg, x265, three.json]", "study.across_protocols=true"
    assert sweep(VIDEO, "loaders.infer.frames=1", *anchors) == 0
    assert [row["frame_count"] for row in read("infer/curve.json")["images"]] == [1, 1]
    assert crops()[:3] == ["Original", "tiny", "x265 (psnr, measured)"]
    assert "jpeg is left out here: jpeg does not code video" in capsys.readouterr().err
    assert "Compared across protocols" in Path("runs/tiny/report/infer/index.html").read_text()


def test_each_variable_rate_member_is_a_curve_whose_points_open_again(sweep):
    save(photo(64, 64), "photo.png")
    assert sweep(VARIABLE) == 0
    curve = read("infer/model.M=8.json")
    assert sorted(point["level"] for point in curve["points"]) == [0, 7]
    again = evaluate(curve["points"][1]["source"], "photo.png")
    assert again["results"]["bpp"] == curve["results"]["bpp"][1:]
    assert crops() == ["Original", "model.M=6", "model.M=8", "JPEG (measured)"]
