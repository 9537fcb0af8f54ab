"""Tries the product on a GPU, in parts of under eight minutes each, the most telling first.

    python tools/gpu.py [PART ...] --photos PHOTOS --kodak KODAK --out FOLDER

It needs the product's own dependencies and pytest. A part that fails or runs out of time does not
stop the next. Each leaves its log in --out, and a line in summary.md there. The benchmark's parts
are shortened to fit; one that ran out of time goes on where it was when it is named again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any

import torch

from compressai_runner.support.files import write_json, write_text
from compressai_runner.support.processes import kill_group

REPO = Path(__file__).resolve().parents[1]
SECONDS = 470
RUNNER = [sys.executable, "-m", "compressai_runner"]
#: The benchmark's parts, with their arguments. Each reuses the runs of those before it.
BENCHMARK = {
    "step-hyperprior": "--only step --model bmshj2018-hyperprior --max-runs 3",
    "step-variants": "--only step --model bmshj2018-hyperprior",
    "step-mbt2018": "--only step --model mbt2018",
    "race-baseline": "--only race --scale 0.1 --max-runs 1",
    "race": "--only race --scale 0.1",
    "step-elic": "--only step --model elic2022-official --scale 0.3",
    "step-cheng2020": "--only step --model cheng2020-anchor --scale 0.3",
    "precision-low-rate": "--only precision --scale 0.2 --max-runs 3",
    "precision-high-rate": "--only precision --scale 0.2",
    "overhead": "--only overhead --scale 0.2",
}
PARTS = ["doctor", "tests", "run", "repeat", *BENCHMARK]

Command = list[Any]


def commands_of(part: str, options: argparse.Namespace, scratch: Path) -> list[Command]:
    if part == "doctor":
        return [[*RUNNER, "doctor", f"engine.device={options.device}"]]
    if part in ("tests", "repeat"):  # compiling twice would take much of the others' time
        which = ["-m", "gpu", "-k", "compiled_anew" if part == "repeat" else "not compiled_anew"]
        return [[sys.executable, "-m", "pytest", *which, "-v", "--tb=short", REPO / "tests"]]
    if part == "run":
        return real_run(options, scratch)
    data = ["--photos", options.photos, "--kodak", options.kodak, "--device", options.device]
    kept = ["--resume", "--out", options.out / "benchmark"]
    return [[sys.executable, REPO / "tools/benchmark.py", *BENCHMARK[part].split(), *data, *kept]]


def real_run(options: argparse.Namespace, scratch: Path) -> list[Command]:
    """The `gpu` preset with every speed-up, inference in mid-run, a resume, and a coded file."""
    held_out, half = options.kodak or "sample:test", options.steps // 2
    train = [*RUNNER, "train", "--config", "gpu", f"root={scratch}", f"steps_per_epoch={half}"]
    train += [f"loaders.train.path={options.photos or 'sample:train'}", "engine.compile=true"]
    train += [f"loaders.{name}.path={held_out}" for name in ("valid", "infer")]
    train += ["loaders.infer.every=1", f"engine.device={options.device}"]
    run, bundle, device = scratch / "gpu", scratch / "codec.bundle", ["--device", options.device]
    return [
        [*train, f"steps={options.steps}"],
        [*train, f"steps={options.steps + half}"],
        ["cp", run / "run.json", options.out],
        [*RUNNER, "evaluate", run, "--data", held_out, "--out", scratch / "result.json", *device],
        [*RUNNER, "export", run, "--out", bundle],
        [*RUNNER, "encode", bundle, REPO / "docs/report.png", scratch / "coded.bin", *device],
        [*RUNNER, "decode", bundle, scratch / "coded.bin", scratch / "decoded.png", *device],
    ]


def run_part(commands: list[Command], log: IO[str], scratch: str) -> str:
    """Run them until one fails or the time is over. Returns how it went."""
    deadline = time.monotonic() + SECONDS
    for words in ([*map(str, command)] for command in commands):
        print("$", *words, file=log, flush=True)
        variables = os.environ | {"PYTHONUNBUFFERED": "1", "TMPDIR": scratch}  # a kill leaves none
        process = subprocess.Popen(
            words, stdout=log, stderr=log, env=variables, start_new_session=True
        )
        try:
            if status := process.wait(deadline - time.monotonic()):
                return f"failed with status {status}"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            kill_group(process)
    return "passed"


def note(out: Path, part: str, outcome: str, seconds: float) -> None:
    """Add a part to the summary, beside those of earlier calls."""
    file = out / "summary.json"
    parts = json.loads(file.read_text()) if file.exists() else {}
    parts[part] = {"outcome": outcome, "seconds": round(seconds)}
    write_json(file, parts)
    rows = [f"| {name} | {each['outcome']} | {each['seconds']} |" for name, each in parts.items()]
    head = ["| Part | Outcome | Seconds |", "|---|---|---|"]
    write_text(out / "summary.md", "\n".join([*head, *rows, ""]))
    print(f"{part}: {outcome}, {seconds:.0f} s", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(PARTS)}")
    for name in ("photos", "kodak"):
        default = os.environ.get(name.upper()) or None
        parser.add_argument(f"--{name}", type=Path, default=default, help=f"or ${name.upper()}")
    default = os.environ.get("OUT") or "runs/gpu-check"
    parser.add_argument("--out", type=Path, default=default, help="or $OUT")
    parser.add_argument("--steps", type=int, default=4000, help="of the part `run`")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part '{unknown.pop()}'. Choose from: {', '.join(PARTS)}")
    # The tests would be skipped, and pass. Counting, unlike using, leaves the GPU to the parts.
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.exit(2, "torch sees no GPU. If there is one, `compressai-runner doctor` says why.\n")
    return options


def main() -> int:
    options, failures = parse_options(), 0
    options.out.mkdir(parents=True, exist_ok=True)
    for part in options.parts or PARTS:
        if part in BENCHMARK and not (options.photos and options.kodak):
            note(options.out, part, "left out: it needs PHOTOS and KODAK", 0)
            continue
        start, file = time.monotonic(), options.out / f"{part}.log"
        with tempfile.TemporaryDirectory() as scratch, file.open("w") as log:
            outcome = run_part(commands_of(part, options, Path(scratch)), log, scratch)
        print(*file.read_text(errors="replace").splitlines()[-25:], sep="\n")
        note(options.out, part, outcome, time.monotonic() - start)
        failures += outcome != "passed"
    print(f"\nThe logs and the summary are in {options.out}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
