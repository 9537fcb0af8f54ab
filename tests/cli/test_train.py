import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import REPO, assert_same_run, checkpoint, record, rows, run, wait_for
from warm import warm_python

from compressai_runner.cli import main

TRAIN = ["-m", "compressai_runner.train"]
# Runs the command line, then fails if that took one of the slow imports.
LIGHTLY = """
import sys
from compressai_runner.cli import main
try:
    sys.exit(main())
finally:
    assert not {"torch", "aim", "catalyst", "compressai"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("--help", 0, "rebuild"),
        ("train --help", 0, "recipes/adam"),
        ("train --config quickstart stesp=1", 2, "Did you mean 'steps'?"),
        ("train task.lambda=1 --config quickstart seed=1", 2, "Did you mean 'lmbda'?"),
        ("train --config quikstart", 2, "Did you mean 'quickstart'?"),
        ("ui nowhere", 2, "has no Aim repo"),
    ],
)
def test_help_and_mistakes_are_answered_without_the_slow_imports(arguments, status, text):
    done = run([sys.executable, "-c", LIGHTLY, *arguments.split()])
    assert done.returncode == status and text in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_the_resolved_config_is_printed_on_request(capsys):
    assert main(["train", "--config", "quickstart", "--print-config", "steps=1e6"]) == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert printed["steps"] == 1_000_000 and printed["optimizers"]["net"]["type"] == "soap"
    assert not Path("runs").exists()


@pytest.mark.slow
def test_bad_input_found_late_is_still_short_and_exit_2(tiny, warm):
    done = run([sys.executable, *TRAIN, "--config", tiny, "loaders.train.crop=100"])
    cure, models_own_error = done.stderr.splitlines()
    assert done.returncode == 2 and cure.endswith("Use a multiple of 64, such as 128.")
    assert models_own_error.startswith("At 100x100: RuntimeError")


@pytest.mark.slow
def test_the_demo_ends_with_its_result_beside_jpegs(capsys):
    """All of `make demo` but for its length."""
    config = REPO / "conf/demo.yaml"
    assert main(["train", "--config", str(config), "steps=40", "loaders.train.crop=64"]) == 0
    output = capsys.readouterr().out
    result = json.loads(Path("runs/demo/eval/infer.json").read_text())["results"]
    assert f"this codec  {result['bpp'][0]:.4f} bpp at {result['psnr-rgb'][0]:.2f} dB" in output
    assert re.search(r"JPEG +0\.\d+ bpp at \d+\.\d+ dB", output) and result["psnr-rgb"][0] > 24
    assert re.search(r"step 40/40 \[[\d.]+ steps/s, 00:00 left, bpp_noisy [\d.]+  psnr", output)
    assert "The run is in runs/demo" in output and output.endswith(" ui runs\n")
    assert "step 40 valid" in Path("runs/demo/train.log").read_text()


@pytest.mark.slow
def test_a_dry_run_tries_every_loader_and_leaves_the_real_folder_alone(tiny, photos, monkeypatch):
    monkeypatch.setenv("DRY_RUN", "1")
    assert main(["train", "--config", str(tiny), f"loaders.infer.path={photos}", "steps=1e6"]) == 0
    (folder,) = Path("runs/dry-runs").iterdir()
    assert {row["loader"] for row in rows(folder)} == {"train", "valid", "infer", "_epoch_"}
    assert checkpoint(folder)["step"] == 3 and not Path("runs/tiny").exists()


def last_step(folder="runs/tiny"):
    file = Path(folder, "metrics.jsonl")
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


@pytest.mark.slow
def test_real_signals_and_a_kill_leave_the_weights_of_an_unbroken_run(tiny, train):
    length = ["steps=140", "steps_per_epoch=14"]
    command = [*TRAIN, "--config", tiny, *length, "loggers.aim={}", "loaders.train.workers=1"]
    hashes = set()
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGKILL):
        target = last_step() + 16
        python = sys.executable if number == signal.SIGTERM else warm_python()  # for SIGSTOP
        with subprocess.Popen(
            [python, *command], stderr=subprocess.PIPE, start_new_session=True
        ) as process:
            try:
                wait_for(lambda target=target: last_step() >= target, process)
                if number == signal.SIGTERM:
                    os.kill(process.pid, signal.SIGSTOP)  # alive, and in no hurry to finish
                    assert main(["train", "--config", str(tiny), *length]) == 2
                    assert main(["rebuild"]) == 2
                    os.kill(process.pid, signal.SIGCONT)
                os.killpg(process.pid, number)  # as a terminal or a cluster does: workers too
                errors = process.communicate(timeout=60)[1].decode()
            finally:
                process.kill()
        hashes.add(record("runs/tiny")["aim_hash"])
        if number != signal.SIGKILL:
            assert (process.returncode, errors) == (128 + number, "")
            assert checkpoint("runs/tiny")["step"] == last_step()
    done = run([sys.executable, *command])
    assert (done.returncode, done.stderr) == (0, "")
    assert hashes == {record("runs/tiny")["aim_hash"]}
    train(*length, "name=unbroken")
    assert_same_run("runs/tiny", "runs/unbroken")


# The imports come first, so that all six reach the fresh repo in the same instant.
TOGETHER = """
import multiprocessing, sys, aim
from compressai_runner import CompressionRunner
from compressai_runner.cli import main
import compressai.registry, pytorch_optimizer

def one(name, gate):
    gate.wait()
    sys.exit(main(["train", "--config", sys.argv[1], f"name={name}", "loggers.aim={}"]))

forks = multiprocessing.get_context("fork")
gate = forks.Barrier(6)
processes = [forks.Process(target=one, args=(f"r{n}", gate)) for n in range(6)]
[process.start() for process in processes]
[process.join() for process in processes]
sys.exit(any(process.exitcode for process in processes))
"""


@pytest.mark.slow
def test_six_runs_that_start_together_on_a_fresh_aim_repo_all_start(tiny, warm):
    done = run([sys.executable, "-c", TOGETHER, tiny])
    assert done.returncode == 0 and "warning: " not in done.stderr, done.stderr
    hashes = {record(f"runs/r{n}")["aim_hash"] for n in range(6)}
    assert len(hashes) == 6 and hashes == set(os.listdir("runs/.aim/meta/chunks"))
