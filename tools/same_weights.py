"""Shows that this checkout and another one train to bit-identical weights.

    python tools/same_weights.py OTHER_CHECKOUT [CASE ...] [--keep FOLDER]

For a change that should alter no number. Each checkout trains the same tiny runs, in a process of
its own and on one thread. Their `last.pt` must have the same weights, optimiser states and keys,
and their metrics must be the same but for times. The exit status is 1 if anything differs, and the
runs are then kept.

With `--keep`, the other checkout's runs stay in that folder, and are trained again only if that
checkout's source, this tool or torch has changed.

The cases use only the public API, since they must run on both checkouts.
"""

import argparse
import hashlib
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import skimage.data
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import compressai_runner

REPO = Path(__file__).resolve().parents[1]
TINY = """\
root: .
steps: 12
steps_per_epoch: 6
log_every: 1
model: {type: bmshj2018-hyperprior, N: 4, M: 6}
loaders:
  train: {path: "sample:train", crop: 64, batch_size: 2, workers: 0}
  valid: {path: ../frames, workers: 0}
schedulers: {net: {warmup: 2}}
engine: {device: cpu}
loggers: {aim: null, tensorboard: null}
callbacks: {provenance: null, pictures: null, rd_plot: null}
"""
INFER = "loaders.infer={path: ../frames, limit: 1, workers: 0}"
EMA = "callbacks.ema={decay: 0.8}"


def train(*overrides: str) -> None:
    compressai_runner.run_config(compressai_runner.load_config("../tiny.yaml", overrides))


def soap() -> None:
    train("optimizers.net={type: soap, lr: 3e-3}", "steps=24", INFER)


def ema_with_accumulation() -> None:
    train(EMA, "accumulate=3", "optimizers.net={type: adam, lr: 1e-3}")


def stages() -> None:
    train(
        EMA,
        "steps=null",
        "stages.first={steps: 8}",
        "stages.second={steps: 7, task: {lmbda: 0.05}, freeze: [g_a], accumulate: 2}",
    )


def extending() -> None:
    train(EMA, "steps=8")
    train(EMA, "steps=15")


def target_bpp() -> None:
    train("task.target_bpp=0.1", "steps=24")


def variable_rate() -> None:
    model = "model={type: bmshj2018-hyperprior-vbr, N: 4, M: 6}"
    train(model, "task={type: variable_rate, levels: [0, 3, 7]}", INFER)


def adversarial() -> None:
    train(
        "task={type: adversarial, weight: 0.1}",
        "models.discriminator={type: patch-discriminator, width: 4}",
        "optimizers.discriminator={type: adam, lr: 2e-4}",
    )


def video() -> None:
    train(
        f"model={{type: '{REPO}/tests/small_ssf.py:Small', width: 4}}",
        "task={type: video}",
        "loaders.train={path: ../frames, frames: 2, crop: 128, batch_size: 1}",
        "loaders.valid.frames=2",
        "loaders.infer={path: ../frames, frames: 3, workers: 0}",
        "steps=4",
    )


def stock_catalyst() -> None:
    from catalyst import dl

    torch.manual_seed(0)
    x = torch.randn(50, 4)
    data = TensorDataset(x, (x.sum(1) > 0).long())
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    compressai_runner.BaseRunner().train(
        model=model,
        criterion=nn.CrossEntropyLoss(),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        loaders={"train": DataLoader(data, 8, shuffle=True), "valid": DataLoader(data, 16)},
        callbacks={
            "criterion": dl.CriterionCallback("logits", "targets", "loss"),
            "backward": dl.BackwardCallback("loss"),
            "optimizer": dl.OptimizerCallback("loss"),
            "scheduler": dl.SchedulerCallback(),
            "accuracy": dl.AccuracyCallback("logits", "targets"),
            "provenance": None,
        },
        loggers={"tensorboard": None},
        num_epochs=3,
        log_every=1,
        logdir="run",
        cpu=True,
    )


class Ruin:
    """Spoils the decoder at step 30: first to a high loss, and after the rollback to NaN."""

    def __init__(self) -> None:
        self.factors = [4.0, math.nan]

    def before_step(self, runner: Any) -> None:
        if runner.step == 30 and self.factors:
            factor = self.factors.pop(0)
            with torch.no_grad():
                for parameter in runner.model_module.g_s.parameters():
                    parameter.mul_(factor)


def rollback() -> None:
    short = "steps=40", "steps_per_epoch=12", "divergence.patience=4"
    train(*short, EMA, "name=run", "callbacks.ruin={type: same_weights.Ruin}")
    rollbacks = json.loads(Path("run/run.json").read_text())["rollbacks"]
    assert len(rollbacks) == 2, f"the run should roll back twice: {rollbacks}"


def init_from_and_load_from() -> None:
    train(EMA, "name=parent", "steps=6")
    train(EMA, "name=tuned", "steps=6", "init_from=parent", "task.lmbda=0.05")
    train(EMA, "name=branch", "load_from=parent")


CASES: dict[str, Callable[[], None]] = {
    case.__name__: case
    for case in (
        soap,
        ema_with_accumulation,
        stages,
        extending,
        target_bpp,
        variable_rate,
        adversarial,
        video,
        stock_catalyst,
        rollback,
        init_from_and_load_from,
    )
}


def train_cases(checkout: str, *names: str) -> None:
    """Train each case in a new folder of its name. One that fails leaves `error.txt` there."""
    imported = Path(compressai_runner.__file__).parents[1]
    if imported != Path(checkout):  # an installed copy would be compared with itself
        sys.exit(f"compressai_runner came from {imported}, and not from {checkout}")
    home = Path.cwd()
    Path("tiny.yaml").write_text(TINY)
    Path("frames").mkdir(exist_ok=True)
    for n in range(3):
        piece = skimage.data.astronaut()[60 + n : 188 + n, 150 + 2 * n : 278 + 2 * n]
        Image.fromarray(piece).save(f"frames/{n}.png")
    for name in names:
        shutil.rmtree(home / name, ignore_errors=True)
        (home / name).mkdir()
        os.chdir(home / name)
        try:
            CASES[name]()
        except Exception as error:
            traceback.print_exc()
            (home / name / "error.txt").write_text(repr(error))
        else:
            (home / name / "done").touch()


def start(checkout: Path, folder: Path, names: list[str]) -> subprocess.Popen:
    """Start the process that trains these cases with a checkout's code."""
    folder.mkdir(parents=True, exist_ok=True)
    variables = {
        "PYTHONPATH": os.pathsep.join([str(checkout), str(REPO / "tools")]),
        "COMPRESSAI_RUNNER_CACHE": str(folder / "cache"),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "DRY_RUN": "",
    }
    program = "import sys, same_weights; same_weights.train_cases(*sys.argv[1:])"
    with (folder / "output.log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, "-c", program, checkout, *names],
            cwd=folder,
            env=os.environ | variables,
            stdout=log,
            stderr=log,
        )


def digest(checkout: Path) -> str:
    """Return a name that changes with whatever decides a checkout's runs on this machine."""
    files = [Path(__file__), REPO / "tests/small_ssf.py"]
    files += sorted(checkout.glob("compressai_runner/**/*.py"))
    files += sorted(checkout.glob("conf/**/*.yaml"))
    content = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(content + torch.__version__.encode()).hexdigest()[:12]


def leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each leaf, in a form that is equal only if all bits are."""
    if isinstance(tree, dict | list | tuple) and tree:
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, f"{path}/{key}")
    elif isinstance(tree, torch.Tensor):
        bits = tree.contiguous().flatten().view(torch.uint8).numpy().tobytes()
        yield path, (tree.dtype, tree.shape, bits)
    else:
        yield path, repr(tree)


def outcome(case: Path) -> dict[str, dict[str, Any]]:
    """Return what is compared of a case's runs: for each part, its values by path."""
    parts: dict[str, dict[str, Any]] = {"weights": {}, "optimisers": {}, "metrics": {}, "keys": {}}
    for file in sorted(case.glob("*/checkpoints/last.pt")):
        run, checkpoint = file.parents[1], torch.load(file, weights_only=True)
        for key in ("models", "training_weights"):
            parts["weights"].update(leaves(checkpoint.get(key), f"{run.name}/{key}"))
        parts["optimisers"].update(leaves(checkpoint.get("optimizers"), run.name))
        rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        untimed = [{key: row[key] for key in row if "time" not in key} for row in rows]
        parts["metrics"].update(leaves(untimed, run.name))
        if "hparams" in checkpoint:
            checkpoint["hparams"] = None  # a copy of the config, which may spell out more defaults
        parts["keys"].update((path, None) for path, _ in leaves(checkpoint, run.name))
    return parts


def compare(here: Path, other: Path) -> tuple[bool, str]:
    """Return whether a case came out the same in both checkouts, and a line that says so."""
    for case in (here, other):
        if (error := case / "error.txt").exists():
            return False, f"FAILED in {case.parent}: {error.read_text()}"
    ours, theirs = outcome(here), outcome(other)
    faults = []
    for part, a in ours.items():
        b = theirs[part]
        if not a:
            return False, f"FAILED: it left no {part}"
        if unlike := [path for path in a | b if a.get(path, "absent") != b.get(path, "absent")]:
            faults.append(f"{part} ({len(unlike)} of {len(a | b)}, first {unlike[0]})")
    if faults:
        return False, f"DIFFERENT {'; '.join(faults)}"
    return True, "same " + ", ".join(f"{part} ({len(ours[part])})" for part in ours)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, metavar="OTHER_CHECKOUT")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the other's runs")
    options = parser.parse_intermixed_args()
    other, names = options.other.resolve(), list(dict.fromkeys(options.cases or CASES))
    if not (other / "compressai_runner/__init__.py").is_file():
        parser.error(f"{other} is not a checkout of compressai_runner")
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}. Choose from {', '.join(CASES)}")

    folder = Path(tempfile.mkdtemp(prefix="same-weights-"))
    ours = folder / "this"
    theirs = options.keep.resolve() / digest(other) if options.keep else folder / "other"
    processes = {ours: start(REPO, ours, names)}
    if missing := [name for name in names if not (theirs / name / "done").exists()]:
        processes[theirs] = start(other, theirs, missing)
    statuses = {side: process.wait() for side, process in processes.items()}
    for side, status in statuses.items():
        if status:
            sys.exit(f"A process ended with status {status}. See {side / 'output.log'}")

    verdicts = []
    for name in names:
        same, line = compare(ours / name, theirs / name)
        print(f"{name:24} {line}")
        verdicts.append(same)
    if not all(verdicts):
        print(f"The runs and their output are in {ours} and {theirs}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
