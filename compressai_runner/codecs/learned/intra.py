"""The frozen image codec that codes the intra frames of a model which has only inter frames."""

from collections.abc import Mapping

import torch
from torch import Tensor

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.rate_control import RateArgument
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.media.samples import RGB8
from compressai_runner.models.weights.state_dicts import load_weights
from compressai_runner.models.weights.tables import freeze_tables
from compressai_runner.support.errors import InputError

KEY = "task.intra"


class Intra:
    """Takes and gives RGB from 0 to 1. Its levels are spread over those of the video model.

    The next frame's probabilities depend on its picture, so its synthesis is run as exactly as an
    entropy model is.
    """

    def __init__(self, codec: object) -> None:
        if not (isinstance(codec, LearnedCodec) and codec.codes_in_one_call):
            raise InputError("name a run, a bundle or a checkpoint of an image model.", KEY)
        if codec.medium.samples != RGB8:
            raise InputError(f"it codes {codec.medium.samples}. Name a codec of photos.", KEY)
        self.codec = codec.as_reference()
        codec.model.requires_grad_(False)

    def at(self, level: float | None, count: int) -> LearnedCodec:
        """Return the codec for one of the video model's `count` levels. None takes the middle."""
        if not isinstance(self.codec, VariableRateCodec) or level is None:
            return self.codec
        return self.codec.at(self.codec.levels[round(level * self._ratio(self.codec, count))])

    @staticmethod
    def _ratio(codec: VariableRateCodec, count: int) -> float:
        return (len(codec.levels) - 1) / max(count - 1, 1)

    def forward(self, x: Tensor, levels: Tensor | None, count: int) -> Tensor:
        """Return the pictures that it would decode. `levels` has one for all, or one for each."""
        codec = self.codec
        padded = codec.input_of_floats(x)
        with codec.exact():
            if not isinstance(codec, VariableRateCodec) or levels is None:
                outputs = [codec.forward(padded)]
            elif isinstance(control := codec.control, RateArgument) and control.as_tensor:
                places = (levels * self._ratio(codec, count)).round().long()
                own = codec.level_numbers.index_select(0, places)
                drawn = control.drawn(own, len(x))
                output = codec.model(padded, **codec.arguments.of("forward") | drawn)
                outputs = [codec.arguments.named(output)]
            else:
                pairs = zip(levels.tolist(), padded.chunk(len(levels)), strict=True)
                outputs = [self.at(level, count).forward(part) for level, part in pairs]
        if "x_hat" not in outputs[0]:
            found = f"{type(codec.model).__name__}.forward() returns {list(outputs[0])}"
            raise InputError(f"{found}. Name a subclass that returns x_hat and a rate.", KEY)
        x_hat = torch.cat([output["x_hat"] for output in outputs])
        return codec.arguments.pixel_range.picture(codec.padding.crop(x_hat, *x.shape[-2:]))

    def with_weights(self, weights: Mapping[str, Tensor]) -> "Intra":
        """Load other weights and tables into the model, and return its new codec."""
        old = self.codec
        load_weights(old.model, weights, source := "the checkpoint's intra codec")
        freeze_tables(old.model, weights, source)
        new = type(old).from_task(old.model, old.task())
        new.origin, new.factory = old.origin, old.factory
        return Intra(new)
