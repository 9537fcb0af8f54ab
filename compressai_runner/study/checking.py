"""Finds what is wrong with any member before one is started: models, data, crops, weights."""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from tqdm import tqdm

from compressai_runner.codecs.video import VideoSettings
from compressai_runner.config.components import LOGGERS
from compressai_runner.config.importing import import_object, search_in
from compressai_runner.config.loading import located
from compressai_runner.data.loaders import build_loader, subjects_in
from compressai_runner.experiment import run_config
from compressai_runner.scoring.results import fingerprint
from compressai_runner.study.member import Member, blamed, changed
from compressai_runner.study.plan import Study
from compressai_runner.support.errors import InputError


class Ready(Exception):
    """The run has accepted all its input, and would now train."""


class StopWhenReady:
    order = -1
    adds_metrics = False

    def on_experiment_start(self, runner: Any) -> None:
        raise Ready


def check_study(study: Study) -> dict[str, Any]:
    """Fills in each member's `images`, and returns an inference loader for each fingerprint."""
    checker = _Checker()
    for member in tqdm(study.members, "checking", unit=" members", leave=False, disable=None):
        with blamed(member.label):
            checker.check(member, study.ranks * study.nodes)
    _check_one_colour(study)
    return checker.by_fingerprint


def _check_one_colour(study: Study) -> None:
    """The report would refuse a second conversion, but only after all the training."""
    tasks = [member.config.data["task"] for member in study.members]
    for key in ("matrix", "colour_range"):
        given = [{key: task.get(key)} for task in tasks if task["type"] == "video"]
        if len({VideoSettings().changed(**each).model_dump()[key] for each in given}) > 1:
            message = "members that differ in it cannot be compared. Set it outside `sweep`."
            raise InputError(message, f"task.{key}")


class _Checker:
    """Members share their loaders, since listing a large set takes long."""

    def __init__(self) -> None:
        self.by_fingerprint: dict[str, Any] = {}
        self._loaders: dict[str, Any] = {}
        self._fingerprints: dict[int, str] = {}

    def check(self, member: Member, ranks: int) -> None:
        config, data = member.config, member.config.data
        search_in(Path.cwd(), config.file.parent)
        with located(config.origins):
            for module in data.get("imports", []):
                import_object(module, "imports")
            for name, spec in data["loaders"].items():
                if name.startswith("infer") and data["phase"] in ("all", "infer"):
                    member.images[name] = self._fingerprint(self._loader(name, spec))
                if name.startswith("train") and spec["batch_size"] % ranks:
                    message = f"{ranks} ranks cannot share it equally. Use a multiple of {ranks}."
                    raise InputError(message, f"loaders.{name}.batch_size")
            if member.need() is None:
                return
            for name, spec in data["loggers"].items():
                LOGGERS.prepare(spec, f"loggers.{name}")
            loaders = {name: self._loader(name, spec) for name, spec in data["loaders"].items()}
        _rehearse(member, loaders)

    def _loader(self, name: str, spec: dict[str, Any]) -> Any:
        key = json.dumps([name, spec], sort_keys=True)
        if key not in self._loaders:
            self._loaders[key] = build_loader(name, spec)
        return self._loaders[key]

    def _fingerprint(self, loader: Any) -> str:
        if id(loader) not in self._fingerprints:
            found = fingerprint(s.digest for s in subjects_in(loader))
            self._fingerprints[id(loader)], self.by_fingerprint[found] = found, loader
        return self._fingerprints[id(loader)]


def _rehearse(member: Member, loaders: dict[str, Any]) -> None:
    """The ordinary start of a run, in a scratch folder, on the CPU: a login node has no GPU."""
    data = member.config.data
    config = changed(
        member.config,
        loaders=data["loaders"] if "stages" in data else loaders,  # stages change their settings
        engine={"device": "cpu", "compile": False},
        loggers=dict.fromkeys(data["loggers"]),
        callbacks={"_ready": {"type": f"{__name__}.StopWhenReady"}, **data["callbacks"]},
    )
    if stages := data.get("stages"):
        on_cpu = {name: {k: v for k, v in s.items() if k != "engine"} for name, s in stages.items()}
        config = changed(config, stages=on_cpu)
    if member.folder.last.exists():
        config = changed(config, init_from=None, load_from=None, phase="all")
    elif data["phase"] == "infer" and (member.parent or not {"init_from", "load_from"} & {*data}):
        raise InputError(f"{member.folder.path} has no checkpoint to score. Leave out phase=infer.")
    elif member.parent:  # whose weights do not exist yet
        config = changed(config, init_from=None)
    said = io.StringIO()  # the member says it all again, in its own log
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stdout(said),
        contextlib.redirect_stderr(said),
        contextlib.suppress(Ready),
    ):
        try:
            run_config(changed(config, root=scratch))
        except InputError as error:  # a model's `.cuda()` may be right where the member trains
            wants_gpu = any(w in str(error) for w in ("CUDA", "NVIDIA"))
            if not wants_gpu or data["engine"]["device"] == "cpu":
                raise
