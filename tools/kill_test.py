"""Puts a real run through kills and other faults, and compares its end with an unbroken run's.

    python tools/kill_test.py [--kills 50] [--ranks 1] [--races 4] [--seed 0]

Each start of the run meets one fault, at a random moment. In half of them a checkpoint is due after
every step, so many kills land inside a write. Both runs also diverge, at the same batches, and are
ruined by their very last step. With several ranks, rank 1 rounds as another machine would. At the
end, several `encode` commands race for one name.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import skimage.data
import torch
from PIL import Image

MOST_SECONDS_TO_END = 60
SETTINGS = [
    *("model={type: net.Net, N: 8, M: 12}", "steps_per_epoch=20", "log_every=1"),
    *("loaders.train={path: train, crop: 64, batch_size: 4}", "loaders.valid={path: valid}"),
    *("loaders.infer={path: valid, every: 10, limit: 1}", "engine.device=cpu", "callbacks.ema={}"),
    *("callbacks.troubles=troubles.Troubles", "divergence.tries=1000"),
]
NET = "from compressai.models import ScaleHyperprior\n\nclass Net(ScaleHyperprior):\n    pass\n"
TROUBLES = '''
import math, os

class Troubles:
    """Ruins the decoder at certain batches, and tells the tool where the run is."""

    def on_reset(self, runner):
        self.tell(runner)

    def before_step(self, runner):
        batch = runner._session.feeds.places()["train"]["samples"] // 4
        if factor := {70: 4, 150: math.nan}.get(batch % 430):
            for parameter in runner.model_module.g_s.parameters():
                parameter.data.mul_(factor)

    def after_step(self, runner):
        rollbacks = runner._session.guard.recovery.rollbacks
        if runner.step == runner.total_steps and all(r["step"] != runner.step for r in rollbacks):
            for parameter in runner.model_module.g_s.parameters():
                parameter.data.mul_(2)
        self.tell(runner)

    def tell(self, runner):
        with open(f"rank{runner.engine.process_index}.txt", "a") as file:
            print(os.getpid(), runner.step, file=file)

    on_rollback = tell
'''


class Attempt:
    """One start of a run, in the current folder."""

    def __init__(self, name: str, ranks: int, *overrides: str, is_read: bool = False) -> None:
        self.folder, self.ranks = Path("runs", name), ranks
        for file in Path().glob("rank*.txt"):
            file.unlink()
        command = [sys.executable, *launcher(ranks), "-m", "compressai_runner.train"]
        command += ["--config", "quickstart", *SETTINGS, f"name={name}", *overrides]
        reader, writer = os.pipe()  # a start prints far less than a pipe holds
        self.stdout = os.fdopen(reader, "rb")
        with open("errors.txt", "wb") as errors:
            stdout = writer if is_read else subprocess.DEVNULL
            self.process = subprocess.Popen(
                command, stdout=stdout, stderr=errors, start_new_session=True
            )
        os.close(writer)

    def told(self, rank: int = 0) -> list[list[int]]:
        """Return the process id and the step, for the start and for each step since."""
        file = Path(f"rank{rank}.txt")
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [[*map(int, line.split())] for line in lines]

    def wait_for_steps(self, count: int) -> None:
        """Wait for that many more steps, or with 0 until the run's folder is about to be opened."""
        goal = max(1, len(self.told())) + count
        while any(len(self.told(rank)) < goal for rank in range(self.ranks)):
            require(self.process.poll() is None, f"it ended by itself: {self.process.returncode}")
            time.sleep(0.005)

    def rank(self, chance: random.Random) -> psutil.Process:
        return psutil.Process(self.told(chance.randrange(self.ranks))[0][0])

    def kill(self) -> None:
        family = psutil.Process(self.process.pid).children(recursive=True)
        self.process.kill()
        for each in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        psutil.wait_procs(family, timeout=2)

    def end(self, saves: bool = False, says: str = "") -> None:
        """Wait for the end. With `saves`, no step may be lost."""
        try:
            require(self.process.wait(MOST_SECONDS_TO_END) != 0, "it ended with status 0")
        except subprocess.TimeoutExpired:
            self.kill()
            require(False, "it did not end")
        self.stdout.close()
        errors = Path("errors.txt").read_text()
        require(says in errors, f"it did not say '{says}'")
        require("warning: Aim" not in errors or says == "error:", "Aim failed")
        require("Traceback" not in errors or self.ranks > 1, "it gave a traceback")  # torchrun's
        if (last := self.folder / "checkpoints/last.pt").exists() or saves:
            step = torch.load(last, weights_only=True)["step"]
            require(not saves or step == self.told()[-1][1], "it lost steps")


def launcher(ranks: int) -> list[str]:
    """Return Python's arguments that start these ranks, each as another Python."""
    if ranks == 1:
        return []
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    unlike = '[ $RANK = 1 ] && export MKL_CBWR=COMPATIBLE ATEN_CPU_CAPABILITY=default; exec "$@"'
    each = ["--no-python", "sh", "-c", unlike, "-", sys.executable]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *each]


def require(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"{problem}; see {Path('errors.txt').resolve()}")


# Faults that meet a running attempt, and see it to its end.


def killed(attempt: Attempt, chance: random.Random) -> None:
    attempt.kill()
    attempt.end()


def one_rank_killed(attempt: Attempt, chance: random.Random) -> None:
    attempt.rank(chance).kill()
    attempt.end()


def signalled(attempt: Attempt, chance: random.Random) -> None:
    number = chance.choice([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
    to_rank = number == signal.SIGUSR1  # which torchrun does not pass on
    os.killpg(os.getpgid(attempt.rank(chance).pid if to_rank else attempt.process.pid), number)
    attempt.end(saves=True)


def stdout_closed(attempt: Attempt, chance: random.Random) -> None:
    attempt.stdout.close()
    attempt.wait_for_steps(21)  # each epoch prints
    signalled(attempt, chance)


def worker_killed(attempt: Attempt, chance: random.Random) -> None:
    chance.choice(attempt.rank(chance).children()).kill()
    attempt.wait_for_steps(10)
    signalled(attempt, chance)


def folder_gone(name: str) -> Callable[[Attempt, random.Random], None]:
    def fault(attempt: Attempt, chance: random.Random) -> None:
        os.rename(name, "away")
        attempt.end(saves=True, says="error: ")
        os.rename("away", name)

    return fault


def disk_full(attempt: Attempt, chance: random.Random) -> None:
    resource.prlimit(attempt.told()[0][0], resource.RLIMIT_FSIZE, (100_000, 100_000))
    attempt.end(says="error:")


WHILE_RUNNING = {
    **dict.fromkeys(["kill -9", "kill -9 while starting"], killed),
    "kill -9 of one rank": one_rank_killed,
    "a signal": signalled,
    "stdout closed": stdout_closed,
    "a worker killed": worker_killed,
    "validation images gone": folder_gone("valid"),
    "training images gone": folder_gone("train"),
    "disk full": disk_full,
}


# Faults that come between two attempts, each with what the second must say.


def zero_cache(folder: Path) -> None:
    for file in Path("cache").rglob("*.pixels"):
        file.write_bytes(bytes(file.stat().st_size))


def edit_source(folder: Path) -> None:
    Path("net.py").write_text(f"{Path('net.py').read_text()}    edited = True\n")


def cut_checkpoint(folder: Path) -> None:
    content = (last := folder / "checkpoints/last.pt").read_bytes()
    last.unlink()  # other checkpoints are links to it
    last.write_bytes(content[:1000])


BETWEEN: dict[str, tuple[Callable[[Path], Any], str]] = {
    "cache zeroed": (zero_cache, "cache"),
    "source edited": (edit_source, "net.py has changed"),
    "run.json emptied": (lambda folder: (folder / "run.json").write_text(""), "is rebuilt"),
    "last.pt deleted": (lambda folder: (folder / "checkpoints/last.pt").unlink(), "is missing"),
    "last.pt cut short": (cut_checkpoint, "is damaged"),
}
MIX = [*WHILE_RUNNING, *BETWEEN, *["kill -9"] * 3, *["a signal"] * 2]


def suffer(name: str, ranks: int, steps: str, chance: random.Random) -> None:
    """Start the run, and let it meet one fault."""
    said = ""
    if name in BETWEEN:
        damage, said = BETWEEN[name]
        damage(Path("runs/broken"))
    reads_files = name in ("a worker killed", "training images gone")
    cache = name in ("cache zeroed", "stdout closed") or (not reads_files and chance.random() < 0.5)
    workers = 2 if name == "a worker killed" else chance.randrange(3)
    minutes = chance.choice([1e-9, 10])
    loader = f"loaders.train={{workers: {workers}, cache: {cache}}}"
    attempt = Attempt("broken", ranks, steps, loader, f"checkpoint_minutes={minutes}", is_read=True)
    is_early = name == "kill -9 while starting"
    attempt.wait_for_steps(0 if is_early else chance.randint(1, 8))
    time.sleep(chance.uniform(0, 1.5 if is_early else 0.2))
    WHILE_RUNNING.get(name, signalled)(attempt, chance)
    require(said in Path("errors.txt").read_text(), f"it did not say '{said}'")


def prepare(root: Path) -> None:
    os.chdir(root)
    os.environ |= {"COMPRESSAI_RUNNER_CACHE": str(root / "cache"), "OMP_NUM_THREADS": "1"}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    Path("net.py").write_text(NET)
    Path("troubles.py").write_text(TROUBLES)
    photos = {"train": (skimage.data.coffee(), 12), "valid": (skimage.data.astronaut(), 2)}
    for name, (photo, count) in photos.items():
        Path(name).mkdir()
        for n in range(count):
            Image.fromarray(photo[16 * n :, 32 * n :][:192, :192]).save(f"{name}/{n}.png")


def outcome(folder: Path) -> dict[str, Any]:
    """Return all that must not depend on the faults."""
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    found = {"metric rows": [{k: v for k, v in row.items() if "time" not in k} for row in rows]}
    record = json.loads((folder / "run.json").read_text())
    found |= {key: record[key] for key in ("status", "rollbacks", "best")}
    for name in ("last.pt", "best.pt"):
        weights = torch.load(folder / "checkpoints" / name, weights_only=True)["models"]["model"]
        found[name] = [value.tolist() for value in weights.values()]
    return found


def problems_at_the_end() -> list[str]:
    ours, theirs = outcome(Path("runs/broken")), outcome(Path("runs/unbroken"))
    problems = [f"the runs differ in {key}" for key in ours if ours[key] != theirs[key]]
    psnr = [row["psnr"] for row in ours["metric rows"] if row["loader"] == "valid"]
    print(f"{len(ours['rollbacks'])} rollbacks; valid.psnr {psnr[-1]:.2f}, at best {max(psnr):.2f}")
    if psnr[-1] < max(psnr) - 1 or not ours["rollbacks"]:
        problems.append("a divergence was not undone")
    if ours["rollbacks"][-1:] and ours["rollbacks"][-1]["step"] != ours["metric rows"][-1]["step"]:
        problems.append("the ruin by the last step was not undone")
    if (aim_runs := len(os.listdir("runs/.aim/meta/chunks"))) != 2:
        problems.append(f"two runs made {aim_runs} Aim runs")
    return problems


def problems_in_races(count: int, chance: random.Random) -> list[str]:
    """Let commands encode different photos to one name, while they are paused and killed."""
    command, photos = [sys.executable, "-m", "compressai_runner"], [f"{n}.png" for n in range(3)]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    export = ["export", "runs/unbroken", "--out", "codec.bundle", "--with-code", "--edited-code"]
    encode = [*command, "encode", "--run-code", "codec.bundle"]
    for each in ([*command, *export], [*encode, "train", "alone"]):
        subprocess.run(each, check=True, stdout=subprocess.DEVNULL)
    alone = [Path("alone", photo).with_suffix(".bin").read_bytes() for photo in photos]
    problems, ends = [], collections.Counter[int]()
    for number in range(count):
        out = Path(f"race-{number}/photo.bin")
        writers = [subprocess.Popen([*encode, f"train/{p}", out], **quiet) for p in photos]
        # The first to get as far as its file waits there for the others, or dies there.
        while not any(out.parent.glob(".photo.bin.partial*")) and writers[0].poll() is None:
            pass
        victim = next((w for w in writers if _has_open(w, ".partial")), chance.choice(writers))
        victim.send_signal(signal.SIGKILL if number % 2 else signal.SIGSTOP)
        for writer in writers:
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may wait for the paused one
                writer.wait(0 if writer is victim else 20)
        victim.send_signal(signal.SIGCONT)
        statuses, content = [writer.wait() for writer in writers], out.read_bytes()
        ends.update(statuses)
        expected = [0 if content == own else 2 for own in alone]
        is_right = all(s in (e, -signal.SIGKILL) for s, e in zip(statuses, expected, strict=True))
        if content not in alone or not is_right:
            problems.append(f"{out} is not the file of the one writer that succeeded: {statuses}")
    print(f"{count} races of {len(photos)} writers; their exit statuses: {dict(ends)}")
    return problems


def _has_open(process: subprocess.Popen, name: str) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(name in file.path for file in psutil.Process(process.pid).open_files())
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50, help="how many faults of all kinds")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--races", type=int, default=4, help="how often writers race for a name")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # A background job ignores these, and would hand that down to the run.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    prepare(root := Path(tempfile.mkdtemp(prefix="kill-test-")))
    chance, steps = random.Random(arguments.seed), f"steps={20 * arguments.kills + 100}"
    rounds = (chance.sample(MIX, len(MIX)) for _ in range(arguments.kills))
    # The first two leave a cache, and a checkpoint to fall back to.
    faults = ["a signal", "stdout closed", *(name for each in rounds for name in each)]
    for count, name in enumerate(faults := faults[: arguments.kills], 1):
        print(f"fault {count}: {name}", flush=True)
        suffer(name, arguments.ranks, steps, chance)
    for name in ("broken", "unbroken"):
        require(not Attempt(name, arguments.ranks, steps).process.wait(), f"{name} did not finish")
    problems = problems_at_the_end() + problems_in_races(arguments.races, chance)
    print(f"{dict(collections.Counter(faults))}; the runs are in {root}")
    print("; ".join(problems) or "Weights, rollbacks and metric rows equal the unbroken run's.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
