import base64
import io
import json
import re
from pathlib import Path

import nbformat
import pytest
from helpers import REPO
from nbclient import NotebookClient
from PIL import Image
from skimage.data import astronaut

from compressai_runner import bd_rate, evaluate
from compressai_runner.cli import main


def shown(page):
    """The cells of a table's rows, and the size of the plot below it."""
    rows = [re.findall(r"<t[dh]>(.*?)<", row) for row in re.findall(r"<tr>(.*?)</tr>", page)]
    (picture,) = re.findall(r'src="data:image/png;base64,(.*?)"', page)
    assert min(Image.open(io.BytesIO(base64.b64decode(picture))).size) > 300
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


@pytest.mark.slow
def test_the_example_runs_in_a_kernel_and_commands_open_its_runs(tmp_path, monkeypatch, forget):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    notebook = nbformat.read(REPO / "examples/notebook.ipynb", 4)
    settings, _, training, result, comparison = (c for c in notebook.cells if c.cell_type == "code")
    settings.source += "\nSTEPS, LAMBDAS = 10, [0.0002, 0.004]"
    result.source = result.source.replace('"sample:test"', '"photo.png"')
    Image.fromarray(astronaut()[:192, 100:292]).save("photo.png")
    NotebookClient(notebook, resources={"metadata": {"path": "."}}).execute()

    bars = [each.data["text/plain"] for each in training.outputs if "data" in each]
    assert len(bars) == 2 and all(re.match(r"100%.* step 10/10 .* psnr", bar) for bar in bars)
    printed = "".join(each.get("text", "") for each in training.outputs)
    assert "\r" not in printed and "step 10/10" not in printed and "--model" not in printed
    ours = json.loads(Path("ours.json").read_text())["results"]
    rows = shown(result.outputs[-1].data["text/html"])
    assert [float(row["psnr-rgb"]) for row in rows] == pytest.approx(ours["psnr-rgb"], abs=1e-4)
    (row,) = shown(comparison.outputs[-1].data["text/html"])
    assert row["BD-rate"] == f"{bd_rate('jpeg', 'ours.json').rate:+.2f}%"

    assert evaluate("runs/notebook", "photo.png")["results"]["bpp"] == ours["bpp"]
    assert main(["report", "ours.json", "--anchor", "jpeg", "--run-code", "--out", "report"]) == 0
    assert Path("report/index.html").read_text().count("data:image/png") >= 3  # with both crops


def test_a_result_is_still_a_dict_and_its_name_stays_text(photos):
    found = evaluate("jpeg:20,50", photos / "test/0.png", name="<b>$\\x$", workers=1, metrics=[])
    assert isinstance(found, dict) and json.loads(json.dumps(found))["name"] == "<b>$\\x$"
    page = found._repr_html_()
    assert [row["source"] for row in shown(page)] == ["jpeg:20", "jpeg:50"]
    assert "&lt;b&gt;$" in page and "<b>$" not in page
