"""Runs members as SLURM jobs. submitit submits and requeues them, and `squeue` tracks them."""

import functools
import os
import shutil
import time
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from compressai_runner.config.loading import Config, located
from compressai_runner.study import slurm_options, worker
from compressai_runner.study.member import Member, changed
from compressai_runner.study.plan import Study
from compressai_runner.study.slurm_job import Job, ask
from compressai_runner.support.console import warn
from compressai_runner.support.digests import short_digest
from compressai_runner.support.errors import InputError, RunError, suggest

POLL_SECONDS = 10
MAX_TIME_LIMITS = 100


class SlurmLauncher:
    """A `Launcher` that submits each member as a SLURM job.

    A job's name identifies the folder that it trains, so a sweep that was killed can find its jobs
    again.
    """

    def __init__(self, study: Study, most_jobs: int | None = None) -> None:
        self.jobs = study.settings.jobs or most_jobs or len(study.members)
        self._study = study
        self._folder = study.folder / "logs" / "slurm"
        with located(study.origins):
            parameters = slurm_options.parameters(study.settings)
            self._gpus_for = functools.partial(slurm_options.gpus_for, parameters, study.ranks)
            for member in study.members:  # to refuse too few GPUs before any job is submitted
                self._gpus_for(member.config.data)
            self._executor = self._make_executor(parameters)
        self._ids: dict[Member, str] = {}
        self._alive: dict[Member, str] = {}
        self._asked = time.monotonic()
        self._warned = False

    def adopt(self) -> list[Member]:
        self._refresh(self._study.members)
        return list(self._alive)

    def start(self, member: Member, config: Config) -> None:
        self._executor.update_parameters(job_name=_job_name(member), **self._gpus_for(config.data))
        # submitit's sbatch takes this process's environment, and no other.
        os.environ.update(worker.packed(without_aim_files(config), member.code))
        try:
            job = self._executor.submit(Job(member.log.absolute(), self._study.ranks))
        except (FailedJobError, FailedSubmissionError) as error:
            raise RunError(f"SLURM did not take the job: {error}") from None
        finally:
            del os.environ[worker.VARIABLE]
        self._ids[member], self._alive[member] = job.job_id, f"queued (job {job.job_id})"

    def poll(self) -> dict[Member, str]:
        if time.monotonic() - self._asked >= POLL_SECONDS:
            try:
                self._refresh(list(self._alive))
            except RunError as error:  # a busy controller; the jobs go on
                if not self._warned:
                    warn(f"{error}. Trying again.")
                self._warned = True
        return dict(self._alive)

    def stop(self) -> None:
        if self._alive:
            ask("scancel", *(self._ids[member] for member in self._alive))

    def close(self) -> None:
        """Do nothing. Jobs that were not cancelled go on, and the next sweep adopts them."""

    def ending(self, member: Member) -> str:
        return f"job {self._ids[member]} has left the queue; SLURM's own log is in {self._folder}"

    def _refresh(self, members: list[Member]) -> None:
        self._asked = time.monotonic()
        lines = ask("squeue", "--me", "--all", "--noheader", "--format=%i %T %j").splitlines()
        listed = {words[2]: words[:2] for line in lines if len(words := line.split()) == 3}
        self._alive = {}
        for member in members:
            if found := listed.get(_job_name(member)):
                self._ids[member], state = found
                state = state.lower().replace("pending", "queued")
                self._alive[member] = f"{state} (job {self._ids[member]})"

    def _make_executor(self, parameters: dict[str, Any]) -> submitit.SlurmExecutor:
        known = submitit.SlurmExecutor._valid_parameters()  # noqa: SLF001
        for name in sorted(parameters.keys() - known):
            cure = f"{suggest(name, known)} Other options of sbatch go in additional_parameters."
            raise InputError(f"unknown key. {cure}", f"study.slurm.{name}")
        for program in ("sbatch", "srun", "squeue", "scancel"):
            if not shutil.which(program):
                message = f"there is no {program} here. Use a login node, or study.launcher=local."
                raise InputError(message, "study.launcher")
        if "%" in str(self._folder.absolute()):
            raise InputError("SLURM reads % in a path as a pattern. Use a path without.", "root")
        executor = submitit.SlurmExecutor(self._folder, MAX_TIME_LIMITS)
        executor.update_parameters(**parameters)
        return executor


def without_aim_files(config: Config) -> Config:
    """Turn off the Aim loggers that write to a folder, since several nodes would corrupt the repo.

    A logger that uses an Aim server is safe, and stays.
    """
    loggers = {
        name: None if spec and spec["type"] == "aim" and "://" not in spec.get("repo", "") else spec
        for name, spec in config.data["loggers"].items()
    }
    return changed(config, loggers=loggers)


def _job_name(member: Member) -> str:
    folder = member.config.folder
    return f"{folder.name}-{short_digest(os.fsencode(folder.resolve()))}"
