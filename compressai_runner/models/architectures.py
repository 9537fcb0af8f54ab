"""Builds the model that a state dict belongs to."""

import contextlib
import hashlib
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from compressai_runner.config.components import MODELS
from compressai_runner.config.signatures import parameters
from compressai_runner.models.weights import load_weights, unwrapped
from compressai_runner.support.errors import InputError, describe

#: `type` and the constructor's arguments, as under `model` in a config.
Spec = Mapping[str, Any]

_GROUP = re.compile(r"latent_codec\.y\.latent_codec\.y(\d+)\.context_prediction\.weight")


def stock_models() -> dict[str, type]:
    """CompressAI's own classes. Others can put theirs into its registry too."""
    from compressai.registry import MODELS as theirs

    return {name: cls for name, cls in theirs.items() if cls.__module__.startswith("compressai.")}


def is_registered(name: str) -> bool:
    """Whether the name leads to code that is loaded already, rather than to an import."""
    from compressai.registry import MODELS as theirs

    return name in MODELS._registered or name in theirs or name.lower() in theirs


def is_video_model(model: Any) -> bool:
    """Whether a model, or its class, codes frames as `ssf2020` does."""
    return hasattr(model, "encode_keyframe") and hasattr(model, "encode_inter")


def build_model(spec: Spec, weights: Mapping[str, Tensor], source: str) -> tuple[nn.Module, Spec]:
    """The model, loaded strictly, and `spec` with any sizes that came from the weights."""
    factory = MODELS._resolve(spec["type"], "model")
    plain = unwrapped(weights)
    own_reader = getattr(factory, "from_state_dict", None)
    if len(spec) == 1 and own_reader and not own_reader.__module__.startswith("compressai."):
        try:
            model = own_reader(plain)
        except Exception as error:
            message = f"{spec['type']}.from_state_dict fails on {source}: {describe(error)}"
            raise InputError(message) from error
        return _loaded(model, weights, source), spec
    is_stock = factory in stock_models().values()
    if is_stock and is_video_model(factory):  # its arguments leave no trace in the weights
        return _loaded(MODELS.build(spec, "model"), weights, source), spec
    if not is_stock:  # whose N and M need not mean what CompressAI's do
        try:
            return _loaded(MODELS.build(spec, "model"), weights, source), spec
        except InputError:
            if len(spec) > 1 or not parameters(factory)[0].keys() & _sizes(plain):
                raise
    own = inspect.signature(factory).parameters if is_stock else parameters(factory)[0]
    sizes = {name: value for name, value in _sizes(plain).items() if name in own}
    if is_stock and "N" not in sizes:
        raise InputError(f"{source} is no {spec['type']}: its keys start with {list(plain)[:4]}.")
    spec = {"type": spec["type"], **sizes}  # no other argument that a file gives gets through
    return _loaded(MODELS.build(spec, "model"), weights, source), spec


def _loaded(model: Any, weights: Mapping[str, Tensor], source: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"it gives a {type(model).__name__}, not a torch module.", "model")
    load_weights(model, weights, source)
    return model.eval()


def _sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """CompressAI's `from_state_dict` misses ELIC's M and groups, and its older key names."""
    sizes: dict[str, Any] = {}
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
    """Changes with the layers' settings, and with the files that define their classes."""
    content = hashlib.sha256(re.sub(r" at 0x\w+", "", repr(model)).encode())
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    files = set()
    for cls in classes:
        with contextlib.suppress(TypeError, OSError):  # built in, or typed at a prompt
            files.add(inspect.getfile(cls))
    for file in sorted(filter(Path.is_file, map(Path, files))):
        content.update(file.read_bytes())
    return content.hexdigest()
