"""Runs members as processes on this machine, spread over its GPUs or cores."""

import os
import subprocess
from collections.abc import Sequence

import torch

from compressai_runner.config.loading import Config, located
from compressai_runner.data.workers import cores
from compressai_runner.study import worker
from compressai_runner.study.member import Member
from compressai_runner.study.plan import Study
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.processes import kill_group

# Each process holds torch and its own copy of a small training set.
_MOST_JOBS_ON_CPU = 8


class LocalLauncher:
    """A `Launcher` that runs each member as a child process."""

    def __init__(self, study: Study, most_jobs: int | None = None) -> None:
        self._ranks = study.ranks
        self._gpus = _visible_gpus()
        for member in study.members:
            with blaming(f"member {member.label}"), located(member.config.origins):
                self._check_device(member.config.data["engine"]["device"])
        devices = {member.config.data["engine"]["device"] for member in study.members}
        if self._gpus and devices != {"cpu"}:
            places = len(self._gpus) if devices & {"auto", "cuda"} else len(devices)
        else:
            places = min(cores(), _MOST_JOBS_ON_CPU * self._ranks)
        jobs = study.settings.jobs or max(1, places // self._ranks)
        self.jobs = min(jobs, most_jobs or len(study.members))
        self._threads = max(1, cores() // (self.jobs * self._ranks))
        self._running: dict[Member, tuple[int, subprocess.Popen]] = {}
        self._codes: dict[Member, int] = {}

    def adopt(self) -> list[Member]:
        return []  # a local member never outlives its sweep

    def start(self, member: Member, config: Config) -> None:
        slot = min(set(range(self.jobs)) - {slot for slot, _ in self._running.values()})
        threads = os.environ.get("OMP_NUM_THREADS", str(self._threads))
        variables = worker.packed(config, member.code) | {"OMP_NUM_THREADS": threads}
        if self._gpus and config.data["engine"]["device"] in ("auto", "cuda"):
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus_of(slot, self._ranks, self._gpus))
        process = worker.start(member.log, variables, worker.on_one_node(self._ranks))
        self._running[member] = slot, process

    def poll(self) -> dict[Member, str]:
        for member, (_, process) in list(self._running.items()):
            if process.poll() is not None:
                worker.ask_to_stop(process)  # any rank that its torchrun has left behind
                self._codes[member] = process.returncode
                del self._running[member]
        return dict.fromkeys(self._running, "running")

    def stop(self) -> None:
        for _, process in self._running.values():
            worker.ask_to_stop(process)

    def close(self) -> None:
        self.stop()
        for _, process in self._running.values():
            kill_group(process)

    def ending(self, member: Member) -> str:
        code = self._codes[member]
        return f"exit status {code}" if code >= 0 else f"ended by signal {-code}"

    def _check_device(self, device: str) -> None:
        count = len(self._gpus)
        needed = int(device.partition(":")[2] or self._ranks - 1) + 1
        if (device.startswith("cuda") or (device == "auto" and count)) and needed > count:
            message = f"it needs {needed} GPUs, and torch sees {count}. Use cpu, or fewer ranks."
            raise InputError(message, "engine.device")


def gpus_of(slot: int, ranks: int, gpus: Sequence[str]) -> list[str]:
    """Return the GPUs of the job in this slot. If there are too few, jobs share them evenly."""
    return [gpus[(slot * ranks + rank) % len(gpus)] for rank in range(ranks)]


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = named.split(",") if named else map(str, range(count))
    return [name.strip() for name in names][:count]
