"""Measures the runner beside the loop of CompressAI's example script, on the same photos.

It writes table.md, results.json and time_to_quality.png into --out. docs/benchmarks.md explains
each measure. Leave the machine alone meanwhile. With --resume, it keeps the rows and the runs that
--out has from this hardware, so that it can be done in parts.
"""

import argparse
import contextlib
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from PIL import Image

from compressai_runner.data.workers import cores
from compressai_runner.support.files import write_json, write_text
from compressai_runner.support.startup import TORCH_VARIABLES

Row = tuple[str, str, str]
HYPERPRIOR = "bmshj2018-hyperprior"


@dataclass(frozen=True)
class Plan:
    #: Each model whose step is timed, with the speed-up that it should reach.
    models: list[tuple[dict[str, Any], float]]
    batch: dict[str, int]
    #: Steps in each timed stretch. The first stretch is warm-up.
    window: int
    #: The race: its preset, what both sides train, and the lengths of their runs.
    preset: str
    race: dict[str, Any]
    baseline_steps: int
    our_steps: tuple[int, ...]
    measures: tuple[str, ...]


PLANS = {
    "cpu": Plan(
        models=[({"type": HYPERPRIOR, "N": 64, "M": 96}, 1.3)],
        batch={"batch_size": 8, "crop": 128},
        window=10,
        preset="quickstart",
        race={"model": {"type": HYPERPRIOR, "N": 32, "M": 48}, "lmbda": 0.0035,
              "batch_size": 3, "crop": 128},
        baseline_steps=10_000,
        our_steps=(25, 50, 100, 200, 1000),
        measures=("step", "race"),
    ),
    "cuda": Plan(
        models=[
            ({"type": HYPERPRIOR, "N": 128, "M": 192}, 6),
            ({"type": "mbt2018", "N": 192, "M": 320}, 3),
            ({"type": "cheng2020-anchor", "N": 192}, 3),
            ({"type": "elic2022-official", "N": 192, "M": 320}, 3),
        ],
        batch={"batch_size": 16, "crop": 256},
        window=100,
        preset="gpu",
        race={"model": {"type": HYPERPRIOR, "N": 128, "M": 192}, "lmbda": 0.013,
              "batch_size": 16, "crop": 256},
        baseline_steps=50_000,
        our_steps=(300, 700, 1500, 5000, 20_000),
        measures=("step", "race", "precision", "overhead"),
    ),
}  # fmt: skip


class EnoughRuns(Exception):
    """As many were made as --max-runs allows."""


class Results:
    """The runs and the table's rows, which are on disk as soon as they are known."""

    def __init__(self, out: Path, title: str, resume: bool) -> None:
        self.out, self.title, file = out, title, out / "results.json"
        earlier = json.loads(file.read_text()) if resume and file.exists() else {}
        earlier = earlier if earlier.get("hardware") == title else {}
        self.runs: dict[str, Any] = earlier.get("runs", {})
        self.rows: dict[str, Row] = earlier.get("rows", {})

    def table(self) -> str:
        head = [self.title, "", "| Measure | Target | Measured |", "|---|---|---|"]
        return "\n".join([*head, *(f"| {' | '.join(row)} |" for row in self.rows.values())]) + "\n"

    def save(self) -> None:
        write_text(self.out / "table.md", self.table())
        everything = {"hardware": self.title, "rows": self.rows, "runs": self.runs}
        write_json(self.out / "results.json", everything)


class Bench:
    def __init__(self, options: argparse.Namespace, work: Path, results: Results) -> None:
        self.options, self.work, self.plan = options, work, PLANS[options.device]
        self.results = results
        self._asked: Counter[str] = Counter()
        self._made = 0
        (work / "photos/train").mkdir(parents=True)
        files = [
            f for f in sorted(options.photos.rglob("*")) if f.suffix.lower() in (".png", ".jpg")
        ]
        for number, file in enumerate(files):
            if (copy := work / f"photos/train/{number}.png").suffix == file.suffix.lower():
                copy.symlink_to(file.resolve())
            else:
                Image.open(file).convert("RGB").save(copy)

    def scaled(self, steps: int) -> int:
        return max(2, round(steps * self.options.scale))

    def run(self, contender: str, job: dict[str, Any], **config: Any) -> dict[str, Any]:
        """What that run saw. It is made now, unless an earlier part has made it."""
        what = json.dumps([contender, job, config, self.options.scale, str(self.options.photos)])
        self._asked[what] += 1
        if (key := f"{what} #{self._asked[what]}") not in self.results.runs:
            if self._made == self.options.max_runs:
                raise EnoughRuns
            self._made += 1
            self.results.runs[key] = self._run(contender, job, config)
            self.results.save()
        return self.results.runs[key]

    def _run(self, contender: str, job: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
        """In a new process with empty caches, so that start-up costs what it first does."""
        own = self.work / str(self._made)
        own.mkdir()
        shared = {"device": self.options.device, "kodak": str(self.options.kodak.resolve())}
        job = {"window": self.scaled(self.plan.window), "lmbda": 0.013, **shared, **job}
        job |= {"photos": str(self.work / "photos"), "config": str(own / "run.yaml")}
        train = {"path": job["photos"], "crop": job["crop"], "batch_size": job["batch_size"]}
        whole = {key: job[key] for key in ("model", "steps")} | {"task": {"lmbda": job["lmbda"]}}
        whole |= {"name": "run", "root": str(own), "steps_per_epoch": job["steps"], **config}
        whole["loaders"] = {"train": train, "valid": None, "infer": None} | config.get(
            "loaders", {}
        )
        whole["engine"] = {"device": job["device"]} | config.get("engine", {})
        Path(job["config"]).write_text(json.dumps(whole))
        # The baseline gets the train command's OpenMP setting: beside its workers it needs it more.
        settings = {**TORCH_VARIABLES, "COMPRESSAI_RUNNER_CACHE": str(own / "cache")}
        settings["TORCHINDUCTOR_CACHE_DIR"] = str(own / "inductor")
        script, out = Path(__file__).with_name("benchmark_runs.py"), own / "seen.json"
        job |= {"folder": str(own / "run"), "began": time.time()}
        command = [sys.executable, str(script), contender, json.dumps(job), str(out)]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{contender} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
        seen = json.loads(out.read_text())
        lines = [line for line in done.stdout.splitlines() if line.startswith("engine:")]
        print(f"{contender}: {time.time() - job['began']:.0f} s", *lines, sep="; ", flush=True)
        return seen | {"began": job["began"], "said": lines}

    def step(self) -> Iterator[Row]:
        for number, (model, target) in enumerate(self.plan.models):
            if self.options.model not in (None, model["type"]):
                continue
            job = {"model": model, **self.plan.batch, "steps": 9 * self.scaled(self.plan.window)}
            long = job | {"steps": 100_000, "stop_at": job["steps"]}
            adam = {"optimizers": {"net": {"type": "adam"}}}
            before = self.run("baseline", job)
            ours = self.run("product", long, **adam)
            after = self.run("baseline", job)  # on both sides of ours, in case the machine drifts
            usual, fast = self.milliseconds(before, after), self.milliseconds(ours)
            name = _name(model)
            times = f"{fast:.1f} ms against {usual:.1f} ms"
            start = _start(ours)
            yield (
                f"Steps a second with Adam, {name}",
                f"{target}x",
                f"{usual / fast:.2f}x: {times} ({start})",
            )
            if ours["memory"]:
                mine, theirs = (ours["memory"] - ours["resident"]) / 1e9, before["memory"] / 1e9
                yield (
                    f"Peak GPU memory, {name}",
                    "no more",
                    f"{mine:.2f} GB against {theirs:.2f} GB",
                )
            if number == 0:
                other = "compiled" not in ours["speedups"]
                run = self.run("product", long, **adam, engine={"compile": other})
                span, start = self.milliseconds(run), _start(run)
                measured = f"{usual / span:.2f}x: {span:.1f} ms ({start})"
                yield f"The same with `compile: {str(other).lower()}`", "", measured
                soap = self.milliseconds(self.run("product", long))
                limit = "1.5x at most" if ours["memory"] else ""
                yield (
                    "A SOAP step against our Adam step",
                    limit,
                    f"{soap / fast:.2f}x: {soap:.1f} ms",
                )

    def milliseconds(self, *runs: dict[str, Any]) -> float:
        spans = [b - a for run in runs for a, b in itertools.pairwise(run["marks"])]
        return 1000 * statistics.median(spans) / self.scaled(self.plan.window)

    def race(self) -> Iterator[Row]:
        steps = self.scaled(self.plan.baseline_steps)
        score_at = [round(steps * share) for share in (0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1)]
        curve = self.run("baseline", self.plan.race | {"steps": steps, "score_at": score_at})[
            "curve"
        ]
        jobs = [
            self.plan.race | {"steps": self.scaled(n), "score": True} for n in self.plan.our_steps
        ]
        ours = [
            self.run("product", job, base=self.plan.preset) | {"step": job["steps"]} for job in jobs
        ]
        plot(curve, ours, self.options.out / "time_to_quality.png", hardware(self.options.device))
        goal, measured = curve[-1], "not reached"
        if first := next((run for run in ours if run["loss"] <= goal["loss"]), None):
            measured = (
                f"{goal['seconds'] / first['seconds']:.1f}x: {first['loss']:.3f} in "
                f"{first['seconds']:.0f} s ({first['step']:,} steps) against {goal['loss']:.3f} in "
                f"{goal['seconds']:.0f} s"
            )
        yield f"Wall clock to the baseline's Kodak loss after {steps:,} steps", "40x", measured

    def precision(self) -> Iterator[Row]:
        for lmbda in (0.013, 0.18):
            job = self.plan.race | {"lmbda": lmbda, "steps": self.scaled(20_000), "score": True}
            full, *halves = (
                self.run("product", job, base=self.plan.preset, engine={"precision": name})["loss"]
                for name in ("fp32", "bf16", "fp16")
            )
            measured = "bf16 {:+.2%}, fp16 {:+.2%}".format(*(half / full - 1 for half in halves))
            name = f"Kodak loss against float32 after {job['steps']:,} steps, lambda {lmbda}"
            yield name, "within 0.5%", measured

    def overhead(self) -> Iterator[Row]:
        """Ten epochs of the preset: one whole cycle of validation and inference."""
        kodak = {"path": str(self.options.kodak.resolve())}
        job = self.plan.race | {"steps": 10 * self.scaled(10_000)}
        config = {
            "loaders": {"valid": kodak, "infer": kodak},
            "steps_per_epoch": self.scaled(10_000),
        }
        seen = self.run("product", job, base=self.plan.preset, **config)
        share = 1 - (seen["stepping"] - seen["logging"]) / (seen["ended"] - seen["marks"][0])
        epochs = f"epochs of {config['steps_per_epoch']:,} steps"
        name = f"Share of logging, validation, inference and checkpoints, in {epochs}"
        yield name, "under 10%", f"{share:.1%}"


def _start(run: dict[str, Any]) -> str:
    return f"{run['speedups']}; {run['marks'][0] - run['began']:.0f} s to start"


def _name(model: dict[str, Any]) -> str:
    kind, *sizes = model.values()
    return f"`{kind}` ({', '.join(map(str, sizes))})"


def hardware(device: str) -> str:
    if device == "cuda":
        import torch

        return f"{torch.cuda.get_device_name()}, torch {version('torch')}"
    return f"{cores()} of {os.cpu_count()} {platform.machine()} cores, torch {version('torch')}"


def plot(curve: list[Any], ours: list[Any], file: Path, title: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, ScalarFormatter

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    sides = {
        "CompressAI's loop, along one run": curve,
        "compressai-runner, a whole run a point": ours,
    }
    for (label, points), colour in zip(sides.items(), ("#777777", "#0072b2"), strict=True):
        places = [(point["seconds"], point["loss"]) for point in points]
        axes.plot(*zip(*places, strict=True), "o-", color=colour, label=label)
        for point, place in zip(points, places, strict=True):
            axes.annotate(f"{point['step']:,}", place, (5, 4), textcoords="offset points", size=8)
    axes.axhline(curve[-1]["loss"], color="#777777", linestyle=":")
    axes.set(xscale="log", xlabel="Seconds since the process started", ylabel="Kodak loss")
    axes.set_title(f"{title}; the labels count steps", size=10)
    axes.set_xticks([tick for tick in (5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
                     if axes.get_xlim()[0] <= tick <= axes.get_xlim()[1]])  # fmt: skip
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", type=Path, required=True, help="PNG or JPEG, 256 pixels or more"
    )
    parser.add_argument("--kodak", type=Path, required=True, help="the 24 PNGs")
    parser.add_argument("--device", choices=PLANS, default="cpu")
    parser.add_argument("--only", nargs="+", choices=PLANS["cuda"].measures)
    parser.add_argument("--scale", type=float, default=1, help="shortens every run, for a trial")
    parser.add_argument("--model", help="time the step of this model alone")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--max-runs", type=int, help="stop after so many new runs")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    for folder, pattern in ((options.photos, "**/*.*"), (options.kodak, "*.png")):
        if folder == Path() or not any(folder.glob(pattern)):
            parser.error(f"there are no images in '{folder}'")
    options.out.mkdir(parents=True, exist_ok=True)
    results = Results(options.out, hardware(options.device), options.resume)
    with tempfile.TemporaryDirectory() as work, contextlib.suppress(EnoughRuns):
        bench = Bench(options, Path(work), results)
        for measure in options.only or bench.plan.measures:
            for row in getattr(bench, measure)():
                results.rows[row[0]] = row
                results.save()
    print(f"\n{results.table()}")


if __name__ == "__main__":
    main()
