"""Measures how far each speed-up lies from the plain step, where nothing is wrong.

    python tools/tolerances.py --photos PHOTOS [--device cuda]

The tolerances in training/step/distance.py rest on these figures, which docs/benchmarks.md gives.
Each is the largest that a run's own check recorded, over several batches, before and after some
training.
"""

import argparse
import contextlib
import io
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

from compressai_runner import CompressionRunner
from compressai_runner.models.speed import fast
from compressai_runner.support.console import percent

HYPERPRIOR = {"type": "bmshj2018-hyperprior", "N": 32, "M": 48}
#: Each model, with its task and the side of its crops.
CASES = {
    "hyperprior": (HYPERPRIOR, {"lmbda": 0.18}, 128),
    "elic": (
        {"type": "elic2022-official", "N": 16, "M": 32, "groups": [8, 24]},
        {"lmbda": 0.045},
        64,
    ),
    "mbt2018": ({"type": "mbt2018", "N": 32, "M": 48}, {"lmbda": 0.013}, 64),
    "cheng2020": ({"type": "cheng2020-anchor", "N": 24}, {"lmbda": 0.013}, 64),
    "ms-ssim": (HYPERPRIOR, {"lmbda": 8.73, "distortion": "ms-ssim"}, 192),
}
#: Each column, with the engine's settings and the check that it reads.
COLUMNS = {
    "fast layers": ({}, "fast_layers"),
    "bf16": ({"precision": "bf16"}, "precision"),
    "fp16": ({"precision": "fp16"}, "precision"),
    "compiled": ({"compile": True}, "compile"),
    "compiled, bf16": ({"compile": True, "precision": "bf16"}, "compile"),
}


def train(options: argparse.Namespace, case: str, folder: Path, engine: Any, **more: Any) -> Any:
    """The run's checks, from its run.json."""
    model, task, crop = CASES[case]
    loader = {"path": str(options.photos), "crop": crop, "batch_size": 4, "workers": 0}
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        CompressionRunner().train(
            model=model,
            task={"type": "image", **task},
            loaders={"train": loader},
            optimizer={"net": {"type": "soap", "lr": 3e-3}, "aux": "adam"},
            scheduler={"net": {"type": "warmup_decay", "warmup": 50}},
            callbacks={"provenance": None},
            loggers={"tensorboard": None},
            engine={"device": options.device, "precision": "fp32", "compile": False} | engine,
            logdir=folder,
            **more,
        )
    return json.loads((folder / "run.json").read_text())["engine"]["checks"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--no-compile", action="store_true", help="it takes most of the time")
    options = parser.parse_args()
    fast.PACKING_DEVICES = ("cpu", "cuda")  # the first and last layer, as a GPU computes them
    columns = {n: c for n, c in COLUMNS.items() if not (options.no_compile and "compiled" in n)}
    print(f"| Loss; worst layer; share of the tolerance | {' | '.join(columns)} |")
    print("|---" * (len(columns) + 1) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in itertools.count())
        for case in options.only:
            train(options, case, trained := next(folders), {}, steps=400)
            for state, weights in {"new": None, "trained": trained}.items():
                cells = []
                for engine, key in columns.values():
                    found = [
                        train(
                            options, case, next(folders), engine, steps=1, seed=n, init_from=weights
                        )[key]
                        for n in range(1 if key == "compile" else 4)
                    ]
                    worst = (max(each.get(k, 0) for each in found) for k in ("loss", "gradient"))
                    problems = [each["problem"] for each in found if each["problem"]]
                    share = max(each.get("share_of_tolerance", 0) for each in found)
                    cells.append("; ".join([*map(percent, worst), f"{share:.2f}", *problems[:1]]))
                print(f"| {case}, {state} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
