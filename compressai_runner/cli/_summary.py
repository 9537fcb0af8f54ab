"""Prints the summary at the end of `train`, from the files in the run's folder."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from compressai_runner.config.loading import Config
from compressai_runner.curves.result.measures import NoBdRate
from compressai_runner.curves.result.result import Result
from compressai_runner.curves.result.result_file import read_result
from compressai_runner.curves.result.tuning import check_tuned_for_psnr
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.console import listed, plural


def print_summary(config: Config) -> None:
    """Print each inference result beside the reference codecs, and where to find the run."""
    folder = RunFolder(config.folder)
    for loader in config.data["loaders"]:
        if folder.result(loader).exists():
            print("", *_comparison(folder, loader), sep="\n")
        elif loader.startswith("infer"):
            print(f"\n{loader} has no result. Add phase=infer to score the run on it.")
    print(f"\nThe run is in {folder.path}")
    if best := folder.read_record().get("best"):
        print(f"best.pt is from step {best['step']}, with {best['metric']} {best['value']:.4g}")
    if rollbacks := folder.record.get("rollbacks"):
        steps = listed([str(each["step"]) for each in rollbacks])
        print(f"It diverged and rolled back {plural(len(rollbacks), 'time')}, from step {steps}")
    if aim := config.data["loggers"].get("aim"):
        root = str(aim.get("repo", config.data["root"]))
        print(f"Browse it with: {_program()} ui {shlex.quote(root)}")


def _comparison(folder: RunFolder, loader: str) -> Iterator[str]:
    from compressai_runner.curves.compare.bdrate import rate_at  # SciPy takes half a second

    result = read_result(folder.result(loader))
    step = result.points[0].settings["step"]
    yield f"{loader}: {result.images.counted} at step {step}. {result.description}."
    files = sorted(folder.reference(loader, "any").parent.glob("[!.]*.json"))
    curves = []
    for curve in (each for each in map(read_result, files) if each.is_measured_like(result)):
        try:
            check_tuned_for_psnr(curve.name, curve.points[0].settings)
            curves.append(curve)
        except NoBdRate as refusal:
            yield f"  {refusal}"
    for number, point in enumerate(result.points):
        bpp, psnr = point.means["bpp"], point.means["psnr-rgb"]
        named = (name for name in result.networks if name in point.means)
        perceptual = "".join(f", {name.upper()} {point.means[name]:.4g}" for name in named)
        rates = [(curve, rate_at(curve, psnr)) for curve in curves]
        if len(result.points) == 1:
            width = max(map(len, ["this codec", *(curve.name for curve in curves)]))
            yield f"  {'this codec':{width}}  {bpp:.4f} bpp at {psnr:.2f} dB{perceptual}"
            yield from (f"  {c.name:{width}}  {_beside(c, rate, bpp, psnr)}" for c, rate in rates)
        else:
            line = f"  level {point.settings.get('level', number)}  {bpp:.4f} bpp at {psnr:.2f} dB"
            line += perceptual
            verdicts = [f"{_verdict(bpp, rate)} than {c.name}" for c, rate in rates if rate]
            yield f"{line}: {', '.join(verdicts)}" if verdicts else line


def _beside(curve: Result, rate: float | None, bpp: float, psnr: float) -> str:
    if rate:
        return f"{rate:.4f} bpp at {psnr:.2f} dB: this codec needs {_verdict(bpp, rate)}"
    rate, quality = min(curve.pairs("psnr-rgb"), key=lambda point: abs(point[1] - psnr))
    return f"{rate:.4f} bpp at {quality:.2f} dB, its nearest setting"


def _verdict(bpp: float, rate: float) -> str:
    return f"{abs(bpp / rate - 1):.1%} {'fewer' if bpp < rate else 'more'} bits"


def _program() -> str:
    """Return a command that starts this program even if its environment is not activated."""
    script = Path(sys.executable).with_name("compressai-runner")
    if shutil.which(script.name) == str(script):
        return script.name
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m compressai_runner"
    return shlex.quote(
        os.path.relpath(script) if script.is_relative_to(Path.cwd()) else str(script)
    )
