"""Image compression, for models with CompressAI's interface."""

from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.config.distortion import Distortion, checked
from compressai_runner.config.schema import Count, Positive
from compressai_runner.curves.result.measures import MAX_DB
from compressai_runner.data.held_out import HeldOut
from compressai_runner.data.sources import image_in
from compressai_runner.data.streams.stream import Stream
from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.medium import Medium
from compressai_runner.media.padding import Least, Mode, Padding, Side
from compressai_runner.media.samples import Channels, Peak
from compressai_runner.models.arguments import Arguments
from compressai_runner.models.entropy import in_float32
from compressai_runner.models.outputs import as_dict
from compressai_runner.models.pixel_range import Limits
from compressai_runner.models.weights.architectures import is_video_model
from compressai_runner.models.weights.own_keys import own_keys
from compressai_runner.support.errors import InputError
from compressai_runner.tasks import criteria, trials
from compressai_runner.tasks.losses import bits_per_pixel
from compressai_runner.tasks.rate_target import RateTarget
from compressai_runner.tasks.task import Task


class ImageTask(Task):
    """Trains an image codec for one rate, with a model that has CompressAI's interface.

    Args:
        model: The model, which the runner supplies. Its `forward` returns a dict with `x_hat` and
            `likelihoods`.
        lmbda: The weight of distortion against rate, on CompressAI's scale. A higher one gives more
            bits and better quality. For MS-SSIM, 2.4 to 220 is usual.
        distortion: The distortion to minimise: `mse`, `ms-ssim`, `lpips` or `dists`, or a mapping
            of their weights, such as `{mse: 1, lpips: 0.5}`.
        loss: The criterion, by default `rate_distortion`. It may be a name, a mapping of `type` and
            arguments, or a class like CompressAI's criteria, which gets `lmbda` and `distortion`
            (or `metric`) if it names them. It may also be a function or module, which is called
            with the model's output and the images. It returns the loss, or a dict with the key
            `loss`.
        pad_multiple: The multiple to which the sides of validation and inference images are padded.
        pad_min: The least length of a padded side. By default, the least that the model takes,
            which is found by trying it.
        pad_side: Where the padding goes: `centre`, the default, which splits it evenly between the
            sides, or `bottom-right`.
        pad_mode: What it holds: `zeros`, `edge` or `reflect`. By default, `edge` for weights that
            are trained here, and `zeros` for those from other code.
        forward: Further keyword arguments for the model's `forward`.
        eval_forward: Arguments that are merged over those of `forward` outside training.
        compress: Further keyword arguments for the model's `compress`.
        decompress: Further keyword arguments for the model's `decompress`.
        own_loss: Whether to minimise the `loss` that the model's `forward` returns. It then needs
            no `x_hat` or `likelihoods`, and the other numbers that it returns are logged.
        channels: The number of bands, for images that are not RGB, such as 1 or 6. CompressAI's
            architectures are then built for that many.
        peak: The largest sample, for images that are not of 8 bits, such as 4095. Signed samples
            take a range, such as `[-2000, 3000]`, and floats one with decimal points, such as
            `[0.0, 1.0]`. The model sees this range as 0 to 1, and PSNR is measured against it.
        target_bpp: A rate in bits per pixel, to which lambda is steered from `lmbda` on. It is the
            rate of the training batches, with rounding in place of noise.
        pixel_range: The values in which the model takes and returns pixels, if those are not 0 to
            1: the value of white, such as 255, or black and white, such as `[-1, 1]`. The loss and
            the metrics still get pictures from 0 to 1.
    """

    #: What it codes, and in which sample format.
    medium: Medium = IMAGES
    _rate_target: RateTarget | None = None

    def __init__(
        self,
        model: Any,
        lmbda: Positive = 0.013,
        distortion: Distortion = "mse",
        loss: Any = None,
        pad_multiple: Count = 64,
        pad_min: Least | None = None,
        pad_side: Side | None = None,
        pad_mode: Mode | None = None,
        forward: dict[str, Any] | None = None,
        eval_forward: dict[str, Any] | None = None,
        compress: dict[str, Any] | None = None,
        decompress: dict[str, Any] | None = None,
        own_loss: bool | None = None,
        channels: Channels | None = None,
        peak: Peak | None = None,
        target_bpp: Positive | None = None,
        pixel_range: Limits | None = None,
    ) -> None:
        self.model = model
        if (channels, peak) != (None, None):
            self.medium = IMAGES.changed(channels=channels, peak=peak)
        # A criterion of the user's may know other distortions.
        self.distortion = distortion = checked(distortion) if loss is None else distortion
        sizes = {"pad_multiple": pad_multiple, "pad_min": pad_min}
        given = self._given_padding = Padding.from_keys(
            sizes | {"pad_side": pad_side, "pad_mode": pad_mode}
        )
        self._pad_side = pad_side and given.side
        self._pad_mode = pad_mode and given.mode
        coding = {"compress": compress, "decompress": decompress, "pixel_range": pixel_range}
        self._arguments = Arguments(
            model, coding | {"forward": forward, "eval_forward": eval_forward}
        )
        #: The lines that `check` leaves for the run to print.
        self._remarks: list[str] = []
        self._own_loss = bool(own_loss)
        self.criterion = criteria.build(loss, self._own_loss, lmbda, distortion)
        own = getattr(self.criterion, "lmbda", None)  # a `loss` may have been given another
        self._first_lmbda = own if isinstance(own, int | float) else lmbda
        self._device = next(model.parameters()).device
        if isinstance(self.criterion, nn.Module):
            self.criterion.to(self._device)
        if target_bpp is not None:
            if own_loss:
                message = "a model's own loss has no lambda to steer. Remove one or the other."
                raise InputError(message, "task.target_bpp")
            self._rate_target = RateTarget(target_bpp, self._device)

    @property
    def pad_multiple(self) -> int:
        """The multiple to which the sides of held-out images are padded."""
        return self._given_padding.multiple

    @pad_multiple.setter
    def pad_multiple(self, multiple: int) -> None:
        self._given_padding = replace(self._given_padding, multiple=multiple)

    @property
    def _padding(self) -> Padding:
        """The padding for the model's present weights, which a run loads after it has its task."""
        given, own = self._given_padding, own_keys(self.model)
        side = self._pad_side or own.get("pad_side", given.side)
        mode = self._pad_mode or own.get("pad_mode", given.mode)
        return Padding(given.multiple, given.least, side, mode)

    def _keys_of_weights(self) -> dict[str, Any]:
        """Return the keys that a checkpoint records, since a run from Python has no config."""
        padding = {"pad_side": self._padding.side, "pad_mode": self._padding.mode}
        return padding | self._arguments.pixel_range.task_keys()

    def loss(self, batch: Any) -> dict[str, Tensor]:
        """Run the model on a batch of images, and compute the loss and the other metrics.

        Args:
            batch: Images of (N, channels, height, width), as uint8 or as floats from 0 to 1. They
                may also be a tuple's first item, or a dict's `image`, `x` or first value.

        Returns:
            The metrics that `score` gives.
        """
        x = self.medium.samples.for_model(image_in(batch))
        return self.score(self.forward(x), x)

    def forward(self, x: Tensor) -> dict[str, Any]:
        """Run the model. Outside training, images are padded first, so any size works.

        Args:
            x: Images of shape (N, channels, height, width), as floats from 0 to 1.

        Returns:
            The model's output, whose `x_hat` is cropped back to the size of `x`.
        """
        return self._forward(x, {})

    def _forward(self, x: Tensor, of_level: dict[str, Any]) -> dict[str, Any]:
        arguments = self._arguments.of("forward", self.model.training) | of_level
        if self.model.training:
            return self._in_its_range(self.model, x, arguments)
        padded = self._padding.pad(x)
        output = dict(self._in_its_range(self.model, padded, arguments))
        if "x_hat" in output:
            output["x_hat"] = self._padding.crop(output["x_hat"], *x.shape[-2:])
        if "bpp" in output and "likelihoods" not in output:  # it has counted the padding's pixels
            output["bpp"] = output["bpp"] * (padded.numel() / x.numel())
        return output

    def _in_its_range(self, model: Callable[..., Any], x: Tensor, arguments: dict[str, Any]) -> Any:
        """Call the model with pixels in its own range, and return an `x_hat` from 0 to 1."""
        pixel_range = self._arguments.pixel_range
        output = as_dict(model(pixel_range.to_model(x), **arguments))
        if pixel_range.is_usual or "x_hat" not in output:
            return output
        return {**output, "x_hat": pixel_range.from_model(output["x_hat"])}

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

    def _score(
        self, output: dict[str, Any], x: Tensor, added: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Compute what `score` gives. `added` is a further term of the loss, times lambda."""
        result = self.criterion(output, x)
        metrics = dict(result) if isinstance(result, Mapping) else {"loss": result}
        # Training adds noise where coding rounds, and neither rate is the one that bytes give.
        rate = "bpp_noisy" if self.model.training else "bpp_estimate"
        if "bpp_loss" in metrics:
            metrics[rate] = metrics.pop("bpp_loss")
        elif "likelihoods" in output or "bpp" in output:
            metrics[rate] = bits_per_pixel(output, x)
        if added is not None:
            metrics["loss"] = metrics["loss"] + added
        if (target := self._rate_target) and self.model.training:
            metrics["loss"] = target.steered(metrics["loss"], metrics[rate])
            metrics["lmbda"] = target.gain * self._first_lmbda
        elif target:  # at the first lambda, so that epochs can be compared
            metrics["loss"] = metrics["loss"] * target.penalty()
        if "x_hat" in output:
            error = (output["x_hat"].detach().clamp(0, 1) - x).square().flatten(1).mean(1)
            metrics["psnr"] = (-10 * error.log10()).clamp(max=MAX_DB).mean()
        if self.model.training and isinstance(aux_loss := self._aux_loss(), Tensor):  # or a plain 0
            metrics["aux_loss"] = aux_loss
        return metrics

    def _aux_loss(self) -> Any:
        return self.model.aux_loss() if hasattr(self.model, "aux_loss") else 0

    def codec(self) -> LearnedCodec:
        """Wrap the model as a `Codec` that pads images as the `pad_` arguments say.

        Returns:
            A codec that uses the model's `compress` and `decompress`, or that only estimates the
                rate if the model lacks them.
        """
        return LearnedCodec(self.model, self._padding, self.medium, self._arguments)

    def check(self, loaders: Mapping[str, Any]) -> dict[str, list[str]]:
        """Try the model and the loss on noise, to find faults before the run starts.

        Args:
            loaders: The run's loaders, by name.

        Returns:
            The names of the metrics that `loss` gives, for each training and validation loader that
                was built from settings.

        Raises:
            InputError: If the model or a loader is for another medium, the model cannot take the
                crop or `pad_multiple`, the images do not suit the distortion, its networks are
                missing, or the loss fails.
        """
        names, self._remarks = {}, []
        self._check_model()
        for name, loader in loaders.items():
            if (medium := getattr(loader, "medium", self.medium)).noun != self.medium.noun:
                raise InputError(self._wrong_medium(name), f"loaders.{name}")
            if medium.samples != self.medium.samples:
                found = f"it gives {medium.samples}, and the task takes {self.medium.samples}."
                raise InputError(f"{found} Set task.channels and task.peak.", f"loaders.{name}")
        if any(not name.startswith("infer") for name in loaders):
            criteria.prepare_networks(self._loss_module(), self.medium.samples, self._device)
        if any(not name.startswith("train") for name in loaders):
            self._check_padding()
        for name, loader in loaders.items():
            if isinstance(loader, Stream):
                side, key = min(loader.cropper.size), f"loaders.{name}.crop"
                for each in sorted({*loader.cropper.size}):
                    self._check_crop(each, key)
            elif isinstance(loader, HeldOut) and name.startswith("valid"):
                side, key = min(loader.smallest_side, 256), f"loaders.{name}"
            else:
                continue
            criteria.check_side(self.distortion, side, self._padding, key)
            self.model.train(isinstance(loader, Stream))
            names[name] = trials.metric_names(self, self._noise(side))
            if self.model.training and not self._own_loss:
                self._remarks += criteria.ignored(self.distortion, self._rate_target, names[name])
        if names:
            self._remarks += trials.defaults_kept(self.model, self._trained_arguments())
        return names

    def _check_model(self) -> None:
        if is_video_model(model := self.model):
            raise InputError(f"{type(model).__name__} codes video. Set it to video.", "task.type")

    def _loss_module(self) -> Any:
        """Return what computes the loss, and holds any networks that it needs."""
        return self.criterion

    def _wrong_medium(self, loader: str) -> str:
        cure = "Name a folder of images, without `frames`."
        return f"it gives video, which needs task.type=video. {cure}"

    def _noise(self, side: int) -> Tensor:
        return torch.rand(2, self.medium.samples.channels, side, side, device=self._device)

    def _trial_codec(self) -> LearnedCodec:
        """Return the codec on which sizes are tried. A subclass's own `codec` may be any kind."""
        self.model.eval()
        return ImageTask.codec(self)

    def _check_padding(self) -> None:
        found = trials.checked_padding(self._trial_codec(), self._remarks)
        self._given_padding = replace(self._given_padding, least=found.least)

    def _check_crop(self, side: int, key: str) -> None:
        trials.check_crop(self._trial_codec(), side, key)

    def _trained_arguments(self) -> Collection[str]:
        """Return the names of the further arguments that `forward` gets in training."""
        return self._arguments.of("forward", training=True)

    def _other_ways(self) -> Generator[None, None, None]:
        """Make training take each of its ways through the model in turn, if it has several."""
        yield from ()
