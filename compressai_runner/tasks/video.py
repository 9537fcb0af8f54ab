"""Video compression, for models with the interface of CompressAI's `ssf2020`."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.config.coding_keys import PaddingKeys
from compressai_runner.config.distortion import Distortion
from compressai_runner.config.schema import Count, Positive, Whole
from compressai_runner.media.clips.medium import CLIPS
from compressai_runner.media.clips.settings import Matrix, RangeSetting
from compressai_runner.media.medium import Medium
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.image import ImageTask


class VideoTask(ImageTask):
    """Trains a video codec, with a model that has the interface of CompressAI's `ssf2020`.

    Rate and distortion are means over a sequence of frames, so `lmbda` is on the image task's
    scale.

    Args:
        model: The video model, which the runner supplies.
        lmbda: The weight of distortion against rate. A higher one gives more bits and better
            quality.
        distortion: The distortion to minimise, a name or weights, as in the image task.
        pad_multiple: The multiple to which the sides of frames are padded. A training `crop` must
            be a multiple of it.
        intra_period: For inference, the frames from one intra frame to the next. With 0, only the
            first frame is intra.
        matrix: For inference, the colour matrix between YUV and RGB: `bt709`, `bt601` or `bt2020`.
        colour_range: For inference, the range of the clips' samples: `full`, `limited`, or `auto`,
            which is what each clip states, or else `full`.
        target_bpp: A rate to steer lambda to, as in the image task. It is that of the training
            sequences, whose first frame is intra.
        **padding: The other keys that say how frames are padded.
    """

    medium: Medium = CLIPS
    _leftovers: dict[str, Any] | None = None

    def __init__(
        self,
        model: Any,
        *,
        lmbda: Positive = 0.013,
        distortion: Distortion = "mse",
        pad_multiple: Count = 128,
        intra_period: Whole = 0,
        matrix: Matrix = "bt709",
        colour_range: RangeSetting = "auto",
        target_bpp: Positive | None = None,
        **padding: Unpack[PaddingKeys],
    ) -> None:
        super().__init__(
            model, lmbda, distortion, target_bpp=target_bpp, pad_multiple=pad_multiple, **padding
        )
        self._keys |= {"intra_period": intra_period, "matrix": matrix, "colour_range": colour_range}
        self.medium = self.medium_for(self._keys)

    def loss(self, batch: Any) -> dict[str, Tensor]:
        """Compute the metrics of a batch of frame sequences.

        It is a tensor of (N, frames, 3, height, width), or a list of frames as from `VideoFolder`.
        """
        given = batch.unbind(1) if isinstance(batch, Tensor) else batch
        frames = [self.medium.samples.to_float(x) for x in given]
        output = self.model([self._padding.pad(x) for x in frames])
        x_hat = self._padding.crop(torch.cat(output["x_hat"]), *frames[0].shape[-2:])
        return self.score({**output, "x_hat": x_hat}, torch.cat(frames))

    def codec(self) -> LearnedVideoCodec:
        return self.codec_for(self.model, self._keys | {"leftovers": self._leftovers})

    codec_for = LearnedVideoCodec.from_task

    def _check_kind_of_model(self) -> None:
        self._leftovers = self.codec_for(self.model, self._keys).leftovers()  # or it refuses

    def _wrong_medium(self, loader: str) -> str:
        if loader.startswith("infer"):
            cure = "Name their folder; if it holds images, add `frames`."
            return f"video is scored on .yuv or .y4m files, or on folders of frames. {cure}"
        return "video needs runs of frames. Add frames: 3 to it."

    def _check_padding(self) -> None:
        """Try nothing, since the trials call a model with images."""

    def _check_crop(self, side: int, key: str) -> None:
        if side % self.pad_multiple:
            raise InputError(f"use a multiple of {self.pad_multiple}, not {side}.", key)

    def _noise(self, side: int) -> Tensor:
        return super()._noise(side)[None]

    def _aux_loss(self) -> Any:
        losses = super()._aux_loss()
        return sum(losses) if isinstance(losses, list) else losses
