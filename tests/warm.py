"""Starts Python processes without the ten seconds that importing torch and CompressAI takes.

Inside `warm_starts()`, `subprocess` has a server fork each `python` command. The server has
imported those libraries, and nothing of ours. The result is a real process with its own streams,
folder, environment, signals and exit, and the Python processes that it starts are warm too.

It is not the caller's child, and it shares the server's hash seed. So tests of imports stay cold,
and so does one side of a comparison between processes.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import socket
import subprocess
import sys
import tempfile
import types
from unittest import mock

LIBRARIES = ["torch._dynamo", "compressai.registry", "compressai.zoo", "catalyst.dl"]
# The libraries read these as they are imported, so each set of values has a server of its own.
READ_AT_IMPORT = ("ATEN_", "ONEDNN_", "MKL_", "OMP_", "CUDA_", "CXX")

_servers = {}
_COLD = {name: getattr(subprocess.Popen, name) for name in ("_execute_child", "poll", "wait")}


def warm_starts():
    return mock.patch.multiple(subprocess.Popen, _execute_child=_start, poll=_poll, wait=_wait)


def _key(env):
    return str(sorted(pair for pair in env.items() if pair[0].startswith(READ_AT_IMPORT)))


def _server(env):
    if _key(env) not in _servers:
        ours, theirs = socket.socketpair()
        # With pipes, since Python remembers whether it can seek in its standard streams.
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with theirs:
            command = [sys.executable, __file__, str(theirs.fileno())]
            process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], **pipes)
        _servers[_key(env)] = ours, process  # it ends when this process's socket closes
    return _servers[_key(env)][0]


def _start(self, args, *given):
    """Takes the place of `Popen._execute_child`, whose arguments these are."""
    cwd, env, pipes, new_session = given[4], given[5], given[9:15], given[20]
    is_python = isinstance(args, list | tuple) and args[0] == sys.executable
    if not is_python or given[1] or given[3]:  # `preexec_fn` or `pass_fds`, as for a server
        return _COLD["_execute_child"](self, args, *given)
    env = dict(os.environ if env is None else env)
    server, (self.reports, theirs) = _server(env), socket.socketpair()
    ends = pipes[0], pipes[3], pipes[5]
    streams = [own if end == -1 else end for own, end in enumerate(ends)]
    with theirs:
        socket.send_fds(server, [b"."], [theirs.fileno(), server.fileno(), *streams])
    self._close_pipe_fds(*pipes)
    job = [[*map(os.fspath, args[1:])], os.path.abspath(cwd or "."), env, new_session]
    self.reports.sendall(json.dumps(job).encode())
    self.reports.shutdown(socket.SHUT_WR)
    self.pid = _report(self)


def _report(process):
    """The process's id comes first, and then its exit status."""
    return int(process.reports.recv(16, socket.MSG_WAITALL))


def _poll(self):
    if not hasattr(self, "reports"):
        return _COLD["poll"](self)
    with contextlib.suppress(subprocess.TimeoutExpired):
        return _wait(self, 0)


def _wait(self, timeout=None):
    if not hasattr(self, "reports"):
        return _COLD["wait"](self, timeout)
    if self.returncode is None:
        if not select.select([self.reports], [], [], timeout and max(timeout, 0))[0]:
            raise subprocess.TimeoutExpired(self.args, timeout)
        with self.reports:
            self.returncode = _report(self)
    return self.returncode


def _serve(requests):
    """Returns only in a process that was asked for, with the words of its command."""
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    while descriptors := socket.recv_fds(requests, 1, 5)[1]:
        if first := os.fork():
            for each in descriptors:
                os.close(each)
            os.waitpid(first, 0)
            continue
        requests.close()
        if os.fork():  # so that the server need not wait for the command
            os._exit(0)
        return _fork_and_report(*descriptors)
    os._exit(0)


def _fork_and_report(reports, server, *streams):
    reports = socket.socket(fileno=reports)
    words, cwd, env, new_session = json.load(reports.makefile())
    if child := os.fork():
        for each in (server, *streams):
            os.close(each)
        reports.sendall(b"%16d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os._exit(0)
    if new_session:
        os.setsid()
    with reports:
        reports.sendall(b"%16d" % os.getpid())
    for own, stream in enumerate(streams):
        os.dup2(stream, own)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    _servers[_key(env)] = socket.socket(fileno=server), None
    return words


def _run(words):
    """Does what `python` does with these words."""
    tempfile.tempdir = None
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    first, *words = words[words[0] == "-u" :]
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
    command = _serve(socket.socket(fileno=int(sys.argv[1])))
    warm_starts().start()
    _run(command)
