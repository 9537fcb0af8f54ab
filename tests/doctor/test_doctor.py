"""The doctor's checks. Those that need no second process run in this one, which is quicker."""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import diagnosed, run

from compressai_runner import load_config
from compressai_runner.cli import main
from compressai_runner.doctor import supervisor
from compressai_runner.doctor.report import as_text
from compressai_runner.doctor.workload import estimate, loads_of

MODELS = """\
import os, time
import torch
from compressai.models import ScaleHyperprior
from compressai_runner import CompressionRunner

class Counting(ScaleHyperprior):
    calls = 0
    def forward(self, x):
        self.calls += self.training
        return super().forward(x * (1 - self.training * self.calls / 1000))

class Miscoding(ScaleHyperprior):
    def decompress(self, strings, shape):
        return {"x_hat": 1 - super().decompress(strings, shape)["x_hat"]}

class Greedy(ScaleHyperprior):
    def forward(self, x):
        if len(x) > 2:
            raise MemoryError
        return super().forward(x)

class Crashing(ScaleHyperprior):
    def forward(self, x):
        if len(x) == 3 and "forward" in vars(self.g_a[1]):
            os.abort()
        if len(x) == 3 and torch.is_autocast_enabled("cpu"):
            raise RuntimeError("no kernel for " + os.environ["DOCTOR_TOKEN"])
        return super().forward(x)

class Hanging(ScaleHyperprior):
    def __init__(self, N, M):
        open("pid", "w").write(str(os.getpid()))
        time.sleep(600)

class Wait(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: time.sleep(0.1) or x.clone())
    backward = staticmethod(lambda ctx, x: time.sleep(0.2) or x)

class Waiting(torch.nn.Module):
    def forward(self, x):
        return Wait.apply(x) if self.training and len(x) == 3 else x

class Listed(ScaleHyperprior):
    def __init__(self, N, M):
        super().__init__(N, M)
        self.post = torch.nn.ModuleList([torch.nn.Conv2d(3, 3, 3, padding=1), Waiting()])

    def forward(self, x):
        output = super().forward(x)
        x_hat = self.post[1](self.post[0](output["x_hat"]))
        return output | {"x_hat": torch.nn.functional.conv2d(x_hat, torch.eye(3)[..., None, None])}

class Own(CompressionRunner):
    def train_step(self, batch):
        self.update(self.task.loss(batch)["loss"])
"""


@pytest.fixture
def config(monkeypatch):
    """A run whose data is on another machine. Without a C compiler, the doctor is soon done."""
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("inductor").resolve()))
    monkeypatch.delitem(sys.modules, "patients", raising=False)
    Path("patients.py").write_text(MODELS)
    Path("run.yaml").write_text("""\
steps: 360000
model: {type: bmshj2018-hyperprior, N: 4, M: 6}
loaders: {train: {path: elsewhere, crop: 64, batch_size: 3}, valid: {path: elsewhere}}
init_from: elsewhere.pt
engine: {device: cpu}
""")
    return "run.yaml"


def statuses(report):
    return {name: check["status"] for name, check in report["checks"].items()}


def model(name):
    return f"model={{type: patients.{name}, N: 4, M: 6}}"


@pytest.mark.slow
def test_the_command_tries_everything_and_leaves_nothing_behind(config, warm):
    before = set(os.listdir()) | {"inductor"}
    done = run([sys.executable, "-m", "compressai_runner", "doctor", "--config", config, "--json"])
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert set(os.listdir()) <= before
    assert torch.__version__.startswith(report["versions"]["torch"])
    assert statuses(report) == {
        **dict.fromkeys(["plain", "fast_layers", "precision", "resume", "round_trip"], "works"),
        "parts": "works",
        "graph": "not tried",
        "compile": "dropped",
    }
    fast, half = report["checks"]["fast_layers"], report["checks"]["precision"]
    assert 0 < fast["gradient"] < 1e-4 < half["gradient"] and fast["used"] and not half["used"]
    # 360,000 steps of so many milliseconds are a tenth of as many hours.
    assert report["estimate"]["hours"] == pytest.approx(fast["ms_per_step"] / 10)
    assert 0.1 < report["estimate"]["memory_gb"] < 5 and report["problems"] == []
    text = as_text(report)
    assert "for 360,000 steps" in text and "InvalidCxxCompiler" in text
    assert max(map(len, text.splitlines())) <= 100 and text.endswith("No problem was found.")


@pytest.mark.slow
def test_time_and_multiplications_are_shared_out_among_the_top_level_modules(config):
    report = diagnosed(config, model("Listed"), only=["plain", "fast_layers", "parts"])
    parts = report["checks"]["parts"]["parts"]
    modules = ["g_a", "h_a", "entropy_bottleneck", "h_s", "gaussian_conditional", "g_s", "post"]
    assert list(parts) == [*modules, "the loss and the rest", "the update"]
    # Each 5x5 convolution, with its GDN, has a quarter of the pixels of the one before.
    analysis = (25 * 3 + 4) * 4 / 4 + (25 * 4 + 4) * 4 * (1 / 16 + 1 / 64) + 25 * 4 * 6 / 256
    found = [1000 * parts[name]["kmacs"] for name in ("g_a", "g_s", "post")]
    assert found == pytest.approx([analysis, analysis, 3 * 3 * 9])
    assert 9 <= 1000 * parts["the loss and the rest"]["kmacs"] < 9.1  # with the auxiliary loss
    assert parts["post"]["ms_per_step"] >= 300  # it sleeps in both passes
    assert all(part["ms_per_step"] > 0 for part in parts.values())
    assert "kMACs a pixel" in as_text(report) and "\npost " in as_text(report)


@pytest.mark.slow
def test_a_crash_is_reported_and_the_other_checks_go_on(config, warm, capsys, monkeypatch):
    monkeypatch.setenv("DOCTOR_TOKEN", "not-for-a-bug-report")
    assert main(["doctor", "--config", config, model("Crashing"), "--json"]) == 1
    said = capsys.readouterr()
    report = json.loads(said.out)
    assert report["problems"] == ["fast layers: the process was ended by SIGABRT"]
    assert "error: fast layers: " in said.err and report["estimate"] is None
    assert statuses(report).items() >= {"resume": "works", "precision": "fails"}.items()
    assert "no kernel for " in said.out and "not-for-a-bug-report" not in said.out


@pytest.mark.slow
def test_a_hang_ends_at_the_deadline(config, capsys, monkeypatch):
    communicate = supervisor.subprocess.Popen.communicate

    def once_it_hangs(self, given=None, timeout=None):
        if given is None:  # not the worker, but a tool such as `uname`
            return communicate(self, given, timeout)
        self.stdin.write(given)
        self.stdin.close()
        while not Path("pid").exists() or not Path("pid").read_text():
            assert self.poll() is None
            time.sleep(0.1)
        self.wait(0.1)

    monkeypatch.setattr(supervisor.subprocess.Popen, "communicate", once_it_hangs)
    assert main(["doctor", "--config", config, model("Hanging")]) == 1
    said = capsys.readouterr().out
    assert "Problem   not one step was timed in 170 s" in said
    assert not psutil.pid_exists(int(Path("pid").read_text()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stepz=3"], "Did you mean 'steps'?"),
        (["loaders.train.crop=100"], "loaders.train.crop: ScaleHyperprior cannot take 100x100"),
    ],
)
def test_a_fault_in_the_config_is_bad_input(config, warm, capsys, overrides, message):
    assert main(["doctor", "--config", config, *overrides]) == 2
    said = capsys.readouterr()
    assert message in said.err and not said.out


@pytest.mark.slow
def test_state_that_a_checkpoint_lacks_spoils_the_resume(config):
    report = diagnosed(config, model("Counting"), only=["plain", "resume"])
    assert report["problems"][0].startswith("stop and resume: it ends otherwise than an unbroken")


@pytest.mark.slow
def test_a_decoder_that_gives_another_picture_spoils_the_round_trip(config):
    report = diagnosed(config, model("Miscoding"), only=["plain", "round_trip"])
    assert report["problems"][0].startswith("coded round trip: decompress() does not give back")
    assert "Miscoding: decompress()" in report["warnings"][0]


@pytest.mark.slow
def test_a_batch_that_does_not_fit_gets_the_cure_and_no_estimate(config):
    report = diagnosed(config, model("Greedy"))
    assert report["problems"][0].startswith("plain step: out of memory. Lower the batch_size")
    assert len(report["problems"]) == 1 and report["estimate"] is None


@pytest.mark.slow
def test_a_step_of_ones_own_is_timed_without_speedups(config):
    report = diagnosed(config, "runner=patients.Own")
    assert report["checks"]["fast_layers"]["note"] == "the runner has its own train_step"
    timed = report["checks"]["plain"]["ms_per_step"]
    assert report["estimate"]["ms_per_step"] == pytest.approx(timed)
    assert not report["problems"]


@pytest.mark.slow
def test_video_is_tried_on_sample_frames(config):
    overrides = ["model=small_ssf.Small", "task.type=video", "optimizers.net=adam"]
    overrides += ["loaders.train={crop: 128, frames: 2, batch_size: 1, workers: 0}"]
    report = diagnosed(config, *overrides, only=["plain", "round_trip"])
    assert statuses(report)["round_trip"] == "works"


@pytest.mark.slow
def test_a_cpu_times_part_of_a_large_batch_and_scales_it(config):
    report = diagnosed(config, "loaders.train={crop: 256, batch_size: 6}", only=["plain"])
    plain, found = report["checks"]["plain"], report["estimate"]
    assert report["model"]["batch_size"] == 2
    passes = plain["ms_per_step"] - plain["ms_per_update"]
    assert found["ms_per_step"] == pytest.approx(3 * passes + plain["ms_per_update"])
    image = 2 * 3 * 256 * 256 * 4  # the batch alone, in bytes
    assert image < plain["activation_bytes"] < 20 * image
    assert found["memory_gb"] > plain["memory_gb"] and "may be faster" in found["notes"][-1]


@pytest.mark.parametrize(
    ("overrides", "steps", "seconds"),
    [
        (["steps=100"], 100, 1.1),
        (["steps=100", "accumulate=4"], 100, 4.1),
        (["stages={a: {steps: 100}, b: {steps: 10, loaders: {train: {crop: 128}}}}"], 110, 1.51),
        (["epochs=5", "loaders.train.path=sample:train"], 15, 0.165),  # 7 photos are 3 batches
        (["epochs=5"], 100_000, 1100),
    ],
)
def test_the_estimate_follows_the_runs_length(config, overrides, steps, seconds):
    timed = {"ms_per_step": 11, "ms_per_update": 1, "memory_gb": 1}
    found = estimate(loads_of(load_config(config, overrides)), timed, 3 * 64 * 64, 0)
    assert (found["steps"], 3600 * found["hours"]) == (steps, pytest.approx(seconds))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine without a GPU")
def test_a_config_for_a_gpu_that_is_not_there_still_gets_the_versions():
    report = diagnosed("gpu")
    assert "cuda:0 is not there" in report["problems"][0] and "torch==" in as_text(report)
