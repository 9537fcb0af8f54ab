"""Video compression, for any model that passes a state from frame to frame."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from typing_extensions import Unpack

from compressai_runner.codecs.learned.rate_control import (
    Lambdas,
    RateArgument,
    RateValues,
    has_levels,
)
from compressai_runner.codecs.learned.video import LearnedVideoCodec, VariableRateVideoCodec
from compressai_runner.config.coding_keys import FrameKeys
from compressai_runner.config.distortion import Distortion, lambda_scale
from compressai_runner.config.schema import Count, NonNegative, Positive, Whole, Word
from compressai_runner.config.signatures import check_names
from compressai_runner.media.clips.medium import CLIPS
from compressai_runner.media.clips.schedule import Group, Schedule
from compressai_runner.media.clips.settings import Chroma, MatrixSetting, RangeSetting
from compressai_runner.media.medium import Medium
from compressai_runner.models.outputs import bits_per_pixel, lacks, scalars
from compressai_runner.models.video import interface
from compressai_runner.models.weights.architectures import is_stock
from compressai_runner.support.console import warn
from compressai_runner.support.cuda_on_cpu import cuda_on_cpu
from compressai_runner.support.errors import InputError
from compressai_runner.tasks import frozen_intra
from compressai_runner.tasks.checks.state import check_state
from compressai_runner.tasks.criteria import DEFAULT_LAMBDA
from compressai_runner.tasks.image import ImageTask
from compressai_runner.tasks.levels import Levels
from compressai_runner.tasks.task import Update
from compressai_runner.user_code.sources import names_cuda

Metrics = dict[str, Any]
Weights = Annotated[list[NonNegative], Field(min_length=1)]
_CALLS_IN_A_CHECK = 7


class Call(NamedTuple):
    """The inputs of one call of the model. With a step for each frame, it is that step's batch."""

    #: The frames, as RGB of (N, frames, 3, height, width), and each one's weight.
    x: Tensor
    weights: Tensor | None
    #: One level for all samples, or one for each.
    levels: Tensor | None
    state: Any
    #: The intra codec's picture, of which the state is yet to be made.
    picture: Tensor | None = None


class VideoTask(ImageTask):
    """Trains a video codec: CompressAI's `ssf2020`, or a model with `forward_frame(x, state)`.

    Rate and distortion are means over a sequence of frames, so `lmbda` is on the image task's
    scale. With `rate_values` or `lmbdas`, one model is trained for several levels.

    Args:
        model: The video model, which the runner supplies.
        lmbda: The weight of distortion against rate. A higher one gives more bits and better
            quality.
        distortion: The distortion to minimise, a name or weights, as in the image task.
        loss: The criterion, as in the image task. It is called for each frame. With levels, it
            must take `lmbda`, which then has an entry for each picture.
        own_loss: Whether to minimise the `loss` that the model's `forward_frame` returns.
        penalties: Terms to add to the training loss, as in the image task.
        target_bpp: A rate to steer lambda to, as in the image task. It is that of the training
            sequences.
        intra: The frozen image codec for the intra frames of a model that has none: a run, a bundle
            or a checkpoint. It may be a mapping of that `source` and the options of `export`.
        gradient: `sequence`, the default, takes one step through all the frames of a batch.
            `frame` takes one for each call of the model, with the state detached.
        activation_checkpointing: Whether to keep only the states, and to run each frame again in
            the backward pass. Memory then hardly grows with the frames.
        frame_weights: A pattern of weights on the frames' distortion, which repeats from the intra
            frame on.
        rate_values: The value of the model's rate argument at each level, or how many values there
            are from 0 up.
        lmbdas: The lambda of each level, or those of the first and the last.
        rate_argument: The argument of `forward_frame` that chooses the rate. By default, the one
            with a name such as `qp`.
        rate_tensor: Whether each sample draws its own level, which `forward_frame` gets in a
            tensor. Otherwise each batch draws one, and it gets a number.
        levels: The levels to train and export, counted from 0. By default, all.
        scored_levels: The levels to validate and score. By default, four that span `levels`.
        intra_period: For inference, the frames from one intra frame to the next. With 0, only the
            first frame is intra.
        reset_period: For inference, the inter frames after which the state is made anew from the
            last decoded picture. By default, it never is.
        matrix: For inference, the colour matrix between YUV and RGB: `bt709`, `bt601`, `bt2020`,
            or `auto`, which is what each clip states, or else `bt709`.
        colour_range: For inference, the range of the clips' samples: `full`, `limited`, or `auto`,
            which is what each clip states, or else `full`.
        chroma: For inference, how chroma is enlarged: `bicubic`, the default, or `nearest`.
        pad_multiple: The multiple to which the sides of frames are padded. A training `crop` must
            be a multiple of it.
        **coding: The other keys that say how the model is given its frames.
    """

    medium: Medium = CLIPS
    compiled_method = "_loss_of_call"

    def __init__(
        self,
        model: Any,
        *,
        lmbda: Positive = 0.013,
        distortion: Distortion = "mse",
        loss: Any = None,
        own_loss: bool | None = None,
        penalties: dict[str, NonNegative] | None = None,
        target_bpp: Positive | None = None,
        intra: Any = None,
        gradient: Annotated[Literal["sequence", "frame"], Word] | None = None,
        activation_checkpointing: bool | None = None,
        frame_weights: Weights | None = None,
        rate_values: RateValues | None = None,
        lmbdas: Lambdas | None = None,
        rate_argument: str | None = None,
        rate_tensor: bool | None = None,
        levels: list[Whole] | None = None,
        scored_levels: list[Whole] | None = None,
        intra_period: Whole = 0,
        reset_period: Whole | None = None,
        matrix: MatrixSetting = "auto",
        colour_range: RangeSetting = "auto",
        chroma: Chroma | None = None,
        pad_multiple: Count = 128,
        **coding: Unpack[FrameKeys],
    ) -> None:
        check_names(coding, FrameKeys.__annotations__, type(self).__name__, "task")
        interface.require_methods(model, "forward")
        keys: dict[str, Any] = {"own_loss": own_loss, "target_bpp": target_bpp, **coding}
        keys["penalties"] = penalties
        super().__init__(model, lmbda, distortion, loss, pad_multiple=pad_multiple, **keys)
        self.steps_once = gradient != "frame"
        self._checkpoints, self._names_cuda = bool(activation_checkpointing), names_cuda(model)
        if self._checkpoints and self.steps_once:
            self.graph_obstacle = "activation checkpointing rewinds the random generator"
        self._weights = torch.tensor(frame_weights or [], device=self._device).float()
        self._frames_per_call = interface.frames_per_call(model)
        self._rate_keys: dict[str, Any] = {"rate_values": rate_values, "lmbdas": lmbdas}
        self._rate_keys |= {"rate_argument": rate_argument, "rate_tensor": rate_tensor}
        self._keys |= self._rate_keys | {"levels": levels, "scored_levels": scored_levels}
        self._keys |= {"own_loss": own_loss, "distortion": lambda_scale(self.distortion)}
        self._keys |= {"intra_period": intra_period, "reset_period": reset_period}
        self._keys |= {"matrix": matrix, "colour_range": colour_range, "chroma": chroma}
        self.medium = self.medium_for(self._keys)
        self._takes_lambda = _takes_lambda(self.criterion)
        self._levels = Levels(model, self._keys) if has_levels(self._keys) else None
        self._check_keys(lmbda, frame_weights)
        self._keys["intra"] = frozen_intra.opened(self._keys | {"intra": intra}, self._device)
        codec = self.codec_for(model, self._keys)
        self._scored = codec.scored if isinstance(codec, VariableRateVideoCodec) else []

    def loss(self, batch: Any) -> Metrics:
        """Compute the means of the metrics over a batch of sequences, whose first frame is intra.

        It is a tensor of (N, frames, 3, height, width), or a list of frames as from `VideoFolder`.
        Outside training, they are also the means over the scored levels.
        """
        if isinstance(batch, Call):
            metrics = self._loss_of_call(batch)
            metrics["loss"].requires_grad_()  # an intra frame may pass through nothing that trains
            return metrics | self._aux_metrics()
        frames = self._frames_in(batch)
        if self.model.training or not self._levels:
            metrics = self._through(frames, self._drawn(len(frames)), self._in_sequence)
            return metrics | self._aux_metrics()
        levels = torch.tensor(self._scored, device=self._device).split(1)
        return _means([(self._through(frames, level, self._in_sequence), 1) for level in levels])

    def train_on(self, batch: Any, update: Update) -> Metrics:
        if self.steps_once:
            return super().train_on(batch, update)
        frames, late = self._frames_in(batch), self._frames_per_call + 1

        def step(call: Call, group: Group) -> Metrics:
            # The first two states may have a form of their own.
            return update(call, group.start >= late and group.length == self._frames_per_call)

        return self._through(frames, self._drawn(len(frames)), step)

    def excerpt(self, batch: Any) -> Any:
        count = 1 + _CALLS_IN_A_CHECK * self._frames_per_call
        if isinstance(batch, Tensor):
            return batch[:, :count]
        return batch[:count] if isinstance(batch, list | tuple) else batch

    def _frames_in(self, batch: Any) -> Tensor:
        frames = batch if isinstance(batch, Tensor) else torch.stack(list(batch), dim=1)
        if self._keys["intra"] and frames.shape[1] < 2:
            raise InputError("task.intra codes the first frame, so a loader needs 2 `frames`.")
        return self.medium.samples.to_float(frames)

    def _drawn(self, samples: int) -> Tensor | None:
        if self._levels is None:
            return None
        return self._levels.draw(samples if self._keys["rate_tensor"] else 1)

    def _through(
        self, frames: Tensor, levels: Tensor | None, run: Callable[[Call, Group], Metrics]
    ) -> Metrics:
        """Pass the state through the frames, with `run` for each call, and average its metrics."""
        state, picture, found = None, None, []
        for group in Schedule(frames.shape[1], self._frames_per_call):
            x = frames[:, group.start : group.start + group.length]
            if group.is_intra and (intra := self._keys["intra"]):
                count = self._levels.control.count if self._levels else 1
                picture = intra.forward(self._padding.pad(x[:, 0]), levels, count)
                continue
            metrics = run(Call(x, self._weights_of(group), levels, state, picture), group)
            state, picture = metrics.pop("state"), None
            found.append((metrics, group.length))
        means = _means(found)
        if levels is not None and self.model.training:
            means["level"] = levels.float().mean()
        return means

    def _weights_of(self, group: Group) -> Tensor | None:
        if not len(self._weights):
            return None
        numbers = range(group.start, group.start + group.length)
        return torch.stack([self._weights[n % len(self._weights)] for n in numbers])

    def _in_sequence(self, call: Call, group: Group) -> Metrics:
        if not self.steps_once:
            call = call._replace(state=tree_map_only(Tensor, Tensor.detach, call.state))
        if self._checkpoints and torch.is_grad_enabled():
            return checkpoint(self._loss_of_call, call, use_reentrant=False, context_fn=self._twice)
        return self._loss_of_call(call)

    def _twice(self) -> tuple[Any, Any]:
        """Return the contexts of a call and of its repetition, for which torch drops our own."""
        return contextlib.nullcontext(), cuda_on_cpu(self._names_cuda)

    def _loss_of_call(self, call: Call) -> Metrics:
        """Call the model once, and return the metrics of these frames, with the next `state`."""
        x, state, pixel_range = call.x, call.state, self._options.arguments.pixel_range
        if call.picture is not None:
            state = interface.state_from(self.model, pixel_range.to_model(call.picture))
        arguments = self._options.arguments.of("forward", self.model.training)
        if self._levels and call.levels is not None:
            assert isinstance(self._levels.control, RateArgument)
            arguments = arguments | self._levels.control.drawn(call.levels, len(x))
        padded = self._padding.pad(x)
        given = pixel_range.to_model(padded)
        output = interface.forward_frames(self.model, given, state, arguments)
        state = output.pop("state")
        self._check_output(output)
        if self._own_loss:
            output |= scalars(output, x)  # while one value for each sample can be told
        if "x_hat" in output:
            output["x_hat"] = pixel_range.from_model(output["x_hat"].flatten(0, 1))
        output = self._unpadded(output, x, padded) | {"call": call}
        return self.score(output, x.flatten(0, 1)) | {"state": state}

    def _judged(self, output: dict[str, Any], x: Tensor) -> Any:
        """Call the criterion, with the level's lambda and the frames' weights."""
        call = output.pop("call", None)
        if call is None or (call.levels is None and call.weights is None):
            return self.criterion(output, x)
        if self._takes_lambda:
            lmbda = getattr(self.criterion, "lmbda", self._first_lmbda)  # which a callback may move
            if self._levels:
                lmbda = self._levels.lambdas.index_select(0, call.levels)[:, None]
            weights = x.new_ones(1) if call.weights is None else call.weights
            each = (lmbda * weights).expand(call.x.shape[:2])
            return self.criterion(output, x, lmbda=each.flatten())
        result = self.criterion(output, x)
        metrics = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if call.weights is not None and "loss" in metrics:
            if not output.keys() & {"likelihoods", "bpp"}:
                cure = "Return `bpp` beside the loss, so that the rest of it can be weighted."
                raise InputError(f"the model returns no rate. {cure}", "task.frame_weights")
            rate = bits_per_pixel(output, x)
            metrics["loss"] = rate + call.weights[0] * (metrics["loss"] - rate)
        return metrics

    def _aux_loss(self) -> Any:
        return 0  # it is added once to a step, and not to each frame

    def _aux_metrics(self) -> Metrics:
        loss = super()._aux_loss() if self.model.training else 0
        return {"aux_loss": loss} if isinstance(loss, Tensor) else {}

    def codec(self) -> LearnedVideoCodec:
        return self.codec_for(self.model, self._keys)

    @classmethod
    def codec_for(  # type: ignore[override]
        cls, model: Any, keys: Mapping[str, Any], *, trained_so: bool = True
    ) -> LearnedVideoCodec:
        intra = frozen_intra.opened(keys, next(model.parameters()).device)
        return LearnedVideoCodec.from_task(model, {**keys, "intra": intra}, trained_so=trained_so)

    def state_dict(self) -> dict[str, Any]:
        """Return the intra codec, so that a checkpoint codes without that one's files."""
        return frozen_intra.state_of(self._keys["intra"])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._keys["intra"] = frozen_intra.restored(self._keys["intra"], state)

    def keys_of_objective(self) -> dict[str, Any]:
        weights = self._weights.tolist() or None
        own = {"frame_weights": weights, "gradient": None if self.steps_once else "frame"}
        return super().keys_of_objective() | self._rate_keys | own

    # The checks before a run.

    def check(self, loaders: Mapping[str, Any]) -> dict[str, list[str]]:
        codec = self._trial_codec()
        assert isinstance(codec, LearnedVideoCodec)
        codec.check_settings(codes=any(name.startswith("infer") for name in loaders))
        if not is_stock(self.model):
            check_state(codec)
        return super().check(loaders)

    def _check_keys(self, lmbda: float, frame_weights: list[float] | None) -> None:
        if self._levels is None:
            for key in ("levels", "scored_levels", "rate_tensor"):
                if self._keys[key] is not None:
                    raise InputError("it needs task.rate_values or task.lmbdas.", f"task.{key}")
        elif self._rate_target:
            raise InputError("each level has its own rate. Remove it.", "task.target_bpp")
        elif not (self._takes_lambda or self._own_loss):
            raise InputError("with levels, its call must take `lmbda`. Add that.", "task.loss")
        elif lmbda != DEFAULT_LAMBDA and not self._own_loss:
            warn("task.lmbda does nothing with levels, which take theirs from task.lmbdas")
        if frame_weights and self._frames_per_call > 1 and not self._takes_lambda:
            cure = "Weigh them in that loss."
            raise InputError(f"one loss covers several frames. {cure}", "task.frame_weights")

    def _check_output(self, output: Mapping[str, Any]) -> None:
        returns = f"{type(self.model).__name__}.forward_frame() returns {list(output)}"
        if self._own_loss and "loss" not in output:
            raise InputError(f"{returns}, and no 'loss'.", "task.own_loss")
        if not self._own_loss and (missing := lacks(output)):
            cure = "Set task.own_loss=true" if "loss" in output else "Add it"
            raise InputError(f"{returns}, and no '{missing}'. {cure}.", "model")

    def _check_kind_of_model(self) -> None:
        if self._levels:
            self._remarks += self._levels.remarks()
            if not self._keys["rate_tensor"]:
                cure = "With task.rate_tensor=true, each sample does"
                self._remarks.append(f"levels: each batch draws one. {cure}")

    def _wrong_medium(self, loader: str) -> str:
        if loader.startswith("infer"):
            cure = "Name their folder; if it holds images, add `frames`."
            return f"video is scored on video files, or on folders of frames. {cure}"
        return "video needs runs of frames. Add frames: 3 to it."

    def _check_crop(self, side: int, key: str) -> None:
        if side % self.pad_multiple:
            cure = "If the model takes it, lower task.pad_multiple."
            raise InputError(f"use a multiple of {self.pad_multiple}, not {side}. {cure}", key)
        if not is_stock(self.model):
            super()._check_crop(side, key)

    def _noise(self, side: int) -> Tensor:
        """Return sequences so long that a state has passed from one inter frame to another."""
        samples = 2 if self._keys["rate_tensor"] else 1
        return torch.rand(
            samples, 1 + 2 * self._frames_per_call, 3, side, side, device=self._device
        )

    def _trained_arguments(self) -> Collection[str]:
        of_level = self._levels.control.arguments("forward", 0) if self._levels else {}
        return {*super()._trained_arguments(), *of_level}

    def _other_ways(self) -> Generator[None, None, None]:
        if self._levels:
            yield from self._levels.each_in_turn()


def _takes_lambda(criterion: Any) -> bool:
    return "lmbda" in inspect.signature(getattr(criterion, "forward", criterion)).parameters


def _means(counted: list[tuple[Metrics, int]]) -> Metrics:
    """Return each metric's mean, where each set of metrics counts so many times."""
    values = defaultdict[str, list[Tensor]](list)
    for metrics, count in counted:
        for name, value in metrics.items():
            values[name] += [torch.as_tensor(value)] * count
    return {name: torch.stack(each).float().mean(0) for name, each in values.items()}
