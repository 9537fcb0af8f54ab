"""Kills a real training process at random moments, and compares the end with an unbroken run.

    python tools/kill_test.py [--kills 50] [--seed 0]

Half of the kills are SIGKILL. A checkpoint is due after every step, so many land inside a write.
One in five comes during start-up, while the folder, the checkpoint and Aim are being opened.
"""

import argparse
import collections
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

SIGNALS = [signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
SETTINGS = [
    *("model={N: 8, M: 12}", "loaders.train.crop=64", "steps_per_epoch=20", "log_every=1"),
    *("loaders.valid.crop=192", "loaders.infer={every: 4, limit: 1}", "engine.device=cpu"),
    "callbacks.ema={}",
]


def start(folder: Path, *overrides: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "compressai_runner.train", "--config", "quickstart"]
    command += [*SETTINGS, f"root={folder.parent}", f"name={folder.name}", *overrides]
    with (folder.parent / "output.txt").open("ab") as output:
        return subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)


def rows(folder: Path) -> list[dict[str, object]]:
    file = folder / "metrics.jsonl"
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    return [{k: v for k, v in json.loads(line).items() if "time" not in k} for line in lines]


def record(folder: Path) -> dict[str, object]:
    file = folder / "run.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def kill_once(folder: Path, steps: str, chance: random.Random) -> str:
    number, early = chance.choice(SIGNALS), chance.random() < 0.2
    awaited = "attempt" if early else "step"
    before = record(folder).get(awaited)
    workers = f"loaders.train.workers={chance.randrange(3)}"
    process = start(folder, steps, workers, "checkpoint_minutes=1e-9")
    while record(folder).get(awaited) == before and process.poll() is None:
        time.sleep(0.005)
    time.sleep(chance.uniform(0, 1.5))
    if process.poll() is not None:
        sys.exit(f"the run ended by itself with {process.returncode}; see {folder.parent}")
    os.killpg(process.pid, number)
    process.wait()
    if (last := folder / "checkpoints/last.pt").exists():
        torch.load(last, weights_only=True)
    return number.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # A background job ignores SIGINT, and would hand that down to a run that is still starting.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    chance, root = random.Random(arguments.seed), Path(tempfile.mkdtemp(prefix="kill-test-"))
    broken, unbroken = root / "broken", root / "unbroken"
    steps = f"steps={20 * arguments.kills + 40}"
    sent: collections.Counter[str] = collections.Counter()
    for count in range(1, arguments.kills + 1):
        sent[name := kill_once(broken, steps, chance)] += 1
        print(f"kill {count}: {name}, saved step {record(broken).get('step')}", flush=True)
    for folder in (broken, unbroken):
        if start(folder, steps).wait():
            sys.exit(f"{folder} did not finish; see {root}/output.txt")

    problems = [] if rows(broken) == rows(unbroken) else ["the metric rows differ"]
    for name in ("last.pt", "best.pt"):
        ours, theirs = (
            torch.load(folder / "checkpoints" / name, weights_only=True)["models"]["model"]
            for folder in (broken, unbroken)
        )
        if not all(torch.equal(ours[key], theirs[key]) for key in theirs):
            problems.append(f"the weights in {name} differ")
    if "warning: Aim" in (root / "output.txt").read_text():
        problems.append("Aim failed")
    if (aim_runs := len(os.listdir(root / ".aim/meta/chunks"))) != 2:
        problems.append(f"two runs made {aim_runs} Aim runs")
    print(f"{arguments.kills} kills ({dict(sent)}); the runs are in {root}")
    print("; ".join(problems) or "Weights and metric rows are identical to the unbroken run's.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
