"""Measures how a run's start grows with its number of training images, and prints a table.

Each figure is of a whole `train` command of one step. docs/benchmarks.md has the method.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import skimage.data
from PIL import Image

SIDE = 32
DISTINCT = 1000
TEST_IMAGES = 24
#: A set so small that its start is the runner's own.
BASELINE = 20
CONFIG = f"""\
steps: 1
model: {{type: bmshj2018-factorized, N: 4, M: 4}}
loaders:
  train: {{path: train, crop: {SIDE}, batch_size: 4, workers: 0}}
  valid: {{path: ../test}}
engine: {{device: cpu}}
loggers: {{aim: null, tensorboard: null}}
callbacks: {{provenance: null}}
"""
STARTS = {
    "No cache, first start": False,
    "No cache, second start": False,
    "Cache, first start": True,
    "Cache, second start": True,
}


def write_pieces(folder: Path, photo: Image.Image, count: int) -> list[Path]:
    folder.mkdir()
    files = [folder / f"{number}.png" for number in range(count)]
    for number, file in enumerate(files):
        left, top = number % 40 * 11, number // 40 * 11
        photo.crop((left, top, left + SIDE, top + SIDE)).save(file)
    return files


def link_set(folder: Path, pieces: list[Path], count: int) -> None:
    """A hundred images to a subfolder."""
    for number in range(count):
        subfolder = folder / f"{number // 100:05d}"
        if number % 100 == 0:
            subfolder.mkdir(parents=True)
        os.link(pieces[number % len(pieces)], subfolder / f"{number:07d}.png")


def start(work: Path, name: str, cache: bool) -> tuple[float, float]:
    """CPU seconds, and peak resident megabytes."""
    command = [sys.executable, "-m", "compressai_runner.train", "--config", "../scale.yaml"]
    command += [f"name={name}", f"loaders.train.cache={cache}"]
    variables = os.environ | {"COMPRESSAI_RUNNER_CACHE": "cache", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=work, env=variables, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs=2, default=[20_000, 200_000], metavar="N")
    small, large = parser.parse_args().images
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "scale.yaml").write_text(CONFIG)
        pieces = write_pieces(root / "pieces", Image.fromarray(skimage.data.coffee()), DISTINCT)
        write_pieces(root / "test", Image.fromarray(skimage.data.astronaut()), TEST_IMAGES)
        for count in (BASELINE, small, large):
            link_set(root / str(count) / "train", pieces, count)
            for number, (title, cache) in enumerate(STARTS.items()):
                found[title, count] = start(root / str(count), f"run{number}", cache)
    print(f"| | {BASELINE} images | {small:,} | {large:,} | Ratio |\n|---|---|---|---|---|")
    for title in STARTS:
        figures = [found[title, count] for count in (BASELINE, small, large)]
        cells = [f"{seconds:.1f} s, {megabytes:,.0f} MB" for seconds, megabytes in figures]
        (t1, m1), (t2, m2) = figures[1:]
        print(f"| {title} | {' | '.join(cells)} | {t2 / t1:.1f}, {m2 / m1:.2f} |")


if __name__ == "__main__":
    main()
