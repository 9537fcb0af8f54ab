"""Checks every member's model, code, data, crops and weights before any member is started."""

import contextlib
import functools
import io
import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from compressai_runner.config.loading import located
from compressai_runner.curves.result.image_sets import fingerprint
from compressai_runner.data.loaders import build_loader, items_in
from compressai_runner.experiment import check_config
from compressai_runner.media.samples import SampleFormat
from compressai_runner.store import kept_code
from compressai_runner.store.checkpoint import DamagedCheckpoint, read_checkpoint
from compressai_runner.study.member import Member, changed
from compressai_runner.study.plan import Study
from compressai_runner.support.errors import InputError, blaming, needed_a_gpu
from compressai_runner.tasks.declaration import medium_in, medium_of_task
from compressai_runner.user_code.identity import CodeId, Parts, code_of
from compressai_runner.user_code.importing import import_listed, search_in


def check_study(study: Study) -> dict[str, Any]:
    """Check every member and fill in its `images`. Return the inference loaders by fingerprint."""
    checker, compared = _Checker(), set[Any]()
    for member in tqdm(study.members, "checking", unit=" members", leave=False, disable=None):
        with blaming(f"member {member.label}"):
            stages = checker.check(member, study.ranks * study.nodes)
            _check_code(member, stages, study, compared)
    _check_comparable(study)
    return checker.by_fingerprint


def _check_code(member: Member, stages: dict[str, Parts], study: Study, done: set[Any]) -> None:
    """Refuse to score a member with edited code, or to train it with other than its variant's.

    `done` collects what has been compared, since reading a checkpoint is slow.
    """
    trains, named = member.need() == "train", kept_code.code_named_in(member.config.data)
    others = [each for each in study.members if each.variant == member.variant] if trains else []
    others = [each for each in others if kept_code.code_named_in(each.config.data) == named]
    for stage, parts in stages.items():
        now = code_of(parts)
        member.code[stage] = now.digest
        for folder in (each.folder for each in others or [member]):
            record = folder.read_record()
            ended = folder.checkpoints / f"{stage}.last.pt"
            path = folder.last if record.get("stage", "") in (stage, "") else ended
            is_same = record.get(kept_code.KEY, "unknown") == now.digest
            if not is_same and path.exists() and (path, now.digest, trains) not in done:
                done.add((path, now.digest, trains))
                with contextlib.suppress(DamagedCheckpoint):  # the member sees to that itself
                    _check_unchanged(path, parts, now, trains)


def _check_unchanged(path: Path, parts: Parts, now: CodeId, trains: bool) -> None:
    checkpoint = read_checkpoint(path)
    then = kept_code.code_in(checkpoint, path, parts)
    if files := then.changed_files(now, None if trains else kept_code.SCORING):
        cure = "train the new code in a study of another name (name=...)"
        raise kept_code.refusal(checkpoint, path, files, cure if trains else kept_code.USE_THE_FLAG)


def _check_comparable(study: Study) -> None:
    """Refuse members that differ in colour conversion or peak, as the report would at the end."""
    options = [medium_in(member.config).options for member in study.members]
    for key in ("matrix", "colour_range", "peak"):
        if len({repr(each[key]) for each in options if key in each}) > 1:
            message = "members that differ in it cannot be compared. Set it outside `sweep`."
            raise InputError(message, f"task.{key}")


class _Checker:
    """Checks members, and shares loaders between them, since listing a large data set is slow."""

    def __init__(self) -> None:
        self.by_fingerprint: dict[str, Any] = {}
        self._loaders: dict[str, Any] = {}
        self._fingerprints: dict[int, str] = {}

    def check(self, member: Member, ranks: int) -> dict[str, Parts]:
        """Check a member. If it has work to do, return the parts of each of its stages."""
        config, data = member.config, member.config.data
        search_in(Path.cwd(), config.file.parent)
        with located(config.origins):
            import_listed(data)
            load = functools.partial(self._loader, samples=medium_of_task(data["task"]).samples)
            for name, spec in data["loaders"].items():
                if name.startswith("infer") and data["phase"] in ("all", "infer"):
                    member.images[name] = self._fingerprint(load(name, spec))
                if name.startswith("train") and spec["batch_size"] % ranks:
                    message = f"{ranks} ranks cannot share it equally. Use a multiple of {ranks}."
                    raise InputError(message, f"loaders.{name}.batch_size")
            if member.need() is None:
                return {}
            loaders = {name: load(name, spec) for name, spec in data["loaders"].items()}
        return _preflight(member, loaders)

    def _loader(self, name: str, spec: dict[str, Any], samples: SampleFormat) -> Any:
        key = json.dumps([name, spec, samples.keys()], sort_keys=True)
        if key not in self._loaders:
            self._loaders[key] = build_loader(name, spec, samples)
        return self._loaders[key]

    def _fingerprint(self, loader: Any) -> str:
        if id(loader) not in self._fingerprints:
            found = fingerprint(s.digest for s in items_in(loader, samples=loader.medium.samples))
            self._fingerprints[id(loader)], self.by_fingerprint[found] = found, loader
        return self._fingerprints[id(loader)]


def _preflight(member: Member, loaders: dict[str, Any]) -> dict[str, Parts]:
    """Run a member's preflight checks on the CPU, since a login node has no GPU."""
    data = member.config.data
    config = changed(member.config, engine={"device": "cpu", "compile": False})
    if stages := data.get("stages"):  # stages may change the loaders, so build their own
        on_cpu = {name: {k: v for k, v in s.items() if k != "engine"} for name, s in stages.items()}
        config = changed(config, stages=on_cpu)
    else:
        config = changed(config, loaders=loaders)
    has_weights = not member.parent and {"init_from", "load_from"} & {*data}
    if data["phase"] == "infer" and not (member.folder.last.exists() or has_weights):
        raise InputError(f"{member.folder.path} has no checkpoint to score. Leave out phase=infer.")
    said = io.StringIO()  # the member says it all again, and the sweep repeats its warnings
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        try:
            # A parent's weights do not exist yet.
            return check_config(changed(config, init_from=None) if member.parent else config)
        except InputError as error:  # a model's `.cuda()` may be right where the member trains
            if not needed_a_gpu(error) or data["engine"]["device"] == "cpu":
                raise
    return {}
