"""Workers under the `spawn` start method, which macOS has by default."""

import sys
from pathlib import Path

import pytest
from helpers import run

pytestmark = pytest.mark.slow

START = """
import multiprocessing
from compressai_runner.data.workers import prefetched
multiprocessing.set_start_method("spawn", force=True)
def double(number):
    return 2 * number
"""


def script(text):
    Path("script.py").write_text(START + text)
    return run([sys.executable, Path("script.py").absolute()])


def test_a_script_without_a_guard_runs_once_and_is_told_when_it_needs_one(warm):
    done = script(
        "from torch.utils.data import DataLoader\n"
        "from compressai_runner.training.resumable_loader import iterate_loader\n"
        "print(*iterate_loader(DataLoader([3], None, num_workers=1)))\n"
        "print(*prefetched(double, [(2,)], 1))\n"
    )
    assert done.stdout == "3\n"
    assert "InputError" in done.stderr and 'under `if __name__ == "__main__":`' in done.stderr
    assert "died" not in done.stderr


def test_a_script_with_a_guard_can_give_workers_what_it_defines(warm):
    done = script("if __name__ == '__main__':\n    print(*prefetched(double, [(2,)], 1))\n")
    assert (done.stdout, done.stderr) == ("4\n", "")
