"""Describes what a run from Python was given, in the keys of a config, so that a change is noticed.

A component that was given by its name has its arguments. One that was given as an object has the
plain values that can be read from it.
"""

import contextlib
import dis
import inspect
import math
import re
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import PurePath
from typing import Any

import numpy as np
from catalyst import dl
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from compressai_runner.callbacks.ema import Ema
from compressai_runner.codecs.learned.losses import RateDistortion
from compressai_runner.config.components import MODELS, OPTIMIZERS, SCHEDULERS, TASKS
from compressai_runner.config.registry import Registry
from compressai_runner.config.schema import LoaderConfig, as_spec
from compressai_runner.models.weights.architectures import stock_name
from compressai_runner.runners.assembly import Assembly
from compressai_runner.support.digests import short_digest
from compressai_runner.support.secrets import redact_tree
from compressai_runner.tasks.image import ImageTask
from compressai_runner.training.resumable_loader import length

_MAX_DEPTH, _MAX_ITEMS = 5, 64
_LIBRARIES = ("torch", "catalyst", "compressai.", "compressai_runner.")
# The names of a run's length, place, machine and logging, which a resume may change.
_FREE = re.compile(
    r"((n|num|max|total|last)_?)?(steps|epochs?|iters|iterations)|(log|print|save)_.*"
    r"|(.*_)?(workers|devices?|gpus?|cuda|rank|(log)?dir|folder|path|root|host(name)?|date|id)"
    r"|(.*_)?(time|timestamp|name|resume|checkpoint|verbose)"
    r"|out(put)?|phase|loggers|compile|cache|training|foreach|fused|capturable|differentiable",
    re.IGNORECASE,
)
_LAMBDA = re.compile(r"lam(?![a-z])|lambd|lamda|lmb", re.IGNORECASE)
_WEIGHT = re.compile(rf"{_LAMBDA.pattern}|alpha|beta|gamma", re.IGNORECASE)

# For each object that has been trained with, its values before and after that.
_trained: WeakIdKeyDictionary = WeakIdKeyDictionary()


class Given:
    """The settings of one call of `train`.

    Training changes some of its objects' values, such as a scheduled rate. If such an object is
    given again as training left it, it counts with the values that it had before.
    """

    def __init__(self, runner: dl.Runner, assembly: Assembly) -> None:
        self._objects: list[tuple[Any, Callable[[Any], dict[str, Any]], dict[str, Any]]] = []
        #: The models and the task, as they were given.
        self.models, self.task = assembly.specs["models"], assembly.task
        found = runner.settings.model_dump(exclude_defaults=True, exclude={"steps"})
        found["steps" if runner.settings.steps else "epochs"] = runner.run_state.duration
        found |= {"seed": runner.seed, "clip": assembly.clip}
        found |= {"engine": {"precision": runner.engine.config.precision}}
        found |= {"runner": self._read(runner, _runner), "hparams": _plain(runner.hparams)}
        found |= self._components(runner, assembly)
        lmbda = found.get("task", {}).get("lmbda")
        self.settings: dict[str, Any] = redact_tree(_without_copies(found, lmbda))
        if lmbda is not None:
            self.settings["task"]["lmbda"] = lmbda

    def with_arguments(self, built_from: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings with the model's arguments, which a resume does not compare."""
        if "model" not in self.settings:
            return dict(self.settings)
        return self.settings | {"model": {**built_from.get("model", {}), **self.settings["model"]}}

    def note_end(self) -> None:
        """Remember what training has made of the objects' values."""
        for owner, read, before in self._objects:
            with contextlib.suppress(TypeError):  # not every object can be referred to weakly
                _trained[owner] = before, read(owner)

    def _components(self, runner: dl.Runner, assembly: Assembly) -> dict[str, Any]:
        specs = assembly.specs

        def named(kind: str, registry: Registry, read: Callable[[Any], Any]) -> dict[str, Any]:
            return {
                name: _spec(registry, specs[kind].get(name)) or self._read(each, read)
                for name, each in getattr(runner, kind).items()
            }

        models = named("models", MODELS, _model)
        criteria = runner.run_components.criteria
        averages = [each for each in runner.callbacks.values() if isinstance(each, Ema)]
        found = {
            "model": models.pop("model", None),
            "models": models,
            "criterion": {name: self._read(each, _attributes) for name, each in criteria.items()},
            "optimizers": named("optimizers", OPTIMIZERS, _optimizer),
            "schedulers": named("schedulers", SCHEDULERS, _arguments),
            "callbacks": {"ema": _arguments(averages[0]) | {"type": "ema"} if averages else None},
            "loaders": {
                name: _loader(each)
                for name, each in runner.loaders.items()
                if name not in assembly.added_loaders
            },
        }
        if task := runner.run_components.task:
            spec = _spec(TASKS, assembly.task)
            found["task"] = _read_by_name(task) | spec if spec else self._read(task, _task)
            # A task that is given a criterion takes that one's lambda.
            if criteria or "lmbda" not in found["task"]:
                found["task"]["lmbda"] = _plain(task.keys_of_objective().get("lmbda"))
        return found

    def _read(self, owner: Any, read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        now = read(owner)
        with contextlib.suppress(TypeError, KeyError):
            now = _as_before(now, *_trained[owner])
        self._objects.append((owner, read, now))
        return dict(now)


def _as_before(now: Any, before: Any, after: Any) -> Any:
    """Undo what training did to a value, and keep what the user has done to it since."""
    if not all(isinstance(each, dict) for each in (now, before, after)):
        return before if now == after else now
    return {k: _as_before(now.get(k), before.get(k), after.get(k)) for k in now | before}


def _spec(registry: Registry, given: Any) -> dict[str, Any]:
    """Return a component's config with its defaults, or nothing if it was not given as one."""
    if not isinstance(given, str | Mapping):
        return {}
    return {key: _plain(value) for key, value in registry.with_defaults(as_spec(given)).items()}


def _model(model: nn.Module) -> dict[str, Any]:
    shapes = [(name, *p.shape) for name, p in model.named_parameters() if not is_lazy(p)]
    layers = []
    for layer in model.modules():
        # Dropout's p and the like. Other arguments come and go with torch's releases.
        names = _parameters(layer) if layer is not model else set()
        if not type(layer).__module__.startswith(_LIBRARIES):
            names = {name for name in vars(layer) if name[0] != "_"}
        values = [vars(layer).get(name) for name in sorted(names)]
        layers.append((type(layer).__name__, [each for each in values if type(each) is float]))
    found = _arguments(model) | {"layers": short_digest(repr([shapes, layers]))}
    return found | {"type": stock_name(type(model)) or found["type"]}


def _optimizer(optimizer: Optimizer) -> dict[str, Any]:
    found = {key: value for key, value in _plain(optimizer.defaults).items() if value is not False}
    groups = optimizer.param_groups
    rates = {
        "rates": [group.get("initial_lr", group.get("lr")) for group in groups],
        "decays": [group.get("weight_decay") for group in groups],
    }
    return {"type": type(optimizer).__name__, **found, **_plain(rates)}


def _task(task: Any) -> dict[str, Any]:
    found = _plain(task.keys_of_objective()) | _attributes(task)
    if type(task) is ImageTask and type(task.criterion) is RateDistortion:  # as a config spells it
        distortion = _plain(task.criterion.distortion)
        return found | {"type": "image", "distortion": distortion, "criterion": None}
    return found


def _loader(loader: Any) -> dict[str, Any]:
    if isinstance(config := getattr(loader, "config", None), LoaderConfig):
        place = {"path": config.path and str(config.path)}
        return place | _plain(config.model_dump(exclude={"dataset"}))
    size, dataset = getattr(loader, "batch_size", None), getattr(loader, "dataset", None)
    ranks = getattr(getattr(loader, "sampler", None), "num_replicas", 1)
    found = {"batch_size": size and size * ranks, "samples": length(dataset)}
    return _plain(found | {"transform": getattr(dataset, "transform", None)})


def _runner(runner: dl.Runner) -> dict[str, Any]:
    return _described(runner, _parameters(runner) - {"model", "engine"})


def _arguments(owner: Any, depth: int = 0) -> dict[str, Any]:
    """Describe an object by the attributes that are named after its constructor's arguments."""
    return _described(owner, _parameters(owner), depth)


def _attributes(owner: Any, depth: int = 0) -> dict[str, Any]:
    """Describe a loss, a task or a function by all of its public attributes."""
    names = {*getattr(owner, "__dict__", ())}
    if isinstance(owner, nn.Module):
        names |= {*dict(owner.named_buffers(recurse=False)), *dict(owner.named_children())}
    return _described(owner, names, depth) | _plain(getattr(owner, "keywords", {}), depth)


def _parameters(owner: Any) -> set[str]:
    code = getattr(type(owner).__init__, "__code__", None)
    return {*code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]} if code else set()


def _described(owner: Any, names: set[str], depth: int = 0) -> dict[str, Any]:
    public = {name: getattr(owner, name, None) for name in sorted(names) if name[0] != "_"}
    kind = getattr(owner, "__name__", type(owner).__name__)
    return _read_by_name(owner) | _plain(public | {"type": kind}, depth)


def _read_by_name(owner: Any) -> dict[str, Any]:
    """Return the outer variables with names such as `LMBDA` that a function or a class reads."""
    classes = [cls for cls in type(owner).__mro__ if not cls.__module__.startswith(_LIBRARIES)]
    found: dict[str, Any] = {}
    for function in [owner, *(each for cls in classes for each in vars(cls).values())]:
        if inspect.isfunction(function):
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                found |= inspect.getclosurevars(function).nonlocals
            for each in dis.get_instructions(function):
                if each.opname == "LOAD_GLOBAL":
                    found[each.argval] = function.__globals__.get(each.argval)
    return {k: _plain(v) for k, v in found.items() if _WEIGHT.search(k) and isinstance(v, Real)}


def _plain(value: Any, depth: int = 0) -> Any:
    """Return a value in JSON's types. Weights, data and places become None."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        is_number = not isinstance(value, nn.Parameter) and math.prod(value.shape) == 1
        return _plain(value.item(), depth) if is_number else None
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or type(value) in (bool, int, str):
        return value
    has_weights = isinstance(value, nn.Module) and next(value.parameters(), None) is not None
    if has_weights or isinstance(value, PurePath | Optimizer) or depth >= _MAX_DEPTH:
        return None
    if isinstance(value, Mapping):
        items = ((str(key), item) for key, item in value.items())
        return {key: _plain(item, depth + 1) for key, item in items if not _FREE.fullmatch(key)}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value[:_MAX_ITEMS]]
    if isinstance(value, type):
        return value.__name__
    return (_attributes if callable(value) else _arguments)(value, depth + 1)


def _without_copies(settings: dict[str, Any], lmbda: Any) -> dict[str, Any]:
    """Leave out empty values, and lambda's copies, which would keep its runs off one curve."""
    found = {}
    for key, value in settings.items():
        value = _without_copies(value, lmbda) if isinstance(value, dict) else value
        if value not in (None, {}) and not (_LAMBDA.search(key) and value == lmbda):
            found[key] = value
    return found
