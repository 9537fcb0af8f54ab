"""One real run of ssf2020, which has 34 million parameters whatever it is told."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from clips import moving, write, write_frames
from compressai.utils.video.eval_model import __main__ as theirs
from helpers import rows
from small_ssf import Small

from compressai_runner import load_config, run_config
from compressai_runner.cli import main
from compressai_runner.data.loaders import build_loader
from compressai_runner.media.clips.reading import open_clip
from compressai_runner.scoring.evaluate import evaluate
from compressai_runner.scoring.scorer import Scorer
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.checks.plan import Plan
from compressai_runner.tasks.video import VideoTask

CLIP = "a_96x80_30fps_420_8bit.yuv"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("video")
    write_frames(root / "frames", 3, 130, 140)
    write(root / "clips" / CLIP, moving(4, 80, 96))
    (root / "run.yaml").write_text(f"""\
name: ssf
root: {root}
steps: 2
model: {{type: ssf2020, sigma0: 1.0}}
task: {{type: video, intra_period: 2}}
loaders:
  train: {{path: {root}/frames, frames: 2, crop: 128, batch_size: 1, workers: 0}}
  infer: {{path: {root}/clips, frames: 3}}
optimizers: {{net: {{type: sgd, lr: 0.05, momentum: 0}}}}
schedulers: {{net: null}}
engine: {{device: cpu}}
loggers: {{aim: null, tensorboard: null}}
callbacks: {{provenance: null, best: null}}
""")
    return root, run_config(load_config(root / "run.yaml"))


@pytest.mark.slow
def test_a_run_trains_and_is_scored_on_real_packets_beside_x264(trained):
    root, runner = trained
    first, second = rows(root / "ssf", per="step")
    assert second["loss"] < first["loss"] and "aux_loss" in first
    result = json.loads((root / "ssf/eval/infer.json").read_text())
    (row,) = result["images"]
    assert [frame["intra"] for frame in row["frames"]] == [True, False, True]
    assert row["bytes"] == sum(frame["bytes"] for frame in row["frames"]) > row["payload_bytes"] > 0
    assert runner.epoch_metrics["infer"]["psnr_yuv"] == row["psnr-yuv"]
    assert result["data"]["path"] == str(root / "clips")
    x264 = json.loads((root / "ssf/eval/references/infer/x264.json").read_text())
    assert x264["protocol"]["video"] == result["protocol"]["video"]
    assert any((root / "ssf/images").rglob("*reconstruction*"))


@pytest.mark.slow
def test_evaluate_repeats_the_runs_result_and_the_report_shows_it(trained):
    root, runner = trained
    result = evaluate(root / "ssf", root / "clips", "ours.json", frames=3)
    for key in ("bpp", "bitrate", "psnr-rgb", "psnr-y"):
        assert result["results"][key] == pytest.approx(runner.results["infer"]["results"][key])
    assert result["points"][0]["complexity"]["kmacs_decoder"] > 0
    evaluate("x264:30,40", root / "clips", "x264.json", frames=3, intra_period=2, workers=1)
    quick = ["--anchor", "x264.json", "--out", "report"]
    assert main(["report", "ours.json", *quick]) == 0
    page = Path("report/index.html").read_text()
    assert "1 clip<" in page and "By frame" in page and f"{CLIP}, frame 3" in page
    titles = re.findall(r'<img src="data:image/png[^"]*" alt="([^"]*)"', page)
    assert titles == ["Original", "ssf", "x264 (psnr)"]
    assert CLIP in Path("report/tables/clips-clips.csv").read_text()


@pytest.mark.slow
def test_a_run_believes_a_stated_range_unless_it_was_stored_with_full(trained):
    root, runner = trained
    clip = write("a.y4m", moving(1), "W80 H64 F25:1 XCOLORRANGE=LIMITED XMATRIX=BT601")
    row, _ = Scorer([runner.task.codec()]).score(0, open_clip(clip, "a"), warm_up=False)
    assert (row["colour_range"], row["matrix"]) == ("limited", "bt601")
    Path("old/checkpoints").mkdir(parents=True)
    Path("old/checkpoints/last.pt").symlink_to(root / "ssf/checkpoints/last.pt")
    Path("old/run.json").write_bytes((root / "ssf/run.json").read_bytes())
    config = (root / "ssf/config.yaml").read_text().replace("range: auto", "range: full")
    Path("old/config.yaml").write_text(config.replace("matrix: auto", "matrix: bt709"))
    assert evaluate("old", clip)["protocol"]["video"]["colour_range"] == "full"
    again = ["root=.", "name=old", "phase=infer", f"loaders.infer.path={clip}"]
    result = run_config(load_config(root / "run.yaml", again)).results["infer"]
    assert {"full", "bt709"} <= {*result["protocol"]["video"].values()}
    with pytest.raises(InputError, match="colour_range: full -> auto"):
        run_config(load_config(root / "run.yaml", [*again, "task.colour_range=auto"]))


def test_a_clips_figures_are_those_of_compressais_eval_model(trained, monkeypatch):
    _, runner = trained
    monkeypatch.setattr(theirs, "ms_ssim", lambda *_, **__: torch.zeros(()))  # it needs 161 pixels
    path = write(CLIP, moving(3, 80, 96))
    codec = runner.task.codec()
    codec.medium = codec.medium.changed(intra_period=0)
    expected = theirs.eval_model(codec.model.eval(), path, Path("a.bin"), keep_binaries=True)
    row, _ = Scorer([codec]).score(0, open_clip(path, "a"))
    for key in ("psnr-rgb", "psnr-y", "psnr-u", "psnr-v", "psnr-yuv"):
        assert row[key] == pytest.approx(expected[key], abs=2e-3)
    # Its file has a header of 13 bytes, and 20 for each of the five pairs of strings.
    assert row["payload_bytes"] == Path("a.bin").stat().st_size - 13 - 5 * 20


def test_the_loss_is_the_mean_over_frames_on_the_image_tasks_scale(trained):
    model, clip = trained[1].model_module.eval(), torch.rand(1, 2, 3, 128, 128)
    with torch.no_grad():
        output, found = model(list(clip.unbind(1))), VideoTask(model, lmbda=0.02).loss(clip)
    bits = sum(theirs.estimate_bits_frame(frame) for frame in output["likelihoods"])
    mse = (torch.stack(output["x_hat"], 1) - clip).square().mean()
    assert math.isclose(found["loss"], bits / (2 * 128**2) + 0.02 * 255**2 * mse, rel_tol=1e-5)


def test_a_dry_run_codes_only_a_few_frames():
    for given, taken in (("null", 3), (96, 3), (1, 1)):
        config = load_config("video", [f"loaders.infer.frames={given}"], dry_run=True)
        assert config.data["loaders"]["infer"]["frames"] == taken


def test_a_misfit_of_task_model_and_loader_names_its_key(trained, photos, train):
    root, runner = trained
    frames = {"path": str(root / "frames"), "batch_size": 1, "crop": 128}
    for name, spec, message in (
        ("train", frames, "Add frames: 3"),
        ("train", frames | {"frames": 2, "crop": 64}, r"train\.crop: use a multiple of 128"),
        ("infer", {"path": str(photos)}, "scored on video files"),
    ):
        with pytest.raises(InputError, match=message):
            runner.task.check({name: build_loader(name, spec)})
    with pytest.raises(InputError, match="model: ScaleHyperprior is no video model"):
        train("task.type=video")
    with pytest.raises(InputError, match=r"loaders\.infer: it gives video"):
        train(f"loaders.infer.path={root / 'clips'}")


@pytest.mark.slow
def test_the_check_of_a_users_video_model_calls_it_with_frames():
    faults = VideoTask(Small()).check_model(Plan({}))
    assert [fault for fault in faults if "could not be checked" in fault] == []
