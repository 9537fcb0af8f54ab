"""All that commit bd68a93 stored opens, and gives what it gave then. See its make.py."""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from helpers import REPO, record, rows
from PIL import Image

from compressai_runner import (
    InputError,
    bd_rate,
    evaluate,
    export,
    list_runs,
    load_config,
    report,
    run_config,
    run_sweep,
)
from compressai_runner.cli import main

RELEASED = REPO / "tests/released/bd68a93"
#: For each bundle: its version, what it was scored on, and the options that open it.
BUNDLES = {
    "plain": (1, "shapes.png", []),
    "context": (1, "shapes.png", []),
    "levels": (1, "shapes.png", []),
    "padded": (2, "shapes.png", []),
    "lapped": (2, "shapes.png", []),
    "code": (2, "shapes.png", ["--run-code"]),
    "named": (2, "shapes.png", ["--model", "old_net.Net"]),
    "video": (2, "clip.y4m", ["--run-code"]),
    "edged": (2, "deep_24x16_10bit_444.yuv", ["--run-code"]),
    "signed": (3, "signed.tif", []),
    "floats": (3, "floats.tif", []),
    "env": (4, "shapes.png", ["--model", "old_net.Net"]),
}


@pytest.fixture(autouse=True)
def working_folder(in_own_folder, forget, monkeypatch):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    monkeypatch.setenv("ENDING", "Sigmoid")


def read(path):
    return json.loads(Path(path).read_text())


def bundle(name):
    path = Path(f"bundles/{name}.bundle")
    path.write_bytes(lzma.decompress(Path(f"{path}.xz").read_bytes()))
    return str(path)


def untimed(row):
    return {key: value for key, value in row.items() if "time" not in key}


def assert_same_scores(now, then):
    """Another processor may round a latent otherwise, and a string grows by four bytes."""
    for key, values in untimed(then).items():
        if None not in values:  # as for the MS-SSIM of a small image
            assert now[key] == pytest.approx(values, rel=0.03 if "bpp" in key else 2e-3), key


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [("finished", ["steps=304", "log_every=1"]), ("stopped", []), ("staged", [])],
)
@pytest.mark.parametrize("config", ["{}.yaml", "stored/{}/config.yaml"])
def test_a_run_goes_on_as_its_own_release_continued_it(name, overrides, config, capsys):
    run_config(load_config(config.format(name), overrides))
    assert f"Resuming from step {300 if name == 'finished' else 9} " in capsys.readouterr().out
    recorded = map(json.loads, Path(f"recorded/{name}.jsonl").read_text().splitlines())
    for now, then in zip(rows(f"stored/{name}"), map(untimed, recorded), strict=True):
        for key, value in then.items():
            assert now[key] == (pytest.approx(value, rel=2e-3) if type(value) is float else value)
    facts = record(f"stored/{name}")
    assert (facts["status"], facts["source_changes"]) == ("finished", [])


def test_the_runs_are_listed_and_a_finished_one_is_left_as_it_is():
    states = {run.name: (run.status, run.step) for run in list_runs("stored")}
    assert states["finished"] == ("finished", 300)
    assert states["stopped"] == states["staged"] == ("interrupted", 9)
    last = Path("stored/finished/checkpoints/last.pt")
    run_config(load_config("finished.yaml"))
    assert last.read_bytes() == (RELEASED / last).read_bytes()


RUIN = """
class Stop:
    def __init__(self, step):
        self.is_due = True

    def before_step(self, runner):
        if self.is_due:
            self.is_due = False
            runner.model_module.g_s[0].weight.data.fill_(float("nan"))
"""


def test_a_stopped_run_rolls_back_to_a_healthy_checkpoint_that_it_had_stored():
    Path("old_stop.py").write_text(RUIN)
    run_config(load_config("stopped.yaml", ["divergence.patience=2"]))
    facts = record("stored/stopped")
    assert facts["status"] == "finished"
    # Not to step 6, which fewer than ten good steps followed.
    assert [rollback["back_to"] for rollback in facts["rollbacks"]] == [0]


def test_a_run_knows_the_variables_value_and_the_code_that_it_was_trained_with(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ENDING", "Tanh")
        with pytest.raises(InputError, match="ENDING"):
            run_config(load_config("finished.yaml", ["steps=304"]))
    source = Path("old_net.py")
    source.write_text(source.read_text().replace("y * step", "y * step * 2"))
    with pytest.raises(InputError, match=r"old_net\.py"):
        evaluate("stored/finished", "shapes/test")


def test_a_finished_run_is_scored_as_then_and_exported_to_a_bundle_that_decodes_its_file(
    untried_exports,
):
    now = evaluate("stored/finished", "shapes/test", workers=1)
    assert_same_scores(now["results"], read("stored/finished/eval/infer.json")["results"])
    export("stored/finished", "now.bundle", with_code=True)
    assert main(["decode", "now.bundle", "coded/env-portable.bin", "now.png", "--run-code"]) == 0


@pytest.mark.slow
def test_a_study_is_reported_again_without_training_or_measuring(started, capsys):
    then = read("stored/study/results/infer/curve.json")
    (file,) = run_sweep("study.yaml")["infer"]
    assert not started and "Measuring jpeg" not in capsys.readouterr().out
    assert read(file)["results"] == then["results"]
    table = Path("stored/study/report/infer/tables/test-points.md").read_text()
    assert all(f"{bpp:.4f}" in table for bpp in then["results"]["bpp"])


@pytest.mark.slow
def test_a_study_grows_by_a_rate_and_trains_only_that(started):
    then = read("stored/study/results/infer/curve.json")["results"]["bpp"]
    (file,) = run_sweep("study.yaml", ["sweep.task.lmbda=[0.0005, 0.002, 0.01]"])["infer"]
    assert [label for label, _ in started] == ["task.lmbda=0.002"]
    assert read(file)["results"]["bpp"][::2] == then


@pytest.mark.slow
@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_gives_its_scores_again(name):
    version, data, options = BUNDLES[name]
    assert torch.load(file := bundle(name), weights_only=True)["bundle_version"] == version
    scoring = ["--data", data, "--workers", "1", "--out", "now.json"]
    assert main(["evaluate", file, *options, *scoring]) == 0
    assert_same_scores(read("now.json")["results"], read("recorded/scores.json")[name])


def samples_of(file):
    if file.suffix == ".png":
        return np.asarray(Image.open(file), float)
    if file.suffix == ".tif":
        return tifffile.imread(file).astype(float)
    if file.suffix == ".yuv":
        return np.fromfile(file, "<u2").astype(float)
    frames = file.read_bytes().partition(b"\n")[2]
    return np.frombuffer(frames, np.uint8).astype(float)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(file.stem for file in RELEASED.glob("coded/*.bin")))
def test_a_coded_file_decodes_to_its_recorded_samples(name):
    kind, (recorded,) = name.partition("-")[0], Path("recorded").glob(f"{name}.*")
    decoded = Path(f"now{recorded.suffix}")
    assert main(["decode", bundle(kind), f"coded/{name}.bin", str(decoded), *BUNDLES[kind][2]]) == 0
    now, then = samples_of(decoded), samples_of(recorded)
    step = 0.01 if kind == "floats" else 1
    assert now.shape == then.shape and then.std() > 5 * step
    assert np.abs(now - then).max() <= step


def test_a_clip_keeps_its_size_and_frame_rate():
    assert main(["decode", bundle("video"), "coded/video-portable.bin", "a.y4m", "--run-code"]) == 0
    assert Path("a.y4m").read_bytes().startswith(b"YUV4MPEG2 W48 H32 F25:1 ")


@pytest.mark.parametrize("test", ["result.json", "stored/study"])
def test_results_and_a_study_give_their_bd_rates_again(test):
    assert bd_rate("jpeg.json", test).rate == pytest.approx(read("recorded/bd-rates.json")[test])


@pytest.mark.parametrize("files", [["result.json", "jpeg.json"], ["video.json"]])
def test_results_are_reported_with_their_points(files):
    report(files, None, "report", crops=False)
    (table,) = Path("report/tables").glob("*points.md")
    for file in files:
        assert all(f"{bpp:.4f}" in table.read_text() for bpp in read(file)["results"]["bpp"])
