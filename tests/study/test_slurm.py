"""What runs without SLURM. tools/slurm_test.py tries the rest against a real one."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import submitit
from helpers import checkpoint, record, rows, wait_for

from compressai_runner.cli import main
from compressai_runner.study import worker
from compressai_runner.study.plan import load_study
from compressai_runner.study.slurm import without_aim_files
from compressai_runner.study.slurm_job import Job

STUDY = ["sweep.task.lmbda=[0.01]", "study.launcher=slurm"]


def test_a_job_saves_before_it_is_requeued_at_its_time_limit(tiny, monkeypatch):
    long = ["steps=1e6", "steps_per_epoch=1e6", "log_every=1", "optimizers.net.type=adam"]
    (member,) = load_study(tiny, [*STUDY, *long]).members
    monkeypatch.setenv(*worker.packed(member.config).popitem())
    executor = submitit.LocalExecutor("jobs")
    executor.update_parameters(timeout_min=10)
    job, run = executor.submit(Job(member.log, ranks=1)), member.config.folder
    controller = job._process

    def said():
        return job.stdout() or ""

    try:
        wait_for((run / "metrics.jsonl").exists, controller)
        for process in psutil.Process(controller.pid).children(recursive=True):  # as SLURM does
            os.kill(process.pid, signal.SIGUSR2)
        wait_for(lambda: said().count("Loading pickle") == 2, controller)
    finally:
        # Not `job.cancel()`: that is a SIGINT, which tests that run in the background ignore.
        leader = psutil.Process(controller.pid)
        for process in [leader, *leader.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        controller.wait()
    assert "Requeued job" in said()
    assert record(run)["status"] == "interrupted"
    assert checkpoint(run)["step"] == rows(run)[-1]["step"]


def test_jobs_write_to_an_aim_server_but_to_no_shared_repo(tiny):
    for repo, kept in [("runs", False), ("aim://127.0.0.1:53800", True)]:
        (member,) = load_study(tiny, [*STUDY, f"loggers.aim.repo={repo}"]).members
        loggers = without_aim_files(member.config).data["loggers"]
        assert bool(loggers["aim"]) == kept and loggers["jsonl"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("study.slurm.partiton=gpu", "Did you mean 'partition'?"),
        ("study.slurm.partition=gpu", "there is no sbatch here"),
        ("study.jobs=1", "pip install 'submitit>=1.5'"),
    ],
)
def test_what_is_missing_for_a_cluster_is_named(tiny, override, message, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    if "pip" in message:
        monkeypatch.setitem(sys.modules, "submitit", None)
    assert main(["sweep", "--config", str(tiny), *STUDY, override]) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()
