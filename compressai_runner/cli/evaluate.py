"""Score runs, checkpoints, bundles or standard codecs as one curve, or a whole study."""

import argparse
import json
from typing import Any

import compressai_runner
from compressai_runner.cli._options import (
    SEARCH_FLAGS,
    SOURCE_FLAGS,
    VIDEO_FLAGS,
    add_shared,
    after_imports,
    positive,
)
from compressai_runner.curves.compare.settings import described_samples
from compressai_runner.curves.result.measures import is_of_a_band
from compressai_runner.curves.result.result_file import our_result
from compressai_runner.media.folders import check_data
from compressai_runner.store.runs import is_study
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import to_json, typed_path

_SOURCES = """\
sources:
  runs/first                       a run folder, which means its last.pt
  runs/study                       a study, whose variants are reported, unless --out is FILE.json
  best.pt, codec.bundle            a checkpoint or a bundle; a bare checkpoint needs --model
  runs/vbr:0,3,7                   only those levels of a variable-rate model
  mbt2018:checkpoint.pth.tar       a bare checkpoint with its architecture
  zoo:mbt2018:1,2,3[:ms-ssim]      CompressAI's pretrained models
  zoo:mbt2018-vbr[:0,3,7]          its variable-rate ones, at all levels or at those
  jpeg:20,50,80  webp:  avif:  jxl:    qualities from 0 to 100
  jpeg2000:96,48,24                compression ratios; it takes any --channels and --peak
  hevc:22,27,32                    QPs from 0 to 51: intra coding of images by x265
  vtm:22,27,32:path=FOLDER         QPs from 0 to 63, for your own build of VTM
  command:1,2,3:template=FILE      any other outside encoder of images
  x264:22,27,32  x265:             CRFs from 1 to 51, for .yuv and .y4m clips
  avif:20,50:speed=4,tune=ssim     a standard codec with options
  x265:preset=slow                 the same, at the codec's usual numbers
  mycodec:1,2,3                    a codec that a module in --import registers"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add: Any = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="see below")
    add("--data", required=True, metavar="PATH", help="a folder, an image or a clip")
    out = "its rows are reused; a study needs none, or takes a folder for its report"
    add("--out", type=typed_path, metavar="FILE.json", help=out)
    add("--name", help="the curve's name in tables and figures")
    add(
        "--metrics",
        metavar="A,B",
        help="such as ms-ssim,lpips,dists,fid,kid,vmaf (default: all that are registered)",
    )
    add("--workers", type=positive, metavar="N", help="for standard codecs (default: all cores)")
    add("--keep", type=typed_path, metavar="FOLDER", help="for each bitstream and decoded picture")
    add_shared(parser, *SOURCE_FLAGS, "--device", "--coder", *SEARCH_FLAGS, "--force")
    video = parser.add_argument_group("video", "A run's own settings come before these defaults.")
    add_shared(video, *VIDEO_FLAGS)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _SOURCES


def run(arguments: argparse.Namespace) -> None:
    check_data(arguments.data)  # a wrong path need not wait for torch
    first, out = typed_path(arguments.sources[0]), arguments.out
    is_file = out and (out.suffix.lower() == ".json" or (out.exists() and not out.is_dir()))
    is_of_study = len(arguments.sources) == 1 and is_study(first) and not is_file
    if not out and not is_of_study:
        raise InputError("name a file for the result, as in --out result.json.")
    options = after_imports(arguments)
    options["metrics"] = (arguments.metrics or "").replace(",", " ").split() or None
    if is_of_study:
        compressai_runner.evaluate_study(options.pop("sources")[0], **options)
        return
    content = compressai_runner.evaluate(**options)
    result = our_result(json.loads(to_json(content)), arguments.out)
    print(f"{result.name}: {result.images.counted}. {result.description}.")
    if result.samples:
        print(f"Measured with {described_samples(result)}.")
    print(*_table(result.as_json()), sep="\n")
    for name, facts in result.networks.items():
        print(f"{name}: {facts['network']} ({facts['weights']}).", facts.get("note", ""))
    if coders := result.coders:
        print(f"Coded and timed with {coders}.")
    if arguments.keep:
        print(f"The bitstreams and decoded pictures are in {arguments.keep}")
        if "float32" in coders and not arguments.coder:
            print("For bitstreams that decode on another machine too, add --coder portable")
    print(f"The result is in {arguments.out}")


def _table(result: dict[str, Any]) -> list[str]:
    hidden = ["bpp-payload", "bpp-estimate", "ms-ssim-db-rgb", "psnr-u", "psnr-v", "ms-ssim-y"]
    hidden += ["ms-ssim-db", *filter(is_of_a_band, result["results"])]
    columns = [
        [key, *("-" if value is None else f"{value:.4f}" for value in values)]
        for key, values in result["results"].items()
        if key not in hidden and any(value is not None for value in values)
    ]
    columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    sources = ["source", *(point["source"] for point in result["points"])]
    return ["  ".join(cells) for cells in zip(*columns, sources, strict=True)]
