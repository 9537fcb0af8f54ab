"""Gives a model that has the methods of CompressAI's `ssf2020` those of a video model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from compressai_runner.models.attributes import ABSENT, assign, attributes, watching

State = dict[str, Any]
# An inter frame's strings are the latent's and the hyper-latent's of each.
_PARTS = ("motion", "residual")
_REFERENCE, _OWN = "reference", "self."


def is_like_ssf(model: Any) -> bool:
    return hasattr(model, "encode_keyframe") and hasattr(model, "encode_inter")


class Ssf:
    """Its state is the reference frame, which coding clamps, as CompressAI's `eval_model` does."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def forward_frame(self, x: Tensor, state: State | None) -> dict[str, Any]:
        with self._carrying(state) as after:
            if state is None:
                x_hat, likelihoods = self._model.forward_keyframe(x)
                after[_REFERENCE] = x_hat.detach()  # as in the paper
            else:
                x_hat, likelihoods = self._model.forward_inter(x, state[_REFERENCE])
                after[_REFERENCE] = x_hat
        return {"x_hat": x_hat, "likelihoods": likelihoods, "state": after}

    def compress_frame(self, x: Tensor, state: State | None) -> dict[str, Any]:
        with self._carrying(state) as after:
            if state is None:
                x_hat, output = self._model.encode_keyframe(x)
                strings, shape = output["strings"], output["shape"]
            else:
                x_hat, output = self._model.encode_inter(x, state[_REFERENCE])
                strings = [string for part in _PARTS for string in output["strings"][part]]
                shape = output["shape"][_PARTS[0]]
        return {"strings": strings, "shape": shape, "state": after | self.state_from(x_hat)}

    def decompress_frame(self, strings: Any, shape: Any, state: State | None) -> dict[str, Any]:
        with self._carrying(state) as after:
            if state is None:
                x_hat = self._model.decode_keyframe(strings, shape)
            else:
                parts = dict(zip(_PARTS, (strings[:2], strings[2:]), strict=True))
                shapes = dict.fromkeys(_PARTS, shape)
                x_hat = self._model.decode_inter(state[_REFERENCE], parts, shapes)
        return {"x_hat": x_hat, "state": after | self.state_from(x_hat)}

    def state_from(self, x_hat: Tensor) -> State:
        return {_REFERENCE: x_hat.clamp(0, 1)}

    @contextlib.contextmanager
    def _carrying(self, state: State | None) -> Iterator[State]:
        """Give the next state, and move into it what a subclass has left on `self`."""
        model, after = self._model, State()
        if type(model).__module__.startswith("compressai."):
            yield after
            return
        first, changed = attributes(model), watching(model)
        assign(model, {k.removeprefix(_OWN): v for k, v in (state or {}).items() if _OWN in k})
        try:
            yield after
        finally:
            names, now = {*changed()} - model.state_dict().keys(), attributes(model)
            after |= {_OWN + name: now[name] for name in sorted(names)}
            assign(model, {name: first.get(name, ABSENT) for name in names})
