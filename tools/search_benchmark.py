"""Measures the BD-rate that a search at encode time gains, against the seconds that it takes.

    python tools/search_benchmark.py RUN... --kodak KODAK [--steps 10 30 100] [--every N]

Each RUN is a trained run with an MSE loss. It gets two more rate points, at half and at twice its
lambda, by fine-tuning. The anchor is the same three models without a search. Those runs are kept in
--out. Seconds are of the CPU, so that other work on the machine matters little.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from compressai_runner import bd_rate, evaluate
from compressai_runner.codecs.sources import open_source


def rate_points(run: Path, out: Path, steps: int) -> list[Path]:
    """Return the run with its two neighbours, which are trained unless `out` has them."""
    config, points = yaml.safe_load((run / "config.yaml").read_text()), [run]
    for factor in (0.5, 2):
        points.append(point := out / f"{run.name}-x{factor}")
        if not (point / "checkpoints/last.pt").exists():
            changed = {key: config[key] for key in ("model", "loaders", "optimizers")} | {
                "name": point.name,
                "root": str(out),
                "steps": steps,
                "init_from": str(run / "checkpoints/last.pt"),
                "task": {"lmbda": factor * config["task"]["lmbda"]},
                "schedulers": {"net": {"warmup": 20}},
                "loggers": {"aim": None, "tensorboard": None},
            }
            out.mkdir(parents=True, exist_ok=True)
            (file := out / f"{point.name}.yaml").write_text(json.dumps(changed))
            command = [sys.executable, "-m", "compressai_runner", "train", "--config", file]
            subprocess.run(command, check=True, stdout=sys.stderr)
    return points


def measure(run: Path, images: Path, options: argparse.Namespace) -> None:
    """Print a row for each number of steps."""
    points = rate_points(run, options.out, options.tuning)
    codecs = [codec for point in points for codec in open_source(point, device="cpu")]

    def scored(steps: int | None) -> tuple[Path, float, float, float]:
        """Return the result's file, its mean rate and PSNR, and the CPU's seconds for one image."""
        file, start = options.out / f"{run.name}-search-{steps or 0}.json", time.process_time()
        file.unlink(missing_ok=True)
        rows = evaluate(codecs, images, file, metrics=["psnr-rgb"], search=steps)["images"]
        bpp, psnr = (statistics.fmean(row[key] for row in rows) for key in ("bpp", "psnr-rgb"))
        return file, bpp, psnr, (time.process_time() - start) / len(rows)

    for codec in codecs:
        codec.prepare()  # type: ignore[attr-defined]
    anchor, plain_bpp, plain_psnr, plain_seconds = scored(None)
    for steps in options.steps:
        file, bpp, psnr, seconds = scored(steps)
        gains = f"{bd_rate(anchor, file).rate:+.1f}% | {bpp / plain_bpp - 1:+.1%}"
        gains += f" | {psnr - plain_psnr:+.2f} dB | {seconds - plain_seconds:.1f}"
        print(f"| {run.name} | {steps} | {gains} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--kodak", type=Path, required=True, help="the folder of its 24 images")
    parser.add_argument("--steps", type=int, nargs="+", default=[10, 30, 100])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take each Nth image")
    parser.add_argument("--tuning", type=int, default=400, help="the steps of each fine-tuning")
    parser.add_argument("--out", type=Path, default=Path("runs/search-benchmark"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for image in sorted(options.kodak.glob("*.png"))[:: options.every]:
            Path(folder, image.name).symlink_to(image.resolve())
        print(
            "| Run | Steps | BD-rate | Bytes | PSNR | Seconds added |", "|---" * 6 + "|", sep="\n"
        )
        for run in options.runs:
            measure(run.resolve(), Path(folder), options)


if __name__ == "__main__":
    main()
