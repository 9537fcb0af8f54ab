"""Makes the bundles on which coding is measured, where the user brings none.

They have the zoo's sizes, which set the times, and a few minutes of training, so that their latents
and scales vary as a real codec's do. They are no good as codecs.
"""

import subprocess
import sys
from pathlib import Path

import yaml

MODELS = {
    "hyperprior": {"type": "bmshj2018-hyperprior", "N": 128, "M": 192},
    "mbt2018": {"type": "mbt2018", "N": 192, "M": 192},
    "cheng2020-anchor": {"type": "cheng2020-anchor", "N": 128},
    "elic": {"type": "elic2022-official", "N": 192, "M": 320},
    "quickstart": {"type": "bmshj2018-hyperprior", "N": 32, "M": 48},
}
COMMAND = [sys.executable, "-m", "compressai_runner"]


def bundle_of(name: str, work: Path) -> Path:
    """Return the bundle of one of `MODELS` in the folder `work`, after training it if need be."""
    if not (bundle := work / f"{name}.bundle").exists():
        config = {
            "name": name,
            "root": str(work / "runs"),
            "steps": 400,
            "model": MODELS[name],
            "task": {"lmbda": 0.013},
            "loaders": {"train": {"path": "sample:train", "crop": 128, "batch_size": 1}},
            "optimizers": {"net": {"type": "adam", "lr": 2e-4}},
            "loggers": {"aim": None, "tensorboard": None},
        }
        work.mkdir(parents=True, exist_ok=True)
        (file := work / f"{name}.yaml").write_text(yaml.safe_dump(config))
        subprocess.run([*COMMAND, "train", "--config", file], check=True, stdout=sys.stderr)
        export = ["export", work / "runs" / name, "--out", bundle]
        subprocess.run([*COMMAND, *export], check=True, stdout=sys.stderr)
    return bundle
