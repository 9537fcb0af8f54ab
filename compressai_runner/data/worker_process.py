"""One worker process, and the socket that its jobs and results pass through.

A DataLoader's workers cannot be replaced when one dies. They share a queue, which a dead one may
leave locked or half written, and torch's SIGCHLD handler raises wherever the main thread is, also
in the middle of a step. Here each has a socket of its own, and a death is only that socket's end.
"""

import contextlib
import io
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._utils import ExceptionWrapper
from tqdm import tqdm

from compressai_runner.data.spawning import script_not_run_again
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.processes import STOP_SIGNALS, STOP_SIGNALS_UNLESS_HANDLED

# A terminal or a cluster sends these to every process of a run.
_GROUP_SIGNALS = (*STOP_SIGNALS, *STOP_SIGNALS_UNLESS_HANDLED)
_LENGTH_BYTES = 8


class WorkerDied(Exception):
    """A worker's process ended before it had given a result. The text says how."""


class Worker:
    """A process that runs `function(*job)` on one thread, for each job in turn.

    It leaves a terminal's and a cluster's signals to this process unless it is `interruptible`,
    and it ends when this process does.
    """

    def __init__(self, function: Callable[..., Any], interruptible: bool) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # whatever default timeout a library has set
        self._results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        # Held back until the worker has chosen what to do with them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
        try:
            with theirs, script_not_run_again():
                arguments = theirs, function, interruptible, mask
                self._process = multiprocessing.Process(target=_serve, args=arguments, daemon=True)
                self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._reader = threading.Thread(target=self._read_results, args=(gpu,), daemon=True)
        self._reader.start()

    def submit(self, job: tuple[Any, ...]) -> None:
        with contextlib.suppress(ConnectionError):  # `result` reports the death
            _send(self._socket, job)

    def result(self) -> Any:
        """Wait for the oldest job's result. Raise the job's own error, or WorkerDied."""
        result, failure = self._results.get()
        if isinstance(failure, EOFError | ConnectionError):
            self._process.join(1)
            status = self._process.exitcode or 0
            names = {-each.value: each.name for each in signal.Signals}
            raise WorkerDied(names.get(status, f"exit status {status}"))
        if failure:
            raise failure
        if isinstance(result, InputError | RunError):
            raise result
        if isinstance(result, ExceptionWrapper):
            result.reraise()
        return result

    def dismiss(self) -> None:
        """Tell the worker to end after its current job."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def join(self, seconds: float) -> None:
        """Wait that long for a dismissed worker, and then kill it."""
        self._process.join(seconds)
        self._process.kill()
        self._process.join()
        if self._reader is not threading.current_thread():  # any thread may collect garbage
            self._reader.join()
        self._socket.close()

    def _read_results(self, gpu: int | None) -> None:
        """Receive results while the step runs. With a GPU, straight into pinned memory."""
        try:
            if gpu is not None:
                torch.cuda.set_device(gpu)  # or pinning would start CUDA on the first GPU too
            while True:
                self._results.put((_receive(self._socket, pinned=gpu is not None), None))
        except Exception as error:
            self._results.put((None, error.with_traceback(None)))


def _serve(
    connection: socket.socket, function: Callable[..., Any], interruptible: bool, mask: set[int]
) -> None:
    connection.setblocking(True)
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # its own lock is shared, so a kill could leave it locked
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    if not interruptible:
        for number in _GROUP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        while True:
            _send(connection, _outcome(function, _receive(connection)))


def _outcome(function: Callable[..., Any], job: tuple[Any, ...]) -> Any:
    try:
        return function(*job)
    except (InputError, RunError) as error:
        return error  # which needs no traceback
    except Exception:
        return ExceptionWrapper(where="in a worker process")


def _exit_with_parent(first_parent: int) -> None:
    """End this process once its parent is gone, even in the middle of a long job."""
    parent = multiprocessing.parent_process()
    # The parent's later forks keep open the pipe by which `is_alive` tells.
    while parent and parent.is_alive() and os.getppid() == first_parent:
        parent.join(0.5)
    os._exit(1)


def _send(connection: socket.socket, message: Any) -> None:
    """Send a pickle, and then the memory of its tensors, which pickling would copy."""
    pickler = _Pickler(packed := io.BytesIO())
    pickler.dump(message)
    connection.sendall(packed.tell().to_bytes(_LENGTH_BYTES, "little") + packed.getvalue())
    for memory in pickler.memory:
        connection.sendall(memory.numpy().data)


def _receive(connection: socket.socket, pinned: bool = False) -> Any:
    length = int.from_bytes(_filled(bytearray(_LENGTH_BYTES), connection), "little")
    return _Unpickler(_filled(bytearray(length), connection), connection, pinned).load()


def _filled(buffer: Any, connection: socket.socket) -> Any:
    rest = memoryview(buffer)
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return buffer


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.memory: list[Tensor] = []

    def persistent_id(self, part: Any) -> Any:
        if type(part) is not Tensor:
            return None
        self.memory.append(part.new_empty(0, dtype=torch.uint8).set_(part.untyped_storage()))
        # With the strides, since the layout of a batch decides how the model rounds.
        return len(self.memory[-1]), part.dtype, part.storage_offset(), part.shape, part.stride()


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: bytes, connection: socket.socket, pinned: bool) -> None:
        super().__init__(io.BytesIO(packed))
        self._connection, self._pinned = connection, pinned

    def persistent_load(self, description: Any) -> Tensor:
        size, dtype, *layout = description
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        _filled(memory.numpy(), self._connection)
        return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), *layout)
