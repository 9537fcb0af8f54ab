"""Passes each logging call on to all loggers. A logger's failure warns and never stops a run."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from compressai_runner.config.recording import recorded
from compressai_runner.config.references import Reference
from compressai_runner.media.samples import RGB8
from compressai_runner.support.console import warn
from compressai_runner.support.errors import describe
from compressai_runner.support.secrets import redact_tree
from compressai_runner.support.time_limit import OutOfTime, time_limit
from compressai_runner.training.state import RunState

#: How long a logger may take to flush or to close, so that none keeps a run from ending.
PATIENCE_SECONDS = 12
# The entry among the loggers' states that holds the step at which they were taken.
_STEP = "_step"


class Superlogger:
    """Opens a run's loggers, calls them, and keeps their state. `runner` is only passed on to them.

    A logger may have three members beside Catalyst's methods. `join_run(runner, state)` comes
    first, `drop_after(step)` forgets what was logged at later steps, and `has_own_time_limit` lifts
    the time limit.
    """

    def __init__(self, state: RunState, runner: object) -> None:
        self._state, self._runner = state, runner
        self.loggers: dict[str, Any] = {}
        #: All the hyperparameters that have been logged, without secrets.
        self.hparams: dict[str, Any] = {}
        #: The settings of a run from Python, which the loggers show beside its hyperparameters.
        self.given: dict[str, Any] = {}
        #: The config's values that came from the environment, which are logged as `${env:NAME}`.
        self.references: Sequence[Reference] = ()
        #: The names under which loaders are logged, where those are not their own.
        self.aliases: dict[str, str] = {}
        #: What to say about the images that are being logged, beside their tags.
        self.caption = ""
        self._states: dict[str, Any] = {}
        self._failures: set[tuple[str, str]] = set()
        self._stuck: set[tuple[str, str]] = set()
        self._keeps_settings = False

    def open(
        self, builders: Mapping[str, Callable[..., Any]], states: Mapping[str, Any], trains: bool
    ) -> None:
        """Start the loggers. `states` are theirs in the checkpoint that the run resumes from."""
        folder, self._states, self.hparams = self._state.folder, dict(states), {}
        self.aliases, self._stuck = {}, set()
        for name, build in builders.items():
            try:
                logger = build(logdir=folder and str(folder.path))
                if hasattr(logger, "join_run"):
                    logger.join_run(self._runner, states.get(name) or {})
                self.loggers[name] = logger
            except Exception as error:
                warn(f"logger '{name}' cannot start, and the run goes on: {describe(error)}")
        if trains:  # a run that only scores adds rows and drops none
            self.rewind(states)
        self._keeps_settings = bool(folder and folder.has_results and not trains)

    def log_hparams(self, hparams: Mapping[str, Any]) -> None:
        """Add to the settings that the loggers show. Scoring a run leaves those as they are."""
        self.hparams = self.hparams | recorded(plain(hparams), self.references)
        if not self._keeps_settings:
            self.log("log_hparams", hparams=self.given | self.hparams)

    def rewind(self, states: Mapping[str, Any]) -> None:
        """Put the open loggers back to their states in a checkpoint, which drops later rows.

        A logger without one gets its own state, which at a start drops a killed attempt's rows.
        """
        self._states = dict(states)
        for name in self.loggers:
            if state := states.get(name) or self._call(name, "state_dict"):
                self._call(name, "load_state_dict", state)
            self._call(name, "drop_after", states.get(_STEP, self._state.step))

    def state_dict(self) -> dict[str, Any]:
        """Return each logger's state. One that is absent from this attempt keeps its last."""
        states = {name: self._call(name, "state_dict") for name in self.loggers}
        self._states |= {name: state for name, state in states.items() if state}
        return self._states | {_STEP: self._state.step}

    def log_status(self, status: Mapping[str, Any]) -> None:
        """Tell the loggers the run's `status`, `error`, `rollbacks` and `source_changes`."""
        self.log("log_status", status=redact_tree(plain(status)))

    @contextlib.contextmanager
    def captioned(self, caption: str) -> Iterator[None]:
        """Give this caption to the images that are logged inside the block."""
        self.caption = caption
        try:
            yield
        finally:
            self.caption = ""

    def log(self, method: str, **arguments: Any) -> None:
        """Call a method such as `log_image` of every logger that has it."""
        for name in self.loggers:
            self._call(name, method, **arguments, runner=self._runner)

    def wait_for(self, method: str) -> None:
        """Call `flush_log` or `close_log` of every logger."""
        for name, logger in self.loggers.items():
            if getattr(logger, "has_own_time_limit", False):
                self._call(name, method)
            else:
                self._call_in_time(name, method)

    def _call_in_time(self, name: str, method: str) -> None:
        """Call a method that may wait for a server. If it is too slow, it is not called again."""
        try:
            if (name, method) not in self._stuck:
                with time_limit(PATIENCE_SECONDS):
                    self._call(name, method)
        except OutOfTime:
            self._stuck.add((name, method))
            warn(
                f"logger '{name}' did not finish {method} in {PATIENCE_SECONDS} s, so it may lack "
                "the latest rows. The run does not wait for it."
            )

    def _call(self, name: str, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            call = getattr(self.loggers[name], method, None)
            return call(*args, **kwargs) if call else None
        except Exception as error:
            if (name, method) not in self._failures:
                self._failures.add((name, method))
                warn(f"logger '{name}' failed in {method}, and the run goes on: {describe(error)}")
            return None


def as_image(image: Any) -> np.ndarray:
    """Convert to uint8 of (height, width, 3 or 4). Floats are clamped: Aim would wrap 1.02 to 4."""
    if hasattr(image, "savefig"):  # a Matplotlib figure
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        (canvas := FigureCanvasAgg(image)).draw()
        image = np.asarray(canvas.buffer_rgba())[..., :3]
    if isinstance(image, Image.Image):
        return np.array(image.convert("RGB"))
    is_tensor = isinstance(image, torch.Tensor)
    pixels = image.detach().cpu() if is_tensor else torch.from_numpy(np.array(image))
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.shape[0] in (1, 3, 4) and (is_tensor or pixels.shape[-1] not in (1, 3, 4)):
        pixels = pixels.movedim(0, -1)
    if pixels.ndim != 3 or pixels.shape[-1] not in (1, 3, 4):
        raise ValueError(f"an image needs 1, 3 or 4 channels, not the shape {list(image.shape)}")
    if pixels.is_floating_point() or pixels.dtype == torch.bool:
        pixels = RGB8.quantize(pixels.float().nan_to_num())
    pixels = pixels.clamp(0, 255).byte()
    return pixels.expand(-1, -1, max(3, pixels.shape[-1])).numpy().copy()


def plain(value: Any) -> Any:
    """Convert hyperparameters to JSON's types, which every tracker accepts."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    return value if value is None or isinstance(value, str | int | float) else str(value)
