"""Builds the model that a state dict belongs to."""

import contextlib
import copy
import hashlib
import inspect
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.nn.parameter import is_lazy

from compressai_runner.config.components import MODELS
from compressai_runner.config.signatures import parameters
from compressai_runner.models.channels import FIRST_LAYERS, build_for_channels, channels_in
from compressai_runner.models.entropy import is_halved
from compressai_runner.models.speed import layout
from compressai_runner.models.video.interface import is_video_model
from compressai_runner.models.weights.choosing import AmbiguousWeights, Candidates
from compressai_runner.models.weights.state_dicts import (
    MisfitError,
    grouped,
    load_weights,
    plain_key,
)
from compressai_runner.support.errors import InputError, describe
from compressai_runner.user_code.sources import device_guard, modules_of

#: `type` and the constructor's arguments, as under `model` in a config.
Spec = Mapping[str, Any]

_GROUP = re.compile(r"latent_codec\.y\.latent_codec\.y(\d+)\.context_prediction\.weight")


def stock_models() -> dict[str, type]:
    """Return the built-in and CompressAI's model classes by name, without what others register."""
    from compressai.registry import MODELS as theirs

    ours: dict[str, Any] = {name: MODELS.resolve(name, "model") for name in MODELS.builtins}
    return {n: cls for n, cls in theirs.items() if cls.__module__.startswith("compressai.")} | ours


def stock_name(factory: Any) -> str | None:
    """Return the name of a built-in or CompressAI's architecture, or None for any other."""
    return next((name for name, cls in stock_models().items() if cls is factory), None)


def is_tested(factory: Any) -> bool:
    """Return whether an architecture is built in or CompressAI 1.2.8's, and so needs no trials."""
    return factory in stock_models().values() and layout.is_stock_code(factory)


def is_stock(model: nn.Module) -> bool:
    """Return whether the model `is_tested`, and has no custom layer, hook or coder."""
    return is_tested(type(model)) and all(map(_is_unchanged, model.modules()))


def _is_unchanged(module: nn.Module) -> bool:
    """Return whether a module runs only stock code, or the forms that training patches in."""
    replaced = (
        vars(module)[n] for n in vars(module).keys() & {"forward", "compress", "decompress"}
    )
    homes = (getattr(getattr(each, "func", each), "__module__", None) or "" for each in replaced)
    is_ours = all(home.startswith("compressai_runner.") for home in homes)
    return layout.is_stock(module) and is_ours and not layout.is_hooked(module)


def is_registered(name: str) -> bool:
    """Return whether `name` is a registered model, so that building it imports no user code."""
    return MODELS.knows(name) or MODELS.in_compressai(name) is not None


def build_model(spec: Spec, saved: Candidates) -> tuple[nn.Module, Spec]:
    """Build the model that `spec` names, find its weights in a file's, and load them strictly.

    Return the model in eval mode, and the spec with any sizes that were inferred from the weights.
    """
    factory = MODELS.resolve(spec["type"], "model")
    if not is_tested(factory) or spec["type"].lower() in MODELS.builtins:
        return _build_custom_model(factory, spec, saved)
    if not is_video_model(factory):  # a video model's weights do not show its arguments
        plain, own = saved.choose(FIRST_LAYERS).weights, inspect.signature(factory).parameters
        sizes = {name: value for name, value in _sizes(plain).items() if name in own}
        if "N" not in sizes:
            keys = list(plain)[:4]
            raise InputError(f"{saved.source} is no {spec['type']}: its keys start with {keys}.")
        spec = {"type": spec["type"], **sizes}  # drops any other argument that a file gives
    return _built(spec, saved), spec


def _built(spec: Spec, saved: Candidates) -> nn.Module:
    """Build a model for the channels that its weights are for, and load those."""
    found = (channels_in(weights) for weights in saved.guesses(FIRST_LAYERS))
    return _with_weights(build_for_channels(spec, "model", next(filter(None, found), 3)), saved)


def _build_custom_model(factory: Any, spec: Spec, saved: Candidates) -> tuple[nn.Module, Spec]:
    """Build and load a model that is not one of CompressAI 1.2.8's.

    If `spec` gives no arguments, try the class's own `from_state_dict`, then its defaults, then the
    sizes that the weights show, such as the N and M of `g_a`.
    """
    if len(spec) > 1:
        return _built(spec, saved), spec
    guesses, aside = saved.guesses(FIRST_LAYERS), ""
    reader = getattr(factory, "from_state_dict", None)
    is_compressais = reader and reader.__module__.startswith("compressai.")
    if reader and not (is_compressais and layout.is_stock_code(reader)):
        for weights in guesses:
            try:
                return _with_weights(_read_by(factory, weights), saved), spec
            except AmbiguousWeights:
                raise
            except Exception as error:  # it is often copied from another model and never tested
                aside = aside or f"\nIts from_state_dict fails too: {describe(error)}"
    shown = next(filter(None, map(_sizes, guesses)), {})
    sizes = {name: size for name, size in shown.items() if name in parameters(factory)[0]}
    attempts = [spec, {**spec, **sizes}] if sizes else [spec]
    for sized in attempts:
        try:
            return _built(sized, saved), sized
        except AmbiguousWeights:
            raise
        except InputError as error:
            failure = error
    example = f"--model '{{type: \"{spec['type']}\", NAME: VALUE, ...}}'"
    raise InputError(f"{failure}{aside}\nGive the arguments that it was trained with: {example}")


def _read_by(factory: Any, weights: Mapping[str, Tensor]) -> Any:
    """Return the model that its class's `from_state_dict` builds.

    Weights in 16 bits have lost the constants in its buffers, so those are set back.
    """
    built: list[tuple[Tensor, Tensor]] = []

    def keep(module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if buffer is not None and not is_lazy(buffer):
            built.append((buffer, buffer.clone()))

    with device_guard(factory), register_module_buffer_registration_hook(keep):
        model = factory.from_state_dict(dict(weights))
    if any(map(is_halved, weights.values())):
        for buffer, value in built:
            buffer.data = value
    return model


def _with_weights(model: Any, saved: Candidates) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"it gives a {type(model).__name__}, not a torch module.", "model")
    choice = saved.choose(model.state_dict())
    try:
        load_weights(model, choice.weights, saved.source)
    except MisfitError as error:
        if error.missing or error.reshaped:
            raise
        names = grouped(error.unexpected, choice.weights)[:8]
        flags = " ".join(f"--weights-skip {shlex.quote(name)}" for name in names)
        raise InputError(f"{error}\nIf the model has no use for those, add {flags}") from None
    if modules_of(type(model).load_state_dict):
        # Its own version may derive attributes from the weights. It is often broken by a newer
        # CompressAI, so it is only tried, and the weights are loaded again after it.
        with contextlib.suppress(Exception), device_guard(model):
            model.load_state_dict(copy.deepcopy(model.state_dict()))
        load_weights(model, choice.weights, saved.source)
    choice.announce()
    return model.eval()


def _sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Infer constructor arguments, such as N and M, from the weights' names and shapes.

    CompressAI's `from_state_dict` misses ELIC's M and groups, and its older key names.
    """
    sizes: dict[str, Any] = {}
    weights = {plain_key(key): value for key, value in weights.items()}
    layers = {
        int(found[1]): len(value)
        for key, value in weights.items()
        if (found := re.fullmatch(r"g_a\.(\d+)(\.conv1)?\.weight", key)) and value.ndim
    }
    if layers:
        sizes |= {"N": layers[min(layers)], "M": layers[max(layers)]}
    groups = {int(m[1]): v.shape[1] for key, v in weights.items() if (m := _GROUP.fullmatch(key))}
    if groups:
        sizes["groups"] = [groups[number] for number in sorted(groups)]
    if any(key.startswith("gayn2zqstep.") for key in weights):
        sizes["vr_entbttlnck"] = True
    return sizes


def code_digest(model: nn.Module) -> str:
    """Return a hash of the layers' settings and of the source files that define their classes."""
    content = hashlib.sha256(re.sub(r" at 0x\w+", "", repr(model)).encode())
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    files = set()
    for cls in classes:
        with contextlib.suppress(TypeError, OSError):  # built in, or typed at a prompt
            files.add(inspect.getfile(cls))
    for file in sorted(filter(Path.is_file, map(Path, files))):
        content.update(file.read_bytes())
    return content.hexdigest()
