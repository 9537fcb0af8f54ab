"""Builds a runner's components. Each slot takes a config, a factory or an object, or several."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from compressai_runner.config import components
from compressai_runner.config.registry import Registry
from compressai_runner.config.schema import LOADER_KINDS, Names, NonNegative, loader_kind
from compressai_runner.config.signatures import check_arguments, convert, parameters
from compressai_runner.data.loaders import build_loader
from compressai_runner.data.overlap import note_overlaps
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.models.channels import build_for_channels
from compressai_runner.models.entropy import is_quantile
from compressai_runner.models.weights.state_dicts import select
from compressai_runner.support.errors import InputError, suggest
from compressai_runner.training.components import by_name
from compressai_runner.training.monitor import Monitor

_PHASES = {"train": ("train",), "train_valid": ("train", "valid"), "infer": ("infer",)}


def slot_key(spec: Any, name: str, default: Any = None) -> Any:
    """Return the value of a key such as `clip` in a component's config, or else `default`."""
    return spec.get(name, default) if isinstance(spec, Mapping) else default


def like(given: Any, built: dict[str, Any]) -> Any:
    """Return `built` in the shape of `given`: a mapping by name, or else the single component."""
    several = isinstance(given, Mapping) and "type" not in given
    return built if several else next(iter(built.values()), None)


def build_loaders(
    specs: Mapping[str, Any], phase: str, samples: SampleFormat = RGB8
) -> dict[str, Any]:
    """Build the loaders that run in this phase, and return them in running order."""
    loaders = {}
    for name, spec in specs.items():
        if loader_kind(name) in _PHASES.get(phase, [loader_kind(name)]) and spec is not None:
            if not name.replace("-", "_").isidentifier():
                raise InputError("name it with letters, digits and underscores.", f"loaders.{name}")
            loaders[name] = build_loader(name, spec, samples) if isinstance(spec, Mapping) else spec
    if not loaders:
        raise InputError(f"there is no loader for the phase '{phase}'. Add one.", "loaders")
    note_overlaps({name: each for name, each in loaders.items() if each is not specs[name]})
    return in_running_order(loaders)


def in_running_order(loaders: Mapping[str, Any]) -> dict[str, Any]:
    """Sort loaders with training first, so that an epoch scores what its checkpoint holds."""
    return dict(sorted(loaders.items(), key=lambda item: LOADER_KINDS.index(loader_kind(item[0]))))


def build_models(given: Any, samples: SampleFormat = RGB8) -> Any:
    """Build the models. A stock architecture that is given by name gets the samples' channels."""
    built = {}
    for name, spec in by_name(given, "model").items():
        key = "model" if name == "model" else f"models.{name}"
        built[name] = build_for_channels(spec, key, samples.channels)
        if not isinstance(built[name], nn.Module):
            raise InputError(f"it gives a {type(built[name]).__name__}, not a torch module.", key)
    if not built:
        raise InputError("there is none. Give one.", "model")
    return like(given, built)


def build_criteria(given: Any) -> Any:
    def build(name: str, spec: Any) -> Any:  # a function is a loss itself, not a factory
        is_spec = isinstance(spec, str | Mapping | type)
        return components.LOSSES.build(spec, f"criterion.{name}") if is_spec else spec

    return like(given, {name: build(name, spec) for name, spec in by_name(given, "loss").items()})


def build_optimizers(given: Any, models: Mapping[str, nn.Module]) -> Any:
    """Build the optimisers, and divide the parameters among them.

    `aux` takes the quantiles, and one with `only` takes what that names. The others take the rest.
    """
    specs = by_name(given, "net")
    built: dict[str, Any] = {n: spec for n, spec in specs.items() if isinstance(spec, Optimizer)}
    taken = {p for o in built.values() for group in o.param_groups for p in group["params"]}
    unbuilt = [name for name in specs if name not in built]
    for name in sorted(unbuilt, key=lambda name: not slot_key(specs[name], "only")):
        key, spec = f"optimizers.{name}", specs[name]
        build = components.OPTIMIZERS.prepare(spec, key)
        named = {k: p for k, p in _parameters(name, spec, models).items() if p not in taken}
        if named:
            taken.update(named.values())
            built[name] = build(_in_groups(named, spec, key))
            closure = inspect.signature(built[name].step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                raise InputError("its step needs a closure, which the runner cannot give.", key)
        elif name != "aux":  # a model need not have an entropy bottleneck
            raise InputError("no parameters are left for it. Set its `model` or `only`.", key)
    return like(given, {name: built[name] for name in specs if name in built})


def _parameters(name: str, spec: Any, models: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
    key = f"optimizers.{name}"
    usual = next(owner for owner in (name, "model", *models) if owner in models)
    if (owner := str(slot_key(spec, "model", usual))) not in models:
        raise InputError(f"there is no model '{owner}'. {suggest(owner, models)}", f"{key}.model")
    named = dict(models[owner].named_parameters())
    if only := convert(slot_key(spec, "only", []), Names, f"{key}.only"):
        named = {chosen: named[chosen] for chosen in select(named, only, f"{key}.only")}
    return {key: p for key, p in named.items() if is_quantile(key) == (name == "aux")}


def _in_groups(named: dict[str, nn.Parameter], spec: Any, key: str) -> list[Any]:
    """Divide an optimiser's parameters by its `param_groups`. The first pattern to match wins."""
    key, rest, groups = f"{key}.param_groups", dict(named), []
    by_pattern = convert(slot_key(spec, "param_groups") or {}, dict[str, Any], key)
    for pattern, given in by_pattern.items():
        factory = components.OPTIMIZERS.resolve(spec["type"], key)
        given = given if isinstance(given, Mapping) else {"lr": given}
        settings = check_arguments(factory, given, parameters(factory)[0], f"{key}.{pattern}")
        if not (own := [rest.pop(n) for n in select(named, [pattern], key) if n in rest]):
            message = f"the groups before '{pattern}' take all of its parameters. Put it first."
            raise InputError(message, key)
        groups.append({"params": own, "pattern": pattern, **settings})
    others = list(rest.values())
    if not groups:
        return others
    return [{"params": others}, *groups] if others else groups


def clip_norms(given: Any, default: float) -> dict[str, float]:
    """Return the largest gradient norm of each optimiser, where 0 means no clipping."""
    return {
        name: convert(
            slot_key(spec, "clip", 0 if name == "aux" else default),
            NonNegative,
            f"optimizers.{name}.clip",
        )
        for name, spec in by_name(given, "net").items()
    }


def build_schedulers(given: Any, optimizers: Mapping[str, Any], total_steps: int | None) -> Any:
    """Build each scheduler on the optimiser of the same name. A ready one is used as it is."""
    built = {}
    for name, spec in by_name(given, "net").items():
        key = f"schedulers.{name}"
        if not isinstance(spec, type) and hasattr(spec, "step"):
            built[name] = spec
            continue
        if name not in optimizers:
            cure = f"Name it after one ({', '.join(optimizers)}), or set it to null."
            raise InputError(f"there is no optimiser '{name}' to schedule. {cure}", key)
        context: dict[str, Any] = {"total_steps": total_steps}
        if metric := slot_key(spec, "monitor"):
            monitor = Monitor(str(metric), slot_key(spec, "mode"), f"{key}.monitor")
            monitor.check_direction()
            context["mode"] = monitor.mode
        built[name] = components.SCHEDULERS.build(spec, key, optimizers[name], **context)
    return like(given, built)


def prepare_named(
    registry: Registry, section: str, specs: Mapping[Any, Any]
) -> dict[Any, Callable[..., Any]]:
    """Check the specs of callbacks or loggers, and return a function that builds each.

    A spec's `type` is its name, unless it gives one.
    """
    return {
        name: registry.prepare(
            {"type": name, **spec} if isinstance(spec, Mapping) else spec, f"{section}.{name}"
        )
        for name, spec in specs.items()
        if spec is not None
    }
