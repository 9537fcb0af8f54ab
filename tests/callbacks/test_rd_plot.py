import json
from pathlib import Path

import pytest
import skimage.data
from PIL import Image

from compressai_runner.curves.result import sets

pytestmark = pytest.mark.slow


def figure(run):
    (file,) = Path(run).glob("images/infer/*/rate_distortion*.json")
    return {trace["name"]: trace for trace in json.loads(file.read_text())["data"]}


def test_the_figure_shows_published_curves_only_on_a_standard_set(train, photos, monkeypatch):
    settings = ["steps=1", f"loaders.infer.path={photos}", "callbacks.pictures=null"]
    fingerprint = train("name=own", *settings).results["infer"]["data"]["fingerprint"]
    assert list(figure("runs/own")) == ["JPEG (measured)", "WebP (measured)", "each image", "own"]

    stand_in = sets.StandardSet("Kodak", "kodak", 3, fingerprint)
    monkeypatch.setitem(sets.SETS, "kodak", stand_in)
    train("name=standard", *settings)
    traces = figure("runs/standard")
    assert traces["ELIC (published)"]["y"][0] == 29.113
    assert traces["VTM (published)"]["visible"] is True
    assert traces["mbt2018 (published)"]["visible"] == "legendonly"
    assert not [name for name in traces if "MS-SSIM" in name or name == "JPEG (published)"]


def test_a_stage_that_turns_to_ms_ssim_measures_the_references_by_it(train, photos, capsys):
    ssim = "{steps: 1, task: {distortion: ms-ssim}, loaders: {train: {crop: 192, batch_size: 1}}}"
    stages = ["steps=null", f"stages={{mse: {{steps: 1}}, ssim: {ssim}}}", "loaders.valid=null"]
    train(*stages, f"loaders.infer.path={photos}/test/0.png", "callbacks.pictures=null")
    assert "left out" not in capsys.readouterr().err
    jpeg = json.loads(Path("runs/tiny/eval/references/infer/jpeg.json").read_text())
    assert all(jpeg["results"]["ms-ssim-rgb"])


def test_a_long_runs_trail_is_thinned_and_a_problem_is_stated_once(train, monkeypatch, capsys):
    monkeypatch.setattr("compressai_runner.callbacks.rd_plot.MAX_TRAIL", 3)
    Image.fromarray(skimage.data.coffee()[:64, :64]).save("small.png")
    infer = "loaders.infer={path: small.png, every: 1}"
    quick = "callbacks={pictures: null, rd_plot: {references: false}}"
    runner = train("steps=5", "steps_per_epoch=1", "loaders.valid=null", infer, quick)
    assert [point["step"] for point in runner["rd_plot"].state_dict()["history"]["infer"]] == [
        1,
        3,
        5,
    ]
    assert capsys.readouterr().err.count("too small for MS-SSIM") == 1
