"""Checks every member's model, code, data, crops and weights before any member is started."""

import contextlib
import io
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from compressai_runner.config.loading import Config, located, stages_of
from compressai_runner.curves.result.image_sets import fingerprint
from compressai_runner.data.loaders import build_loader, items_in
from compressai_runner.experiment import check_config
from compressai_runner.store import kept_code
from compressai_runner.store.checkpoint import DamagedCheckpoint, read_checkpoint
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.study.member import Member, changed
from compressai_runner.study.plan import Study
from compressai_runner.support.errors import InputError, blaming, needed_a_gpu
from compressai_runner.tasks.declaration import medium_in, medium_of_task
from compressai_runner.training.checkpoints.data_changes import data_facts
from compressai_runner.training.engine import build_engine
from compressai_runner.user_code.identity import CodeId, Parts, code_of
from compressai_runner.user_code.importing import import_listed, search_in


def check_study(study: Study, checker: "Checker | None" = None) -> dict[str, Any]:
    """Check every member and fill in its `images`. Return the inference loaders by fingerprint."""
    checker = checker or Checker()
    for member in tqdm(study.members, "checking", unit=" members", leave=False, disable=None):
        with blaming(f"member {member.label}"):
            checker.check(member, study)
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
    """Refuse members that differ in colours, peak or protocol, as the report would at the end."""
    options = [medium_in(member.config).options for member in study.members]
    for key in ("matrix", "colour_range", "peak"):
        if len({repr(each[key]) for each in options if key in each}) > 1:
            message = "members that differ in it cannot be compared. Set it outside `sweep`."
            raise InputError(message, f"task.{key}")
    if study.settings.across_protocols:
        return
    protocols = defaultdict[str, set[Any]](set)
    for member, own in zip(study.members, options, strict=True):
        for key in own.keys() & {"intra_period", "chroma", "reset_period"}:
            protocols[f"task.{key}"].add(own[key])
        for name in member.images:
            protocols[f"loaders.{name}.frames"].add(
                member.config.data["loaders"][name].get("frames")
            )
    for key, values in sorted(protocols.items()):
        if len(values) > 1:
            cure = "Set it outside `sweep`, or set study.across_protocols=true."
            raise InputError(f"members that differ in it have other protocols. {cure}", key)


class Checker:
    """Checks members, and shares loaders between them, since listing a large data set is slow."""

    def __init__(self) -> None:
        self.by_fingerprint: dict[str, Any] = {}
        self._built: dict[str, Any] = {}
        self._fingerprints: dict[int, str] = {}
        self._compared: set[Any] = set()

    def check(self, member: Member, study: Study) -> None:
        """Check a member, and fill in its `images` and its `code`."""
        config, ranks = member.config, study.ranks * study.nodes
        if config.data["phase"] in ("all", "infer"):
            for name, loader in self._loaders(config, "infer").items():
                with located(config.origins):
                    member.images[name] = self._fingerprint(loader)
        with located(config.origins):
            for name, spec in config.data["loaders"].items():
                if name.startswith("train") and spec["batch_size"] % ranks:
                    message = f"{ranks} ranks cannot share it equally. Use a multiple of {ranks}."
                    raise InputError(message, f"loaders.{name}.batch_size")
        if member.need():
            _check_code(member, _preflight(member, self._loaders(config)), study, self._compared)

    def has_images_of(self, member: Member, run: RunFolder) -> bool:
        """Return whether a run was trained on the member's images, wherever they lie now."""
        checkpoint = read_checkpoint(run.last)
        stage = checkpoint.get("stage", {}).get("name")
        loaders = self._loaders(stages_of(member.config).get(stage, member.config), "train")
        try:
            data_facts(loaders, build_engine({"device": "cpu"}), checkpoint)
        except InputError:
            return False
        return True

    def has_code_of(self, member: Member, run: RunFolder) -> bool:
        """Return whether all of a run's steps were taken with the code that the member has."""
        checkpoint = read_checkpoint(run.last)
        if not checkpoint.get("sources") and not kept_code.trained_code(run):
            return True  # none of it is the user's
        stages = _preflight(member, self._loaders(member.config))
        if parts := stages.get(checkpoint.get("stage", {}).get("name") or ""):
            then = kept_code.code_in(checkpoint, run.last, parts)
            return not then.changed_files(code_of(parts)) and not run.record.get("source_changes")
        if run.path.parent == member.config.folder.parent:
            return True  # the study's own runs are trusted, as when it goes on with them
        raise InputError("its model can be built only on a GPU")

    def _loaders(self, config: Config, kind: str = "") -> dict[str, Any]:
        """Return a config's loaders by name: those of one kind, or all."""
        search_in(Path.cwd(), config.file.parent)
        found = {}
        with located(config.origins):
            import_listed(config.data)
            samples = medium_of_task(config.data["task"]).samples
            for name, spec in config.data["loaders"].items():
                if name.startswith(kind):
                    key = json.dumps([name, spec, samples.keys()], sort_keys=True)
                    if key not in self._built:
                        self._built[key] = build_loader(name, spec, samples)
                    found[name] = self._built[key]
        return found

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
