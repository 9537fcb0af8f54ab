"""The section `study.slurm`, which holds arguments of submitit's SlurmExecutor."""

from typing import Any

from pydantic import ConfigDict, Field

from compressai_runner.config import schema
from compressai_runner.config.schema import Count, Names, StudyConfig, Whole
from compressai_runner.support.errors import InputError
from compressai_runner.support.secrets import redact_tree

_KEY = "study.slurm"
_OURS = ("job_name", "ntasks_per_node", "stderr_to_stdout", "use_srun")


class _Options(schema.ConfigSection):
    """The SLURM options that this package reads itself. Others are passed on to submitit."""

    model_config = ConfigDict(extra="allow")

    time: Count = 240
    signal_delay_s: Count = 120
    nodes: Count = 1
    gpus_per_node: Whole | None = None
    cpus_per_task: Count | None = None
    setup: Names | None = None
    teardown: Names | None = None
    srun_args: Names = Field(default_factory=list)
    additional_parameters: dict[str, Any] = Field(default_factory=dict)


def parameters(settings: StudyConfig) -> dict[str, Any]:
    """Check `study.slurm`, and return the parameters for submitit's executor."""
    if isinstance(settings.slurm.get("time"), str):
        raise InputError("expected a number of minutes, such as 240.", f"{_KEY}.time")
    for key in filter(settings.slurm.__contains__, _OURS):
        cure = "Remove it; `study.ranks` is a member's number of processes on each node."
        raise InputError(f"the study sets it itself. {cure}", f"{_KEY}.{key}")
    if redact_tree(settings.slurm) != settings.slurm:
        cure = "Export it in your shell instead: jobs inherit the environment."
        raise InputError(f"it holds a secret, which the job's script would keep. {cure}", _KEY)
    options = schema.validate(_Options, settings.slurm, _KEY)
    if options.time * 60 <= options.signal_delay_s:
        message = f"a job is told to stop {options.signal_delay_s} s before its end. Give it more."
        raise InputError(message, f"{_KEY}.time")
    if options.cpus_per_task:  # SLURM 22.05's srun does not take it over from sbatch
        options.srun_args = [f"--cpus-per-task={options.cpus_per_task}", *options.srun_args]
    options.gpus_per_node = options.gpus_per_node or None
    options.additional_parameters |= {"requeue": True, "export": "ALL"}
    return options.model_dump(exclude_none=True) | {"ntasks_per_node": 1, "stderr_to_stdout": True}


def shape(settings: StudyConfig) -> tuple[int, int]:
    """Return the number of a member's processes on each node, and the number of its nodes."""
    options = parameters(settings) if settings.launcher == "slurm" else {}
    return settings.ranks or options.get("gpus_per_node", 1), options.get("nodes", 1)
