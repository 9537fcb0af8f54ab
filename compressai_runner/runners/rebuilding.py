"""Finds how to build the model and the task of a run from Python again, in a config's keys.

An object does not say what its constructor was given. So each guess is built, as `evaluate` will
build it, and counts only if it is the same as the model that is being trained.
"""

import contextlib
import functools
import inspect
import itertools
import json
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.config.components import MODELS, TASKS
from compressai_runner.config.registry import Registry, is_factory
from compressai_runner.config.schema import as_spec
from compressai_runner.config.signatures import is_of_this_package, parameters
from compressai_runner.models.weights.architectures import build_model, stock_name
from compressai_runner.models.weights.choosing import Candidates
from compressai_runner.models.weights.state_dicts import export_weights
from compressai_runner.store import kept_code
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support import rng
from compressai_runner.support.environment import without_values
from compressai_runner.support.errors import InputError, cause_of, is_users_file
from compressai_runner.support.secrets import redact_tree
from compressai_runner.tasks.task import has_codec
from compressai_runner.training.components import Components
from compressai_runner.user_code import sources
from compressai_runner.user_code.main_module import COPY, MAIN, Excerpt, calls_of
from compressai_runner.user_code.syntax import syntax_of

_MAX_CALLS, _MAX_DEPTH = 3, 4
# A layer's attributes that its weights and its own layers stand for, or that are no setting.
_NOT_COMPARED = ("_parameters", "_buffers", "_modules", "training")

Guess = tuple[Any, dict[str, Any]]


def how_to_build(
    parts: Components, models: Mapping[str, Any], task: Any, folder: RunFolder
) -> tuple[dict[str, Any], str | None]:
    """Return the specs that open the run and, if they lack the model, the reason.

    `models` and `task` are as `train` was given them.
    """
    files = sources.source_files(*parts.models.values(), parts.task, parts.factory)
    roots = [str(file.parents[path.count("/")]) for path, file in files.items()]
    folders = [*without_values([str(Path.cwd()), *roots]), *folder.record.get("code_folders", [])]
    folder.note(code_folders=list(dict.fromkeys(folders)))
    found: dict[str, Any] = {}
    try:
        with rng.preserved(parts.engine.device):
            codec = parts.task.codec() if parts.task and has_codec(parts.task) else None
            if isinstance(codec, LearnedCodec) and is_of_this_package(type(codec)):
                found["task"], codec = _plain(codec.task()), None
            specs = {
                name: _model_spec(model, models[name], folder)
                for name, model in parts.models.items()
                if codec or model is parts.main_model  # a codec of the user's may need them all
            }
            if codec:
                found["task"] = _task_spec(task, folder)
    except Exception as error:  # the user's code may raise anything, and training needs none of it
        return found, cause_of(error)
    main = next(name for name, model in parts.models.items() if model is parts.main_model)
    found["model"] = specs.pop(main)
    return found | ({"models": specs} if specs else {}), None


def _task_spec(given: Any, folder: RunFolder) -> dict[str, Any]:
    for factory, arguments in _as_given(TASKS, given):
        if (plain := _plain(arguments)).keys() == arguments.keys():
            return {"type": _type_of(factory, folder), **plain}
    raise InputError("its task has a codec of its own, and was not given by its plain arguments")


def _model_spec(model: nn.Module, given: Any, folder: RunFolder) -> dict[str, Any]:
    cls, weights, tried = type(model), Candidates(export_weights(model), "the model"), []
    attributes = {n: vars(model)[n] for n in parameters(cls)[0] if n in vars(model)}
    calls = ((cls, arguments) for arguments in itertools.islice(calls_of(cls), _MAX_CALLS))
    traits, reason = _traits(model, MAIN), ""
    for factory, arguments in itertools.chain(_as_given(MODELS, given), calls, [(cls, attributes)]):
        if (guess := (factory, _plain(arguments))) in tried:
            continue
        tried.append(guess)
        try:
            again, spec = build_model({"type": _type_of(factory, folder), **guess[1]}, weights)
        except InputError as error:
            reason = reason or " ".join(map(str.strip, str(error).split("\n")[:2]))
            continue
        if not (key := _first_difference(traits, _traits(again, COPY))):
            return dict(spec)
        reason = f"{cls.__name__} has another `{key}` when it is built again"
    raise InputError(reason)


def _as_given(registry: Registry, given: Any) -> Iterator[Guess]:
    """Yield the factory and the arguments of a component, unless it was given as an object."""
    if isinstance(given, str | Mapping):
        arguments = dict(as_spec(given))
        yield registry.resolve(arguments.pop("type"), registry.kind), arguments
    elif is_factory(given) and not getattr(given, "args", ()):
        yield getattr(given, "func", given), getattr(given, "keywords", {})


def _type_of(factory: Any, folder: RunFolder) -> str:
    """Return the `type` by which another process finds a class or a function."""
    if stock := stock_name(factory):
        return stock
    module, name = factory.__module__, factory.__qualname__
    if "<" in name:
        raise InputError(f"{name} is not defined at the top of a file or a cell")
    if module == MAIN:
        module = kept_code.keep_excerpt(folder, Excerpt([factory]))
    kept_code.search_for_code(folder)
    if (file := sources.modules_of(factory).get(module)) and is_users_file(str(file)):
        return f"{file.relative_to(sources.root_of(module, file))}:{name}"
    return f"{module}.{name}"


def _plain(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the arguments that JSON can hold, without secrets."""
    found = {}
    for name, value in arguments.items():
        with contextlib.suppress(TypeError, ValueError):
            found[name] = json.loads(json.dumps(value, allow_nan=False))
    return redact_tree(found)


def _first_difference(trained: dict[str, Any], again: dict[str, Any]) -> str | None:
    """Name a trait in which two models differ. Running one may have added private attributes."""
    keys = [key for key in trained if not key.rpartition(".")[2].startswith("_")]
    return next((k for k in [*again, *keys] if trained.get(k, ...) != again.get(k, ...)), None)


def _traits(model: nn.Module, home: str) -> dict[str, Any]:
    """Describe all of a model but its weights. The names of its `__main__` start with `home`."""
    found: dict[str, Any] = {}
    for name, layer in model.named_modules():
        found[name or "class"] = type(layer)
        found |= {f"{name}.{key}".lstrip("."): value for key, value in _settings(layer).items()}
    saved = model.state_dict().keys()
    found |= {name: buffer for name, buffer in model.named_buffers() if name not in saved}
    for cls in dict.fromkeys(each for layer in model.modules() for each in type(layer).__mro__):
        public = ((key, value) for key, value in vars(cls).items() if not key.startswith("__"))
        found |= {f"{cls.__qualname__}.{key}": value for key, value in public}
    return {key: _described(value, home, 0) for key, value in found.items()}


def _settings(layer: nn.Module) -> dict[str, Any]:
    """Return a layer's attributes. Hooks lie under serial numbers, which are dropped."""
    own = {key: value for key, value in vars(layer).items() if key not in _NOT_COMPARED}
    hooks = [key for key in own if "_hooks" in key and isinstance(own[key], dict)]
    return own | {key: [*own[key].values()] for key in hooks}


def _described(value: Any, home: str, depth: int) -> Any:
    inner = functools.partial(_described, home=home, depth=depth + 1)
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if isinstance(value, Tensor):
        return value.shape, f"{value.detach().cpu().double().abs().sum():.5g}"
    if isinstance(value, type):
        return value.__qualname__, value.__module__.startswith(home)
    if depth > _MAX_DEPTH:
        return None
    if inspect.isfunction(value):
        source = ""
        with contextlib.suppress(OSError):
            if (value.__module__ or "").startswith(home):
                source = "typed " + syntax_of(textwrap.dedent(inspect.getsource(value)).encode())
        return value.__qualname__, source, inner(inspect.getclosurevars(value).nonlocals)
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, nn.Module):  # in a plain list or dict, which may be beside the layers too
        return inner([type(value), _settings(value), [*value.children()], [*value.parameters()]])
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(inner, value)]
    if hasattr(value, "__dict__") and not inspect.ismodule(value):
        return inner(type(value)), getattr(value, "__name__", None), inner(vars(value))
    text = repr(value)  # of a dtype, an array or a built-in function
    return type(value).__name__ if " at 0x" in text else text
