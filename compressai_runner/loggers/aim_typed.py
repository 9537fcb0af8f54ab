"""Carries what a user typed in Aim's UI from an old repo to a rebuilt one.

It reads Aim's SQLite file itself, since `aim.Repo` would write to a repo that may be damaged.
"""

import contextlib
import sqlite3
from pathlib import Path
from typing import Any

from compressai_runner.loggers import aim_status
from compressai_runner.support.console import warn

_RUN = """SELECT run.id, run.name, run.description, run.is_archived, experiment.name FROM run
    LEFT JOIN experiment ON experiment.id = experiment_id WHERE hash = ?"""
_TAGS = "SELECT name FROM tag JOIN run_tag ON tag.id = tag_id WHERE run_id = ?"
_NOTES = "SELECT content FROM note WHERE run_id = ? ORDER BY id"


def carry_over(old: Path, run: Any) -> None:
    """Give a rebuilt Aim run its name, description, experiment, tags and notes from `old`."""
    address = f"{(old / 'run_metadata.sqlite').absolute().as_uri()}?mode=ro"
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            if (row := database.execute(_RUN, [run.hash]).fetchone()) is None:
                return
            number, name, description, is_archived, experiment = row
            tags = [tag for (tag,) in database.execute(_TAGS, [number])]
            notes = [note for (note,) in database.execute(_NOTES, [number])]
    except sqlite3.Error as error:
        warn(f"what was typed in Aim for {run.name} cannot be read from {old}: {error}")
        return
    if name != f"Run: {run.hash}" and aim_status.REPLACED not in tags:  # else it is not the user's
        run.name = name
    if description:
        ours = [line for line in (run.description or "").splitlines() if line not in description]
        run.description = "\n".join([description, *ours])
    if experiment:
        run.experiment = experiment
    run.archived = bool(is_archived)
    aim_status.set_tags(run.props, [tag for tag in tags if tag not in aim_status.COLOURS])
    for note in notes:
        run.props.add_note(note)
