"""Finds the Aim repo that holds some runs, and keeps `ui` and `rebuild` out of each other's way.

Nothing here imports Aim or torch until it has to, so that bad input is refused at once.
"""

import contextlib
import itertools
import re
from pathlib import Path
from typing import Any

from compressai_runner.loggers.aim_exit import limit_exit_handler
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import find_runs
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import claimed, typed_path
from compressai_runner.support.patching import patched


def is_server(repo: str) -> bool:
    """Return whether a repo is given by an address, and not by a folder."""
    return "://" in repo


def root_of(repo: str | Path) -> Path:
    """Return the folder that holds `.aim`, given that folder or `.aim` itself."""
    root = typed_path(repo).resolve()
    return root.parent if root.name == ".aim" else root


def create(root: Path) -> None:
    """Make an empty repo. Aim would start another Python for its migrations, at a second's cost."""
    import aim
    from aim.storage.structured.db import DB
    from alembic.migration import MigrationContext
    from alembic.operations import Operations
    from alembic.script import ScriptDirectory

    (root / ".aim").mkdir()
    database = DB.from_path(str(root / ".aim"))
    scripts = ScriptDirectory(str(Path(aim.__file__).parent / "storage" / "migrations"))
    with database.engine.begin() as connection:
        with Operations.context(context := MigrationContext.configure(connection)):
            for script in reversed(list(scripts.walk_revisions())):
                script.module.upgrade()
        context.stamp(scripts, "head")
    database.engine.dispose()
    with patched(database, "run_upgrades", lambda: None):  # the repo gets this very object
        aim.Repo(str(root), init=True).close()


def chunks_of(root: Path) -> Path:
    """Return the folder in which a repo has one database for each run, named by its hash."""
    return root / ".aim" / "meta" / "chunks"


def valid_hash(value: Any) -> str | None:
    """Return the value if it can be a run's hash, which Aim uses as a folder's name."""
    return value if isinstance(value, str) and re.fullmatch(r"[0-9a-f]{8,64}", value) else None


def record_at(path: Path) -> dict[str, Any]:
    """Return the record of the run in a folder, or nothing if there is none that can be read."""
    with contextlib.suppress(InputError, OSError):
        if (path / "run.json").exists():
            return RunFolder(path).read_record()
    return {}


def holder_above(path: Path) -> Path | None:
    """Return the nearest folder above `path` whose repo has any of the runs at or under `path`."""
    above = [parent for parent in path.resolve().parents if (parent / ".aim").is_dir()]
    if not above:
        return None
    hashes = [valid_hash(record_at(run.path).get("aim_hash")) for run in find_runs(path)]
    for parent, run_hash in itertools.product(above, filter(None, hashes)):
        if (chunks_of(parent) / run_hash).exists():
            return parent
    return None


def folder_behind(address: str) -> Path:
    """Return the folder in which an `aim server` keeps its repo, if this machine can read it.

    Raises:
        InputError: If the server does not answer, or its folder is on another machine.
    """
    import aim

    limit_exit_handler()
    try:
        repo = aim.Repo(address)
        client, handler = repo._client, repo._remote_repo_proxy._handler  # noqa: SLF001 (Aim has no public way)
        root = Path(client.run_instruction(-1, handler, "root_path"))
        hashes = repo.list_all_runs()
        disconnect(repo)
    except Exception:
        raise InputError(
            f"no Aim server answers at {address}. Start `aim server`, or name its repo's folder."
        ) from None
    if not (root / ".aim").is_dir() or not all((chunks_of(root) / h).exists() for h in hashes):
        raise InputError(
            f"the server at {address} keeps its repo in {root} on its own machine, and Aim's UI "
            f"reads only folders. Run `compressai-runner ui {root}` there, and forward the UI's "
            "port with `ssh -L`."
        )
    return root


def disconnect(repo: Any) -> None:
    """Close a server's repo, and all that was opened in it.

    Left to the garbage collector, each would call the server later, from any thread.
    """
    for resource in list(repo._client._resource_pool.values()):  # noqa: SLF001 (Aim has no public way)
        resource._resources.close()  # noqa: SLF001 (Aim has no public way)
    repo.close()


def in_use(root: Path, alone: bool, refusal: str) -> contextlib.AbstractContextManager[None]:
    """Lock a repo inside the block: any number of UIs share it, and a rebuild needs it alone."""
    return claimed(root / ".aim-ui.lock", refusal, shared=not alone)
