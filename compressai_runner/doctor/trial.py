"""Short runs of a config's model, task and optimisers, on sample photos in a scratch folder.

Each goes on from the checkpoint of the one before, so the model is examined only once. The config's
loggers, callbacks and weights are left out: a trial touches nothing of the user's.
"""

import gc
import signal
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from compressai_runner.config import defaults
from compressai_runner.config.loading import Config, resolve
from compressai_runner.config.reading import Layer
from compressai_runner.config.schema import crop_sides
from compressai_runner.doctor import samples
from compressai_runner.doctor.workload import Load
from compressai_runner.experiment import run_stage
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.tasks.declaration import medium_in
from compressai_runner.training.checkpoints.stage import Stage
from compressai_runner.training.step.speedups import Speedups

_KEPT = ("imports", "runner", "model", "models", "task", "optimizers", "schedulers", "freeze")
# Long enough never to end, and to log as rarely as a real run does.
_STEPS = 100_000
# A larger batch would leave a CPU no time for the checks.
_MOST_PIXELS_ON_A_CPU = 8 * 128 * 128


class Trials:
    """Runs short trials of `load` on a device. On a CPU, a step has one batch, perhaps smaller.

    `automatic_precision` is what `auto` resolves to on that device, or None if the config names a
    precision.
    """

    def __init__(
        self, load: Load, device: str, automatic_precision: str | None, folder: Path
    ) -> None:
        self.load, self.device, self.folder = load, device, folder
        self.automatic_precision = automatic_precision
        self.batch_size, self.accumulate = load.loader["batch_size"], load.config.data["accumulate"]
        if device == "cpu":
            fitting = max(1, _MOST_PIXELS_ON_A_CPU // load.pixels_in_a_sample)
            self.batch_size, self.accumulate = min(self.batch_size, fitting), 1
        # Large enough to be shrunk as the run's own are, since that takes the workers' time.
        side = max(crop_sides(load.loader["crop"])) / max(0.25, *load.loader.get("downscale", [1]))
        self._samples, frames = medium_in(load.config).samples, load.loader.get("frames", 1)
        samples.write_training_images(folder / "photos", int(side), frames, self._samples)

    @property
    def pixels_in_a_step(self) -> int:
        return self.accumulate * self.batch_size * self.load.pixels_in_a_sample

    def run_folder(self, name: str = "trial") -> RunFolder:
        return RunFolder(self.folder / name)

    def train(
        self, speedups: Speedups, callbacks: Mapping[str, Any], name: str = "trial"
    ) -> RunFolder:
        """Train until one of the callbacks sends SIGTERM."""
        gc.collect()  # the trial before may hold most of a GPU
        config = self._config(speedups, name)
        try:
            run_stage(config, config, Stage(), callbacks)
        except SystemExit as stop:
            if stop.code != 128 + signal.SIGTERM:
                raise
        return self.run_folder(name)

    def score(self) -> Any:
        """Code one held-out image or clip with the latest weights, and return the runner."""
        file = samples.write_held_out(self.folder, "frames" in self.load.loader, self._samples)
        infer = {"phase": "infer", "loaders": {"infer": {"path": str(file)}}}
        config = self._config(Speedups(), "trial", infer)
        return run_stage(config, config, Stage())

    def warnings(self) -> list[str]:
        """Return the warnings that the trials so far have logged."""
        lines = (self.run_folder().path / "train.log").read_text("utf-8").splitlines()
        return [line.partition(" warning: ")[2] for line in lines if " warning: " in line]

    def _config(self, speedups: Speedups, name: str, more: dict[str, Any] | None = None) -> Config:
        source = self.load.config
        loader = {
            key: self.load.loader.get(key) for key in ("crop", "downscale", "frames", "workers")
        }
        loader |= {"path": str(self.folder / "photos"), "batch_size": self.batch_size}
        engine = asdict(speedups) | {"device": self.device}
        if speedups.precision == self.automatic_precision:
            engine["precision"] = "auto"  # which, unlike a named one, is dropped if it differs
        trial = {
            **{key: dict.fromkeys(defaults.CONFIG[key]) for key in ("callbacks", "loggers")},
            "root": str(self.folder),
            "name": name,
            "accumulate": self.accumulate,
            **dict.fromkeys(["steps", "steps_per_epoch"], max(_STEPS, source.data.get("steps", 0))),
            "loaders": {self.load.name: {k: v for k, v in loader.items() if v is not None}},
            "engine": engine,
        }
        kept = Layer({key: source.data[key] for key in _KEPT if key in source.data}, source.origins)
        return resolve(source.file, [Layer(defaults.CONFIG), kept, Layer(trial), Layer(more or {})])
