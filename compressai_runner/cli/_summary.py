"""What a run says at its end, read from its folder."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from compressai_runner.config.loading import Config
from compressai_runner.curves.result_file import Result, read_result
from compressai_runner.scoring.references import is_reference_for, rate_at, references_for
from compressai_runner.scoring.results import counted
from compressai_runner.store.run_folder import RunFolder


def print_summary(config: Config) -> None:
    folder = RunFolder(config.folder)
    for loader in config.data["loaders"]:
        if folder.result(loader).exists():
            print("", *_comparison(folder, loader), sep="\n")
        elif loader.startswith("infer"):
            print(f"\n{loader} has no result. Add phase=infer to score the run on it.")
    print(f"\nThe run is in {folder.path}")
    if best := folder.read_record().get("best"):
        print(f"best.pt is from step {best['step']}, with {best['metric']} {best['value']:.4g}")
    if aim := config.data["loggers"].get("aim"):
        root = str(aim.get("repo", config.data["root"]))
        print(f"Browse it with: {_program()} ui {shlex.quote(root)}")


def _comparison(folder: RunFolder, loader: str) -> Iterator[str]:
    result = read_result(folder.result(loader))
    step = result["points"][0]["step"]
    yield f"{loader}: {counted(result)} at step {step}. {result['description']}."
    files = {codec: folder.reference(loader, codec) for codec in references_for(result)}
    curves = {codec: read_result(file) for codec, file in files.items() if file.exists()}
    curves = {codec: curve for codec, curve in curves.items() if is_reference_for(curve, result)}
    pairs = list(zip(result["results"]["bpp"], result["results"]["psnr-rgb"], strict=True))
    if len(pairs) == 1:
        yield from _one_point(*pairs[0], curves)
        return
    for number, (point, (bpp, psnr)) in enumerate(zip(result["points"], pairs, strict=True)):
        rates = {codec: rate_at(curve, psnr) for codec, curve in curves.items()}
        verdicts = [f"{_verdict(bpp, rate)} than {codec}" for codec, rate in rates.items() if rate]
        line = f"  level {point.get('level', number)}  {bpp:.4f} bpp at {psnr:.2f} dB"
        yield f"{line}: {', '.join(verdicts)}" if verdicts else line


def _verdict(bpp: float, rate: float) -> str:
    return f"{abs(bpp / rate - 1):.1%} {'fewer' if bpp < rate else 'more'} bits"


def _one_point(bpp: float, psnr: float, curves: dict[str, Result]) -> Iterator[str]:
    yield f"  this codec  {bpp:.4f} bpp at {psnr:.2f} dB"
    for codec, curve in curves.items():
        if rate := rate_at(curve, psnr):
            verdict = _verdict(bpp, rate)
            yield f"  {codec:10}  {rate:.4f} bpp at {psnr:.2f} dB: this codec needs {verdict}"
        else:
            points = zip(curve["results"]["bpp"], curve["results"]["psnr-rgb"], strict=True)
            rate, quality = min(points, key=lambda point: abs(point[1] - psnr))
            yield f"  {codec:10}  {rate:.4f} bpp at {quality:.2f} dB, its nearest setting"


def _program() -> str:
    """A command that works in the user's shell, where this environment may not be active."""
    script = Path(sys.executable).with_name("compressai-runner")
    if shutil.which(script.name) == str(script):
        return script.name
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m compressai_runner"
    return shlex.quote(
        os.path.relpath(script) if script.is_relative_to(Path.cwd()) else str(script)
    )
