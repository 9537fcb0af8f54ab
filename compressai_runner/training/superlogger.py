"""One call, to every logger that can take it. A logger's failure warns and never stops a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from compressai_runner.media.samples import RGB8
from compressai_runner.support.console import warn
from compressai_runner.support.errors import describe
from compressai_runner.support.secrets import redact_tree
from compressai_runner.training.meters import to_floats


class Superlogger:
    loggers: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._logged_hparams: dict[str, Any] = {}
        self._logger_failures: set[tuple[str, str]] = set()

    def log_metrics(self, metrics: Mapping[str, Any], scope: str = "batch") -> None:
        """Scalars of one `batch` or `loader`; for an `epoch`, a mapping of those by loader."""
        if not self.loggers:
            return
        if scope == "epoch":
            nested = all(isinstance(value, Mapping) for value in metrics.values())
            groups = metrics if nested else {"_epoch_": metrics}
            values: dict[str, Any] = {"_epoch_": {}} | {k: to_floats(v) for k, v in groups.items()}
        else:
            values = to_floats(metrics)
        self._fan_out("log_metrics", metrics=values, scope=scope, runner=self)

    def log_hparams(self, hparams: Mapping[str, Any]) -> None:
        """Add to the run's hyperparameters. Loggers get all of them, since some keep one file."""
        self._logged_hparams = self._logged_hparams | redact_tree(plain(hparams))
        self._fan_out("log_hparams", hparams=self._logged_hparams, runner=self)

    def log_image(self, tag: str, image: Any, scope: str | None = None) -> None:
        """A Pillow image, or a tensor or array with its channels first or last."""
        if self.loggers:
            self._fan_out("log_image", tag=tag, image=as_image(image), scope=scope, runner=self)

    def log_figure(self, tag: str, figure: Any, scope: str | None = None) -> None:
        """A Plotly figure stays interactive. A Matplotlib figure is logged as an image."""
        if hasattr(figure, "savefig"):
            from matplotlib.backends.backend_agg import FigureCanvasAgg

            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            self.log_image(tag, np.asarray(canvas.buffer_rgba())[..., :3], scope)
        else:
            self._fan_out("log_figure", tag=tag, figure=figure, scope=scope, runner=self)

    def log_distribution(self, tag: str, values: Any, scope: str | None = None) -> None:
        """Samples of any shape, for a histogram. NaN and infinity are left out."""
        samples = torch.as_tensor(values).detach().flatten().double().cpu().numpy()
        if (samples := samples[np.isfinite(samples)]).size:
            self._fan_out("log_distribution", tag=tag, values=samples, scope=scope, runner=self)

    def log_artifact(
        self,
        tag: str,
        artifact: object = None,
        path_to_artifact: str | Path | None = None,
        scope: str | None = None,
    ) -> None:
        """Text or bytes, or a file."""
        path = None if path_to_artifact is None else str(path_to_artifact)
        self._fan_out(
            "log_artifact",
            tag=tag,
            artifact=artifact,
            path_to_artifact=path,
            scope=scope,
            runner=self,
        )

    def flush_log(self) -> None:
        self._fan_out("flush_log")

    def close_log(self) -> None:
        self._fan_out("close_log")

    def _fan_out(self, method: str, **arguments: Any) -> None:
        for name in self.loggers:
            self._tell(name, method, **arguments)

    def _tell(self, name: str, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            call = getattr(self.loggers[name], method, None)
            return call(*args, **kwargs) if call else None
        except Exception as error:
            if (name, method) not in self._logger_failures:
                self._logger_failures.add((name, method))
                warn(f"logger '{name}' failed in {method}, and the run goes on: {describe(error)}")
            return None


def as_image(image: Any) -> np.ndarray:
    """(height, width, 3 or 4) uint8. Floats from 0 to 1 are clamped: Aim would wrap 1.02 to 4."""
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
    """Hyperparameters as JSON's types, which every tracker takes."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    return value if value is None or isinstance(value, str | int | float) else str(value)
