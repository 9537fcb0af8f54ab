"""Makes a new Aim repo from the run folders."""

import contextlib
import os
import shlex
import time
from datetime import datetime
from pathlib import Path

from compressai_runner.loggers.aim_history import replay
from compressai_runner.loggers.aim_repo import holder_above, in_use
from compressai_runner.loggers.aim_run import AimRun
from compressai_runner.loggers.aim_typed import carry_over
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import find_runs
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import write_json


def rebuild(root: Path) -> None:
    """Make a new Aim repo from the runs under `root`, and keep the old one under another name."""
    if not (folders := list(find_runs(root))):
        raise InputError(f"there are no runs in {root}. Name the folder that holds them.")
    if not (root / ".aim").exists() and (holder := holder_above(root)):
        raise InputError(
            f"the runs in {root} belong to the Aim repo of {holder}, and a second repo would have "
            f"them twice. Run: compressai-runner rebuild {shlex.quote(os.path.relpath(holder))}"
        )
    refusal = f"a UI or another rebuild is open on {root}. End it first: it would lose its repo."
    with in_use(root, True, refusal), contextlib.ExitStack() as claims:
        for folder in folders:  # a live run would go on writing to the old repo
            claims.enter_context(folder.claimed())
        kept = None
        if (root / ".aim").exists():
            kept = root / f".aim-until-{time.strftime('%Y%m%d-%H%M%S')}"
            (root / ".aim").rename(kept)
            say(f"The old repo is kept as {kept}.")
        for folder in folders:
            _add(folder, root, kept)
            say(f"Added {folder.path}.")


def _add(folder: RunFolder, root: Path, old: Path | None) -> None:
    """Add a run with the hash and the dates that it had, so that links to it keep working."""
    record = folder.record
    name, known = record.get("aim_name") or record["name"], record.get("aim_hash")
    run = AimRun(str(root), record.get("aim_experiment"), name, folder, known)
    try:
        if known and run.run.hash != known:  # a copy, which has not run under its own name yet
            run.run.name = name = run.location
        replay(folder, run)
        if record.get("status") == "running":  # but we hold its lock
            run.status(record | {"status": "killed"})
        if old:
            carry_over(old, run.run)
    finally:
        run.close(datetime.fromisoformat(record["updated"]) if "updated" in record else None)
    facts = {"aim_hash": run.run.hash, "aim_name": name, "aim_folder": run.location}
    write_json(folder.path / "run.json", record | facts)  # `note` would change its date
