"""What logging and resuming cost in a run ten times the usual length.

    python tools/long_run.py

The default run has 100,000 steps, a row of metrics every 100, and a checkpoint every 1,000. This
takes only the steps that are logged, with a tiny model, so what it times is mostly bookkeeping:
as many rows, checkpoints and inferences as in the real run, through every default logger.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import skimage.data
from PIL import Image

CONFIG = """\
log_every: 1
steps_per_epoch: 10
model: {type: bmshj2018-factorized, N: 4, M: 4}
optimizers: {net: {type: adam}}
engine: {device: cpu}
loaders:
  train: {path: photo.png, crop: 64, batch_size: 1}
  valid: {path: photo.png}
  infer: {path: photo.png}
"""
ROWS_PER_EPOCH = 10


def train(folder: Path, epochs: int) -> tuple[float, float]:
    """The seconds of CPU time, which other work on the machine hardly changes, and the peak MB."""
    command = [sys.executable, "-m", "compressai_runner.train", "--config", "run.yaml"]
    command.append(f"steps={epochs * ROWS_PER_EPOCH}")
    env = os.environ | {"OMP_NUM_THREADS": "1", "COMPRESSAI_RUNNER_CACHE": str(folder / "cache")}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "log").read_text())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure(epochs: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "run.yaml").write_text(CONFIG)
        Image.fromarray(skimage.data.astronaut()[64:128, 192:256]).save(folder / "photo.png")
        seconds, memory = train(folder, epochs)
        run = folder / "runs" / "run"
        assert json.loads((run / "run.json").read_text())["epoch"] == epochs
        files = [file for file in (folder / "runs").rglob("*") if file.is_file()]
        return {
            "CPU seconds of the whole run": seconds,
            "Peak memory, MB": memory,
            "Run folder and Aim repo, MB": sum(file.stat().st_size for file in files) / 1e6,
            "last.pt, MB": (run / "checkpoints" / "last.pt").stat().st_size / 1e6,
            "CPU seconds to resume, train an epoch and end": train(folder, epochs + 1)[0],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100, help="of the shorter run; default: 100")
    epochs = parser.parse_args().epochs
    usual, long = measure(epochs), measure(10 * epochs)
    print(f"| | {epochs:,} epochs | {10 * epochs:,} epochs | Ratio |\n|---|---|---|---|")
    for name in usual:
        print(
            f"| {name} | {usual[name]:,.2f} | {long[name]:,.2f} | {long[name] / usual[name]:.1f} |"
        )


if __name__ == "__main__":
    main()
