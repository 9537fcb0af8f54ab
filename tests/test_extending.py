"""The files of docs/extend/extending.md, as they stand there, reach every place that it names."""

import io
import json
import re
import sys
from pathlib import Path

import bjontegaard
import numpy as np
import pytest
from helpers import checkpoint, read_aim, record, rows, write_files_of
from PIL import Image

from compressai_runner import CALLBACKS, CODECS, METRICS, InputError, bd_rate
from compressai_runner.cli import main

IMPORTS = ["--import", "mae_metric.py", "--import", "thumbnail_codec.py"]


@pytest.fixture(autouse=True)
def scripts(in_own_folder):
    yield write_files_of("extend/extending.md")
    forget()


def forget():
    METRICS.pop("mae", None)
    CODECS.entries.pop("thumbnail", None)
    CALLBACKS._registered.pop("freeze_encoder", None)
    for module in ("mae_metric", "thumbnail_codec", "freezing"):
        sys.modules.pop(module, None)


def read(path):
    return json.loads(Path(path).read_text())


def evaluate(source, photos, out):
    assert main(["evaluate", source, "--data", f"{photos}/test", "--out", out, *IMPORTS]) == 0
    return read(out)


@pytest.mark.slow
def test_they_reach_rows_bd_rates_and_the_report(photos, capsys):
    jpeg = evaluate("jpeg:3,10,30,60", photos, "jpeg.json")
    ours = evaluate("Thumbnail", photos, "thumbnail.json")
    assert re.search(r"mae .* source\n.* thumbnail:10\n", capsys.readouterr().out)
    assert [point["percent"] for point in ours["points"]] == [10, 25, 50, 75]

    original = Image.open(photos / "test/0.png")
    (small := original.resize((96, 96))).save(file := io.BytesIO(), "PNG")
    error = np.abs(np.asarray(small.resize(original.size), float) - np.asarray(original)).mean()
    (row,) = (row for row in ours["images"] if (row["point"], row["name"]) == (2, "0.png"))
    assert (row["bytes"], row["mae"]) == (8 + file.tell(), pytest.approx(error))

    assert main(["report", "thumbnail.json", "--anchor", "jpeg.json", "--out", "r", *IMPORTS]) == 0
    assert "no crops" not in (page := Path("r/index.html").read_text()).lower()
    assert "MAE (levels)" in page and Path("r/figures/test-rd-mae.pdf").exists()
    assert "BD-MAE (levels)" in Path("r/tables/test-bd-rate-mae.md").read_text()

    forget()  # the files say all that a reviewer needs
    sides = [(r["results"]["bpp"], -np.array(r["results"]["mae"])) for r in (jpeg, ours)]
    expected = bjontegaard.bd_rate(*sides[0], *sides[1], method="pchip", min_overlap=0)
    found = bd_rate("jpeg.json", "thumbnail.json", metric="mae")
    assert (found.rate, found.unit) == (pytest.approx(expected), "levels")


@pytest.mark.slow
def test_they_reach_a_runs_logs_aim_monitors_and_reference_curves(train, photos):
    settings = {
        "imports": "[mae_metric.py, thumbnail_codec.py, freezing.py]",
        "loaders.infer": f"{{path: {photos}/test/0.png, every: 1}}",
        "loggers.aim": "{}",
        "callbacks.pictures": "null",
        "callbacks.best.monitor": "infer.mae",
        "callbacks.rd_plot.references": "[jpeg, 'thumbnail:5,50']",
        "callbacks.freeze_encoder.step": 3,
    }
    runner = train(*(f"{key}={value}" for key, value in settings.items()))
    logged = [[row["step"], row["mae"]] for row in rows("runs/tiny", loader="infer")]
    assert [step for step, _ in logged] == [3, 6]
    assert [logged[1][1]] == runner.results["infer"]["results"]["mae"]
    step, value = min(logged, key=lambda pair: pair[1])
    assert record("runs/tiny")["best"] == {"metric": "infer.mae", "value": value, "step": step}
    assert "g_a.0.weight" in checkpoint("runs/tiny")["frozen"]

    in_aim = read_aim("runs")["tiny"]
    assert in_aim["metrics"]["mae infer epoch"] == logged
    assert "rate_distortion_mae" in in_aim["figures"]
    figure = read("runs/tiny/images/infer/00000006/rate_distortion_mae.figure.json")
    reference = read("runs/tiny/eval/references/infer/thumbnail-5-50.json")
    traces = {trace["name"]: trace["y"] for trace in figure["data"]}
    assert traces["Thumbnail (measured)"] == reference["results"]["mae"]
    assert len(traces["JPEG (measured)"]) > 4
    assert figure["layout"]["yaxis"]["title"]["text"] == "MAE (levels)"


@pytest.mark.slow
def test_they_reach_a_studys_anchors_and_report(tiny, photos, started, capsys):
    Path("s.yaml").write_text(f"""\
base: {tiny}
imports: [mae_metric.py, thumbnail_codec.py]
steps: 2
loaders: {{valid: null, infer: {{path: {photos}/test/0.png}}}}
callbacks: {{pictures: null, rd_plot: null}}
sweep: {{task.lmbda: [0.01, 0.02]}}
study: {{anchors: ["jpeg:5,50", thumbnail], jobs: 1}}
""")
    assert main(["sweep", "--config", "s.yaml"]) == 0
    anchors = {(each := read(f))["name"]: each for f in Path("runs/tiny/results/anchors").iterdir()}
    assert {name: len(each["results"]["mae"]) for name, each in anchors.items()} == {
        "JPEG": 2,
        "Thumbnail": 4,
    }
    assert "tiny against Thumbnail (measured), MAE:" in capsys.readouterr().out
    (table,) = Path("runs/tiny/report/infer/tables").glob("*-points.md")
    assert f"{anchors['Thumbnail']['results']['mae'][0]:.4f}" in table.read_text()


def test_a_declared_direction_counts_for_more_than_the_name(train, photos):
    values = iter([1.0, 0.0])
    METRICS.register("mae", better="higher")(lambda *_: next(values))
    infer = f"loaders.infer={{path: {photos}/test/0.png, every: 1}}"
    train(infer, "callbacks={pictures: null, rd_plot: null, best: {monitor: infer.mae}}")
    assert record("runs/tiny")["best"]["step"] == 3


def test_a_codec_object_needs_no_name(scripts, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    exec(scripts[0], names := {})
    assert [point["percent"] for point in names["result"]["points"]] == [20, 40]


@pytest.mark.parametrize("name", ["JPEG", "jpg", "hevc", "vtm", "command", "zoo", "my:codec"])
def test_a_codec_cannot_take_a_built_in_or_unusable_name(name):
    with pytest.raises(ValueError, match="Choose another"):
        CODECS.register(name)


def test_a_codecs_own_error_names_the_source(photos):
    from compressai_runner import evaluate

    CODECS.register("thumbnail")(lambda setting: 1 / setting)
    for source, message in {
        "thumbnail": "has no usual settings",
        "thumbnail:0": "thumbnail:0: ZeroDivisionError",
        "thumbnail:1": "gives a float. Subclass Codec",
    }.items():
        with pytest.raises(InputError, match=message):
            evaluate(source, photos / "test")
