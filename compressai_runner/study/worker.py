"""A member's process: how it is started, and what it does.

Its config comes through the environment, so that secrets reach no file, and so that a config file
edited meanwhile changes nothing. Its standard input is a pipe that nobody writes to. When that
closes, because whoever started it says so or has been killed, it saves and exits.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path

from compressai_runner.config.loading import Config
from compressai_runner.config.references import Reference
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import SEARCH_FILE
from compressai_runner.study.pruning import Judge, Pruned
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.files import locked
from compressai_runner.support.secrets import redact
from compressai_runner.support.startup import TORCH_VARIABLES, quieten_imports

VARIABLE = "COMPRESSAI_RUNNER_MEMBER"
_MODULE = "compressai_runner.study.worker"
# After SIGTERM, torchrun would kill its ranks in 30 s, whatever time the cluster gives them.
_PATIENT_TORCHRUN = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"}


def packed(config: Config, code: Mapping[str, str | None]) -> dict[str, str]:
    """Return the environment variable that carries the arguments of `work` to its process."""
    parts = [code, config.data, config.origins, str(config.file), config.references]
    return {VARIABLE: json.dumps(parts)}


def start(log: Path, variables: Mapping[str, str], torchrun: Sequence[str]) -> subprocess.Popen:
    """Start a member's process, with its output appended to `log`.

    `torchrun` holds torchrun's options, and is empty for a member with one rank.
    """
    through = ["-m", "torch.distributed.run", *torchrun] if torchrun else []
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, *through, "-m", _MODULE, log.stem],  # the name is for `ps`
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**TORCH_VARIABLES, **_PATIENT_TORCHRUN, **os.environ, **variables},
            start_new_session=True,  # a Ctrl-C is for the sweep, which passes it on once
        )


def on_one_node(ranks: int) -> list[str]:
    """Return torchrun's options for this many ranks on one node, or none for a single rank."""
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return options if ranks > 1 else []


def ask_to_stop(process: subprocess.Popen) -> None:
    """Tell a member's process to save and exit, by closing its standard input."""
    assert process.stdin is not None
    process.stdin.close()


def _stop_when_alone() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def work(config: Config, code: Mapping[str, str | None]) -> int:
    """Run the member, and return an exit status. The sweep reads the line that starts `error:`.

    It trains only if each stage's code still has the digest that the sweep found, which is `code`.
    """
    try:
        from compressai_runner.experiment import run_checked

        if (lock := RunFolder(config.folder).lock).exists():
            with locked(lock, wait=True):  # the process of a killed sweep may still be saving
                pass
        callbacks = {"_judge": Judge()} if (config.folder.parent / SEARCH_FILE).exists() else {}
        run_checked(config, {} if config.data["phase"] == "infer" else code, callbacks)
    except Pruned:
        pass
    except Exception as error:
        known = isinstance(error, InputError | RunError)
        trace = "" if known else traceback.format_exc()
        summary = str(error) if known else f"{type(error).__name__}: {error}"
        print(redact(f"{trace}error: {summary}", config.data), file=sys.stderr)
        return 1
    return 0


def _main() -> int:
    threading.Thread(target=_stop_when_alone, daemon=True).start()
    code, data, origins, file, references = json.loads(os.environ.pop(VARIABLE))
    quieten_imports()
    return work(Config(data, origins, Path(file), [Reference(*each) for each in references]), code)


if __name__ == "__main__":
    sys.exit(_main())
