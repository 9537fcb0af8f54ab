"""Records what it would take to repeat a run."""

import getpass
import importlib.metadata
import importlib.util
import json
import platform
import shlex
import sys
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

import torch

from compressai_runner.callbacks.base import Callback, Runner, only_warning
from compressai_runner.config.recording import recorded_yaml
from compressai_runner.config.schema import Names
from compressai_runner.store.kept_code import copy_name
from compressai_runner.support import git
from compressai_runner.support.console import warn
from compressai_runner.support.files import relative_name, typed_path, write_text
from compressai_runner.support.secrets import redact
from compressai_runner.training.checkpoints.source_changes import parts_of, source_texts
from compressai_runner.training.superlogger import plain

_PACKAGES = ("compressai_runner", "compressai")


def record_text(runner: Runner, name: str, text: str) -> None:
    """Write text, without secrets, to this attempt's provenance folder, and log it too."""
    text = redact(text, runner.hparams, is_code=name.endswith((".py", ".diff", ".yaml")))
    if runner.folder is None:
        runner.log_artifact(name, artifact=text)
        return
    path = runner.folder.provenance / relative_name(name)
    write_text(path, text)
    runner.log_artifact(name, path_to_artifact=path)


class Provenance(Callback):
    """Records the run's config, system, installed packages, git diffs and your own source files.

    Args:
        repos: Further git checkouts whose diffs to record, each as a folder or a package's name.
        whole_diff: Whether to record the changes to every tracked file. By default only those to
            source code and configs are, since scripts and notes may hold passwords.
    """

    def __init__(self, repos: Names = (), whole_diff: bool = False) -> None:  # type: ignore[assignment]
        super().__init__()
        self.repos = repos
        self.whole_diff = whole_diff

    def on_experiment_start(self, runner: Runner) -> None:
        if not runner.engine.is_main_process:
            return
        for collect in (_config, _system, _packages, self._diffs, _sources):
            with only_warning("some provenance is"):
                for name, text in collect(runner):
                    record_text(runner, name, text)

    def _diffs(self, runner: Runner) -> Iterator[tuple[str, str]]:
        folders = {"workdir": Path.cwd()}
        for package in _PACKAGES:
            if (file := _package_file(package)) and git.tracks(file):
                folders[package] = file.parent
        named = {}
        for repo in self.repos:
            path = typed_path(repo)
            file = None if path.is_dir() else _package_file(repo)
            folder = file.parent if file and git.tracks(file) else path.resolve()
            name = folder.name + "_" * sum(f.name == folder.name for f in folders.values())
            folders[name], named[name] = folder, repo
        for name, folder in folders.items():
            if name in named and (reason := git.obstacle(folder)):
                warn(f"the diff of '{named[name]}' is not recorded, since {reason}")
            yield f"git/{name}.diff", git.report(folder, self.whole_diff)


def _package_file(name: str) -> Path | None:
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return Path(spec.origin) if spec and spec.origin else None


def _config(runner: Runner) -> Iterator[tuple[str, str]]:
    settings = runner.superlogger.given | plain(runner.hparams)
    yield "config.yaml", recorded_yaml(settings, runner.superlogger.references)


def _system(runner: Runner) -> Iterator[tuple[str, str]]:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = None
    device = runner.engine.device
    facts = {
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "command": redact(shlex.join(sys.orig_argv), runner.hparams),
        "directory": str(Path.cwd()),
        "user": user,
        "host": platform.node(),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "rank": runner.engine.process_index,
        "world_size": runner.engine.num_processes,
        "device": str(device),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "threads": torch.get_num_threads(),
        "seed": runner.run_seed,
        "epoch": runner.epoch_step,
        "step": runner.step,
    }
    yield "system.json", json.dumps(facts, indent=1) + "\n"


def _packages(runner: Runner) -> Iterator[tuple[str, str]]:
    """List the installed packages from their metadata, since uv's environments have no pip."""
    found: dict[str, tuple[str, str]] = {}
    for package in importlib.metadata.distributions():
        metadata = package.metadata
        if "Name" in metadata:
            name, version = metadata["Name"], metadata["Version"]
            origin = json.loads(package.read_text("direct_url.json") or "{}")
            found.setdefault(name, (version, _requirement(name, version, origin)))
    names = sorted(found, key=str.lower)
    yield "pip_list.txt", "".join(f"{name:32} {found[name][0]}\n" for name in names)
    yield "requirements.txt", "".join(f"{found[name][1]}\n" for name in names)


def _requirement(name: str, version: str, origin: dict) -> str:
    if vcs := origin.get("vcs_info"):
        return f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    if origin.get("dir_info", {}).get("editable"):
        return f"-e {origin['url']}  # {name}=={version}"
    return f"{name}=={version}"


def _sources(runner: Runner) -> Iterator[tuple[str, str]]:
    """Yield the user's own source files for the models, task, loss, callbacks and runner."""
    parts = parts_of(runner.run_components, runner)
    for path, text in source_texts(parts, *runner.callbacks.values()).items():
        yield f"source/{copy_name(path)}", importlib.util.decode_source(text)
