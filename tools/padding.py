"""Measures which padding suits the models that are trained here.

    python tools/padding.py --photos PHOTOS --held-out HELD_OUT --kodak KODAK

It trains three small architectures, and codes two sets with each side and mode: held-out photos,
and crops of Kodak whose sides are no multiples of 64. The rate is that of the whole file, with its
note of the padding. A run that was stopped goes on. docs/benchmarks.md has the figures.
"""

import argparse
import itertools
import random
from pathlib import Path

from PIL import Image

from compressai_runner import CompressionRunner, evaluate
from compressai_runner.media.padding import MODES, SIDES

LMBDA = 0.013
IMAGES = 12
# Each model with its optimiser.
MODELS = {
    "bmshj2018-hyperprior": ({"N": 32, "M": 48}, {"type": "soap", "lr": 3e-3}),
    "cheng2020-anchor": ({"N": 24}, {"type": "soap", "lr": 3e-3}),
    "lapped-dct": ({"N": 32, "M": 320}, {"type": "adam", "lr": 5e-3}),
}


def make_sets(options: argparse.Namespace) -> list[Path]:
    held_out, crops = options.out / "held-out", options.out / "kodak-crops"
    held_out.mkdir(parents=True, exist_ok=True)
    crops.mkdir(exist_ok=True)
    for file in sorted(options.held_out.iterdir())[:IMAGES]:
        Image.open(file).save(held_out / f"{file.stem}.png")
    draw = random.Random(0)
    sides = [side for side in range(257, 448) if side % 64]
    for file in sorted(options.kodak.glob("*.png"))[::2]:
        width, height = draw.choices(sides, k=2)
        Image.open(file).crop((32, 32, 32 + width, 32 + height)).save(crops / file.name)
    return [held_out, crops]


def train(options: argparse.Namespace, name: str) -> Path:
    size, optimizer = MODELS[name]
    photos = {"path": str(options.photos), "crop": 128, "batch_size": 3, "workers": 0}
    CompressionRunner().train(
        model={"type": name, **size},
        task={"type": "image", "lmbda": LMBDA},
        loaders={"train": photos},
        optimizer={"net": optimizer, "aux": {"type": "adam", "lr": 1e-2}},
        scheduler={"net": {"type": "warmup_decay", "warmup": 50}},
        callbacks=dict.fromkeys(["provenance", "pictures", "rd_plot"]),
        loggers={"tensorboard": None},
        steps=options.steps,
        seed=0,
        logdir=options.out / name,
    )
    return options.out / name


def score(run: Path, data: Path, side: str, mode: str) -> str:
    """The mean rate-distortion loss, bpp and PSNR, as the cells of a table."""
    result = evaluate(run, data, model=run.name, metrics=["psnr-rgb"], pad_side=side, pad_mode=mode)
    rows = result["images"]
    losses = [row["bpp"] + LMBDA * 255**2 * 10 ** (-row["psnr-rgb"] / 10) for row in rows]
    (bpp,), (psnr,) = result["results"]["bpp"], result["results"]["psnr-rgb"]
    return f"{sum(losses) / len(losses):.3f} | {bpp:.3f} | {psnr:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--held-out", type=Path, required=True)
    parser.add_argument("--kodak", type=Path, required=True, help="the 24 PNGs")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("runs/padding"))
    options = parser.parse_args()
    sets = make_sets(options)
    runs = [train(options, name) for name in MODELS]
    print("\n| Model | Images | Side | Mode | Loss | bpp | PSNR |\n" + "|---" * 7 + "|")
    for run, data, side, mode in itertools.product(runs, sets, SIDES, MODES):
        cells = score(run, data, side, mode)
        print(f"| {run.name} | {data.name} | {side} | {mode} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
