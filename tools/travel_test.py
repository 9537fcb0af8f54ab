"""Encodes Kodak here and decodes it in other processes, and prints how many files survive.

Each file is decoded with other vector instructions, and by each Python in --python, which may have
another release of torch. Those encode too, for this one to decode. With a GPU, so does that. The
table also gives how far the decoders' values moved, beside the margin that the files keep. It exits
with 1 if a portable file fails.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from coding_models import bundle_of

from compressai_runner import load_bundle
from compressai_runner.codecs.codec import UndecodableError
from compressai_runner.codecs.learned.coding.margin import MARGIN
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.second_process import OTHER_ARITHMETIC
from compressai_runner.media.images.reading import read_image

#: A place to code: a Python, a device, and variables for its environment.
Place = tuple[str, str, dict[str, str]]
HERE: Place = sys.executable, "cpu", {}


def work(action: str, bundle: str, device: str, folder: str, *images: str) -> None:
    """Encode the images into the folder, or else read its files. Save what decoding them gives."""
    codec: Any = load_bundle(bundle, device=device, coder=None if action == "decode" else action)
    codec.prepare()
    for number, image in enumerate(images):
        file = Path(folder, f"{number}.bin")
        if action != "decode":
            file.write_bytes(codec.encode(read_image(Path(image)).pixels).data)
        codec.decisions = [torch.zeros(1, dtype=torch.float64)]
        try:
            found = {
                "pixels": codec.decode(file.read_bytes()),
                "values": torch.cat(codec.decisions),
            }
        except UndecodableError:
            found = {}
        torch.save(found, file.with_suffix(".there" if action == "decode" else ".here"))


def run(place: Place, action: str, bundle: Path, folder: str, images: list[Path]) -> None:
    python, device, variables = place
    words = [python, __file__, "--work-on", action, bundle, device, folder, *images]
    subprocess.run(list(map(str, words)), env=os.environ | variables, check=True)


def compare(folder: str, count: int) -> tuple[int, str]:
    """Return how many files decoded, and the table's cells for them."""
    decoded, moved, levels, shifted = 0, 0.0, 0, 0
    for number in range(count):
        here, there = (torch.load(Path(folder, f"{number}.{end}")) for end in ("here", "there"))
        shifted += container.unpack(Path(folder, f"{number}.bin").read_bytes()).scheme.shift > 0
        if here and there:
            decoded += 1
            moved = max(moved, (here["values"] - there["values"]).abs().max().item())
            levels = max(levels, (here["pixels"].int() - there["pixels"]).abs().max().item())
    return decoded, f"{decoded} of {count} | {moved:.0e} | {levels} | {shifted}"


def torch_of(python: str) -> str:
    words = [python, "-c", "import torch; print(torch.__version__.split('+')[0])"]
    return f"torch {subprocess.check_output(words, text=True).strip()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="*", type=Path, help="default: four that it trains")
    parser.add_argument("--kodak", type=Path, required=True, help="or other images")
    parser.add_argument("--work", type=Path, default=Path("runs/coding"), help="keeps the models")
    parser.add_argument("--python", action="append", default=[], help="with this package too")
    parser.add_argument("--coder", default="portable", help="`fast` shows what float32 does")
    arguments = parser.parse_args()
    images = sorted(p for p in arguments.kodak.iterdir() if p.suffix in (".png", ".webp"))
    names = ("hyperprior", "mbt2018", "cheng2020-anchor", "elic")
    others: dict[str, Place] = {torch_of(each): (each, "cpu", {}) for each in arguments.python}
    others |= {"the GPU": (sys.executable, "cuda", {})} if torch.cuda.is_available() else {}
    plain: Place = sys.executable, "cpu", OTHER_ARITHMETIC
    trips = [("here", HERE, {"other instructions": plain, **others})]
    trips += [(name, place, {"here": HERE}) for name, place in others.items()]
    print(f"Here is {torch_of(sys.executable)}, on the CPU. The margin is {MARGIN:.0e}.\n")
    print("| Bundle | From | To | Decoded | Values moved by | Pixels moved by | Shifted files |")
    print("|---" * 7 + "|")
    failures = 0
    for bundle in arguments.bundles or [bundle_of(name, arguments.work) for name in names]:
        for origin, start, ends in trips:
            with tempfile.TemporaryDirectory() as folder:
                run(start, arguments.coder, bundle, folder, images)
                for name, end in ends.items():
                    run(end, "decode", bundle, folder, images)
                    decoded, cells = compare(folder, len(images))
                    failures += len(images) - decoded
                    print(f"| {bundle.stem} | {origin} | {name} | {cells} |", flush=True)
    return int(failures > 0 and arguments.coder == "portable")


if __name__ == "__main__":
    sys.exit(work(*sys.argv[2:]) if sys.argv[1:2] == ["--work-on"] else main())
