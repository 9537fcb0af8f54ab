"""Image compression, for models with CompressAI's interface."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.sizes import explain, misfit, telling_side
from compressai_runner.config.components import LOSSES
from compressai_runner.config.schema import Count, Positive
from compressai_runner.curves.measures import MAX_DB
from compressai_runner.data.held_out import HeldOut
from compressai_runner.data.sources import image_in
from compressai_runner.data.streams.stream import Stream
from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.medium import Medium, padded
from compressai_runner.media.quality import MS_SSIM_MIN_SIDE
from compressai_runner.models.architectures import is_video_model
from compressai_runner.models.entropy import in_float32
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.losses import Distortion, bits_per_pixel
from compressai_runner.tasks.task import Task


class ImageTask(Task):
    """Trains an image codec for one rate, with a model that has CompressAI's interface.

    Args:
        model: The model, which the runner supplies. Its `forward` returns a dict with `x_hat` and
            `likelihoods`.
        lmbda: The weight of distortion against rate, on CompressAI's scale. A higher one gives more
            bits and better quality. For MS-SSIM, 2.4 to 220 is usual.
        distortion: The distortion to minimise: `mse` or `ms-ssim`.
        loss: The criterion, by default `rate_distortion`. It may be a name, a mapping of `type` and
            arguments, or a class like CompressAI's criteria, which gets `lmbda` and `distortion`
            (or `metric`) if it names them. It may also be a function or module, which is called
            with the model's output and the images. It returns the loss, or a dict with the key
            `loss`.
        pad_multiple: The multiple to which the sides of validation and inference images are padded.
    """

    #: What it codes, and in which sample format.
    medium: Medium = IMAGES

    def __init__(
        self,
        model: Any,
        lmbda: Positive = 0.013,
        distortion: Distortion = "mse",
        loss: Any = None,
        pad_multiple: Count = 64,
    ) -> None:
        self.model = model
        self.distortion = distortion
        self.pad_multiple = pad_multiple
        is_function = callable(loss) and not isinstance(loss, type)
        # CompressAI's criteria call it `metric`.
        context = {"lmbda": lmbda, "distortion": distortion, "metric": distortion}
        spec = loss or "rate_distortion"
        self.criterion = loss if is_function else LOSSES.build(spec, "task.loss", **context)
        if distortion == "ms-ssim" and lmbda < 0.5 and loss is None:
            warn(f"lmbda {lmbda} is on the scale for MSE; for MS-SSIM, 2.4 to 220 is usual")
        self._device = next(model.parameters()).device
        if isinstance(self.criterion, nn.Module):
            self.criterion.to(self._device)

    def loss(self, batch: Any) -> dict[str, Tensor]:
        """Run the model on a batch of images, and compute the loss and the other metrics.

        Args:
            batch: Images of shape (N, 3, height, width), as uint8 or as floats from 0 to 1. They
                may also be a tuple's first item, or a dict's `image`, `x` or first value.

        Returns:
            The metrics that `score` gives.
        """
        x = self.medium.samples.to_float(image_in(batch))
        return self.score(self.forward(x), x)

    def forward(self, x: Tensor) -> dict[str, Any]:
        """Run the model. Outside training, images are padded first, so any size works.

        Args:
            x: Images of shape (N, 3, height, width), as floats from 0 to 1.

        Returns:
            The model's output, whose `x_hat` is cropped back to the size of `x`.
        """
        if self.model.training:
            return self.model(x)
        output = self.model(self.medium.pad(x, self.pad_multiple))
        return {**output, "x_hat": self.medium.unpad(output["x_hat"], *x.shape[-2:])}

    def score(self, output: dict[str, Any], x: Tensor) -> dict[str, Tensor]:
        """Compute the loss and the other metrics of an output, in float32 at any precision.

        Args:
            output: What `forward` returned, with `x_hat` and `likelihoods`.
            x: The original images, as floats from 0 to 1.

        Returns:
            The criterion's metrics, including `loss`, with `psnr` and the rate added. The rate is
                `bpp_noisy` in training and `bpp_estimate` otherwise, and replaces the criterion's
                `bpp_loss`. Training also adds the model's `aux_loss`, if it has one.
        """
        return in_float32(self._score, self._device.type, output, x)

    def _score(self, output: dict[str, Any], x: Tensor) -> dict[str, Tensor]:
        result = self.criterion(output, x)
        metrics = dict(result) if isinstance(result, Mapping) else {"loss": result}
        rate = metrics.pop("bpp_loss") if "bpp_loss" in metrics else bits_per_pixel(output, x)
        # Training adds noise where coding rounds, and neither rate is the one that bytes give.
        metrics["bpp_noisy" if self.model.training else "bpp_estimate"] = rate
        error = (output["x_hat"].detach().clamp(0, 1) - x).square().flatten(1).mean(1)
        metrics["psnr"] = (-10 * error.log10()).clamp(max=MAX_DB).mean()
        if self.model.training and isinstance(aux_loss := self._aux_loss(), Tensor):  # or a plain 0
            metrics["aux_loss"] = aux_loss
        return metrics

    def _aux_loss(self) -> Any:
        return self.model.aux_loss() if hasattr(self.model, "aux_loss") else 0

    def codec(self) -> LearnedCodec:
        """Wrap the model as a `Codec` that pads images to a multiple of `pad_multiple`.

        Returns:
            A codec that uses the model's `compress` and `decompress`, or that only estimates the
                rate if the model lacks them.
        """
        return LearnedCodec(self.model, self.pad_multiple, self.medium)

    def check(self, loaders: Mapping[str, Any]) -> dict[str, list[str]]:
        """Try the model and the loss on noise, to find faults before the run starts.

        Args:
            loaders: The run's loaders, by name.

        Returns:
            The names of the metrics that `loss` gives, for each training and validation loader that
                was built from settings.

        Raises:
            InputError: If the model or a loader is for another medium, the model cannot take the
                crop or `pad_multiple`, the images are too small for MS-SSIM, or the loss fails.
        """
        names = {}
        self._check_model()
        for name, loader in loaders.items():
            if getattr(loader, "medium", self.medium).noun != self.medium.noun:
                raise InputError(self._wrong_medium(name), f"loaders.{name}")
        if any(not name.startswith("train") for name in loaders):
            self._check_side(telling_side(self.pad_multiple), None)
        for name, loader in loaders.items():
            if isinstance(loader, Stream):
                side, key = loader.cropper.size, f"loaders.{name}.crop"
                self._check_side(side, key)
            elif isinstance(loader, HeldOut) and name.startswith("valid"):
                side, key = min(loader.smallest_side, 256), f"loaders.{name}"
            else:
                continue
            if self.distortion == "ms-ssim" and side < MS_SSIM_MIN_SIDE:
                fault = f"MS-SSIM needs sides over 160 pixels, and here is one of {side}."
                cure = f"Use a crop of {padded(MS_SSIM_MIN_SIDE, self.pad_multiple)} or more"
                raise InputError(f"{fault} {cure}, and images at least as large.", key)
            self.model.train(isinstance(loader, Stream))
            names[name] = self._metric_names(side)
        return names

    def _check_model(self) -> None:
        if is_video_model(model := self.model):
            raise InputError(f"{type(model).__name__} codes video. Set it to video.", "task.type")

    def _wrong_medium(self, loader: str) -> str:
        cure = "Name a folder of images, without `frames`."
        return f"it gives video, which needs task.type=video. {cure}"

    def _noise(self, side: int) -> Tensor:
        return torch.rand(2, self.medium.samples.channels, side, side, device=self._device)

    def _metric_names(self, side: int) -> list[str]:
        try:
            metrics = self.loss(self._noise(side))
        except Exception as error:
            message = f"the loss cannot be computed: {explain(error, self.model)}"
            raise InputError(message, "task") from error
        if "loss" not in metrics:
            raise InputError(f"it returns {list(metrics)}, without the key 'loss'.", "task.loss")
        return list(metrics)

    def _check_side(self, side: int, crop_key: str | None) -> None:
        if (found := misfit(LearnedCodec(self.model.eval(), medium=self.medium), side)) is None:
            return
        model, multiple = type(self.model).__name__, found.multiple
        if multiple is None:
            message = f"{model} does not work as an image model: {found.text}"
            raise InputError(message, "model") from found.cause
        cause = f"\nAt {side}x{side}: {found.text}"
        if crop_key is None:
            message = f"{model} needs sides that are multiples of {multiple}. Set it to that."
            raise InputError(message + cause, "task.pad_multiple")
        larger = (side // multiple + 1) * multiple
        cure = f"Use a multiple of {multiple}, such as {larger}."
        raise InputError(f"{model} cannot take {side}x{side}. {cure}{cause}", crop_key)
