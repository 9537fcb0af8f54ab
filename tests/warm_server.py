"""Imports the slow libraries once, and forks a process for each command that warm.py sends.

A stand-in sends its streams, a line of JSON, and then a line for each signal that it gets. The
answer is a line with the exit status. If the stand-in is killed, so is the command.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import types

import psutil

LIBRARIES = ["torch._dynamo", "compressai.registry", "compressai.zoo", "catalyst.dl"]


def accept(listener, owner):
    """Returns only in a fork, with one stand-in's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nobody need wait for the forks
    while psutil.pid_exists(owner):
        if not select.select([listener], [], [], 1)[0]:
            continue
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def fork_command(connection):
    """Returns only in the command's process, with its job. This one stays to watch over it."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection, connection.makefile() as lines:
        job = json.loads(lines.readline())
        if child := os.fork():
            for stream in streams:
                os.close(stream)
            watch(child, os.killpg if job["leads_group"] else os.kill, connection, lines)
    if job["leads_group"]:
        os.setsid()
    for own, stream in enumerate(streams):
        os.dup2(stream, own)
        os.close(stream)
    return job


def watch(child, kill, connection, lines):
    def pass_on_signals():
        for line in lines:
            kill(child, int(line))
        kill(child, signal.SIGKILL)

    threading.Thread(target=pass_on_signals, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(BrokenPipeError):
        connection.sendall(b"%d\n" % status)
    os._exit(0)


def start_afresh(job):
    os.chdir(job["folder"])
    os.environ.clear()
    os.environ.update(job["environment"])
    sys.executable = job["python"]
    tempfile.tempdir = None
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()


def run(words):
    """Does what `python` does with these words."""
    first, *words = words[1:] if words[0] == "-u" else words
    folder = {"-m": os.getcwd(), "-c": ""}.get(first, os.path.dirname(os.path.abspath(first)))
    sys.path[:1] = [folder, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    importlib.invalidate_caches()
    if first == "-m":
        sys.argv = words
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *words[1:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(words[0], vars(main))
    else:
        sys.argv = [first, *words]
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    # Nobody reads this process's own streams, so what an import prints must go nowhere.
    for own in (1, 2):
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), own)
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    job = fork_command(accept(socket.socket(fileno=int(sys.argv[1])), owner=int(sys.argv[2])))
    start_afresh(job)
    run(job["words"])
