"""Notices when a run is resumed with other code for its models, its task or its loss."""

import hashlib
from collections.abc import Mapping

from compressai_runner.support.console import listed, warn
from compressai_runner.training.runner_type import Runner
from compressai_runner.user_code.sources import modules_of, source_files


def digests(runner: Runner) -> dict[str, str]:
    """Return a hash of each source file that decides what a step computes, by its import path.

    CompressAI's own models count too, since researchers edit them in place. Line ends do not.
    """
    task, criterion = getattr(runner, "task", None), runner.criterion
    parts = [runner, task, getattr(task, "criterion", None), *runner.models.values()]
    parts += criterion.values() if isinstance(criterion, dict) else [criterion]
    files = source_files(*parts)
    for name, file in modules_of(*parts, also=["compressai"]).items():
        if file not in files.values():
            files[f"{name.replace('.', '/')}.py"] = file
    texts = {name: b"\n".join(file.read_bytes().splitlines()) for name, file in files.items()}
    return {name: hashlib.sha256(text).hexdigest() for name, text in texts.items()}


def report_changes(runner: Runner, then: Mapping[str, str], now: Mapping[str, str]) -> None:
    """Warn of the files that differ from a checkpoint's and, if the run trains, record them."""
    if not (files := [name for name, digest in now.items() if then.get(name, digest) != digest]):
        return
    warn(
        f"{listed(files)} {'have' if files[1:] else 'has'} changed since step {runner.step} was "
        "saved. The run goes on with the new code"
    )
    changes = runner._status.facts["source_changes"]
    is_known = any((each["step"], each["files"]) == (runner.step, files) for each in changes)
    if runner._trains and runner.folder and not is_known:
        change = {"attempt": runner.folder.record["attempt"], "step": runner.step, "files": files}
        runner._status.update(source_changes=[*changes, change])
