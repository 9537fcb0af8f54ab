"""Times the coders beside stock CompressAI, and measures a large photo's peak memory.

It prints a table with the targets. docs/benchmarks.md has the method. Leave the machine alone
meanwhile.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from coding_models import COMMAND, bundle_of
from PIL import Image

from compressai_runner import load_bundle
from compressai_runner.media.images.reading import read_image
from compressai_runner.support.console import plural
from compressai_runner.support.stopwatch import Stopwatch

Row = tuple[str, ...]
ROUND_TRIP_TARGETS = {("mbt2018", 1): "3x"}
LARGE = (6000, 4000)


@contextlib.contextmanager
def timing_transforms(model: Any) -> Iterator[Stopwatch]:
    watch = Stopwatch()
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as running:
        for part in (model.g_a, model.g_s):
            start = part.register_forward_pre_hook(
                lambda *_: running.enter_context(watch.running())
            )
            hooks.enter_context(start)
            hooks.enter_context(part.register_forward_hook(lambda *_: running.close()))
        yield watch


def stock_steps(codec: Any) -> tuple[Any, Any]:
    """Return functions that encode and decode with nothing but the model's own methods."""
    model = codec.model

    @torch.no_grad()
    def encode(pixels: torch.Tensor) -> tuple[Any, int]:
        coded = model.compress(codec.model_input(pixels))
        return coded, sum(len(string[0]) for string in coded["strings"])

    @torch.no_grad()
    def decode(coded: Any) -> torch.Tensor:
        return (model.decompress(coded["strings"], coded["shape"])["x_hat"] * 255).round().byte()

    return encode, decode


def our_steps(codec: Any) -> tuple[Any, Any]:
    def encode(pixels: torch.Tensor) -> tuple[bytes, int]:
        encoded = codec.encode(pixels)
        return encoded.data, encoded.payload_bytes

    return encode, codec.decode


def measure(bundle: Path, images: list[Path], coders: list[str]) -> dict[str, Counter[str]]:
    """Code each image with CompressAI and then with each coder. Return the totals of each."""
    codec: Any = load_bundle(bundle, device="cpu")
    codec.prepare()
    sides = {"stock": stock_steps(codec)} | {name: our_steps(codec.using(name)) for name in coders}
    for encode, decode in sides.values():  # to warm up
        decode(encode(read_image(images[0]).pixels[:, :128, :128])[0])
    totals: dict[str, Counter[str]] = {side: Counter() for side in sides}
    for image, (side, steps) in itertools.product(images, sides.items()):
        value: Any = read_image(image).pixels
        for name, step in zip(("encode", "decode"), steps, strict=True):
            with timing_transforms(codec.model) as transforms:
                start = time.perf_counter()  # which counts the runner's checks too
                value = step(value)
                seconds = time.perf_counter() - start
            totals[side].update({"whole": seconds, name: seconds - transforms.seconds})
            if name == "encode":
                value, size = value
                totals[side]["bytes"] += size
    return totals


def speed(work: Path, images: list[Path], names: list[str]) -> Iterator[Row]:
    cores = torch.get_num_threads()
    for name in names:
        bundle, is_serial = bundle_of(name, work), name in ("mbt2018", "cheng2020-anchor")
        for threads in dict.fromkeys((cores, 1)):
            torch.set_num_threads(threads)
            ours = measure(bundle, images, ["portable", "fast"])
            stock, label = ours.pop("stock"), f"`{name}`, {plural(threads, 'thread')}"
            for key in ("encode", "decode", "whole") if is_serial else ("whole",):
                gains = [stock[key] / total[key] for total in ours.values()]
                cells = [f"{g:.1f}x" if is_serial else f"{1 / g:.2f}x the time" for g in gains]
                what = "round trip" if key == "whole" else f"{key} without `g_a`, `g_s`"
                target = "10x" if key != "whole" else ROUND_TRIP_TARGETS.get((name, threads), "")
                target = target if is_serial else "1.15x the time"
                yield f"{label}: {what}", target, f"{stock[key] / len(images):.2f} s", *cells
        bpp = 8 * stock["bytes"] / len(images) / read_image(images[0]).pixels[0].numel()
        changes = (f"{total['bytes'] / stock['bytes'] - 1:+.3%}" for total in ours.values())
        yield f"`{name}`: size", "within 0.1%", f"{bpp:.2f} bpp", *changes


def memory(work: Path, images: list[Path]) -> Iterator[Row]:
    """Run each command on a mosaic of the images, and take its peak resident memory."""
    mosaic, bundle = Image.new("RGB", LARGE), bundle_of("quickstart", work)
    places = [(x, y) for y in range(0, LARGE[1], 512) for x in range(0, LARGE[0], 512)]
    for number, place in enumerate(places):
        mosaic.paste(Image.open(images[number % len(images)]), place)
    mosaic.save(photo := work / "large.png", compress_level=1)
    for name in ("large.bin", "large-decoded.png", "large.json"):
        (work / name).unlink(missing_ok=True)
    for words in (
        ["encode", bundle, photo, work / "large.bin"],
        ["decode", bundle, work / "large.bin", work / "large-decoded.png"],
        ["evaluate", bundle, "--data", photo, "--out", work / "large.json"],
    ):
        start = time.perf_counter()
        process = subprocess.Popen([*COMMAND, *words, "--device", "cpu"], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{words[0]} failed")
        found = f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB ({time.perf_counter() - start:.0f} s)"
        by_coder = ("", found) if words[0] == "evaluate" else (found, "")  # each has its default
        yield f"`{words[0]}` of 24 megapixels: peak memory", "2 GB", "", *by_coder


def main() -> None:
    timed = ["mbt2018", "cheng2020-anchor", "hyperprior", "elic"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kodak", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("runs/coding"), help="keeps the models")
    parser.add_argument("--images", type=int, default=24, help="how many of Kodak's to code")
    parser.add_argument(
        "--parts", nargs="+", choices=[*timed, "memory"], default=["memory", *timed]
    )
    arguments = parser.parse_args()
    images = sorted(p for p in arguments.kodak.iterdir() if p.suffix in (".png", ".webp"))
    print("| Measure | Target | CompressAI | `portable` | `fast` |\n|---|---|---|---|---|")
    # A child's peak starts from this process's, which is small only until it has coded something.
    parts = [memory(arguments.work, images)] if "memory" in arguments.parts else []
    names = [name for name in arguments.parts if name in timed]
    for rows in (*parts, speed(arguments.work, images[: arguments.images], names)):
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
