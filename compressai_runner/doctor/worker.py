"""The process that runs the checks: python -m compressai_runner.doctor.worker FOLDER"""

import json
import math
import os
import signal
import sys
import time
from pathlib import Path

from compressai_runner.support.allocator import without_collecting
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import write_json
from compressai_runner.support.startup import quieten_imports

_GRACE_SECONDS = 10


def main(folder: Path) -> int:
    """Run the checks for the job on standard input, and return the exit status."""
    job = json.load(sys.stdin)
    # If the supervisor is killed, this process must not keep a GPU.
    signal.alarm(max(0, math.ceil(job["deadline"] - time.time())) + _GRACE_SECONDS)
    quieten_imports()
    with without_collecting():
        from compressai_runner.doctor.checks import run_checks

    report = json.loads((folder / "report.json").read_text())
    try:
        # An error may leave CUDA unusable, so the next check gets a new process.
        return 0 if run_checks(job["source"], job["overrides"], report, folder) else 1
    except InputError as error:
        write_json(folder / "bad_input.json", str(error))
        return 0


if __name__ == "__main__":
    status = main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(status)  # all is written, and torch takes seconds to shut down
