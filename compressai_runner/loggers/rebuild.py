"""Makes a new Aim repo from the run folders."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from compressai_runner.loggers.aim_run import AimRun, text_of
from compressai_runner.loggers.base import Place
from compressai_runner.loggers.media import FIGURE, HISTOGRAM, NO_LOADER
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import find_runs
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError


def rebuild(root: Path) -> None:
    """Make a new Aim repo from the runs under `root`, and keep the old one under another name."""
    if not (folders := list(find_runs(root))):
        raise InputError(f"there are no runs in {root}. Name the folder that holds them.")
    with contextlib.ExitStack() as claims:
        for folder in folders:  # a live run would go on writing to the old repo
            claims.enter_context(folder.claimed())
        if (root / ".aim").exists():
            kept = root / f".aim-until-{time.strftime('%Y%m%d-%H%M%S')}"
            (root / ".aim").rename(kept)
            say(f"The old repo is kept as {kept}.")
        for folder in folders:
            _replay(folder, root)
            say(f"Added {folder.path}.")


def _replay(folder: RunFolder, root: Path) -> None:
    file = folder.path / "hparams.json"
    hparams = json.loads(file.read_bytes()) if file.exists() else {}
    name = folder.record.get("aim_name") or folder.record["name"]
    experiment = folder.record.get("aim_experiment")
    with contextlib.closing(AimRun(str(root), experiment, name, None)) as run:
        run.hparams(hparams)
        epochs = _replay_metrics(folder, run)
        for step_folder in sorted(folder.path.glob("images/*/*")):
            loader, step = unquote(step_folder.parent.name), int(step_folder.name)
            place = Place(step, epochs.get(step, 0), None if loader == NO_LOADER else loader)
            _replay_media(step_folder, run, place)
        for attempt in sorted(folder.path.glob("provenance/*"), key=lambda path: int(path.name)):
            system = attempt / "system.json"
            start = json.loads(system.read_bytes()) if system.exists() else {}
            _replay_texts(attempt, run, Place(start.get("step", 0), start.get("epoch", 0), None))
        _replay_texts(folder.path / "artifacts", run, Place(0, 0, None))
        folder.note(aim_hash=run.run.hash)


def _replay_metrics(folder: RunFolder, run: AimRun) -> dict[int, int]:
    """Send the rows of `metrics.jsonl` to Aim, and return the epoch of each step."""
    epochs = {}
    lines = folder.metrics.read_bytes().split(b"\n")[:-1] if folder.metrics.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except ValueError:
            warn(f"{folder.metrics}:{number} is damaged, and left out")
            continue
        place, per = Place(row.pop("step"), row.pop("epoch"), row.pop("loader")), row.pop("per")
        run.metrics({k: math.nan if v is None else v for k, v in row.items()}, per, place)
        epochs[place.step] = place.epoch
    return epochs


def _files(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.rglob("[!.]*")):
        if path.is_file():
            yield unquote(path.relative_to(folder).as_posix()), path


def _replay_media(folder: Path, run: AimRun, place: Place) -> None:
    for name, path in _files(folder):
        if name.endswith(".png"):
            run.image(name.removesuffix(".png"), str(path), place)
        elif name.endswith(FIGURE):
            run.figure(name.removesuffix(FIGURE), json.loads(path.read_bytes()), place)
        elif name.endswith(HISTOGRAM):
            run.histogram(name.removesuffix(HISTOGRAM), json.loads(path.read_bytes()), place)


def _replay_texts(folder: Path, run: AimRun, place: Place) -> None:
    for name, path in _files(folder):
        run.text(name, text_of(path), place)
