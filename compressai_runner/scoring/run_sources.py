"""Applies the rules by which runs become curves to the sources that `evaluate` is given."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.opening.loading import EDITED
from compressai_runner.config import grid
from compressai_runner.config.difference import distinctions, label
from compressai_runner.curves.of_runs.choice import RATES, STARTS, Run, choose, runs_under
from compressai_runner.curves.result.result_file import read_result
from compressai_runner.data.file_source import FileSource
from compressai_runner.data.overlap import trained_on
from compressai_runner.store.trainer_run import TrainerRun, folder_at
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path


def chosen_sources(sources: Sequence[Any]) -> tuple[list[Any], list[str]]:
    """Replace each folder among the sources by those of its runs that count.

    Returns the sources, and notes on the runs. If none has finished, those that have begun are
    scored as they are. So is a checkpoint that is named itself.
    """
    folders = {n: path for n, each in enumerate(sources) if (path := _path(each)) and path.is_dir()}
    runs = runs_under(folders.values())
    kept, notes = choose(runs)
    if not kept:
        kept, notes = [run for run in runs if run.is_named or run.folder.last.exists()], []
    found, counting = [], {run.folder.path.resolve() for run in kept}
    for number, source in enumerate(sources):
        own = runs_under([folders[number]]) if number in folders else []
        paths = [run.folder.path for run in own]
        found += [path for path in paths if path.resolve() in counting] if own else [source]
    return found, notes


def runs_of(codecs: Sequence[Codec]) -> list[Run | None]:
    """Return the run in whose folder each codec's checkpoint lies. Each run is read once."""
    folders = [_folder_of(codec) for codec in codecs]
    runs = {folder: runs_under([folder])[0] for folder in dict.fromkeys(folders) if folder}
    return [runs[folder] if folder else None for folder in folders]


def check_one_curve(codecs: Sequence[Codec], of_codecs: Sequence[Run | None]) -> list[str]:
    """Raise InputError unless these points belong on one curve, and return notes on their runs.

    Runs outside a study may differ in their settings, as when high rates take a wider model, so
    long as they have one architecture and no rate twice.
    """
    codes = {c.origin["code"]: c.origin["source"] for c in codecs if c.origin.get("code")}
    if len(codes) > 1:
        first, second, *_ = codes.values()
        raise InputError(f"{first} and {second} are of different code. Evaluate them apart.")
    runs = [run for run in dict.fromkeys(of_codecs) if run]
    notes = [
        f"{run.folder.path} is scored as it is: {run.unfinished}." for run in runs if run.unfinished
    ]
    families = [*{run.family: run for run in runs}.values()]
    if len(families) < 2:
        return notes
    ignored = (*RATES, *STARTS, "seed")
    apart = distinctions(
        [{k: v for k, v in r.settings.items() if k not in ignored} for r in families]
    )
    keys = list(dict.fromkeys(key for each in apart for key in each))
    rates = {(run.rate, run.config.get("seed")) for run in runs}
    are_members = all(run.variant is not None for run in runs)
    if are_members or len(rates) < len(runs) or "model.type" in keys:
        pairs = zip(families, apart, strict=True)
        names = [r.name or grid.describe(r.variant or {}) or label(o) or r.label for r, o in pairs]
        raise InputError(
            f"these runs are {len(families)} variants, and so no single curve: "
            f"{listed([f'{name!r}' for name in names], 4)}. Evaluate each by itself, or a whole "
            "study without a result file, as in `evaluate STUDY --data SET`."
        )
    return [*notes, f"The points of one curve differ in {listed(keys)}."] if keys else notes


def note_settings(codecs: Sequence[Codec], runs: Sequence[Run | None]) -> None:
    """Give the codecs their runs' names, and those from Python the settings that tell seeds."""
    for codec, run in zip(codecs, runs, strict=True):
        if "config" not in codec.origin and run and run.config:
            codec.origin = {**codec.origin, "config": run.config}
        if run and run.name:
            mark = EDITED if "edited_code" in codec.origin else ""
            codec.origin = {**codec.origin, "label": run.name + mark}


def note_training_images(
    codecs: Sequence[Codec], runs: Sequence[Run | None], test: FileSource, digests: Sequence[str]
) -> None:
    """Record in each codec's origin which of the test images its run was trained on."""
    known: dict[str, list[str]] = {}
    # The training set may be on another machine.
    recorded = {run: _recorded(run) for run in dict.fromkeys(runs) if run}
    for codec, run in zip(codecs, runs, strict=True):
        config = codec.origin.get("config") or {}
        homes = run.folder.record.get("code_folders", []) if run else []
        key = repr(([*map(config.get, ("loaders", "stages", *STARTS))], homes))
        if key not in known:
            known[key] = trained_on(config, test, homes)
        earlier = recorded[run] if run else set()
        names = {
            name for name, digest in zip(test.names, digests, strict=True) if digest in earlier
        }
        if found := sorted({*known[key], *names}):
            codec.origin = {**codec.origin, "trained_on": found}


def _recorded(run: Run) -> set[str]:
    """Return the digests of the images that the run's own results say it was trained on."""
    found = set()
    for _, file in run.folder.results():
        try:
            point = read_result(file).points[0]
        except InputError:
            continue
        names = point.settings.get("trained_on", ())
        found |= {row["digest"] for row in point.rows if row["name"] in names}
    return found


def _path(source: Any) -> Path | None:
    is_path = isinstance(source, str | Path) and os.path.exists(typed_path(source))
    return typed_path(source) if is_path else None


def _folder_of(codec: Codec) -> Path | None:
    """Return the run's folder in which a codec's checkpoint lies, if it does."""
    # The path is absolute, and may follow the name of an architecture.
    file = Path("/", str(codec.origin.get("source", "")).partition("/")[2])
    if file.parent.name != "checkpoints":
        return None
    run = folder_at(file.parents[1])
    is_own = run.holds(file) if isinstance(run, TrainerRun) else run.record_file.exists()
    return run.path if is_own else None
