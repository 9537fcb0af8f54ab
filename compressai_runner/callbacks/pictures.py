"""Shows what the codec does to the first images of each inference loader."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from compressai_runner.callbacks.base import Callback, only_warning
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.config.schema import Count, Names
from compressai_runner.media.item import Picture
from compressai_runner.models.entropy import bottlenecks
from compressai_runner.models.weights.state_dicts import matching
from compressai_runner.support.console import listed, warn
from compressai_runner.visuals import figures, maps
from compressai_runner.visuals.inspection import inspect_model

Outputs = Annotated[bool | Names, Field(union_mode="left_to_right")]
_Pictures = Iterator[tuple[str, Any]]


class Pictures(Callback):
    """Logs pictures of what the codec does to the first images of each inference loader.

    They show the original, the reconstruction and the error and, where the model allows, the bits,
    latents and entropy models. A caption gives the kind of picture, and then the rate and PSNR.

    Args:
        count: How many images of each loader to show.
        outputs: Further tensors that the model's `forward` returns, to log as histograms and maps.
            It is `true` for all, or names and patterns such as `[mask, "para.*"]`.
    """

    def __init__(self, count: Count = 2, outputs: Outputs = False) -> None:
        super().__init__()
        self.count = count
        self.outputs = outputs
        self._missing: set[str] = set()
        self._labels: list[str] = []
        self._rates: dict[str, Tensor] = {}

    def on_loader_start(self, runner: Any) -> None:
        self._labels, self._rates = [], {}

    def on_batch_end(self, runner: Any) -> None:
        if not runner.is_infer_loader or not runner.loggers:
            return
        for picture, decoded in runner.coded:
            if len(self._labels) < self.count:
                label = PurePosixPath(picture.name).with_suffix("").as_posix()
                self._labels.append(picture.name if label in self._labels else label)
                with only_warning(f"some pictures of {picture.name} are"):
                    for kind, image in self._pictures(runner, self._labels[-1], picture, decoded):
                        self._log(runner, picture, kind, image)

    def _log(self, runner: Any, picture: Picture, kind: str, image: Any) -> None:
        scores = runner.inference_scoring.captions.get(picture.name)
        caption = f"{kind}, {scores}" if scores and kind != "original" else kind
        with runner.superlogger.captioned(caption):
            runner.log_image(f"{self._labels[-1]}/{kind}", image)

    def _pictures(self, runner: Any, label: str, picture: Picture, decoded: Tensor) -> _Pictures:
        """Yield each picture with its kind, and log the histograms."""
        medium = runner.inference_scoring.scorer.medium
        for name, pixels in (("original", picture.pixels), ("reconstruction", decoded)):
            yield name, maps.captioned(medium.visible(pixels, picture.pixels), medium.picture_note)
        yield "error", maps.error_map(picture.pixels, decoded, medium.samples)
        codec = runner.inference_scoring.scorer.codecs[runner.inference_scoring.shown]
        if not isinstance(codec, LearnedCodec) or not codec.codes_in_one_call:
            yield from self._outputs(runner, label, {})
            return
        seen = inspect_model(codec, picture.pixels)
        if seen.bits:  # likelihoods without a spatial layout would draw as zero bits
            yield "bits", maps.bit_map(seen.bits_per_pixel, medium.samples)
        for name, bits in seen.bits.items():
            self._rates[name] = self._rates.get(name, 0) + bits.sum((1, 2)) / decoded[0].numel()
        for name, latent in seen.latents.items():
            yield f"latent_{name}", maps.feature_maps(latent, seen.bits[name])
            runner.log_distribution(f"{label}/latent_{name}", latent)
        yield from self._outputs(runner, label, seen.extras)

    def _outputs(self, runner: Any, label: str, extras: dict[str, Tensor]) -> _Pictures:
        patterns = ["*"] if self.outputs is True else self.outputs or []
        for pattern in patterns:
            if not matching(extras, pattern) and pattern not in self._missing:
                self._missing.add(pattern)
                found = listed(list(extras)) or "none, and only image models' are looked at"
                warn(f"callbacks.pictures.outputs: no '{pattern}' among the model's: {found}")
        for name, tensor in extras.items():
            if any(matching([name], pattern) for pattern in patterns):
                runner.log_distribution(f"{label}/output_{name}", tensor)
                if (drawn := maps.tensor_map(tensor)) is not None:
                    yield f"output_{name}", drawn

    def on_loader_end(self, runner: Any) -> None:
        if not self._rates:
            return
        with only_warning("some figures are"):
            images = len(self._labels)
            rates = {name: total / images for name, total in self._rates.items()}
            runner.log_figure("rate_by_channel", figures.rate_by_channel(rates, images))
            for name, bottleneck in bottlenecks(runner.model_module).items():
                runner.log_figure(f"densities/{name}", figures.densities(name, bottleneck))
