"""Finds a model's transforms: the parts between pixels and latents, such as `g_a` and `g_s`.

They do most of the work, and compute no probability. So they may run in float32, on all threads
and in tiles, whatever the rest of the model needs for its symbols to decode.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from compressai_runner.support.patching import patched


@dataclass(frozen=True)
class Transform:
    """A method of a module that runs on pixels, or gives them if it `is_synthesis`."""

    module: nn.Module
    is_synthesis: bool
    method: str = "forward"

    def modules(self) -> Iterable[nn.Module]:
        """Return the modules whose weights belong to this transform."""
        return self.module.modules() if self.method == "forward" else ()


@contextlib.contextmanager
def wrapped(transforms: Iterable[Transform], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Call `wrapper(transform, method, *args, **kwargs)` in place of each, inside the block."""
    with contextlib.ExitStack() as undo:
        for each in transforms:
            call = functools.partial(wrapper, each, getattr(each.module, each.method))
            undo.enter_context(patched(each.module, each.method, call))
        yield


def named_transforms(model: nn.Module) -> list[Transform]:
    """Return those of `g_a` and `g_s` that the model has."""
    children = dict(model.named_children())
    return [Transform(children[n], n == "g_s") for n in ("g_a", "g_s") if n in children]


def hyper_analyses(model: nn.Module) -> list[Transform]:
    """Return the modules named `h_a`. Their output is quantised, as that of `g_a` is."""
    named = model.named_modules()
    return [Transform(module, False) for name, module in named if name.split(".")[-1] == "h_a"]


def ssf_transforms(model: nn.Module) -> list[Transform]:
    """Return the encoders, the decoders and the warping of a model that is laid out as ssf2020."""
    children = dict(model.named_children())
    found = [
        Transform(children[name], side == "decoder")
        for part in ("img", "res", "motion")
        for side in ("encoder", "decoder")
        if (name := f"{part}_{side}") in children
    ]
    if hasattr(model, "forward_prediction"):
        found.append(Transform(model, True, "forward_prediction"))
    return found


class Calls:
    """Notes which modules run inside its `watching` block, and which take or give a picture.

    It also notes which of some other `methods` run, each given as a module and a name.
    """

    def __init__(
        self, model: nn.Module, size: tuple[int, int], methods: Iterable[tuple[nn.Module, str]]
    ) -> None:
        every = [*((module, "forward") for module in model.modules()), *methods]
        self._watched, self._size = [Transform(m, False, name) for m, name in every], size
        self.methods: set[tuple[nn.Module, str]] = set()
        self.took_picture: set[nn.Module] = set()
        self.gave_picture: set[nn.Module] = set()

    @property
    def ran(self) -> set[nn.Module]:
        return {module for module, _ in self.methods}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return wrapped(self._watched, self._note)

    def _note(self, of: Transform, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.methods.add((of.module, of.method))
        output = run(*args, **kwargs)
        for values, found in ((args, self.took_picture), ([output], self.gave_picture)):
            if any(isinstance(v, Tensor) and v.shape[2:] == self._size for v in values):
                found.add(of.module)
        return output


def found_transforms(model: nn.Module, encoder: Calls, decoder: Calls) -> list[Transform]:
    """Return the transforms that a round trip has shown, whatever their names.

    A probability must be computed on both sides, so a module that only one side runs computes none.
    Where a model calls the layers of `g_a` or `g_s` one by one, each of those is a transform.
    """
    named = named_transforms(model)
    found = [each for each in named if each.module in encoder.ran | decoder.ran]
    covered = {part for each in found for part in each.modules()}
    layers = {layer for each in named for layer in each.modules()}
    sides = (
        (encoder.took_picture | layers & encoder.ran, decoder.ran, False),
        (decoder.gave_picture | layers & decoder.ran, encoder.ran, True),
    )
    for module in model.modules():  # outer ones come first
        for candidates, other_side, is_synthesis in sides:
            if module in candidates and module not in covered and module is not model:
                parts = set(module.modules())
                codes = any(hasattr(part, "compress") for part in parts)
                if not (codes or parts & other_side or parts & covered):
                    found.append(Transform(module, is_synthesis))
                    covered |= parts
    return found
