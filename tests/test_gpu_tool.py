"""`make gpu`, as far as a machine without a GPU can show."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from helpers import REPO, run

pytestmark = pytest.mark.slow

DEV_ONLY = """av playwright hypothesis bjontegaard png pytorch_optimizer markdown_it submitit
comet_ml sklearn pillow_jxl tensorboard xdist pytest_timeout"""


def test_the_gpu_tests_are_collected_without_the_developers_packages():
    hide = f"import sys; sys.modules.update(dict.fromkeys({DEV_ONLY.split()}))"
    collect = f"pytest.main(['-m', 'gpu', '--collect-only', '-q', {str(REPO / 'tests')!r}])"
    script = f"{hide}; import os, pytest; os.environ['PYTEST_DISABLE_PLUGIN_AUTOLOAD'] = '1'"
    done = run([sys.executable, "-c", f"{script}; sys.exit({collect})"])
    assert done.returncode == 0, done.stdout
    assert "test_the_doctor_finds_that_every_speedup_works[real]" in done.stdout


def test_a_part_that_fails_or_hangs_does_not_stop_the_next(monkeypatch):
    main = runpy.run_path(str(REPO / "tools/gpu.py"))["main"]
    commands = {"doctor": [["false"], ["touch", "never"]], "tests": [["sleep", "60"]]}
    commands["run"] = [["echo", "trained"]]
    monkeypatch.setitem(main.__globals__, "commands_of", lambda part, *_: commands[part])
    monkeypatch.setitem(main.__globals__, "SECONDS", 2)
    monkeypatch.setattr(sys, "argv", ["gpu.py", *commands, "--device", "cpu", "--out", "out"])
    assert main() == 1 and not Path("never").exists()
    summary = json.loads(Path("out/summary.json").read_text())
    outcomes = [part["outcome"] for part in summary.values()]
    assert outcomes == ["failed with status 1", "out of time", "passed"]
    assert Path("out/run.log").read_text().endswith("trained\n")
