"""From training to a decoded file, with the GPU's defaults."""

import json
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from coding import lively
from coding import photo as piece
from helpers import assert_identical, checkpoint, diagnosed, record, rows
from PIL import Image

from compressai_runner import CALLBACKS, export, load_bundle
from compressai_runner.cli import main
from compressai_runner.codecs.learned.coding.margin import MARGIN
from compressai_runner.doctor import probes
from compressai_runner.doctor.report import CHECKS, as_text
from compressai_runner.models.built_in.lapped import LappedDct

pytestmark = pytest.mark.usefixtures("gpu")


@CALLBACKS.register("preempt")
class Preempt:
    def after_step(self, runner):
        if runner.step == 13 and Path("preempt").exists():
            Path("preempt").unlink()
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.slow
def test_train_resume_evaluate_export_encode_and_decode(tiny, photos, gpu, request, capsys):
    if gpu == "stand-in":
        request.getfixturevalue("untried_exports")
    train = ["train", "--config", str(tiny), "engine.device=auto", "steps=24", "steps_per_epoch=12"]
    train += ["callbacks={preempt: {}, ema: {}}", "loaders.train={batch_size: 2, workers: 0}"]
    train += [f"loaders.infer={{path: {photos}, every: 1, limit: 1}}", "loaders.valid.limit=1"]
    assert main([*train, "name=whole"]) == 0
    said = capsys.readouterr()
    assert "device: cuda:0" in said.out and "engine: bf16, fast layers, CUDA graph" in said.out
    assert "no CUDA graph" not in said.out and "goes on" not in said.err
    assert [row["step"] for row in rows("runs/whole", loader="infer")] == [12, 24]

    Path("preempt").touch()
    with pytest.raises(SystemExit):
        main(train)
    assert record("runs/tiny")["step"] == 13
    assert main(train) == 0
    assert_identical(checkpoint("runs/tiny")["models"], checkpoint("runs/whole")["models"])

    photo = photos / "test/0.png"
    assert main(["evaluate", "runs/tiny", "--data", str(photo), "--out", "result.json"]) == 0
    result = json.loads(Path("result.json").read_text())
    assert result["points"][0]["device"] != "cpu"
    own = json.loads(Path("runs/tiny/eval/infer.json").read_text())
    assert result["results"]["bpp"] == own["results"]["bpp"]

    assert main(["export", "runs/tiny", "--out", "codec.bundle"]) == 0
    assert main(["encode", "codec.bundle", str(photo), "photo.bin", "--device", "cuda"]) == 0
    assert main(["decode", "codec.bundle", "photo.bin", "decoded.png", "--device", "cuda"]) == 0
    original, decoded = (np.asarray(Image.open(file), float) for file in (photo, "decoded.png"))
    psnr = 10 * math.log10(255**2 / np.mean((original - decoded) ** 2))
    assert [psnr] == pytest.approx(result["results"]["psnr-rgb"], abs=1e-3)
    assert [8 * Path("photo.bin").stat().st_size / 192**2] == pytest.approx(
        result["results"]["bpp"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["bmshj2018-hyperprior", "mbt2018", "cheng2020-anchor", "elic2022-official"]
)
def test_files_travel_from_the_gpu_to_the_cpu_and_back(name, untried_exports):
    sizes = {"N": 32} | ({} if "cheng" in name else {"M": 48})
    groups = {"groups": [16, 32]} if "elic" in name else {}
    torch.save(lively(name, **sizes, **groups).state_dict(), "w.pth")
    bundle = export(f"{name}:w.pth", "b")
    codecs = [load_bundle(bundle, device=device) for device in ("cuda", "cpu")]
    for encoder in codecs:
        data, found = encoder.encode(piece(256, 256)).data, []
        for decoder in codecs:
            decoder.prepare()
            decoder.decisions = []
            found.append((decoder.decode(data).int(), torch.cat(decoder.decisions)))
        (pixels, values), (other_pixels, other_values) = found
        assert (pixels - other_pixels).abs().max() <= 1
        assert (values - other_values).abs().max() < MARGIN / 10


@pytest.mark.slow
def test_the_doctor_finds_that_every_speedup_works(tiny, gpu, monkeypatch):
    if gpu == "stand-in":
        monkeypatch.setitem(probes.WARM_UP_STEPS, "cuda", 4)
    only = [name for name in CHECKS if name != "compile"]
    small = [
        "engine.device=auto",
        "model={N: 4, M: 6}",
        "loaders.train={batch_size: 1, workers: 0}",
    ]
    report = diagnosed(str(tiny), *small, "optimizers.net=adam", only=only)
    assert [report["checks"][name]["status"] for name in only] == ["works"] * len(only)
    timed = report["checks"]["graph"]["ms_per_step"]
    assert report["estimate"]["ms_per_step"] == pytest.approx(timed)
    assert "compute capability" in as_text(report) and not report["problems"]


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
def test_a_search_gives_a_file_that_decodes_better_on_the_cpu():
    torch.save(LappedDct(8, 48).state_dict(), "w.pth")
    bundle, pixels = export("lapped-dct:w.pth", "b", task={"lmbda": 0.013}), piece(64, 64)
    reader = load_bundle(bundle, device="cpu")

    def loss(search):
        data = load_bundle(bundle, device="cuda", search=search).encode(pixels).data
        return len(data) / 512 + 0.013 * (reader.decode(data).float() - pixels).square().mean()

    assert loss(10) < loss(None)
