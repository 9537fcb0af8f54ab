"""Runs on each node of a SLURM job: starts the member's process, and handles SLURM's signals."""

import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import submitit

from compressai_runner.study import worker
from compressai_runner.support.errors import RunError


@dataclass
class Job(submitit.helpers.Checkpointable):
    """Runs a member on one node, and requeues it after a time limit or preemption.

    The job is pickled into the study's folder, so the config, which may hold secrets, comes through
    the environment instead.
    """

    log: Path
    ranks: int

    def __call__(self) -> None:
        job = submitit.JobEnvironment()
        warning = signal.Signals[f"SIG{job.USR_SIG}"]
        # SLURM may signal every process of the job. The member inherits this, and so survives.
        requeue = signal.signal(warning, signal.SIG_IGN)
        log = self.log.with_suffix(f".node{job.node}.log") if job.node else self.log
        process = worker.start(log, {}, self._torchrun(job))
        received: set[int] = set()
        for number in (warning, signal.SIGTERM):
            signal.signal(number, lambda number, frame: received.add(number))
        while process.poll() is None:
            if received:
                worker.ask_to_stop(process)
            time.sleep(0.2)
        if process.returncode and (warning in received or (received and _is_in_grace(job))):
            assert callable(requeue)
            requeue(warning, None)  # submitit's own handler, now that the member has saved
        elif process.returncode:
            raise RuntimeError(f"the member ended with status {process.returncode}; see {log}")

    def _torchrun(self, job: submitit.JobEnvironment) -> list[str]:
        if job.num_nodes == 1:
            return worker.on_one_node(self.ranks)
        port = 20000 + int(job.raw_job_id) % 10000  # jobs that share a node need their own
        return [
            f"--nproc-per-node={self.ranks}",
            f"--nnodes={job.num_nodes}",
            f"--node-rank={job.node}",
            f"--master-addr={job.hostnames[0]}",
            f"--master-port={port}",
        ]


def _is_in_grace(job: submitit.JobEnvironment) -> bool:
    """Return whether the job is in the grace time of a preemption, and so must requeue itself.

    After SIGTERM, a cancelled or requeued job is COMPLETING, and needs nothing more. A preempted
    one is still RUNNING, and SLURM would not requeue it if it just exited.
    """
    if job.cluster != "slurm":  # submitit's local executor
        return False
    return ask("squeue", "--noheader", "--format=%T", f"--jobs={job.job_id}").strip() == "RUNNING"


def ask(*words: str) -> str:
    """Return a SLURM command's output. submitit would ask `sacct`, which needs a database."""
    # Variables such as SQUEUE_STATES would hide jobs.
    own = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", env=own)
    if done.returncode:
        raise RunError(f"{words[0]} failed: {done.stderr.strip()}")
    return done.stdout
