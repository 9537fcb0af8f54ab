"""Sends what a run's folder has recorded to its Aim run."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from PIL import Image

from compressai_runner.loggers.aim_run import AimRun, text_of
from compressai_runner.loggers.base import Place
from compressai_runner.loggers.media import CAPTION, FIGURE, HISTOGRAM, NO_LOADER, step_folders
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.console import say, warn

_Row = tuple[dict[str, float], str, Place]


def replay(folder: RunFolder, run: AimRun) -> None:
    """Send the folder's settings, status, metrics, pictures, texts and log to the run."""
    file = folder.path / "hparams.json"
    run.hparams(json.loads(file.read_bytes()) if file.exists() else {})
    run.status(folder.record)
    _replay_steps(folder, run, list(_rows(folder)), first=0)
    for attempt in sorted(folder.path.glob("provenance/[0-9]*"), key=lambda path: int(path.name)):
        system = attempt / "system.json"
        start = json.loads(system.read_bytes()) if system.exists() else {}
        _replay_texts(attempt, run, Place(start.get("step", 0), start.get("epoch", 0), None))
    _replay_texts(folder.path / "artifacts", run, Place(0, 0, None))
    run.log_lines()


def catch_up(run: AimRun, back_to: int | None) -> None:
    """Send what the run lacks of its folder, as after a kill or an outage.

    `back_to` is the step that the folder has gone back to, if it has.
    """
    if (folder := run.folder) is None:
        return
    if not run.is_new:
        if back_to is not None:
            run.drop_after(back_to)
        rows, last = list(_rows(folder)), run.last_step
        if any(place.step > last for _, _, place in rows):
            _replay_steps(folder, run, rows, first=last)
    elif folder.has_results:
        say("Aim does not have this folder's run yet, so it gets the history first.")
        replay(folder, run)


def _replay_steps(folder: RunFolder, run: AimRun, rows: list[_Row], first: int) -> None:
    for metrics, per, place in rows:
        if place.step >= first:
            run.metrics(metrics, per, place)
    epochs = {place.step: place.epoch for _, _, place in rows}
    for step_folder in step_folders(folder.path):
        loader, step = unquote(step_folder.parent.name), int(step_folder.name)
        if step >= first:
            place = Place(step, epochs.get(step, 0), None if loader == NO_LOADER else loader)
            _replay_media(step_folder, run, place)


def _rows(folder: RunFolder) -> Iterator[_Row]:
    lines = folder.metrics.read_bytes().split(b"\n")[:-1] if folder.metrics.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except ValueError:
            warn(f"{folder.metrics}:{number} is damaged, and left out")
            continue
        place, per = Place(row.pop("step"), row.pop("epoch"), row.pop("loader")), row.pop("per")
        yield {name: math.nan if v is None else v for name, v in row.items()}, per, place


def _files(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.rglob("[!.]*")):
        if path.is_file():
            yield unquote(path.relative_to(folder).as_posix()), path


def _replay_media(folder: Path, run: AimRun, place: Place) -> None:
    for name, path in _files(folder):
        if name.endswith(".png"):
            with Image.open(path) as picture:
                caption = picture.info.get(CAPTION, "")
            run.image(name.removesuffix(".png"), str(path), place, caption)
        elif name.endswith(FIGURE):
            run.figure(name.removesuffix(FIGURE), json.loads(path.read_bytes()), place)
        elif name.endswith(HISTOGRAM):
            run.histogram(name.removesuffix(HISTOGRAM), json.loads(path.read_bytes()), place)


def _replay_texts(folder: Path, run: AimRun, place: Place) -> None:
    for name, path in _files(folder):
        run.text(name, text_of(path), place)
