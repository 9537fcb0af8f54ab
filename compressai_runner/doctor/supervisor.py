"""Runs the checks in another process, so that a crash or a hang still ends in a report.

The worker writes the report to a file before and after each check. If it dies, the check that was
running has failed, and a new worker goes on with the next.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from compressai_runner.config.loading import load_config
from compressai_runner.doctor.report import NO_TIME, Report, Status, new_report, problems_in
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import write_json
from compressai_runner.support.processes import kill_group
from compressai_runner.support.secrets import redact
from compressai_runner.support.startup import TORCH_VARIABLES

SECONDS = 170


def diagnose(source: str | None, overrides: Sequence[str]) -> Report:
    """Check this machine within `SECONDS`, and return the report.

    It uses the config at `source`, or else a preset.

    Raises:
        InputError: If the config is at fault, rather than the machine.
    """
    deadline = time.time() + SECONDS
    config = load_config(source or "quickstart", overrides, dry_run=False)
    print("Trying this machine, which takes up to three minutes.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="compressai-runner-doctor-") as scratch:
        folder = Path(scratch)
        job = {"source": source, "overrides": list(overrides), "deadline": deadline}
        write_json(folder / "report.json", new_report())
        while _run_worker(folder, job):
            pass
        if (refusal := folder / "bad_input.json").exists():
            raise InputError(json.loads(refusal.read_text()))
        report = json.loads((folder / "report.json").read_text())
    report["problems"] += problems_in(report)
    return _redacted(report, config.data)


def _run_worker(folder: Path, job: dict) -> bool:
    """Run one worker process, and return whether another should go on with the other checks."""
    variables = TORCH_VARIABLES | os.environ | {"COMPRESSAI_RUNNER_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "compressai_runner.doctor.worker", str(folder)]
    with (folder / "worker.log").open("w") as log:
        worker = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,  # an override may hold a secret, which `ps` should not show
            stdout=log,
            stderr=log,
            env=variables,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.communicate(json.dumps(job).encode(), job["deadline"] - time.time())
            status = worker.poll()
        finally:
            kill_group(worker)  # with the compiler's processes
    if status == 0:
        return False
    report = json.loads((folder / "report.json").read_text())
    checks, problems = report["checks"].values(), report["problems"]
    running = next((check for check in checks if check["status"] == Status.RUNNING), None)
    if status is None:
        for check in checks:
            if check["status"] in (Status.RUNNING, Status.NOT_TRIED) and not check.get("note"):
                check.update(status=Status.NOT_TRIED, note=NO_TIME)
        if not any("ms_per_step" in check for check in checks):
            problems.append(f"not one step was timed in {SECONDS} s")
    elif running:
        running.update(status=Status.FAILS, note=running.get("note") or _ending(status, folder))
    else:
        problems.append(f"the checks could not run: {_ending(status, folder)}")
    write_json(folder / "report.json", report)
    return status is not None and running is not None


def _ending(status: int, folder: Path) -> str:
    if status < 0:
        cause = ", as when memory runs out" if status == -signal.SIGKILL else ""
        return f"the process was ended by {signal.Signals(-status).name}{cause}"
    lines = (folder / "worker.log").read_text(errors="replace").strip().splitlines()
    return lines[-1] if lines else f"the process ended with status {status}"


def _redacted(report: Report, settings: dict) -> Report:
    """Hide secrets in the report, whose errors may quote a setting and may be pasted in public."""
    for check in report["checks"].values():
        if "note" in check:
            check["note"] = redact(check["note"], settings)
    for key in ("warnings", "problems"):
        report[key] = [redact(text, settings) for text in report[key]]
    return report
