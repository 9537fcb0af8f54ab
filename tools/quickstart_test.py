"""Trains the whole demo, and checks that it needs a fifth fewer bits than JPEG on Kodak.

    python tools/quickstart_test.py DATA

DATA holds `kodak/` (the 24 PNGs) and `curves/kodak/jpeg.json` (CompressAI's published curve). The
codec is compared with that curve, and with the one that the run measures itself. It takes about
five minutes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

LEAST_PSNR = 26
MOST_OF_JPEGS_RATE = 0.8


def means(file: Path) -> dict[str, list[float]]:
    return json.loads(file.read_text())["results"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data.resolve()
    command = [sys.executable, "-m", "compressai_runner.train", "--config", "demo"]
    kodak = f"loaders.infer={json.dumps({'path': str(data / 'kodak'), 'every': 99})}"
    anchors = {"published": means(data / "curves/kodak/jpeg.json")}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*command, kodak], cwd=folder, check=True)
        results = Path(folder, "runs/demo/eval")
        ours = means(results / "infer.json")
        anchors["measured"] = means(results / "references/infer/jpeg.json")

    (bpp,), (psnr,) = ours["bpp"], ours["psnr-rgb"]
    passed = psnr >= LEAST_PSNR
    print(f"\n{psnr:.2f} dB; the least allowed is {LEAST_PSNR}")
    for name, jpeg in anchors.items():
        share = bpp / np.exp(np.interp(psnr, jpeg["psnr-rgb"], np.log(jpeg["bpp"])))
        passed = passed and share <= MOST_OF_JPEGS_RATE
        print(f"{share:.3f} of JPEG's {name} rate; the most allowed is {MOST_OF_JPEGS_RATE}")
    sys.exit(0 if passed else "The demo falls short.")


if __name__ == "__main__":
    main()
