"""Reads what a model's `forward` returns: a picture and a rate, a loss of its own, or both."""

import numbers
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from compressai_runner.models.entropy import total_bits


def as_dict(output: Any) -> Any:
    """Return the output, with a bare scalar put under the key `loss`."""
    return {"loss": output} if isinstance(output, Tensor) and not output.ndim else output


def lacks(output: Collection[str]) -> str | None:
    """Return a key that the output would need for its picture and its rate to be known, if any."""
    if "x_hat" not in output:
        return "x_hat"
    return None if "likelihoods" in output or "bpp" in output else "likelihoods"


def predicted_bits(output: Mapping[str, Any], x: Tensor) -> Tensor | None:
    """Return the batch's size in bits, from the output's `likelihoods` or else its `bpp`."""
    if "likelihoods" in output:
        return total_bits(output["likelihoods"])
    if "bpp" in output:
        return _mean(output["bpp"], x.device) * (x.numel() // x.shape[1])
    return None


def bits_per_pixel(output: dict[str, Any], target: Tensor) -> Tensor:
    """Return the rate that the output predicts, in bits per pixel of `target`."""
    if (bits := predicted_bits(output, target)) is None:
        raise KeyError("likelihoods")
    return bits / (target.numel() / target.shape[1])


def scalars(output: Mapping[str, Any], x: Tensor) -> dict[str, Tensor]:
    """Return the means of the entries that hold one number, or one for each image of `x`."""
    return {
        str(key): _mean(value, x.device)
        for key, value in output.items()
        if isinstance(value, numbers.Real)
        or (isinstance(value, Tensor) and (value.numel() == 1 or value.shape == x.shape[:1]))
    }


def extra_tensors(output: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the tensors of several values beside the picture and the rate, by dotted name."""
    extra = {key: value for key, value in output.items() if key not in ("x_hat", "likelihoods")}
    return {name: value for name, value in _tensors(extra, "") if value.numel() > 1}


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{name}.{key}" if name else str(key))


def _mean(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.float().mean()
    return torch.full((), float(value), device=device)
