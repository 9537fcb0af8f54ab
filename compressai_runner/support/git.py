"""Reads a folder's git state. Where there is no diff, it says why."""

import os
import subprocess
import threading
from pathlib import Path

MAX_BYTES = 2_000_000
MAX_SECONDS = 20
# Source code and configs. Shell scripts, notes and notebooks are where passwords get pasted.
_SOURCE = (
    *("py", "pyi", "pyx", "pxd", "c", "cc", "cpp", "h", "hpp", "cu", "cuh", "rs"),
    *("yaml", "yml", "toml", "json", "ini", "cfg", "gin"),
)


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return None
    deadline = threading.Timer(MAX_SECONDS, process.kill)
    deadline.start()
    with process:
        assert process.stdout is not None
        output = process.stdout.read(MAX_BYTES)
        if len(output) == MAX_BYTES:
            process.kill()
    deadline.cancel()
    text = output.decode(errors="replace")
    if process.returncode < 0 or len(output) == MAX_BYTES:
        return f"{text}\n[cut after {MAX_BYTES:,} bytes or {MAX_SECONDS} seconds]\n"
    return text if process.returncode == 0 else None


def tracks(file: Path) -> bool:
    """Return whether git tracks the file.

    Being inside a repo is not enough: a package in a `.venv` may be, without being a checkout.
    """
    return _git(file.parent, "ls-files", "--error-unmatch", "--", file.name) is not None


def obstacle(folder: Path) -> str | None:
    """Return why git cannot read a folder, if it cannot. It may find no repo, or distrust one."""
    command = ["git", "rev-parse", "--show-toplevel"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=MAX_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"git cannot be run: {error}"
    said = done.stderr.decode(errors="replace").partition("\n")[0].removeprefix("fatal: ")
    return f"git says: {said}" if done.returncode else None


def report(folder: Path, whole: bool) -> str:
    """Return the commit and status as comment lines, followed by a patch for `git apply`.

    Unless `whole`, the patch is of source code and configs, and the status alone names the rest.
    Where there is no patch, the last line says why.
    """
    if reason := obstacle(folder):
        return f"# No diff, since {reason}\n"
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    facts = {
        "repository": _git(folder, "rev-parse", "--show-toplevel"),
        "commit": commit or "none yet",
        "branch": _git(folder, "branch", "--show-current"),
        "remote": _git(folder, "remote", "get-url", "origin"),
    }
    lines = [f"{name}: {value.strip()}" for name, value in facts.items() if value]
    lines += (_git(folder, "status", "--short") or "").splitlines()
    base = commit or _git(folder, "hash-object", "-t", "tree", os.devnull) or ""
    plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")
    files = [] if whole else [f":(top,icase)*.{suffix}" for suffix in _SOURCE]
    diff = _git(folder, "diff", *plain, base.strip(), "--", *files)
    if diff is None:
        lines.append("No diff, since `git diff` failed.")
    elif not diff:
        kind = "file" if whole else "source file or config"
        lines.append(f"No diff, since no tracked {kind} differs from this commit.")
    return "".join(f"# {line}\n" for line in lines) + (diff or "")
