"""Reads what a model's `forward` returns: a picture and a rate, a loss of its own, or both."""

import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compressai_runner.models.entropy import total_bits
from compressai_runner.support.errors import InputError

KEY = "task.outputs"
#: The names of a tuple's parts, or our name for some of a dict's keys.
OutputNames = list[str] | dict[str, str]


def as_dict(output: Any, names: OutputNames | None = None) -> Any:
    """Return the output of `forward` as a dict under our names, or as it is if they are not known.

    A bare scalar is a `loss`, and so is the first of `(loss, info)`.
    """
    if isinstance(output, tuple | list) and isinstance(names, list):
        if len(output) != len(names):
            raise InputError(f"forward() returns {len(output)} parts. Name each of them.", KEY)
        return _nested(zip(names, output, strict=True))
    match output:
        case Tensor(ndim=0):
            output = {"loss": output}
        case tuple() if hasattr(output, "_asdict"):
            output = output._asdict()
        case (Tensor(ndim=0 | 1) as loss, Mapping() | None as info):
            output = {**(info or {}), "loss": loss}
    if isinstance(output, Mapping) and isinstance(names, dict):
        kept = {key: value for key, value in output.items() if key not in names}
        return kept | _nested((names[key], output[key]) for key in names if key in output)
    return output


def _nested(parts: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Gather `likelihoods.y` and `likelihoods.z` in a dict, and add up `bpp.y` and `bpp.z`."""
    found: dict[str, Any] = {}
    for name, value in parts:
        outer, _, inner = name.partition(".")
        if inner:
            found.setdefault(outer, {})[inner] = value
        else:
            found[name] = value
    if isinstance(found.get("bpp"), dict):
        found["bpp"] = sum(found["bpp"].values())
    return found


def check_names(names: OutputNames) -> None:
    """Raise InputError if one part would take another's place."""
    ours = list(names.values() if isinstance(names, dict) else names)
    for name in ours:
        if sum(f"{other}.".startswith(f"{name}.") for other in ours) > 1:
            cure = f"Tell them apart, as in {name}.y and {name}.z."
            raise InputError(f"several parts are called {name}. {cure}", KEY)


def guessed_names(parts: Sequence[Any], x: Tensor) -> list[str]:
    """Suggest names for the parts of a tuple, from their shapes and values."""
    names: list[str] = []
    for number, part in enumerate(parts):
        maps = [each for _, each in _tensors(part, "") if each.ndim > 1]
        if getattr(part, "shape", None) == x.shape and "x_hat" not in names:
            names.append("x_hat")
        elif maps and all(each.min() > 0 and each.max() <= 1 for each in maps):
            names.append(f"likelihoods.part{number}")
        else:
            names.append(f"part{number}")
    return names


def as_decoded(output: Any) -> Any:
    """Return the output of `decompress`, with a bare picture put under the key `x_hat`."""
    return {"x_hat": output} if isinstance(output, Tensor) else output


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
