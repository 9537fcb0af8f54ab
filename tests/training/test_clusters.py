"""Signals to a real torchrun, and the interface between nodes. See also tools/nodes_test.py."""

import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
from helpers import REPO, blocks, checkpoint, record, rows, wait_for
from ranks import running_torchrun

from compressai_runner.training.network import interface_of_nccl


@pytest.mark.slow
def test_the_ranks_save_at_the_signal_that_the_manuals_job_asks_for(tiny):
    (job,) = blocks(REPO / "docs/train/clusters.md", "bash")
    number = signal.Signals["SIG" + re.search(r"--signal=(\w+)@", job)[1]]
    long = ["steps=1e6", "steps_per_epoch=1e6", "log_every=1", "engine.fast_layers=false"]
    with running_torchrun("-m", "compressai_runner.train", "--config", tiny, *long) as torchrun:
        wait_for(Path("runs/tiny/metrics.jsonl").exists, torchrun)
        os.kill(torchrun.pid, number)
        assert torchrun.wait(100) > 0  # it has waited for its ranks, and was not killed
    assert record("runs/tiny")["status"] == "interrupted"
    assert checkpoint("runs/tiny")["step"] == rows("runs/tiny")[-1]["step"]


RANK = """
import os, pathlib, time
from compressai_runner.training.signals import Signals

signals, file = Signals(), pathlib.Path(os.environ["RANK"])
file.write_text(f"before: {signals.received}")
for _ in range(1000):
    time.sleep(0 if signals.received else 0.1)
file.write_text(f"{file.read_text()}, after: {signals.received}")
"""


@pytest.mark.slow
def test_ranks_are_told_to_save_when_a_signal_ends_their_torchrun():
    def all_say(text):
        return lambda: all(Path(n).exists() and Path(n).read_text() == text for n in "01")

    # Cold, so that the ranks are torchrun's own children.
    with running_torchrun("--no-python", sys.executable, "-c", RANK, cold=True) as torchrun:
        wait_for(all_say("before: None"), torchrun)
        ranks = psutil.Process(torchrun.pid).children()
        os.kill(torchrun.pid, signal.SIGUSR1)
        assert torchrun.wait(100) == -signal.SIGUSR1
    psutil.wait_procs(ranks, 120)
    assert all_say("before: None, after: 15")()


@pytest.mark.parametrize(
    ("names", "chosen", "taken"),
    [  # by the rules and examples under NCCL_SOCKET_IFNAME in NCCL's manual
        ("lo docker0 eth0", "", "eth0"),
        ("lo eth0 ib0", "", "ib0"),
        ("lo docker0", "", "docker0"),
        ("lo ib0 eth0", "eth", "eth0"),
        ("lo eth10 eth1", "=eth0,eth1", "eth1"),
        ("docker0 eth0", "^docker", "eth0"),
        ("docker0 docker01", "^=docker0", "docker01"),
        ("lo", "", None),
    ],
)
def test_gloo_takes_the_interface_that_nccl_would(names, chosen, taken, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", chosen)
    assert interface_of_nccl(names.split()) == taken
