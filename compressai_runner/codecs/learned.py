"""A model with CompressAI's interface, as a Codec."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compressai_runner.codecs import container
from compressai_runner.codecs.codec import Codec, Encoded, Estimate
from compressai_runner.codecs.padding import pad, unpad
from compressai_runner.data.reading import to_float, to_uint8
from compressai_runner.models.entropy import total_bits
from compressai_runner.support.errors import RunError


class LearnedCodec(Codec):
    """The model must be in eval mode, with fresh tables."""

    def __init__(self, model: Any, pad_multiple: int = 64) -> None:
        self.model = model
        self.pad_multiple = pad_multiple
        self.device = next(model.parameters()).device
        self.writes_bytes = hasattr(model, "compress") and hasattr(model, "decompress")

    def encode(self, pixels: Tensor) -> Encoded:
        with self._coding():
            output = self.model.compress(self.model_input(pixels))
        wanted = list(inspect.signature(self.model.decompress).parameters)[2:]
        extras = {name: output[name] for name in wanted if name in output}
        _, height, width = pixels.shape
        stream = container.Stream(width, height, output["strings"], output["shape"], extras)
        return Encoded(container.pack(stream), container.payload_bytes(stream.strings))

    def decode(self, data: bytes) -> Tensor:
        stream = container.unpack(data)
        with self._coding():
            output = self.model.decompress(stream.strings, stream.shape, **stream.extras)
        return self._pixels(output, stream.height, stream.width)

    def estimate(self, pixels: Tensor) -> Estimate:
        with self._coding():
            output = self.model(self.model_input(pixels))
        bits = total_bits(output["likelihoods"]).item()
        if not math.isfinite(bits):  # and the native coder must never see such latents
            raise RunError("the model gives NaN or infinite likelihoods, so it cannot code.")
        return Estimate(bits, self._pixels(output, *pixels.shape[1:]))

    def describe(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        return {
            "codec": type(self.model).__name__,
            "padding": f"zeros, centred, to a multiple of {self.pad_multiple}",
            "pad_multiple": self.pad_multiple,
            "container_version": container.VERSION,
            "device": torch.cuda.get_device_name(self.device) if on_gpu else "cpu",
            "threads": torch.get_num_threads(),
        }

    def model_input(self, pixels: Tensor) -> Tensor:
        return pad(to_float(pixels[None].to(self.device)), self.pad_multiple)

    def _pixels(self, output: dict[str, Any], height: int, width: int) -> Tensor:
        # The copy to the host also waits for the GPU, which is what makes coding times true.
        return to_uint8(unpad(output["x_hat"][0], height, width)).cpu()

    @contextlib.contextmanager
    def _coding(self) -> Iterator[None]:
        """The decoder must repeat the encoder's arithmetic exactly."""
        with (
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            torch.backends.cudnn.flags(True, benchmark=False, deterministic=True, allow_tf32=False),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Inference on GPU is not recommended")
            yield
