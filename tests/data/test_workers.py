"""Real worker processes, and real signals."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import assert_identical, assert_same_run, wait_for

from compressai_runner import RunError
from compressai_runner.data.loaders import build_loader
from compressai_runner.data.workers import prefetched


def kill_a_worker():
    """Kills the newest, by the number in its name."""
    workers = multiprocessing.active_children()
    max(workers, key=lambda worker: int(worker.name.partition("-")[2])).kill()


class Killer:
    """Kills a worker in the middle of a step, and one in the middle of a validation."""

    def on_batch_start(self, runner):
        if (runner.step, runner.is_train_loader) == (2, True):
            kill_a_worker()
            time.sleep(0.1)  # so that SIGCHLD arrives here
        elif (runner.step, runner.is_valid_loader, runner.loader_batch_step) == (8, True, 1):
            kill_a_worker()


@pytest.mark.slow
def test_a_run_whose_workers_are_killed_is_the_unbroken_one(train, capfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "killing", sys.modules[__name__])
    keys = ["steps=8", "steps_per_epoch=8", "loaders.valid.split=train"]
    train(*keys, "name=whole")
    train(*keys, "loaders.train.workers=2", "loaders.valid.workers=1", "callbacks.k=killing.Killer")
    errors = capfd.readouterr().err
    assert errors.count("a worker process died (SIGKILL)") == 2 and "Traceback" not in errors
    assert_same_run("runs/tiny", "runs/whole")
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_kills_in_the_middle_of_large_results_lose_and_repeat_none(capfd):
    results = prefetched(lambda n: torch.full((2**20,), n), zip(range(100)), 2)
    for number, result in enumerate(results):
        assert result[0] == result[-1] == number
        if number % 16 == 0 and number < 90:
            kill_a_worker()
    assert number == 99 and capfd.readouterr().err.count("\n") == 6


@pytest.mark.slow
def test_a_job_that_always_kills_its_worker_ends_in_advice_after_the_earlier_results():
    def job(number):
        return os.kill(os.getpid(), signal.SIGKILL) if number == 30 else number

    results = prefetched(job, zip(itertools.count()), 2)
    assert list(itertools.islice(results, 29)) == list(range(29))
    with pytest.raises(RunError, match=r"4 times in a row, last with SIGKILL.*`workers`"):
        list(results)
    assert not multiprocessing.active_children()


def test_a_fault_in_a_job_is_raised_with_its_place():
    with pytest.raises(ZeroDivisionError, match=r"test_workers\.py"):
        list(prefetched(lambda n: 1 / n, [(1,), (0,)], 1))


def test_a_batch_from_a_worker_has_the_same_layout():
    images = [torch.rand(8, 8, 3) for _ in range(4)]
    specs = [{"dataset": images, "crop": 8, "augment": [], "workers": n} for n in (0, 1)]
    alone, helped = (next(build_loader("train", spec).batches(0)) for spec in specs)
    assert_identical(alone, helped)
    assert alone.stride() == helped.stride()


def test_workers_leave_a_groups_signals_to_the_main_process(capfd):
    results = prefetched(lambda: os.getpid(), itertools.repeat(()), 1)
    worker = next(results)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        os.kill(worker, number)
    assert set(itertools.islice(results, 50)) == {worker}
    results.close()
    assert not capfd.readouterr().err


STUCK = """
import multiprocessing, sys, time
from pathlib import Path
from compressai_runner.data.workers import prefetched
multiprocessing.set_start_method(sys.argv[1])
results = prefetched(time.sleep, [(0,), (0,), (600,), (600,)], 2)
next(results), next(results)
Path("busy").touch()
input()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("method", "ending"), [("fork", "kill"), ("spawn", "exit")])
def test_busy_workers_end_with_the_main_process(method, ending):
    with subprocess.Popen([sys.executable, "-c", STUCK, method], stdin=subprocess.PIPE) as process:
        try:
            wait_for(Path("busy").exists, process)
            workers = psutil.Process(process.pid).children()
            if ending == "exit":
                process.communicate(b"\n", timeout=30)
        finally:
            process.kill()
    deadline = time.monotonic() + 10
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert len(workers) >= 2


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
