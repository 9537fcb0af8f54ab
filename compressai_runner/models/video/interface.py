"""Calls a video model's three methods, which pass a state. docs/kinds/video.md describes them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from compressai_runner.models.video.ssf import Ssf, is_like_ssf
from compressai_runner.support.errors import InputError

#: What each method returns, by the name of its counterpart for images.
_RETURNS = {
    "forward": ("x_hat", "likelihoods", "state"),
    "compress": ("strings", "shape", "state"),
    "decompress": ("x_hat", "state"),
}
_SIGNATURES = {
    "forward": "forward_frame(x, state)",
    "compress": "compress_frame(x, state)",
    "decompress": "decompress_frame(strings, shape, state)",
}
_MAX_FRAMES_PER_CALL = 256


def is_video_model(model: Any) -> bool:
    """Return whether a model, or its class, has one of the three methods, or those of ssf2020."""
    return _has_own_methods(model) or is_like_ssf(model)


def is_adapted(model: Any) -> bool:
    """Return whether the model is called through the adapter for ssf2020."""
    return is_like_ssf(model) and not _has_own_methods(model)


def _has_own_methods(model: Any) -> bool:
    return any(hasattr(model, f"{method}_frame") for method in _RETURNS)


def method_name(model: Any, method: str) -> str:
    """Return the model's name for a method: a video model's `compress` is `compress_frame`."""
    return f"{method}_frame" if method in _RETURNS and is_video_model(model) else method


def method_of(model: Any, method: str) -> Any:
    """Return what is called for an image or video model's method, or None if it has none."""
    return getattr(Ssf(model) if is_adapted(model) else model, method_name(model, method), None)


def require_methods(model: Any, *methods: str) -> None:
    """Raise InputError unless the model has these of a video model's three methods."""
    is_video, name = is_video_model(model), type(model).__name__
    missing = [m for m in methods if not (is_video and callable(method_of(model, m)))]
    if missing:
        lacks = " or ".join(_SIGNATURES[method] for method in missing)
        returns = ", ".join(_RETURNS[missing[0]])
        raise InputError(
            f"{name} {'has' if is_video else 'is no video model: it has'} no {lacks}. Add it, to "
            f"return a dict of {returns}. docs/kinds/video.md shows a wrapper for a paper's model.",
            "model",
        )


def frames_per_call(model: Any) -> int:
    """Return how many inter frames the model codes at once."""
    count = getattr(model, "frames_per_call", 1)
    if type(count) is not int or not 1 <= count <= _MAX_FRAMES_PER_CALL:
        wanted = f"a whole number from 1 to {_MAX_FRAMES_PER_CALL}"
        raise InputError(f"its frames_per_call must be {wanted}, not {count!r}.", "model")
    return count


def state_from(model: Any, x_hat: Tensor) -> Any:
    """Return the state that follows from one decoded picture. By default, it is that picture."""
    method = method_of(model, "state_from")
    if (state := method(x_hat) if method else x_hat) is None:
        raise InputError(f"{type(model).__name__}.state_from() returns None. Return the state.")
    return state


def forward_frames(model: Any, x: Tensor, state: Any, arguments: Mapping[str, Any]) -> Any:
    """Call `forward_frame`. Both `x` and any `x_hat` are (N, frames, 3, height, width)."""
    output = _call(model, "forward", (_filled(model, x, state),), state, arguments)
    if "x_hat" in output:
        output["x_hat"] = _frames_of(model, "forward", output["x_hat"], x.shape, state)
    if frames_per_call(model) > 1 and "likelihoods" not in output:
        if isinstance(bits := output.get("bits"), Tensor) and bits.numel() == len(x):
            output["bpp"] = bits / x[0, :, 0].numel()
        elif output.keys() & {"bpp", "bits"}:
            raise InputError(
                f"{type(model).__name__} codes several frames in a call, so a bpp might be over "
                "the pixels of one or of all. Return `bits`, with each sample's total."
            )
    if isinstance(found := output.get("likelihoods"), Tensor) and found.numel() <= len(x):
        raise InputError(
            f"{type(model).__name__}.forward_frame() gives one number as a sample's likelihoods. "
            "If that is its rate, return a dict with it as `bpp`."
        )
    return output


def compress_frames(model: Any, x: Tensor, state: Any, arguments: Mapping[str, Any]) -> Any:
    """Call `compress_frame` on frames of (1, frames, 3, height, width)."""
    return _call(model, "compress", (_filled(model, x, state),), state, arguments)


def decompress_frames(
    model: Any, coded: tuple[Any, Any], size: Any, state: Any, arguments: Mapping[str, Any]
) -> Any:
    """Call `decompress_frame` on strings and a shape, for frames of a `size` like that of `x`."""
    output = _call(model, "decompress", coded, state, arguments)
    return output | {"x_hat": _frames_of(model, "decompress", output["x_hat"], size, state)}


def _call(
    model: Any, method: str, inputs: tuple[Any, ...], state: Any, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    # A call may be repeated, so a model that writes into its state's dict gets a copy of that.
    output = method_of(model, method)(*inputs, tree_map(lambda leaf: leaf, state), **arguments)
    names, owner = _RETURNS[method], f"{type(model).__name__}.{method}_frame()"
    if isinstance(output, tuple) and len(output) == len(names):
        output = getattr(output, "_asdict", lambda: dict(zip(names, output, strict=True)))()
    # What else `forward` needs depends on the loss.
    needed = ["state"] if method == "forward" else names
    if not isinstance(output, Mapping) or any(name not in output for name in needed):
        found = list(output) if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise InputError(f"{owner} must return a dict of {', '.join(names)}, not {found}.")
    if output["state"] is None:
        raise InputError(
            f"{owner} returns None as its state, which means an intra frame. Return what the "
            "next frame needs, such as x_hat."
        )
    return dict(output)


def _frames_in_call(model: Any, state: Any) -> int:
    return 1 if state is None else frames_per_call(model)


def _filled(model: Any, x: Tensor, state: Any) -> Tensor:
    """Return one frame without its axis, or a group that its last frame has filled up."""
    if (count := _frames_in_call(model, state)) == 1:
        return x[:, 0].contiguous()
    return torch.cat([x, *[x[:, -1:]] * (count - x.shape[1])], dim=1)


def _frames_of(model: Any, method: str, x_hat: Any, size: Any, state: Any) -> Tensor:
    """Undo `_filled` on a model's picture."""
    samples, frames, *picture = size
    count = _frames_in_call(model, state)
    if isinstance(x_hat, list | tuple) and count > 1:
        x_hat = torch.stack(list(x_hat), dim=1)
    wanted = [samples, *picture] if count == 1 else [samples, count, *picture]
    if (found := list(getattr(x_hat, "shape", ()))) != wanted:
        owner = f"{type(model).__name__}.{method}_frame()"
        raise InputError(f"{owner} gives an x_hat of the shape {found}, not {wanted}.")
    return x_hat[:, None] if count == 1 else x_hat[:, :frames]
