"""The section `study.slurm`, which holds arguments of submitit's SlurmExecutor."""

import re
from typing import Any

from pydantic import ConfigDict, Field

from compressai_runner.config import schema
from compressai_runner.config.schema import Count, Names, StudyConfig
from compressai_runner.support.errors import InputError
from compressai_runner.support.secrets import redact_tree

_KEY = "study.slurm"
_OURS = ("job_name", "ntasks_per_node", "stderr_to_stdout", "use_srun")
# A job has one task on each node, so these all count a node's GPUs.
_GPUS_OF_A_NODE = ("gpus_per_node", "gpus_per_task", "num_gpus", "gres", "tres_per_task")


class _Options(schema.ConfigSection):
    """The SLURM options that this package reads itself. Others are passed on to submitit."""

    model_config = ConfigDict(extra="allow")

    time: Count = 240
    signal_delay_s: Count = 120
    nodes: Count = 1
    cpus_per_task: Count | None = None
    setup: Names | None = None
    teardown: Names | None = None
    srun_args: Names = Field(default_factory=list)
    additional_parameters: dict[str, Any] = Field(default_factory=dict)


def parameters(settings: StudyConfig) -> dict[str, Any]:
    """Check `study.slurm`, and return the parameters that all jobs have."""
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
    options.additional_parameters |= {"requeue": True, "export": "ALL"}
    return options.model_dump(exclude_none=True) | {"ntasks_per_node": 1, "stderr_to_stdout": True}


def shape(settings: StudyConfig) -> tuple[int, int]:
    """Return the number of a member's processes on each node, and the number of its nodes."""
    options = parameters(settings) if settings.launcher == "slurm" else {}
    return settings.ranks or _gpus_asked(options) or 1, options.get("nodes", 1)


def gpus_for(options: dict[str, Any], ranks: int, config: dict[str, Any]) -> dict[str, Any]:
    """Return the further parameter by which a member's job gets the GPUs that its config needs."""
    asked, needed = _gpus_asked(options), 0
    for part in [config, *(config.get("stages") or {}).values()]:
        kind, _, index = (part.get("engine") or {}).get("device", "").partition(":")
        if kind == "cuda" or (kind == "auto" and asked):
            needed = max(needed, int(index or 0) + 1, ranks)
    if asked and asked < needed:
        cure = "Ask for more, or lower study.ranks."
        raise InputError(f"a member needs {needed} GPUs on a node, and gets {asked}. {cure}", _KEY)
    count = needed if asked is None else options.get("gpus_per_node")
    return {"gpus_per_node": count or None}


def _gpus_asked(options: dict[str, Any]) -> int | None:
    """Return the GPUs that the options ask for on each node, or None if they do not say."""
    further = options.get("additional_parameters", {})
    given = options | {key.replace("-", "_"): value for key, value in further.items()}
    if "gpus_per_socket" in given or ("gpus" in given and given["nodes"] != 1):
        message = "it leaves open how many GPUs each node has. Ask for them by gpus_per_node."
        raise InputError(message, f"{_KEY}.additional_parameters")
    counts = set()
    for key in filter(given.__contains__, (*_GPUS_OF_A_NODE, "gpus")):
        entries = str(given[key]).split(",")
        if key in ("gres", "tres_per_task"):  # which list other resources too
            entries = [each for each in entries if re.match(r"(gres[:/])?(gpu|mps|shard)\b", each)]
        if entries:
            counts.add(sum(map(_count, entries)))
    if len(counts) > 1:
        raise InputError("it asks for GPUs in several ways, which disagree. Keep one.", _KEY)
    return counts.pop() if counts else None


def _count(entry: str) -> int:
    """Return the GPUs in an entry such as `4`, `gpu:a100:4` or `gpu`. Shares are of one GPU."""
    last = re.split("[:=]", entry)[-1]
    return int(last) if last.isdigit() and not re.search(r"\b(mps|shard):", entry) else 1
