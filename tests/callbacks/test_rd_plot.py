import json
from pathlib import Path

from compressai_runner.evaluation import image_sets


def figure(run):
    (file,) = Path(run).glob("images/infer/*/rate_distortion*.json")
    return {trace["name"]: trace for trace in json.loads(file.read_text())["data"]}


def test_the_figure_shows_published_curves_only_on_a_standard_set(train, photos, monkeypatch):
    settings = ["steps=1", f"loaders.infer.path={photos}", "callbacks.pictures=null"]
    fingerprint = train("name=own", *settings).results["infer"]["data"]["fingerprint"]
    assert list(figure("runs/own")) == ["JPEG", "WebP", "each image", "own"]

    stand_in = image_sets.StandardSet("Kodak", "kodak", 3, fingerprint)
    monkeypatch.setitem(image_sets.SETS, "kodak", stand_in)
    train("name=standard", *settings)
    traces = figure("runs/standard")
    assert traces["ELIC, published"]["y"][0] == 29.113
    assert traces["VTM, published"]["visible"] is True
    assert traces["mbt2018, published"]["visible"] == "legendonly"
    assert not [name for name in traces if "MS-SSIM" in name or name == "JPEG, published"]
