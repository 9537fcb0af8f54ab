"""Starting a member's process takes seconds, so where that is not the point, they train here."""

import json
import multiprocessing
import re
import signal
from pathlib import Path

import bjontegaard
import psutil
import pytest
import torch
from helpers import assert_same_run, checkpoint, record, rows

from compressai_runner.cli import main
from compressai_runner.experiment import run_config
from compressai_runner.loggers.rebuild import rebuild
from compressai_runner.reports import report as reporting
from compressai_runner.study import conclusion, local
from compressai_runner.study.checking import check_study
from compressai_runner.study.member import changed
from compressai_runner.study.plan import load_study
from compressai_runner.study.sweep import run_sweep
from compressai_runner.support.errors import InputError, RunError

LIGHT = """\
optimizers: {net: {type: adam, lr: 3e-3}}
callbacks: {pictures: null, rd_plot: null}
sweep: {task.lmbda: [0.01, 0.02]}
engine: {compile: false, fast_layers: false}
study: {anchors: [], jobs: 1}
"""
LOW, HIGH = Path("runs/tiny/task.lmbda=0.01"), Path("runs/tiny/task.lmbda=0.02")
SECRET = "correct-horse-battery"
PARTS = """\
import os, pathlib

class Needs:
    def __init__(self, api_key):
        assert api_key == os.environ["MY_KEY"]
        pathlib.Path("member.pid").write_text(str(os.getpid()))
        self.api_key = api_key

    def before_step(self, runner):
        if runner.hparams["task"]["lmbda"] == 0.02 and not pathlib.Path("mended").exists():
            raise ConnectionError(f"{self.api_key} was refused")
"""
# Names the device, because a bare `cuda()` starts CUDA only once in a process, and a test with a
# pretend GPU may have come first.
GPU_CODER = """\
import torch
from compressai.models import FactorizedPrior

class Net(FactorizedPrior):
    def compress(self, x):
        return super().compress(x.cuda(torch.cuda.current_device()))
"""


@pytest.fixture(autouse=True)
def study(tiny, in_own_folder):
    Path("s.yaml").write_text(f"base: {tiny}\n{LIGHT}")


@pytest.fixture
def failing(monkeypatch):
    """The override that makes the member with lmbda 0.02 fail in its first step."""
    Path("study_parts.py").write_text(PARTS)
    monkeypatch.setenv("MY_KEY", SECRET)
    return "callbacks.needs={type: study_parts.Needs, api_key: ${env:MY_KEY}}"


def sweep(*overrides):
    return main(["sweep", "--config", "s.yaml", *overrides])


def files_with_the_secret():
    return [f for f in Path("runs").rglob("*") if f.is_file() and SECRET in str(f.read_bytes())]


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sweep.model=[{N: 8}, {NN: 8}]", "model.NN"),
        ("sweep.loaders.valid.path=[sample:test, nowhere]", "there is no folder nowhere"),
        ("sweep.loaders.train.crop=[64, 72]", "Use a multiple of 64"),
        ("sweep.task.lmbda=[0.01, -1]", "member task.lmbda=-1"),
        ("sweep.init_from=[null, gone.pt]", "there is no checkpoint gone.pt"),
        ("study.ranks=3", "3 ranks cannot share it"),
        ("engine.device=cuda:99", "engine.device"),
        ("study.anchors=[jpeg, vtmm]", "Did you mean 'vtm'?"),
    ],
)
def test_no_member_starts_unless_all_can(override, message, started, capsys):
    assert sweep("sweep.task.lmbda=[0.01]", override) == 2
    assert message in capsys.readouterr().err
    assert started == [] and not Path("runs").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="as on a login node, which has no GPU")
def test_a_coder_that_needs_a_gpu_passes_the_check_unless_the_members_stay_on_a_cpu(photos):
    Path("gpu_coder.py").write_text(GPU_CODER)
    overrides = ["model={type: gpu_coder.Net, N: 4, M: 4}", f"loaders.infer.path={photos}"]
    overrides += ["sweep.task.lmbda=[0.01]"]
    assert check_study(load_study("s.yaml", [*overrides, "engine.device=cuda"]))
    with pytest.raises(InputError, match="cannot code an image"):
        check_study(load_study("s.yaml", overrides))


@pytest.mark.slow
def test_a_repeat_does_only_what_is_new(started, photos, capsys, monkeypatch):
    monkeypatch.setattr(conclusion, "write_report", lambda *_, **__: None)  # drawing takes seconds

    def work(*overrides):
        started.clear()
        assert sweep(*overrides) == 0
        return [(label.partition("=")[2], phase) for label, phase in started]

    assert work("sweep.task.lmbda=[0.02]") == [("0.02", "all")]
    assert work() == [("0.01", "all")]
    assert work() == work("steps=3") == []
    assert work("steps=7") == [("0.01", "all"), ("0.02", "all")]
    assert [row["step"] for row in rows(LOW, per="step")] == list(range(1, 8))
    one = ("sweep.task.lmbda=[0.01]", "steps=7")
    for image in ("0.png", "1.png"):  # other images under the same loader's name
        assert work(*one, f"loaders.infer.path={photos}/test/{image}") == [("0.01", "infer")]
        assert read("runs/tiny/results/infer/curve.json")["images"][0]["name"] == image
    assert sweep("seed=1") == 2
    assert "seed: 0 -> 1" in capsys.readouterr().err


@pytest.mark.slow
def test_results_and_tables_of_earlier_images_and_steps_stay(started, photos, monkeypatch):
    monkeypatch.setattr(reporting, "pdf", lambda chart: b"pdf")
    monkeypatch.setattr(reporting, "build_gallery", lambda *_: reporting.Gallery())

    def kept(image, steps):
        where = f"loaders.infer.path={photos}/test/{image}.png"
        assert sweep("sweep.task.lmbda=[0.01]", "loaders.valid=null", where, f"steps={steps}") == 0
        curves = map(read, Path("runs/tiny/results").rglob("*.json"))
        tables = Path("runs/tiny/report").rglob("*-points.csv")
        found = sorted((c["images"][0]["name"], c["points"][0]["step"]) for c in curves)
        return found, {file.read_text() for file in tables}

    _, first = kept(0, 1)
    curves, second = kept(1, 1)
    assert curves == [("0.png", 1), ("1.png", 1)] and first < second
    assert not list(Path("runs/tiny").glob("*/earlier"))
    curves, third = kept(2, 2)
    assert curves == [("0.png", 1), ("1.png", 1), ("2.png", 2)] and second < third
    assert kept(2, 2) == (curves, third)


@pytest.mark.slow
def test_a_child_waits_for_its_parent_starts_from_its_weights_and_may_be_moved(started, train):
    warm = "study.warm_start={parent: 0.02, steps: 2, overrides: [optimizers.net.lr=1e-4]}"
    assert sweep(warm, "study.jobs=2") == 0
    assert [label for label, _ in started] == [HIGH.name, LOW.name]
    by_hand = ["steps=2", "task.lmbda=0.01", "optimizers.net={type: adam, lr: 1e-4}"]
    train("name=by-hand", f"init_from={HIGH}", "engine.fast_layers=false", *by_hand)
    assert_same_run(LOW, "runs/by-hand")
    Path("runs").rename("moved")
    assert sweep(warm, "root=moved") == 0 and len(started) == 2


@pytest.mark.slow
def test_a_failure_leaves_the_rest_reported_and_is_tried_again(started, failing, photos):
    overrides = [failing, f"loaders.infer.path={photos}/test/0.png"]
    with pytest.raises(
        RunError, match=r"(?s)1 of 2 members .*ConnectionError: \${env:MY_KEY} was refused"
    ):
        run_sweep("s.yaml", [*overrides, "sweep.task.lmbda=[0.02, 0.01]"])
    assert len(read("runs/tiny/results/infer/curve.json")["points"]) == 1
    said = f"{HIGH} is left out: failed at step 0 of 6."
    assert said in Path("runs/tiny/report/infer/index.html").read_text()
    assert said in record("runs/tiny/summary")["description"]
    Path("mended").touch()
    (file,) = run_sweep("s.yaml", overrides)["infer"]
    assert [record("runs/tiny/summary")[key] for key in ("status", "error")] == ["finished", None]
    assert len(read(file)["points"]) == 2
    assert [label for label, _ in started] == [HIGH.name, LOW.name, HIGH.name]
    assert not files_with_the_secret()


def test_the_children_of_a_failed_parent_do_not_start(started, failing, capsys):
    assert sweep(failing, "study.warm_start={parent: 0.02, steps: 2}") == 1
    assert f"it starts from {HIGH.name}, which failed" in capsys.readouterr().err
    assert len(started) == 1


def test_the_children_of_a_ruined_parent_are_told_how_to_get_a_sound_one(started, capsys):
    warm = "study.warm_start={parent: 0.02, steps: 2}"
    assert sweep(warm, "sweep.task.lmbda=[0.02]") == 0
    ruined = {"step": 9, "epoch": 3, "loss": 1e6, "mse": 1e3}
    with (HIGH / "metrics.jsonl").open("a") as file:
        print(json.dumps(rows(HIGH, per="epoch", loader="valid")[-1] | ruined), file=file)
    assert sweep(warm) == 1 and len(started) == 1
    assert f"Delete {HIGH}, and sweep again" in capsys.readouterr().err


@pytest.mark.slow
def test_the_sweep_repeats_its_members_warnings_once(started, capsys):
    assert (
        sweep("sweep={task.target_bpp: [50, 60]}", "sweep.task.lmbda=null", "init.new=[g_a]") == 0
    )
    said = capsys.readouterr().err
    assert "warning: task.target_bpp=50: task.target_bpp is 50, but training ended at" in said
    assert said.count("init.new does nothing without init_from") == 1


@pytest.mark.slow
def test_a_study_ends_with_curves_bd_rates_and_one_aim_run(started, photos, capsys):
    overrides = [f"loaders.infer.path={photos}/test/0.png", "loggers.aim={}", "steps=1"]
    overrides += ["sweep.model.N=[4, 8]", "study.anchors=[jpeg, webp, vtm]"]
    # So short a run has no curve worth the name, so these are the members' scores.
    scores = {(4, 0.01): (0.5, 28), (4, 0.02): (0.9, 32), (8, 0.01): (0.4, 29), (8, 0.02): (1, 34)}
    for member in load_study("s.yaml", overrides).members:
        run_config(changed(member.config, loggers=member.config.data["loggers"] | {"aim": None}))
        result, data = read(member.folder.result("infer")), member.config.data
        bpp, psnr = scores[data["model"]["N"], data["task"]["lmbda"]]
        result["images"][0] |= {"bpp": bpp, "psnr-rgb": psnr}
        result["results"] |= {"bpp": [bpp], "psnr-rgb": [psnr]}
        member.folder.result("infer").write_text(json.dumps(result))
    files = run_sweep("s.yaml", overrides)["infer"]
    said = capsys.readouterr()
    assert [read(file)["results"]["psnr-rgb"] for file in files] == [[28, 32], [29, 34]]
    assert "vtm is left out" in said.err
    for codec in ("JPEG", "WebP"):
        (anchor,) = map(read, Path("runs/tiny/results/anchors").glob(f"{codec.lower()}*"))
        assert anchor["data"]["fingerprint"] == read(files[1])["data"]["fingerprint"]
        theirs = anchor["results"]["bpp"], anchor["results"]["psnr-rgb"]
        options = {"method": "pchip", "require_matching_points": False, "min_overlap": 0}
        expected = bjontegaard.bd_rate(*theirs, [0.4, 1], [29, 34], **options)
        assert f"model.N=8 against {codec} (measured), PSNR: {expected:+.2f}%" in said.out
    assert sweep(*overrides) == 0 and started == []
    runs = [path.name for path in Path("runs/.aim/meta/chunks").iterdir()]
    assert len(runs) == 5 and record("runs/tiny/summary")["aim_hash"] in runs
    (figure,) = Path("runs/tiny/summary/images").rglob("psnr-rgb.figure.json")
    names = [trace["name"] for trace in read(figure)["data"]]
    assert names == ["model.N=4", "model.N=8", "JPEG (measured)", "WebP (measured)"]
    assert read(figure)["data"][0]["text"] == ["task.lmbda = 0.01", "task.lmbda = 0.02"]
    (table,) = Path("runs/tiny/summary/images").rglob("bd_rates.figure.json")
    cells = zip(*read(table)["data"][0]["cells"]["values"][:4], strict=True)
    assert ("model.N=8", "WebP (measured)", "PSNR", f"{expected:+.2f}%") in cells
    rebuild(Path("runs"))
    assert len(list(Path("runs/.aim/meta/chunks").iterdir())) == 5


@pytest.mark.slow
def test_a_study_with_seeds_ends_with_its_ablation_table(started, photos, capsys, monkeypatch):
    monkeypatch.setattr(conclusion, "write_report", lambda *_, **__: None)
    overrides = [f"loaders.infer.path={photos}/test/0.png", "steps=1", "sweep.model.N=[4, 8]"]
    overrides += ["sweep.seed=[0, 1]", "study.baseline=8", "loaders.valid=null"]
    factors = {(8, 0): 0.98, (8, 1): 1.02, (4, 0): 0.97, (4, 1): 1.01}
    for member in load_study("s.yaml", overrides).members:
        run_config(member.config)
        result, data = read(member.folder.result("infer")), member.config.data
        lmbda = data["task"]["lmbda"]
        scores = {
            "bpp": 40 * lmbda * factors[data["model"]["N"], data["seed"]],
            "psnr-rgb": 26 + 400 * lmbda,
        }
        result["images"][0] |= scores
        result["results"] |= {key: [value] for key, value in scores.items()}
        member.folder.result("infer").write_text(json.dumps(result))
    assert len(run_sweep("s.yaml", overrides)["infer"]) == 4
    table = capsys.readouterr().out.partition("Ablation in PSNR")[2]
    assert re.search(r"model.N=8 +2 +baseline +0\.0\d\d .*\nmodel.N=4 +2 +-1\.00 .* holds 0", table)
    assert all(title in table for title in ("Parameters", "kMACs", "Decoding"))


def test_a_study_takes_no_folder_that_holds_something_else(train, capsys):
    train("steps=1")
    assert sweep() == 2 and "holds a single run" in capsys.readouterr().err
    Path("runs/mine/results").mkdir(parents=True)
    assert sweep("name=mine") == 2 and "is not a study" in capsys.readouterr().err


def test_an_empty_record_does_not_block_a_study(started, capsys):
    Path("runs/mine").mkdir(parents=True)
    Path("runs/mine/study.json").touch()
    assert sweep("name=mine", "sweep.task.lmbda=[0.01]") == 0
    assert "study.json is damaged, and is written again" in capsys.readouterr().err
    assert json.loads(Path("runs/mine/study.json").read_text())["sweep"]


@pytest.mark.slow
def test_a_killed_sweeps_member_saves_and_ends_and_the_next_sweep_finishes(
    failing, warm, request, capsys
):
    overrides = [failing, "sweep.task.lmbda=[0.01]", "log_every=1", "steps_per_epoch=1e6"]
    process = multiprocessing.get_context("fork").Process(
        target=sweep, args=(*overrides, "steps=1e6")
    )
    process.start()
    try:
        while not (LOW / "metrics.jsonl").exists():  # so the secret has reached the member
            process.join(0.05)
            assert process.is_alive()
        children = [psutil.Process(int(Path("member.pid").read_text()))]
        assert sweep(*overrides) == 2 and "another sweep" in capsys.readouterr().err
    finally:
        process.kill()
        process.join()
    wait_for_end(children)
    step = checkpoint(LOW)["step"]
    assert record(LOW)["status"] == "interrupted" and step == rows(LOW)[-1]["step"]
    request.getfixturevalue("started")
    assert sweep(*overrides, f"steps={step + 2}") == 0
    assert [row["step"] for row in rows(LOW, per="step")] == list(range(1, step + 3))
    assert not files_with_the_secret()


def wait_for_end(processes):
    for _ in range(600):
        alive = psutil.wait_procs(processes, timeout=0.1)[1]
        if all(process.status() == psutil.STATUS_ZOMBIE for process in alive):
            return
    for process in alive:
        process.kill()
    pytest.fail("a member has outlived its sweep")


def test_a_signal_stops_the_sweep_before_it_starts_another_member(started, monkeypatch):
    def poll(self):
        if started:
            signal.raise_signal(signal.SIGTERM)
        return {}

    monkeypatch.setattr(local.LocalLauncher, "poll", poll)
    with pytest.raises(SystemExit, match="143"):
        sweep()
    assert len(started) == 1
