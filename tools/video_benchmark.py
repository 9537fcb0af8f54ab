"""Measures the video task on the example's codec: its gain, its step and its memory.

python tools/video_benchmark.py TRAINING_CLIP TEST_CLIP FOLDER [step] [quality] [memory]
"""

import argparse
import copy
import itertools
import multiprocessing
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

from compressai_runner import CompressionRunner, bd_rate, evaluate, export, load_config, run_config
from compressai_runner.data.loaders import build_loader
from compressai_runner.models.complexity import Cost
from compressai_runner.tasks.video import VideoTask

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from conditional_codec import ConditionalCodec

WEIGHTS = [0.52, 1.33, 0.52, 0.83]
RECIPE = load_config("video-demo").data["task"] | {"frame_weights": WEIGHTS}
GRADIENTS = ("sequence", "frame")
TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
METRIC = "psnr-yuv-611"
# A child's `ru_maxrss` starts at its parent's, so it reports its own peak.
MEASURED = """
import sys
from compressai_runner.cli import main
assert not main(sys.argv[1:])
print(open("/proc/self/status").read())
"""


def quality(training: Path, test: Path, folder: Path) -> None:
    """Train the preset, and compare it with itself on intra frames only, and with x264."""
    start = time.process_time()
    run_config(load_config("video-demo", [f"root={folder}", f"loaders.train.path={training}"]))
    print(f"training: {time.process_time() - start:.0f} CPU seconds")
    run, options = folder / "video-demo", {"metrics": ["psnr-rgb"], "force": True}
    evaluate(run, test, ours := folder / "ours.json", **options)
    evaluate(run, test, folder / "intra.json", intra_period=1, name="intra only", **options)
    evaluate("x264:16,22,28,34,40", test, folder / "x264.json", **options)
    for name in ("intra", "x264"):
        found = bd_rate(folder / f"{name}.json", ours, metric=METRIC, across_protocols=True)
        print(f"against {name}: {found.rate:+.1f}% in {METRIC}")


def plain_loop(model: ConditionalCodec, batches: list[torch.Tensor], by_frame: bool):
    """Yield each batch's loss, from the recipe as a researcher would write it by hand."""
    named = dict(model.named_parameters())
    quantiles = [named.pop("entropy_bottleneck.quantiles")]
    optimizer, aux = torch.optim.AdamW(named.values(), 1e-4), torch.optim.Adam(quantiles, 1e-3)
    lambdas = torch.logspace(*torch.tensor(RECIPE["lmbdas"]).log10(), 8)

    def to_yuv(rgb):
        red, green, blue = rgb.unbind(1)
        y = 0.2126 * red + 0.7152 * green + 0.0722 * blue
        return torch.stack([y - 0.5, (blue - y) / 1.8556, (red - y) / 1.5748], 1)

    def to_rgb(yuv):
        y, u, v = yuv.unbind(1)
        red, blue = y + 1.5748 * v, y + 1.8556 * u
        return torch.stack([red, (y - 0.2126 * red - 0.0722 * blue) / 0.7152, blue], 1) + 0.5

    def update(loss):
        (loss + model.aux_loss()).backward()
        for each in (optimizer, aux):
            torch.nn.utils.clip_grad_norm_(each.param_groups[0]["params"], 1.0)
            each.step()
            each.zero_grad()

    for batch in batches:
        qp, state, losses = torch.randint(8, (len(batch),)), None, []
        for number, rgb in enumerate(batch.unbind(1)):
            output = model.forward_frame(x := to_yuv(rgb), state, qp)
            bits = sum(-each.log2().sum() for each in output["likelihoods"].values())
            y, u, v = (output["x_hat"] - x).square().mean((2, 3)).unbind(1)
            error = (to_rgb(output["x_hat"]) - rgb).square().mean((1, 2, 3))
            error = 0.6 * y + 0.1 * u + 0.1 * v + 0.2 * error
            weight = lambdas[qp] * WEIGHTS[number % 4] * 255**2
            losses.append(bits / x[:, 0].numel() + (weight * error).mean())
            state = output["state"]
            if by_frame:
                update(losses[-1])
                state = {name: value.detach() for name, value in state.items()}
        loss = torch.stack(losses).mean()
        if not by_frame:
            update(loss)
        yield loss.item()


def plain_steps(pipe, *arguments) -> None:
    """Take a step of the plain loop for each seed that arrives, and send its loss and CPU time."""
    losses = plain_loop(*arguments)
    while True:
        torch.manual_seed(pipe.recv())
        start = time.process_time()
        pipe.send((next(losses), time.process_time() - start))


class Turns:
    """A callback that lets the plain loop take a step before each of ours, with the same seed."""

    def __init__(self, pipe) -> None:
        self.pipe, self.ours, self.theirs = pipe, [], []

    def before_step(self, runner) -> None:
        self.pipe.send(len(self.ours))
        self.theirs.append(self.pipe.recv())
        torch.manual_seed(len(self.ours))
        self.start = time.process_time()

    def after_step(self, runner) -> None:
        self.ours.append((float(runner.batch_metrics["loss"]), time.process_time() - self.start))


def step(training: Path, test: Path, folder: Path) -> None:
    """Compare our step with a plain one, in its own process, since a run tunes the allocator."""
    first, processes = ConditionalCodec(), multiprocessing.get_context("spawn")
    for (crop, steps), gradient in itertools.product({64: 100, 256: 30}.items(), GRADIENTS):
        spec = {"path": str(training), "frames": 5, "crop": crop, "batch_size": 4, "workers": 0}
        batches = list(itertools.islice(build_loader("train", spec).batches(seed=0), steps))
        here, there = processes.Pipe()
        given = there, copy.deepcopy(first), batches, gradient == "frame"
        (plain := processes.Process(target=plain_steps, args=given, daemon=True)).start()
        CompressionRunner().train(
            model=copy.deepcopy(first),
            task=RECIPE | {"gradient": gradient},
            loaders={"train": batches},
            optimizer={"net": {"type": "adamw", "lr": 1e-4}, "aux": "adam"},
            steps=steps,
            callbacks={"turns": (turns := Turns(here)), "progress": None, "model_summary": None},
            engine={"device": "cpu"},
        )
        plain.kill()
        ours, theirs = torch.tensor([turns.ours, turns.theirs], dtype=torch.float64)
        losses, speeds = (theirs / ours).T
        print(
            f"crop {crop}, gradient {gradient}: {1000 * ours[:, 1].median():.0f} ms, "
            f"{speeds.median():.2f}x as fast; losses within {(losses - 1).abs().max():.0e}"
        )


def peak_mib(*arguments: object) -> float:
    """Run one of our commands, and return the most memory that its process held."""
    command = [sys.executable, "-c", MEASURED, *map(str, arguments)]
    status = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[-1]) / 1024


def memory(training: Path, test: Path, folder: Path) -> None:
    """Compare a few frames with ten times as many. It needs the run that `quality` has trained."""
    keys = {key: value for key, value in RECIPE.items() if key != "type"}
    for checkpointing in (False, True):
        task, peaks = (
            VideoTask(ConditionalCodec(), activation_checkpointing=checkpointing, **keys),
            [],
        )
        for frames in (3, 30):
            batch = torch.rand(2, frames, 3, 256, 256)
            with Cost() as cost:
                task.loss(batch)["loss"].backward()
            peaks.append(cost.peak_bytes / 2**20)
        report(f"tensors beside the batch, checkpointing {checkpointing}", peaks)
    export(folder / "video-demo", bundle := folder / "demo.bundle", with_code=True, force=True)
    commands = {
        "train, checkpointing": lambda n: (
            *(
                "train",
                "--config=video-demo",
                f"root={folder}",
                f"name=memory-{n}-{time.time_ns()}",
                "stages=null",
            ),
            *("steps=2", "task.activation_checkpointing=true", f"loaders.train.path={training}"),
            *(f"loaders.train.frames={n // 2}", "loaders.train.crop=256", "loggers.aim=null"),
        ),
        "evaluate": lambda n: (
            *("evaluate", f"{bundle}:4", "--data", training, "--frames", n, "--run-code"),
            *("--out", folder / f"{n}.json", "--force"),
        ),
        "encode": lambda n: (
            *("encode", bundle, training, folder / f"{n}.bin", "--frames", n),
            *("--run-code", "--force"),
        ),
        "decode": lambda n: (
            *("decode", bundle, folder / f"{n}.bin", folder / f"{n}.y4m", "--run-code", "--force"),
        ),
    }
    for name, arguments in commands.items():
        report(name, [peak_mib(*arguments(frames)) for frames in (6, 60)])
    os.environ["GLIBC_TUNABLES"] = TUNABLES
    train = commands["train, checkpointing"]
    report(f"train, checkpointing, {TUNABLES}", [peak_mib(*train(frames)) for frames in (6, 60)])


def report(name: str, peaks: list[float]) -> None:
    print(f"{name}: {peaks[0]:.0f} MiB, then {peaks[1]:.0f} MiB, {peaks[1] / peaks[0]:.2f}x")


def main() -> None:
    parts = {part.__name__: part for part in (step, quality, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("training", "test", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)} (default: all)")
    given = parser.parse_args()
    for name in given.parts or parts:
        parts[name](given.training, given.test, given.folder)


if __name__ == "__main__":
    main()
