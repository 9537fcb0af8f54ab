"""Writes compressai_runner/curves/anchors.json from a folder of published curves.

    python tools/build_anchors.py CURVES

CURVES holds the folders of CompressAI's results (kodak, clic2020-professional, uvg, ...), and
`lalic` with those of sjtu-medialab/RwkvCompress.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compressai_runner.curves import anchors
from compressai_runner.curves.read.curve_files import figures_digest, read_curve_file
from compressai_runner.curves.result.result import Result

FORMAT_VERSION = 1
COMPRESSAI = "github.com/InterDigitalInc/CompressAI"
LALIC = "github.com/sjtu-medialab/RwkvCompress"
CLASSICAL = {
    "vtm": ("VTM", "vtm", "VTM 9.1"),
    "hm": ("HM", "hm", "HM"),
    "bpg": ("BPG", "bpg_444_x265_ycbcr", "BPG 0.9.8, x265, 4:4:4"),
    "av1": ("AV1", "av1", "AV1"),
    "jpeg": ("JPEG", "jpeg", "Pillow 7.1.2"),
    "webp": ("WebP", "webp", "Pillow 7.1.2"),
    "jpeg2000": ("JPEG 2000", "jpeg2000", "FFmpeg 3.4.6"),
}


# The settings are those of CompressAI's scripts for video; its files record none.
MEASURED = {"frames": None, "matrix": "bt709", "colour_range": "full"}
VIDEO = {
    "x264": ("x264", "x264-medium-tune-zerolatency", "x264 medium, FFmpeg 3.4.8", 250),
    "x265": ("x265", "x265-medium-tune-zerolatency", "x265 medium, FFmpeg 3.4.8", 250),
    "ssf2020": ("ssf2020", "ssf2020-mse-ans-vimeo", "The zoo's ssf2020", 0),
}


def video_settings(name: str) -> dict[str, Any]:
    return {"video": {"intra_period": VIDEO[name][3], **MEASURED}} if name in VIDEO else {}


def wanted(folder: Path) -> Iterator[tuple[str, str, str, str, str]]:
    """Name, title, file, what the rate counts, and source."""
    for name, (title, file, tool) in CLASSICAL.items():
        yield name, title, f"kodak/{file}.json", "file", f"{tool}, measured by {COMPRESSAI}"
    for file in ("tecnick", "clicproval"):
        yield "vtm", "VTM", f"lalic/{file}-vtm91.json", "file", f"VTM 9.1, measured by {LALIC}"
    for loss, suffix in (("mse", ""), ("ms-ssim", "-ms-ssim")):
        title = " [MS-SSIM]" if suffix else ""
        source = f"arXiv:2203.10886, as listed by {COMPRESSAI}"
        yield (
            f"elic{suffix}",
            f"ELIC{title}",
            f"kodak/paper-elic2022_{loss}.json",
            "unstated",
            source,
        )
        for path in sorted(folder.glob(f"kodak/compressai-*_{loss}_cuda.json")):
            model = path.name.removeprefix("compressai-").partition("_")[0]
            source = f"The zoo of {COMPRESSAI}"
            yield model + suffix, model + title, f"kodak/{path.name}", "payload", source
    for name, (title, file, tool, _) in VIDEO.items():
        yield name, title, f"uvg/{file}.json", "file", f"{tool}, measured by {COMPRESSAI}"
    source = f"VTM 15.0, low delay, measured by {COMPRESSAI}"
    yield "vtm", "VTM", "uvg/VTM-v15.0-lowdelay.json", "file", source
    source = f"Agustsson et al., CVPR 2020, as listed by {COMPRESSAI}"
    yield "ssf2020-paper", "ssf2020 (paper)", "uvg/ssf2020-from-authors.json", "unstated", source


def figures(curve: Result) -> dict[str, list[float]]:
    """Rate and quality to 7 digits. Times are left out: they are of another machine."""
    left_out = ("mse-rgb", "psnr-yuv-611")  # the second follows from the planes' PSNRs
    keys = [curve.rate_key, *(name for name in curve.metrics if name not in left_out)]
    points = sorted((point.means for point in curve.points), key=lambda means: means[keys[0]])
    return {key: [float(f"{p[key]:.7g}") for p in points] for key in keys}


def build(folder: Path) -> dict[str, Any]:
    files = {file.relative_to(folder).as_posix(): file for file in folder.glob("*/*.json")}
    curves = {name: read_curve_file(file)[0] for name, file in files.items()}
    digests = defaultdict(set)
    for curve in curves.values():
        digests[curve.images.standard].add(figures_digest([point.means for point in curve.points]))
    entries = [
        {"name": name, "title": title, "images": curves[file].images.standard, "rate": rate}
        | {"source": source, "file": Path(file).name, "points": figures(curves[file])}
        | video_settings(name)
        for name, title, file, rate, source in wanted(folder)
    ]
    known = {name: sorted(digests[name]) for name in sorted(filter(None, digests))}
    return {"format_version": FORMAT_VERSION, "anchors": entries, "digests": known}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", type=Path)
    parser.add_argument("--out", type=Path, default=Path(anchors.__file__).with_suffix(".json"))
    arguments = parser.parse_args()
    data = build(arguments.curves)
    # An anchor to a line, so that a diff shows which one changed.
    entries = ",\n  ".join(map(json.dumps, data["anchors"]))
    digests = ",\n  ".join(f'"{name}": {json.dumps(d)}' for name, d in data["digests"].items())
    arguments.out.write_text(
        f'{{"format_version": {FORMAT_VERSION},\n "anchors": [\n  {entries}\n ],\n'
        f' "digests": {{\n  {digests}\n }}\n}}\n'
    )


if __name__ == "__main__":
    main()
