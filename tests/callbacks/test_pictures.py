import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import rows, write_tree
from PIL import Image

from compressai_runner.visuals import maps

QUICK = ["steps=1", "loaders.valid=null", "callbacks.rd_plot.references=false"]
TALKATIVE = """
    import torch
    from compressai.models import ScaleHyperprior

    class Model(ScaleHyperprior):
        def forward(self, x):
            y = self.g_a(x)
            parts = {"y": y, "mask": y[:, 0] > 0, "holes": [y.log()], "means": y.mean((2, 3))}
            return super().forward(x) | {"parts": parts, "unwanted": y}
"""


@pytest.mark.slow
def test_a_models_further_tensors_are_logged_as_histograms_and_maps(train, photos, forget, capsys):
    write_tree({"talkative.py": TALKATIVE})
    model = "model={type: talkative.Model, N: 4, M: 6}"
    infer = f"loaders.infer.path={photos}/test/0.png"
    train(*QUICK, model, infer, "callbacks.pictures.outputs=[parts, msak]")
    shown = Path("runs/tiny/images/infer/00000001/0")
    drawn = {"output_parts.y", "output_parts.mask", "output_parts.holes.0"}
    assert {file.stem for file in shown.glob("output_*.png")} == drawn
    counted = {file.name.removesuffix(".histogram.json") for file in shown.glob("output_*.json")}
    assert counted == drawn | {"output_parts.means"}
    histogram = json.loads((shown / "output_parts.y.histogram.json").read_text())
    assert sum(histogram["counts"]) == 6 * 12 * 12
    assert "no 'msak' among the model's: parts.y, parts.mask" in capsys.readouterr().err


@pytest.mark.slow
def test_each_set_of_images_keeps_its_own_rows_pictures_and_result(train, photos):
    own, other = (
        f"loaders.infer={{path: {photos}/{name}, limit: 1}}" for name in ("test", "train")
    )
    first = train(*QUICK, own).results["infer"]
    figure = Path("runs/tiny/images/infer/00000001/rate_distortion.figure.json")
    before = figure.read_bytes()
    second = train(*QUICK, other, "phase=infer").results["infer"]
    assert figure.read_bytes() == before
    for loader, result in [("infer", first), ("infer@train", second)]:
        (row,) = rows("runs/tiny", loader=loader)
        assert [row["psnr"]] == result["results"]["psnr-rgb"]
        with Image.open(f"runs/tiny/images/{loader}/00000001/0/bits.png") as picture:
            caption = picture.info["Description"]
        assert caption == f"bits, {row['bpp']:.3f} bpp, {row['psnr']:.2f} dB"
    (earlier,) = Path("runs/tiny/eval/earlier").iterdir()
    assert json.loads(earlier.read_text())["results"] == first["results"]

    train(*QUICK, own, "phase=infer")
    assert len(rows("runs/tiny", loader="infer")) == 2


def test_a_cost_has_one_colour_in_every_bit_map():
    low, high = maps.bit_map(torch.tensor([[0.2, 0.4]])), maps.bit_map(torch.tensor([[0.2, 3.0]]))
    assert np.array_equal(low[0, 0], high[0, 0]) and not np.array_equal(low[0, 1], high[0, 1])
