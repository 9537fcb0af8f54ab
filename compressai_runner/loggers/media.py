"""Saves everything but metrics in the run folder, so that a tracker can be rebuilt from it."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from compressai_runner.loggers.base import Logger, artifact_bytes, caption_of, place_of
from compressai_runner.support.files import atomic_writer, relative_name, write_json, write_text

FIGURE = ".figure.json"
HISTOGRAM = ".histogram.json"
NO_LOADER = "run"
#: The keyword under which a PNG holds its caption.
CAPTION = "Description"


def step_folders(run: Path) -> list[Path]:
    """Return the folders of a run that each hold what one loader showed at one step."""
    return sorted(path for path in run.glob("images/*/*") if path.name.isdecimal())


def histogram(values: np.ndarray) -> dict[str, list[float]]:
    """Return the counts and the range of a 64-bin histogram of the values."""
    counts, edges = np.histogram(values, bins=64)
    return {"counts": counts.tolist(), "range": [float(edges[0]), float(edges[-1])]}


def figure_data(figure: Any) -> dict[str, Any]:
    """Return a Plotly figure as plain JSON data.

    Arrays become lists, because Aim's Plotly cannot read their binary form.
    """
    from plotly.utils import PlotlyJSONEncoder

    traces = [trace.to_plotly_json() for trace in figure.data]
    content = {"data": traces, "layout": figure.layout.to_plotly_json()}
    return json.loads(json.dumps(content, cls=PlotlyJSONEncoder))


class MediaLogger(Logger):
    """Saves hyperparameters, artifacts, images, figures and histograms in the run's folder.

    It writes `hparams.json`, `artifacts/<tag>` and `images/<loader>/<step>/<tag>.*`.

    Args:
        logdir: The run's folder. The runner passes it.
    """

    def __init__(self, logdir: Path) -> None:
        super().__init__()
        self._folder = Path(logdir)

    def log_hparams(self, hparams: dict[str, Any], runner: Any = None) -> None:
        write_json(self._folder / "hparams.json", hparams)

    def log_image(self, tag: str, image: np.ndarray, runner: Any, scope: str | None = None) -> None:
        texts = PngInfo()
        if caption := caption_of(runner):
            texts.add_text(CAPTION, caption)
        with atomic_writer(self._path(tag, ".png", runner)) as file:
            Image.fromarray(image).save(file, "PNG", compress_level=3, pnginfo=texts)

    def log_figure(self, tag: str, figure: Any, runner: Any, scope: str | None = None) -> None:
        write_text(self._path(tag, FIGURE, runner), json.dumps(figure_data(figure)))

    def log_distribution(
        self, tag: str, values: np.ndarray, runner: Any, scope: str | None = None
    ) -> None:
        write_json(self._path(tag, HISTOGRAM, runner), histogram(values))

    def log_artifact(
        self,
        tag: str,
        runner: Any,
        artifact: object = None,
        path_to_artifact: str | None = None,
        scope: str | None = None,
    ) -> None:
        source = Path(path_to_artifact) if path_to_artifact else None
        if source and source.resolve().is_relative_to(self._folder.resolve()):
            return
        with atomic_writer(self._folder / "artifacts" / relative_name(tag)) as file:
            if source:
                with source.open("rb") as content:
                    shutil.copyfileobj(content, file)
            else:
                file.write(artifact_bytes(artifact))

    def drop_after(self, step: int) -> None:
        for folder in step_folders(self._folder):
            if int(folder.name) > step:
                shutil.rmtree(folder)

    def _path(self, tag: str, suffix: str, runner: Any) -> Path:
        place = place_of(runner)
        loader = relative_name((place.loader or NO_LOADER).replace("/", "_"))
        return self._folder / "images" / loader / f"{place.step:08d}" / relative_name(tag + suffix)
