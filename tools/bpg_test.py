"""Checks that `hevc` is within 1.4% of the published BPG curve on Kodak.

    python tools/bpg_test.py DATA

DATA holds `kodak/` (the 24 PNGs) and `curves/kodak/bpg_444_x265_ycbcr.json` (CompressAI's published
curve). The QPs span 0.11 to 1.53 bpp. Above that, its 10 bits put `hevc` further ahead of BPG. It
takes about a minute on two cores.
"""

import argparse
import json
import sys
from pathlib import Path

import bjontegaard

from compressai_runner import evaluate

MOST_PERCENT = 1.4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    bpg = json.loads((data / "curves/kodak/bpg_444_x265_ycbcr.json").read_text())["results"]
    ours = evaluate("hevc:22,32,42", data / "kodak", metrics=["psnr-rgb"])["results"]
    curves = [sorted(each[key]) for each in (bpg, ours) for key in ("bpp", "psnr-rgb")]
    gap = bjontegaard.bd_rate(*curves, "pchip", require_matching_points=False, min_overlap=0)
    print(f"BD-rate against BPG: {gap:+.2f}%; the most allowed is {MOST_PERCENT}% either way")
    sys.exit(0 if abs(gap) < MOST_PERCENT else "`hevc` no longer stands in for BPG.")


if __name__ == "__main__":
    main()
