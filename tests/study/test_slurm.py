"""What runs without SLURM. tools/slurm_test.py tries the rest against a real one."""

import contextlib
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
import submitit
from helpers import checkpoint, record, rows, wait_for

from compressai_runner import InputError
from compressai_runner.cli import main
from compressai_runner.study import worker
from compressai_runner.study.plan import load_study
from compressai_runner.study.slurm import SlurmLauncher, without_aim_files
from compressai_runner.study.slurm_job import Job

STUDY = ["sweep.task.lmbda=[0.01]", "study.launcher=slurm"]


@pytest.mark.slow
def test_a_job_saves_before_it_is_requeued_at_its_time_limit(tiny, monkeypatch):
    long = ["steps=1e6", "steps_per_epoch=1e6", "log_every=1", "optimizers.net.type=adam"]
    (member,) = load_study(tiny, [*STUDY, *long]).members
    monkeypatch.setenv(*worker.packed(member.config, {}).popitem())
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


@pytest.fixture
def submitted(tiny, monkeypatch):
    """Returns the ranks of a study's first member, and its script's lines on GPUs."""
    Path("bin").mkdir()
    for name in ("sbatch", "srun", "squeue", "scancel"):
        Path("bin", name).write_text('#!/bin/sh\ncp "$1" script; echo Submitted batch job 7')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")

    def submit(*overrides, config=tiny):
        study = load_study(config, [*STUDY, *overrides])
        SlurmLauncher(study).start(study.members[0], study.members[0].config)
        script = Path("script").read_text()
        return study.ranks, " ".join(re.findall(r"#SBATCH --((?:gpus|gres).*)", script))

    return submit


CUDA = "engine.device=cuda"


@pytest.mark.parametrize(
    ("overrides", "ranks", "asked"),
    [
        ([], 1, ""),
        (["study.ranks=2"], 2, ""),
        (["engine.device=auto"], 1, ""),
        ([CUDA, "study.ranks=2"], 2, "gpus-per-node=2"),
        (["engine.device=cuda:1"], 1, "gpus-per-node=2"),
        (["stages={a: {steps: 3}, b: {steps: 3, engine: {device: cuda}}}"], 1, "gpus-per-node=1"),
        ([CUDA, "study.slurm.gpus_per_node=0", "study.ranks=2"], 2, ""),
        ([CUDA, "study.slurm.gpus_per_node=a100:4"], 4, "gpus-per-node=a100:4"),
        ([CUDA, "study.slurm.gres=gpu:4"], 4, "gres=gpu:4"),
        ([CUDA, "study.slurm.gres=gpu:4", "study.ranks=1"], 1, "gres=gpu:4"),
        ([CUDA, "study.slurm.gres=gpu:a100"], 1, "gres=gpu:a100"),
        ([CUDA, "study.slurm.gres=tmp:50,gpu:v100:2"], 2, "gres=tmp:50,gpu:v100:2"),
        ([CUDA, "study.slurm.gres=tmp:50"], 1, "gpus-per-node=1 gres=tmp:50"),
        ([CUDA, "study.slurm.gres=shard:8"], 1, "gres=shard:8"),
        ([CUDA, "study.slurm.gpus_per_task=2"], 2, "gpus-per-task=2"),
        ([CUDA, "study.slurm.additional_parameters={gpus: 4}"], 4, "gpus=4"),
        ([CUDA, "study.slurm.additional_parameters={gpus-per-node: 2}"], 2, "gpus-per-node=2"),
    ],
)
def test_a_job_has_the_gpus_that_it_needs_and_a_rank_for_each(submitted, overrides, ranks, asked):
    assert submitted(*overrides) == (ranks, asked)


def test_the_full_study_asks_for_a_gpu_by_itself(submitted):
    assert submitted(config="studies/full") == (1, "gpus-per-node=1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("{gres: 'gpu:1'}", "needs 2 GPUs on a node, and gets 1"),
        ("{gres: 'gpu:4', gpus_per_node: 2}", "disagree"),
        ("{nodes: 2, additional_parameters: {gpus: 4}}", "by gpus_per_node"),
    ],
)
def test_too_few_gpus_or_an_unclear_number_is_refused(submitted, options, message):
    with pytest.raises(InputError, match=message):
        submitted(CUDA, "study.ranks=2", f"study.slurm={options}")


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
