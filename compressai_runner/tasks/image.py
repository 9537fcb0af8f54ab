"""Image compression, for models with CompressAI's interface."""

from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.options import CodingOptions
from compressai_runner.codecs.learned.trials.range_check import check_range
from compressai_runner.config.coding_keys import CodingKeys
from compressai_runner.config.distortion import Distortion, checked, weights_of
from compressai_runner.config.schema import Count, NonNegative, Positive
from compressai_runner.config.signatures import check_names, is_of_this_package
from compressai_runner.curves.result.measures import MAX_DB
from compressai_runner.data.held_out import HeldOut
from compressai_runner.data.sources import image_in
from compressai_runner.data.streams.stream import Stream
from compressai_runner.media.padding import Padding
from compressai_runner.media.samples import RGB8
from compressai_runner.models.entropy import in_float32
from compressai_runner.models.outputs import bits_per_pixel
from compressai_runner.models.restoring import restored
from compressai_runner.models.video.interface import is_video_model
from compressai_runner.models.weights.architectures import is_stock
from compressai_runner.models.weights.own_keys import keys_in, own_keys
from compressai_runner.perceptual import distances
from compressai_runner.store.checkpoint import Checkpoint
from compressai_runner.support import rng
from compressai_runner.support.errors import InputError
from compressai_runner.tasks import criteria
from compressai_runner.tasks.checks import calls
from compressai_runner.tasks.checks.memory import check_memory
from compressai_runner.tasks.checks.model import model_faults
from compressai_runner.tasks.checks.plan import Plan
from compressai_runner.tasks.checks.subject import Subject
from compressai_runner.tasks.penalties import AUX, penalty_terms
from compressai_runner.tasks.rate_target import RateTarget
from compressai_runner.tasks.steering import SteerLambda
from compressai_runner.tasks.task import Task


class ImageTask(Task):
    """Trains an image codec for one rate, with a model that has CompressAI's interface.

    Args:
        model: The model, which the runner supplies. Its `forward` returns a dict with `x_hat` and
            `likelihoods`.
        lmbda: The weight of distortion against rate, on CompressAI's scale. A higher one gives more
            bits and better quality. For MS-SSIM, 2.4 to 220 is usual.
        distortion: The distortion to minimise: `mse`, `ms-ssim`, `lpips` or `dists`, or a mapping
            of their weights, such as `{mse: 1, lpips: 0.5}`. `mse-y`, `mse-u` and `mse-v` weigh
            the planes of YCbCr.
        loss: The criterion, by default `rate_distortion`. It may be a name, a mapping of `type` and
            arguments, or a class like CompressAI's criteria, which gets `lmbda` and `distortion`
            (or `metric`) if it names them. It may also be a function or module, which is called
            with the model's output and the images. It returns the loss, or a dict with the key
            `loss`.
        own_loss: Whether to minimise the `loss` that the model's `forward` returns. It then needs
            no `x_hat` or `likelihoods`, and the other numbers that it returns are logged.
        penalties: The weights of terms to add to the training loss, as in `{ortho_loss: 0.1}`. Each
            names a method of the model that needs no argument, or an entry of its output.
        target_bpp: A rate in bits per pixel, to which lambda is steered from `lmbda` on. It is the
            rate of the training batches, with rounding in place of noise.
        pad_multiple: The multiple to which the sides of validation and inference images are padded.
        **coding: The other keys that say how the model is given its pictures.
    """

    def __init__(
        self,
        model: Any,
        lmbda: Positive = 0.013,
        distortion: Distortion = "mse",
        loss: Any = None,
        *,
        own_loss: bool | None = None,
        penalties: dict[str, NonNegative] | None = None,
        target_bpp: Positive | None = None,
        pad_multiple: Count = 64,
        **coding: Unpack[CodingKeys],
    ) -> None:
        check_names(coding, CodingKeys.__annotations__, type(self).__name__, "task")
        self.model = model
        #: The keys of its codec. Those of padding that are not set follow the model's weights.
        self._keys: dict[str, Any] = {
            "pad_multiple": pad_multiple,
            "pixel_range": 1,
            "colour": "rgb",
        }
        self._keys |= {key: value for key, value in coding.items() if value is not None}
        self._options = CodingOptions.from_keys(model, self._keys, self.medium)
        self.medium = self._options.medium
        if self.medium.samples != RGB8:  # perhaps by a subclass's own `medium`
            self._keys |= self.medium.samples.keys()
        # A criterion of the user's may know other distortions.
        self.distortion = distortion = checked(distortion) if loss is None else distortion
        self._remarks: list[str] = []
        self._own_loss, self._penalties = bool(own_loss), dict(penalties or {})
        self.criterion = criteria.build(loss, self._own_loss, lmbda, distortion)
        own = getattr(self.criterion, "lmbda", None)  # a `loss` may have been given another
        self._first_lmbda = own if isinstance(own, int | float) else lmbda
        self._device = next(model.parameters()).device
        if isinstance(self.criterion, nn.Module):
            self.criterion.to(self._device)
        if target_bpp is not None and own_loss:
            message = "a model's own loss has no lambda to steer. Remove one or the other."
            raise InputError(message, "task.target_bpp")
        self._rate_target = RateTarget(target_bpp, self._device) if target_bpp else None

    @property
    def pad_multiple(self) -> int:
        """The multiple to which the sides of held-out images are padded."""
        return self._options.padding.multiple

    @property
    def _padding(self) -> Padding:
        """The padding for the model's present weights, which a run loads after it has its task."""
        given, own = self._options.padding, own_keys(self.model)
        side = given.side if "pad_side" in self._keys else own.get("pad_side", Padding.side)
        mode = given.mode if "pad_mode" in self._keys else own.get("pad_mode", Padding.mode)
        return Padding(given.multiple, given.least, side, mode)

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
        arguments = self._options.arguments.of("forward", self.model.training) | of_level
        if self.model.training:
            return self._in_its_range(self.model, x, arguments)
        padded = self._padding.pad(x)
        return self._unpadded(dict(self._in_its_range(self.model, padded, arguments)), x, padded)

    def _unpadded(self, output: dict[str, Any], x: Tensor, padded: Tensor) -> dict[str, Any]:
        if "x_hat" in output:
            output["x_hat"] = self._padding.crop(output["x_hat"], *x.shape[-2:])
        if "bpp" in output and "likelihoods" not in output:  # it has counted the padding's pixels
            output["bpp"] = output["bpp"] * (padded.numel() / x.numel())
        return output

    def _in_its_range(self, model: Callable[..., Any], x: Tensor, arguments: dict[str, Any]) -> Any:
        """Call the model with pixels in its own range, and return an `x_hat` from 0 to 1."""
        pixel_range = self._options.arguments.pixel_range
        output = self.named(model(pixel_range.to_model(x), **arguments))
        if pixel_range.is_usual or "x_hat" not in output:
            return output
        return {**output, "x_hat": pixel_range.from_model(output["x_hat"])}

    def score(
        self, output: dict[str, Any], x: Tensor, added: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Compute the loss and the other metrics of an output, in float32 at any precision.

        Args:
            output: What `forward` returned, with `x_hat` and `likelihoods`.
            x: The original images, as floats from 0 to 1.
            added: A further term of the loss. It counts as distortion, so `target_bpp` steers it.

        Returns:
            The criterion's metrics, including `loss`, with `psnr` and the rate added. The rate is
                `bpp_noisy` in training and `bpp_estimate` otherwise, and replaces the criterion's
                `bpp_loss`. Training also adds the `penalties`, and any `aux_loss` of the model.
        """
        return in_float32(self._score, self._device.type, output, x, added)

    def _score(self, output: dict[str, Any], x: Tensor, added: Tensor | None) -> dict[str, Tensor]:
        result = self._judged(output, x)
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
        if self.model.training:
            for name, term in penalty_terms(self.model, output, self._penalties).items():
                metrics["loss"] = metrics["loss"] + self._penalties[name] * term
                metrics.setdefault(name, term)
        if "x_hat" in output:
            error = (output["x_hat"].detach().clamp(0, 1) - x).square().flatten(1).mean(1)
            metrics["psnr"] = (-10 * error.log10()).clamp(max=MAX_DB).mean()
        if self.model.training and isinstance(aux_loss := self._aux_loss(), Tensor):  # or a plain 0
            metrics["aux_loss"] = aux_loss
        return metrics

    def _judged(self, output: dict[str, Any], x: Tensor) -> Any:
        return self.criterion(output, x)

    def _aux_loss(self) -> Any:
        loss = self.model.aux_loss() if hasattr(self.model, AUX) else 0
        total = sum(loss) if isinstance(loss, list) else loss
        return self._penalties[AUX] * total if AUX in self._penalties else total

    def codec(self) -> LearnedCodec:
        """Wrap the model as a `Codec` that pads images as the `pad_` arguments say.

        Returns:
            A codec that uses the model's `compress` and `decompress`, or that only estimates the
                rate if the model lacks them.
        """
        return self.codec_for(self.model, self._keys)

    codec_for = LearnedCodec.from_task

    def training_callbacks(self) -> dict[str, Any]:
        if self._rate_target is None:
            return {}
        return {"_target_bpp": SteerLambda(self._rate_target, self.model, self.loss)}

    def named(self, output: Any) -> Any:
        return self._options.arguments.named(output)

    def keys_of_weights(self) -> dict[str, Any]:
        padding = {"pad_side": self._padding.side, "pad_mode": self._padding.mode}
        return padding | self._options.arguments.pixel_range.task_keys()

    def keys_of_objective(self) -> dict[str, Any]:
        target = self._rate_target
        own = {"target_bpp": target and target.bpp, "penalties": self._penalties or None}
        return {"lmbda": self._first_lmbda, **own}

    def objective_id(self) -> str | None:
        # A user's loss may have weights that move, as when a term is annealed.
        has_own_aim = self._rate_target or self.minimised != Task.minimised
        if has_own_aim or not is_of_this_package(type(self).loss):
            return None
        return f"{getattr(self.criterion, 'lmbda', '')}{self._penalties or ''}"

    def trained_metrics(self) -> list[str]:
        # A user's task may mean a network of its own by the same name.
        if not is_of_this_package(type(self)) or self.medium.samples != RGB8:
            return []
        return [name for name in weights_of(self.distortion) if name in distances.NAMES]

    # The checks before a run.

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
        self._check_kind_of_model()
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
        subject = self._subject()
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
            names[name] = calls.metric_names(subject, side, self._remarks)
            if self.model.training and not self._own_loss:
                self._remarks += criteria.ignored(self.distortion, self._rate_target, names[name])
            if isinstance(loader, HeldOut):
                check_memory(subject, name, loader)
        if names:
            self._remarks += calls.defaults_kept(self.model, self._trained_arguments())
        return names

    def check_remarks(self) -> list[str]:
        return list(dict.fromkeys(self._remarks))

    def check_model(self, plan: Plan) -> list[str]:
        is_usual = is_stock(self.model) and not self.pad_multiple % 64
        if not is_usual and all(name.startswith("train") for name in plan.loaders):
            with rng.preserved(self._device), restored([self.model], keep_new=True):
                calls.checked_padding(self._trial_codec(), [], is_needed_now=False)
        return model_faults(self._subject(), plan)

    def check_weights(self, checkpoint: Checkpoint, source: str) -> None:
        if not is_of_this_package(type(self)):
            return  # it may scale the pixels by itself
        recorded, own = keys_in(checkpoint), self._options.arguments.pixel_range.task_keys()
        for key in ("pixel_range", "colour"):
            if key in recorded and key not in own:
                cure = f"Set it to {recorded[key]}."
                raise InputError(
                    f"the weights in {source} were trained on another. {cure}", f"task.{key}"
                )
        check_range(self._trial_codec(), source, "Add 'task.pixel_range={}'.")

    def _subject(self) -> Subject:
        return Subject(
            task=self,
            padding=self._padding,
            noise=self._noise,
            other_ways=self._other_ways,
            has_own_loss=self._own_loss,
            penalties=self._penalties,
        )

    def _check_kind_of_model(self) -> None:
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
        return self.codec_for(self.model, self._keys)

    def _check_padding(self) -> None:
        found = calls.checked_padding(self._trial_codec(), self._remarks)
        self._keys["pad_min"], self._options = found.least, replace(self._options, padding=found)

    def _check_crop(self, side: int, key: str) -> None:
        calls.check_crop(self._trial_codec(), side, key)

    def _trained_arguments(self) -> Collection[str]:
        """Return the names of the further arguments that `forward` gets in training."""
        return self._options.arguments.of("forward", training=True)

    def _other_ways(self) -> Generator[None, None, None]:
        """Make training take each of its ways through the model in turn, if it has several."""
        yield from ()
