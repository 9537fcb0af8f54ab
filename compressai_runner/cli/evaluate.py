"""Score runs, checkpoints, bundles or standard codecs on images or clips, as one curve."""

import argparse
from typing import Any

from compressai_runner.cli._models import add_model_arguments, import_user_code, positive
from compressai_runner.media.folders import check_data
from compressai_runner.support.files import typed_path

_SOURCES = """\
sources:
  runs/first                       a run folder, which means its last.pt
  best.pt, codec.bundle            a checkpoint or a bundle; a bare checkpoint needs --model
  runs/vbr:0,3,7                   only those levels of a variable-rate model
  mbt2018:checkpoint.pth.tar       a bare checkpoint with its architecture
  zoo:mbt2018:1,2,3[:ms-ssim]      CompressAI's pretrained models
  jpeg:20,50,80  webp:  avif:  jxl:    qualities from 0 to 100
  jpeg2000:96,48,24                compression ratios
  x264:22,27,32  x265:             CRFs from 1 to 51, for .yuv and .y4m clips
  mycodec:1,2,3                    a codec that a module in --import registers"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="see below")
    parser.add_argument(
        "--data", required=True, metavar="PATH", help="a folder, an image or a clip"
    )
    parser.add_argument(
        "--out",
        required=True,
        type=typed_path,
        metavar="FILE.json",
        help="its finished rows are reused",
    )
    parser.add_argument("--name", help="the curve's name in tables and figures")
    parser.add_argument("--metrics", metavar="A,B", help="default: all that are registered")
    parser.add_argument(
        "--workers", type=positive, metavar="N", help="for standard codecs (default: all cores)"
    )
    add_model_arguments(parser, pads=True, runs=True)
    video = parser.add_argument_group("video", "A run's own settings come before these defaults.")
    video.add_argument("--frames", type=positive, metavar="N", help="of each clip (default: all)")
    video.add_argument(
        "--intra-period", type=int, metavar="N", help="default: 0, for the first frame only"
    )
    video.add_argument("--matrix", help="bt709 (default), bt601 or bt2020")
    video.add_argument("--colour-range", metavar="RANGE", help="full (default) or limited")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _SOURCES


def run(arguments: argparse.Namespace) -> None:
    check_data(arguments.data)  # a wrong path need not wait for torch
    import_user_code(arguments)
    from compressai_runner.curves.result_file import read_result
    from compressai_runner.scoring.evaluate import evaluate

    result = evaluate(
        arguments.sources,
        arguments.data,
        arguments.out,
        arguments.name,
        model=arguments.model,
        metrics=(arguments.metrics or "").replace(",", " ").split() or None,
        device=arguments.device,
        pad_multiple=arguments.pad_multiple,
        workers=arguments.workers,
        frames=arguments.frames,
        intra_period=arguments.intra_period,
        matrix=arguments.matrix,
        colour_range=arguments.colour_range,
    )
    print(
        f"{result['name']}: {read_result(arguments.out).images.counted}. {result['description']}."
    )
    print(*_table(result), f"The result is in {arguments.out}", sep="\n")


def _table(result: dict[str, Any]) -> list[str]:
    hidden = ("bpp-payload", "bpp-estimate", "ms-ssim-db-rgb", "psnr-u", "psnr-v", "ms-ssim-y")
    columns = [
        [key, *("-" if value is None else f"{value:.4f}" for value in values)]
        for key, values in result["results"].items()
        if key not in hidden and any(value is not None for value in values)
    ]
    columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    sources = ["source", *(point["source"] for point in result["points"])]
    return ["  ".join(cells) for cells in zip(*columns, sources, strict=True)]
