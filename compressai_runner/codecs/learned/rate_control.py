"""The two ways to tell a model its level: CompressAI's gains, or an argument such as `qp`."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from compressai_runner.config.distortion import lambda_scale
from compressai_runner.config.schema import Positive
from compressai_runner.config.signatures import check_names, convert
from compressai_runner.models.arguments import further_parameters
from compressai_runner.models.video.interface import is_video_model, method_name
from compressai_runner.support.errors import InputError
from compressai_runner.support.patching import patched

MAX_LEVELS = 1024
#: The `*-vbr` models' name for their variable-rate path. Stage 1 is the fixed-rate model.
STAGE = 2
#: CompressAI's lambdas for its eight qualities.
ZOO_LAMBDAS = {
    "mse": [0.0018, 0.0035, 0.0067, 0.013, 0.025, 0.0483, 0.0932, 0.18],
    "ms-ssim": [2.4, 4.58, 8.73, 16.64, 31.73, 60.5, 115.37, 220.0],
}
_LAMBDA = re.compile(r"_?(lmbda|lambda|lamda|lmbd|lmb|lamb|lam)s?_?", re.IGNORECASE)
_INDEX = re.compile(r"qp|q|q_?index|q_?idx|quality|level|rate_?(idx|index)?", re.IGNORECASE)


def _counted(value: Any) -> Any:
    """Turn a number of values into the list of them, which starts at 0."""
    return list(range(min(value, MAX_LEVELS + 1))) if type(value) is int else value


_Length = Field(min_length=1, max_length=MAX_LEVELS)
Lambdas = Annotated[list[Positive], _Length]
RateValues = Annotated[list[int | float], BeforeValidator(_counted), _Length]


class Gains:
    """The levels of CompressAI's `*-vbr` models, which scale their latents by a gain for each.

    A level such as 2.5 has a gain that is interpolated linearly between those of its neighbours.
    """

    has_fractions = True

    def __init__(self, model: Any, keys: Mapping[str, Any]) -> None:
        self._model = model
        self.count = len(model.Gain)
        self.lambdas = _lambdas(keys, self.count) or _usual_lambdas(keys, model.lmbda)
        self._hyper_tables: dict[tuple[float, torch.dtype], Any] = {}

    def arguments(self, method: str, level: float, images: int = 1) -> dict[str, Any]:
        """Return the arguments that make one of the model's methods work at this level."""
        return {"stage": STAGE, "s": int(level), "inputscale": self._gain(level)}

    def task_keys(self) -> dict[str, Any]:
        return {}

    def coding(self, level: float) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the model has this level's coding tables."""
        if not getattr(self._model, "vr_entbttlnck", False):
            return contextlib.nullcontext()
        return patched(self._model.entropy_bottleneck, "_buffers", self._tables(level))

    def _gain(self, level: float) -> Tensor:
        """Interpolate in Python's floats, so that every device agrees."""
        gains, (below, share) = self._model.Gain.abs().tolist(), divmod(level, 1)
        low, high = gains[int(below)], gains[math.ceil(level)]
        return self._model.Gain.new_tensor(low + share * (high - low))

    @torch.no_grad()
    def _tables(self, level: float) -> Any:
        """Return this level's hyper-latent tables, which depend on it with `vr_entbttlnck`."""
        model, bottleneck = self._model, self._model.entropy_bottleneck
        key = level, model.Gain.dtype  # a portable file's tables were made in float64
        if key not in self._hyper_tables:
            step = model.lower_bound_zqstep(model.gayn2zqstep(1 / self._gain(level).view(1)))
            buffers = dict(bottleneck._buffers)  # noqa: SLF001  # torch's own dict
            with patched(bottleneck, "_buffers", buffers):
                bottleneck.update_variable(force=True, qs=step)
            self._hyper_tables[key] = buffers
        return self._hyper_tables[key]


class RateArgument:
    """The levels of a model whose methods take the rate as an argument, with a value for each.

    A method that has a further argument such as `lmbda` gets the level's lambda too.
    """

    has_fractions = False

    def __init__(self, model: Any, keys: Mapping[str, Any]) -> None:
        self.name = _forwards_argument(model, keys)
        self.as_tensor = convert(keys.get("rate_tensor") or False, bool, "task.rate_tensor")
        self.values, self.lambdas = _values_and_lambdas(self.name, keys)
        self.count = len(self.values)
        device = next(model.parameters()).device
        self._values = torch.tensor(self.values, device=device)
        self._lambdas = torch.tensor(self.lambdas or [], device=device)
        named = {m: further_parameters(model, m) for m in ("forward", "compress", "decompress")}
        free = named["forward"].keys() - {self.name, *(keys.get("forward") or ())}
        beside = min(filter(_LAMBDA.fullmatch, free), default=None) if self.lambdas else None
        self._lambda_names = {method: beside for method in named if beside in named[method]}
        # `compress` may have another name for it, and `decompress` may read it from its strings.
        in_compress = _among(
            {n: p for n, p in named["compress"].items() if n != beside}, [self.name]
        )
        in_decompress = named["decompress"].keys() & {self.name, in_compress}
        self._names = {
            "forward": self.name,
            "compress": in_compress or self.name,
            "decompress": min(in_decompress, default=None),
        }

    def arguments(self, method: str, level: float, images: int = 1) -> dict[str, Any]:
        """Return the arguments that make one of the model's methods work at this level."""
        tables = {self._names[method]: self.values, self._lambda_names.get(method): self.lambdas}
        found = {name: table[int(level)] for name, table in tables.items() if name}
        if method == "forward" and self.as_tensor:
            return {
                n: torch.full((images,), v, device=self._values.device) for n, v in found.items()
            }
        return found

    def drawn(self, levels: Tensor, images: int) -> dict[str, Any]:
        """Return the arguments of `forward` for levels on the device: one, or each image's."""
        if not self.as_tensor:
            # Reading the level waits for the device, so the step is not replayed as a CUDA graph.
            return self.arguments("forward", int(levels))
        tables = {self.name: self._values, self._lambda_names.get("forward"): self._lambdas}
        levels = levels.expand(images)
        return {name: table.index_select(0, levels) for name, table in tables.items() if name}

    def task_keys(self) -> dict[str, Any]:
        keys = {"rate_argument": self.name, "rate_values": self.values}
        if self._lambda_names:
            keys["lmbdas"] = self.lambdas
        return keys | ({"rate_tensor": True} if self.as_tensor else {})

    def coding(self, level: float) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def has_levels(keys: Mapping[str, Any]) -> bool:
    """Return whether a video task's keys ask for several rates."""
    return any(keys.get(key) for key in ("rate_argument", "rate_values", "lmbdas"))


def rate_control(
    model: Any, keys: Mapping[str, Any], trained_so: bool = True
) -> Gains | RateArgument:
    """Return the model's levels, as the keys of a `variable_rate` task describe them.

    Unless the model is `trained_so`, by that task, the values of its argument have no default.
    """
    named = any(keys.get(key) for key in ("rate_argument", "rate_values"))
    has_gains = hasattr(model, "Gain") and hasattr(model, "lmbda")
    if has_gains and not named:
        return Gains(model, keys)
    if not (trained_so or keys.get("rate_values") or keys.get("lmbdas")):
        raise InputError(
            f"list the values of `{_forwards_argument(model, keys)}` to score it at, as in "
            "--task '{type: variable_rate, rate_values: [...]}'."
        )
    return RateArgument(model, keys)


def checked_levels(count: int, levels: Sequence[float] | None) -> list[int]:
    """Check that these are among `count` levels, and return them in order. None means all."""
    known = range(count)
    if levels is not None and not (levels and all(level in known for level in levels)):
        raise InputError(f"the levels are 0 to {known[-1]}, not {list(levels)}. Choose among them.")
    return [level for level in known if levels is None or level in levels]


def _forwards_argument(model: Any, keys: Mapping[str, Any]) -> str:
    named, owner = further_parameters(model, "forward"), type(model).__name__
    forward = f"{method_name(model, 'forward')}()"
    if name := keys.get("rate_argument"):
        if named:  # or it may be one of its `**kwargs`
            check_names([str(name)], named, f"{owner}.{forward}", "task.rate_argument")
        return str(name)
    free = {name: p for name, p in named.items() if name not in (keys.get("forward") or ())}
    if found := _among(free, []):
        return found
    if free:
        cure = f"Say which of {', '.join(free)} does."
        raise InputError(f"{owner}.{forward} must choose the rate. {cure}", "task.rate_argument")
    if is_video_model(model):
        raise InputError(f"{owner} has no levels. Give {forward} an argument such as qp.", "model")
    raise InputError(
        f"{owner} has no levels. Use bmshj2018-hyperprior-vbr, mbt2018-mean-vbr or mbt2018-vbr, or "
        "a model whose forward() takes an argument such as qp or lmbda.",
        "model",
    )


def _among(named: Mapping[str, Any], preferred: list[str]) -> str | None:
    """Return the parameter that chooses the rate, if only one has such a name or is required."""
    usual = [name for name in named if _LAMBDA.fullmatch(name) or _INDEX.fullmatch(name)]
    required = [name for name, p in named.items() if p.default is p.empty]
    indexes = [name for name in usual if _INDEX.fullmatch(name)]
    choices = [n for n in preferred if n in named], usual, required, indexes
    return next((names[0] for names in choices if len(names) == 1), None)


def _values_and_lambdas(name: str, keys: Mapping[str, Any]) -> tuple[list[Any], Any]:
    """Return the argument's value at each level, and each level's lambda if those are known."""
    is_lambda, values = _LAMBDA.fullmatch(name), keys.get("rate_values")
    if values is not None:
        values = convert(values, RateValues, "task.rate_values")
        return values, _lambdas(keys, len(values)) or (values if is_lambda else None)
    lambdas = _lambdas(keys, None)
    if is_lambda and not lambdas and not keys.get("own_loss"):  # whose scale may be any
        lambdas = _usual_lambdas(keys, ZOO_LAMBDAS["mse"])
    if not lambdas:
        if keys.get("own_loss"):
            raise InputError(f"list the values of `{name}` to train at.", "task.rate_values")
        cure = f"List a lambda for {name} = 0, 1, 2 and so on, as in [0.0018, 0.0067, 0.025]."
        raise InputError(f"the levels of `{name}` are not known. {cure}", "task.lmbdas")
    return lambdas if is_lambda else list(range(len(lambdas))), lambdas


def _usual_lambdas(keys: Mapping[str, Any], for_mse: Sequence[float]) -> list[float]:
    scale = lambda_scale(keys.get("distortion"))
    return list(ZOO_LAMBDAS[scale] if scale == "ms-ssim" else for_mse)


def _lambdas(keys: Mapping[str, Any], count: int | None) -> list[float] | None:
    """Return the `lmbdas` for `count` levels. Two are spread over them, evenly in the logarithm."""
    if keys.get("lmbdas") is None:
        return None
    given = convert(keys["lmbdas"], Lambdas, "task.lmbdas")
    if count in (None, len(given)):
        return given
    if len(given) != 2:
        cure = "Give one for each, or only the first and the last."
        raise InputError(f"there are {len(given)} for {count} levels. {cure}", "task.lmbdas")
    return np.geomspace(given[0], given[1], count or 0).tolist()
