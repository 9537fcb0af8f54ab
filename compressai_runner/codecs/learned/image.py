"""Wraps a model that has CompressAI's interface as a Codec."""

import contextlib
import functools
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from compressai_runner.codecs.codec import (
    Codec,
    Encoded,
    Estimate,
    OtherSymbolsError,
    UndecodableError,
    WrongOutputError,
)
from compressai_runner.codecs.learned import arithmetic, container, shapes
from compressai_runner.codecs.learned.rans import SymbolChecker
from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.medium import Medium
from compressai_runner.media.padding import Padding
from compressai_runner.models import outputs
from compressai_runner.models.architectures import code_digest
from compressai_runner.models.arguments import Arguments, further_parameters
from compressai_runner.models.complexity import Cost
from compressai_runner.models.faults import calling
from compressai_runner.models.statistics import count_parameters
from compressai_runner.models.weights import weights_digest
from compressai_runner.support.console import warn
from compressai_runner.support.cuda_on_cpu import cuda_on_cpu
from compressai_runner.support.devices import device_name
from compressai_runner.support.errors import InputError, RunError, describe, is_out_of_memory
from compressai_runner.support.memory import require_memory
from compressai_runner.user_code.sources import names_cuda

# A latent of 320 channels at a sixteenth of the size has 1.25.
MAX_SYMBOLS_PER_PIXEL = 6
# Beyond the tensors: the kernels' own copies, and bytes a pixel for the coder's Python lists.
_WORKSPACE_FACTOR, _LIST_BYTES = 1.5, 100
_SURELY_FITS = 768 * 512
# The task's keys that change what a model's strings mean.
_KEYS_IN_DIGEST = ("compress", "decompress", "rate_argument", "rate_values")


class LearnedCodec(Codec):
    """Codes images with a model's `compress` and `decompress`, adding padding and a file header.

    The model must be in eval mode, with up-to-date coding tables, and must not change afterwards.
    """

    #: The level at which a variable-rate codec encodes. It is None for other codecs.
    level: float | None = None
    #: Whether to warn, once, if symbols cannot be checked. A bundle's files may change machines.
    warns_if_unchecked = False
    #: Whether the model's `forward`, `compress` and `decompress` each take one tensor whole, which
    #: bundles, the trial round trip and the maps of latents rely on.
    codes_in_one_call = True
    #: The class or function that built the model, if the codec was opened from a file.
    factory: Any = None

    def __init__(
        self,
        model: Any,
        padding: Padding | None = None,
        medium: Medium = IMAGES,
        arguments: Arguments | None = None,
    ) -> None:
        self.model, self.medium = model, medium
        self.padding = padding or Padding(medium.pad_multiple)
        self.arguments = arguments or Arguments(model, {})
        self._names_cuda = names_cuda(model)
        self.device = next(model.parameters()).device
        self.writes_bytes = _has(model, "compress") and _has(model, "decompress")

    def encode(self, pixels: Tensor) -> Encoded:
        channels = self.medium.samples.channels
        if len(found := tuple(pixels.shape)) != 3 or found[0] != channels:
            raise InputError(f"pixels must be ({channels}, height, width), not {found}.")
        self._require_coder()
        x, (_, height, width) = self.model_input(pixels), pixels.shape
        with self._coding(*x.shape[-2:]) as symbols, calling(self.model, "compress"):
            output = self.model.compress(x, **self.arguments_of("compress"))
        _require_keys(output, "compress", "strings", "shape")
        strings, shape = output["strings"], shapes.as_stored(output["shape"])
        if self._shape_rule and shape == self._shape_rule.predict(*x.shape[-2:]):
            shape = None
        wanted = further_parameters(self.model, "decompress")
        known = self.arguments_of("decompress")
        extras = {name: output[name] for name in wanted if name in output and name not in known}
        note = container.padding_note(self.padding, height, width)
        check = self._check(symbols.encoded_sum(container.strings_in(strings)), width, height, note)
        stream = container.CodedImage(
            width, height, strings, shape, extras, self._model_id, check, self.level, note
        )
        return Encoded(container.pack(stream), container.payload_bytes(strings))

    def decode(self, data: bytes) -> Tensor:
        self._require_coder()
        stream = container.unpack(data)
        if stream.model_id not in (self._model_id, b""):
            raise UndecodableError(
                f"it was made by another model ({stream.model_id.hex()}, and this is "
                f"{self._model_id.hex()}). Use the bundle that encoded it."
            )
        return self._decode(stream)

    def _decode(self, stream: container.CodedImage) -> Tensor:
        padding = container.padding_of(stream, self.padding.multiple)
        size = padding.size(stream.height, stream.width)
        self._require_memory(size, stream.width, stream.height)
        shape = self._shape_for(stream, *size)
        try:
            with self._coding(*size) as symbols:
                arguments = stream.extras | self.arguments_of("decompress")
                output = self.model.decompress(stream.strings, shape, **arguments)
        except Exception as error:
            if isinstance(error, UndecodableError) or is_out_of_memory(error):
                raise
            raise UndecodableError(f"the model's decompress() fails: {describe(error)}") from error
        check = self._check(symbols.decoded_sum(), stream.width, stream.height, stream.padding)
        if stream.symbol_check not in (check, b""):
            raise OtherSymbolsError(
                "the decoded symbols are not the encoder's, so its arithmetic was different. "
                "Decode on the kind of device, and with the torch release, that encoded it."
            )
        unchecked = symbols.decoded_bytes() < container.payload_bytes(stream.strings) / 2
        if unchecked and self.warns_if_unchecked:
            self.warns_if_unchecked = False
            warn(
                f"{type(self.model).__name__} has a coder of its own, whose symbols cannot be "
                "checked. If the file is from another kind of device, the picture may be wrong."
            )
        _require_keys(output, "decompress", "x_hat")
        wanted = [1, self.medium.samples.channels, *size]
        if (found := list(getattr(output["x_hat"], "shape", ()))) != wanted:
            raise WrongOutputError(
                f"decompress() gives an x_hat of the shape {found}, not {wanted}."
            )
        return self._rounded(padding.crop(output["x_hat"][0], stream.height, stream.width))

    def estimate(self, pixels: Tensor) -> Estimate | None:
        x = self.model_input(pixels)
        with self.exact(), calling(self.model, "forward"):
            output = self.forward(x)
        predicted = outputs.predicted_bits(output, x)
        if predicted is None or "x_hat" not in output:  # a model that returns its own loss
            if self.writes_bytes:
                return None
            raise InputError(
                f"{type(self.model).__name__} has no compress(), and its forward() returns no "
                f"'{outputs.lacks(output)}', so there is nothing to score. Add one of the two."
            )
        bits = predicted.item()
        if not math.isfinite(bits):
            raise RunError("the model gives NaN or infinite likelihoods, so it cannot code.")
        return Estimate(bits, self.pixels_of(output, *pixels.shape[1:]))

    def describe(self) -> dict[str, Any]:
        return {
            "codec": type(self.model).__name__,
            "model_digest": self._digest.hex()[:16],
            "padding": str(self.padding),
            "pad_multiple": self.padding.multiple,
            **self.task_keys(),
            "container_version": container.VERSION,
            "device": device_name(self.device),
            "threads": torch.get_num_threads(),
        }

    def task_keys(self) -> dict[str, Any]:
        """Return the task's keys that make this codec of its model, other than `pad_multiple`."""
        return self.padding.task_keys() | self.arguments.task_keys()

    def identity(self) -> str:
        return f"{self._digest.hex()} {code_digest(self.model)}"

    def check_size(self, width: int, height: int) -> None:
        self._require_memory(self.padding.size(height, width), width, height)

    def _require_memory(self, padded: tuple[int, int], width: int, height: int) -> None:
        if (area := math.prod(padded)) <= _SURELY_FITS:
            return
        needed = area * (_WORKSPACE_FACTOR * self._bytes_per_pixel + _LIST_BYTES)
        require_memory(needed, f"an image of {width}x{height}", self.device)

    def complexity(self, item: Any) -> dict[str, float]:
        """Count the parameters, and the work and memory that coding this item really takes."""
        costs = self._costs(item)
        area = math.prod(self.padding.size(item.height, item.width))
        state = [value for value in self.model.state_dict().values() if isinstance(value, Tensor)]
        work = [cost for name, cost in costs.items() if name != "forward"] or [costs["forward"]]
        return {
            "parameters": count_parameters(self.model),
            **{f"kmacs_{name}": cost.macs / area / 1000 for name, cost in costs.items()},
            "peak_memory_bytes": sum(t.nbytes for t in state) + max(c.peak_bytes for c in work),
        }

    def _costs(self, item: Any) -> dict[str, Cost]:
        """Run `compress` and `decompress` themselves, so that context models count as they work."""
        pixels, costs = item.pixels, {}
        with Cost() as costs["forward"]:
            self.estimate(pixels)
        if self.writes_bytes:
            self.prepare()
            with Cost() as costs["encoder"]:
                data = self.encode(pixels).data
            with Cost() as costs["decoder"]:
                self.decode(data)
        return costs

    def prepare(self) -> None:
        """Run the trials that the first use would run, so that they are not counted as its cost."""
        _ = self._digest, self._shape_rule, self._bytes_per_pixel

    def forward(self, x: Tensor) -> dict[str, Any]:
        """Run the model's forward pass on a padded batch."""
        return outputs.as_dict(self.model(x, **self.arguments_of("forward", len(x))))

    def arguments_of(self, method: str, images: int = 1) -> dict[str, Any]:
        """Return the keyword arguments of the model's `forward`, `compress` or `decompress`."""
        return self.arguments.of(method, self.model.training)

    @contextlib.contextmanager
    def exact(self) -> Iterator[None]:
        """Run the model with repeatable arithmetic inside the block, and on the codec's device."""
        with arithmetic.exact(self.device), cuda_on_cpu(self._names_cuda):
            yield

    def model_input(self, pixels: Tensor) -> Tensor:
        """Convert an image to a padded float batch of one, on the model's device."""
        x = self.medium.samples.to_float(pixels[None].to(self.device))
        return self.padding.pad(x)

    def pixels_of(self, output: dict[str, Any], height: int, width: int) -> Tensor:
        """Crop the output's `x_hat` to the image's size, and round it to pixels on the CPU."""
        return self._rounded(self.padding.crop(output["x_hat"][0], height, width))

    def _rounded(self, x_hat: Tensor) -> Tensor:
        # The copy to the host also waits for the GPU, which is what makes coding times true.
        return self.medium.samples.quantize(x_hat).cpu()

    def trial_input(self, height: int, width: int) -> Tensor:
        """Return a batch of one faint noise image, without touching the global random state."""
        shape = 1, self.medium.samples.channels, height, width
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(width))
        return (0.4 + 0.2 * noise).to(self.device)

    def _require_coder(self) -> None:
        if not self.writes_bytes:
            raise InputError(
                f"{type(self.model).__name__} has no compress() and decompress(), so it cannot "
                "write or read files. Add them, and export it again."
            )

    @functools.cached_property
    def _digest(self) -> bytes:
        keys = {key: value for key, value in self.task_keys().items() if key in _KEYS_IN_DIGEST}
        text = json.dumps(keys, sort_keys=True, default=repr) if keys else ""
        settings = f"{self.padding.multiple}{text}".encode()
        return hashlib.sha256(weights_digest(self.model) + settings).digest()

    @property
    def _model_id(self) -> bytes:
        return self._digest[: container.MODEL_BYTES]

    def _check(self, symbol_sum: int, width: int, height: int, padding: Any = None) -> bytes:
        # With the whole digest in it, this also tells apart two models of the same short id.
        level = "" if self.level is None else f" {self.level}"
        content = self._digest + f"{width} {height} {symbol_sum}{level}{padding or ''}".encode()
        return hashlib.sha256(content).digest()[: container.SYMBOL_BYTES]

    @functools.cached_property
    def _bytes_per_pixel(self) -> float:
        side = self.padding.length(256)
        with self.exact(), Cost() as cost, calling(self.model, "forward"):
            self.forward(self.trial_input(side, side))
        return cost.peak_bytes / side**2

    @functools.cached_property
    def _shape_rule(self) -> shapes.ShapeRule | None:
        unit, found = self.padding.length(64), []
        try:
            for size in ((unit, unit), (shapes.TALLER * unit, shapes.WIDER * unit)):
                with self._coding(*size):
                    x = self.trial_input(*size)
                    output = self.model.compress(x, **self.arguments_of("compress"))
                found.append(output["shape"])
            rule = shapes.ShapeRule(
                unit, shapes.as_stored(found[0]), shapes.as_stored(found[1]), found[0]
            )
            rule.predict(unit, unit)
        except Exception:  # a model that takes no small images, or has more than sizes in `shape`
            return None
        return rule

    def _shape_for(self, stream: container.CodedImage, height: int, width: int) -> Any:
        if (rule := self._shape_rule) is None:
            return stream.shape
        if stream.shape is None:
            return shapes.like(rule.example, rule.predict(height, width))
        if not rule.allows(stream.shape, height, width):
            raise UndecodableError("the shape of its latents does not fit the size of its image.")
        return shapes.like(rule.example, stream.shape)

    @contextlib.contextmanager
    def _coding(self, height: int, width: int) -> Iterator[SymbolChecker]:
        symbols = SymbolChecker(MAX_SYMBOLS_PER_PIXEL * height * width)
        with (
            self.exact(),
            symbols.installed(),
            arithmetic.entropy_path_on_one_thread(self.model),
        ):
            yield symbols


def _has(model: Any, name: str) -> bool:
    """Return whether the model has this method, and it is not an empty or unimplemented stub."""
    method = getattr(model, name, None)
    code = getattr(method, "__code__", None)
    is_stub = code and not code.co_freevars and set(code.co_names) <= {"NotImplementedError"}
    return callable(method) and not is_stub


def _require_keys(output: Any, method: str, *keys: str) -> None:
    if not isinstance(output, Mapping) or not all(key in output for key in keys):
        found = list(output) if isinstance(output, Mapping) else f"a {type(output).__name__}"
        wanted = " and ".join(map(repr, keys))
        raise WrongOutputError(
            f"{method}() must return a dict with {wanted}. It returns {found}. If the model is "
            "somebody else's, translate that in a subclass."
        )
