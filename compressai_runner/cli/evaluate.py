"""Score runs, checkpoints, bundles or standard codecs on images, as one curve."""

import argparse
from typing import Any

from compressai_runner.cli._models import add_model_arguments, import_user_code, path, positive
from compressai_runner.data.folders import find_images

_SOURCES = """\
sources:
  runs/first                       a run folder, which means its last.pt
  best.pt, codec.bundle            a checkpoint or a bundle; a bare checkpoint needs --model
  mbt2018:checkpoint.pth.tar       a bare checkpoint with its architecture
  zoo:mbt2018:1,2,3[:ms-ssim]      CompressAI's pretrained models
  jpeg:20,50,80  webp:  avif:  jxl:    qualities from 0 to 100
  jpeg2000:96,48,24                compression ratios"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="see below")
    parser.add_argument("--data", required=True, metavar="PATH", help="a folder, or one image")
    parser.add_argument(
        "--out", required=True, type=path, metavar="FILE.json", help="its finished rows are reused"
    )
    parser.add_argument("--name", help="the curve's name in tables and figures")
    parser.add_argument("--metrics", metavar="A,B", help="default: all that are registered")
    parser.add_argument(
        "--workers", type=positive, metavar="N", help="for standard codecs (default: all cores)"
    )
    add_model_arguments(parser, pads=True, runs=True)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _SOURCES


def run(arguments: argparse.Namespace) -> None:
    find_images(arguments.data, "infer")  # a wrong path need not wait for torch
    import_user_code(arguments)
    from compressai_runner.evaluation.evaluate import evaluate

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
    )
    count = result["data"]["count"]
    print(f"{result['name']}: {count} image{'s' * (count != 1)}. {result['description']}.")
    print(*_table(result), f"The result is in {arguments.out}", sep="\n")


def _table(result: dict[str, Any]) -> list[str]:
    hidden = ("bpp-payload", "bpp-estimate", "ms-ssim-db-rgb")
    columns = [
        [key, *("-" if value is None else f"{value:.4f}" for value in values)]
        for key, values in result["results"].items()
        if key not in hidden and any(value is not None for value in values)
    ]
    columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    sources = ["source", *(point["source"] for point in result["points"])]
    return ["  ".join(cells) for cells in zip(*columns, sources, strict=True)]
