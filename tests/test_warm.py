"""The tests that start warm processes rely on these being like any other."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import run, wait_for
from warm import warm_python

ECHO = """
import os, sys
print(input(), os.environ["WORD"], os.getcwd(), *sys.argv[1:], "torch" in sys.modules)
print("compressai_runner" in sys.modules, file=sys.stderr)
sys.exit(3)
"""
SLEEP = "import os, time; os.symlink(str(os.getpid()), 'pid'); time.sleep(100)"


def test_a_warm_process_has_its_own_streams_words_folder_environment_and_status():
    command = [warm_python(), "-c", ECHO, "three four"]
    done = run(command, input="one", env=os.environ | {"WORD": "two"})
    assert done.stdout == f"one two {Path.cwd()} three four True\n"
    assert (done.stderr, done.returncode) == ("False\n", 3)


def test_the_processes_that_a_warm_one_starts_are_warm(warm):
    start = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    done = run([sys.executable, "-c", start, "import sys; print('torch' in sys.modules)"])
    assert done.stdout == "True\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_process_behind_the_stand_in(number):
    with subprocess.Popen([warm_python(), "-c", SLEEP]) as stand_in:
        wait_for(Path("pid").is_symlink, stand_in)
        behind = psutil.Process(int(os.readlink("pid")))
        stand_in.send_signal(number)
        assert stand_in.wait(30) == -number
    behind.wait(30)


def test_a_process_that_is_given_further_files_starts_cold_and_has_them():
    with open("given", "w") as file:
        write = f"import os, sys; os.write({file.fileno()}, str('torch' in sys.modules).encode())"
        run([warm_python(), "-c", write], pass_fds=[file.fileno()], check=True)
    assert Path("given").read_text() == "False"
