import json
from pathlib import Path

import numpy as np
import pytest

from compressai_runner.cli import main


@pytest.mark.timeout(1500)
def test_the_quick_start_needs_a_fifth_fewer_bits_than_jpeg_on_kodak(outside_data):
    """The whole run, against the published curve and against the one that it measures itself."""
    kodak = f"loaders.infer={{path: '{outside_data / 'kodak'}', every: 99}}"
    assert main(["train", "--config", "quickstart", kodak]) == 0
    ours = json.loads(Path("runs/quickstart/eval/infer.json").read_text())["results"]
    (bpp,), (psnr,) = ours["bpp"], ours["psnr-rgb"]
    assert psnr >= 26
    measured = Path("runs/quickstart/eval/references/infer/jpeg.json")
    for file in (outside_data / "curves/kodak/jpeg.json", measured):
        jpeg = json.loads(file.read_text())["results"]
        assert bpp <= 0.8 * np.exp(np.interp(psnr, jpeg["psnr-rgb"], np.log(jpeg["bpp"])))
