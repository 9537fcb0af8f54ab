"""Calls SLURM's own programs. submitit asks `sacct`, which needs an accounting database."""

import os
import subprocess

from compressai_runner.support.errors import RunError


def ask(*words: str) -> str:
    """Run a SLURM command and return its output, or raise `RunError` if it fails."""
    # Variables such as SQUEUE_STATES would hide jobs.
    own = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", env=own)
    if done.returncode:
        raise RunError(f"{words[0]} failed: {done.stderr.strip()}")
    return done.stdout
