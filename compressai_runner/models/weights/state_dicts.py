"""Copying, loading and choosing a model's weights."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compressai_runner.models.entropy import is_a, is_halved, is_quantile
from compressai_runner.models.speed.layout import is_stock
from compressai_runner.support.errors import InputError, suggest

Weights = dict[str, Tensor]

# What CompressAI's `update()` derives from the weights. Their sizes change with each update.
_CDF_TABLES = ("_quantized_cdf", "_offset", "_cdf_length")
_TABLES = (*_CDF_TABLES, "scale_table")
_OLD_SPELLING = re.compile(r"(^|\.)_(matrix|matrices\.|bias|biases\.|factor|factors\.)(\d+)$")
_NEW_SPELLING = {"m": "matrices", "b": "biases", "f": "factors"}
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside any DataParallel, DDP and `torch.compile` wrappers."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in dict(model.named_children()):
            model = model.get_submodule("_orig_mod")
        else:
            return model


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def is_cdf_table(key: str) -> bool:
    """Return whether a key is that of a table which CompressAI's `update()` can make anew."""
    return _leaf(key) in _CDF_TABLES


def export_weights(model: nn.Module) -> Weights:
    """Return a CPU copy of the state dict with empty CDF tables, so no stale ones are used."""
    return {
        key: (value.new_empty(0) if is_cdf_table(key) else value).to("cpu", copy=True)
        for key, value in model.state_dict().items()
    }


class MisfitError(InputError):
    """Weights do not fit a model. It lists the `missing`, `unexpected` and `reshaped` keys."""

    def __init__(self, message: str, *keys: list[str]) -> None:
        super().__init__(message)
        self.missing, self.unexpected, self.reshaped = keys or ([], [], [])


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Load `weights` into the model strictly, and raise `MisfitError` if they do not fit.

    Wrapper prefixes, the key names of other CompressAI releases, table sizes and the precision may
    differ. Of keys that share one tensor, one is enough.
    """
    own = model.state_dict(keep_vars=True)
    weights = as_models_own(weights, own)
    missing, unexpected, reshaped = misfits(weights, own)
    shapes = [f"{key} {list(weights[key].shape)} for {list(own[key].shape)}" for key in reshaped]
    problems = {"missing": missing, "unexpected": unexpected, "of another shape": shapes}
    if lines := [f"  {len(k)} {what}: {', '.join(k[:4])}" for what, k in problems.items() if k]:
        heading = f"the weights in {source} do not fit {type(model).__name__}; check its arguments:"
        raise MisfitError("\n".join([heading, *lines]), missing, unexpected, reshaped)
    for key in own:
        _resize_table(key, own[key], weights[key])
    # A model's own method would only resize and rename again, and less safely.
    nn.Module.load_state_dict(model, weights)


def as_models_own(weights: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> Weights:
    """Return the weights in the spelling and the precision of a model's state dict."""
    if set(weights) != set(own):
        spelt = {_canonical_key(key): key for key in own}
        weights = {
            k if k in own else spelt.get(_canonical_key(k), k): v for k, v in weights.items()
        }
        by_tensor = {id(own[key]): value for key, value in weights.items() if key in own}
        weights = {k: by_tensor[id(v)] for k, v in own.items() if id(v) in by_tensor} | weights
    return {k: _widened(k, own[k], v) if k in own else v for k, v in weights.items()}


def misfits(weights: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> tuple[list[str], ...]:
    """Return the keys that are missing from `weights`, unexpected in it, and of another shape."""
    fixed = [k for k in own if k in weights and not _is_table(k, own[k], weights[k])]
    tensors = [k for k in fixed if isinstance(own[k], Tensor) and not is_lazy(own[k])]
    return (
        [key for key in own if key not in weights],
        [key for key in weights if key not in own],
        [key for key in tensors if weights[key].shape != own[key].shape],
    )


def _widened(key: str, own: Tensor, given: Tensor) -> Tensor:
    """Return an entry that was saved in 16 bits in the model's precision.

    Constants and tables do not survive that: the likelihoods' bound of 1e-9 becomes 0, and a CDF's
    65,536 infinite. So a buffer stays as it is if the file only holds its rounding, or a table.
    """
    if not is_halved(given) or given.dtype == own.dtype:
        return given
    if not isinstance(own, nn.Parameter) and not is_lazy(own):
        is_table = _leaf(key) in _TABLES or not (own.numel() or own.is_floating_point())
        if is_table or torch.equal(own.to("cpu", given.dtype), given):
            return own
    return given.to(own.dtype)


def _is_table(key: str, own: Tensor, given: Tensor) -> bool:
    """Return whether a state dict entry is a coding table, whose size may change.

    A model with its own coder uses other names, so a buffer also counts if it is empty, or if it
    holds integers and has `cdf` or `offset` in its name.
    """
    if isinstance(own, nn.Parameter) or is_lazy(own) or not isinstance(own, Tensor):
        return False
    whole_numbers = not given.is_floating_point() and re.search("cdf|offset", _leaf(key))
    return _leaf(key) in _TABLES or not own.numel() or not given.numel() or bool(whole_numbers)


def _resize_table(key: str, own: Tensor, given: Tensor) -> None:
    if _is_table(key, own, given) and own.shape != given.shape:
        own.data = torch.empty_like(given, device=own.device)


def _canonical_key(key: str) -> str:
    """Return a key without wrappers, and in one spelling for all of CompressAI's releases.

    A paper's own copy of CompressAI's layers may use an old spelling.
    """
    key = plain_key(key).replace(".downsample.", ".skip.")
    key = key.replace(".hyper.h_", ".h_").replace(".hyper.entropy_", ".z.entropy_")
    return _OLD_SPELLING.sub(lambda m: f"{m[1]}{_NEW_SPELLING[m[2][0]]}.{m[3]}", key)


def plain_key(key: str) -> str:
    """Return a key without what DataParallel, DDP and `torch.compile` add to it, at any depth."""
    return _WRAPPERS.sub("", key)


def unwrapped(weights: Mapping[str, Tensor]) -> Weights:
    """Strip those wrappers' parts. A `module` that is not in all keys may be the model's own."""
    weights = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}
    if weights and all(key.startswith("module.") for key in weights):
        return unwrapped({key.partition(".")[2]: value for key, value in weights.items()})
    return dict(weights)


def weights_digest(model: nn.Module) -> bytes:
    """Return a hash of the weights and tables that ignores their device and memory layout."""
    return _digest(unwrap(model), unwrap(model).state_dict())


def trained_digest(model: nn.Module) -> bytes:
    """Return a hash like `weights_digest`, without what is derived: tables and quantiles."""
    return _digest(model, {k: value for k, value in snapshot(model).items() if not is_quantile(k)})


def _digest(model: nn.Module, state: Mapping[str, Any]) -> bytes:
    """Hash a state under the keys of CompressAI 1.2.8, so that its files decode with later ones."""
    for name, module in model.named_modules():
        if is_a(module, "HyperpriorLatentCodec") and is_stock(module) and hasattr(module, "z"):
            moved = re.compile(rf"^{re.escape(name)}\.(z\.|(?=h_[as]\.))")
            state = {moved.sub(f"{name}.hyper.", key): value for key, value in state.items()}
    content = hashlib.sha256()
    for key, value in sorted(state.items()):
        if isinstance(value, Tensor) and value.numel():
            content.update(f"{key}{list(value.shape)}".encode())
            content.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return content.digest()


def snapshot(model: nn.Module) -> Weights:
    """Return a copy of the state dict on the model's device, without tables or lazy entries.

    Training does not depend on the coding tables.
    """
    state = model.state_dict()
    return {k: v.clone() for k, v in state.items() if _leaf(k) not in _TABLES and not is_lazy(v)}


def differing(weights: Weights, others: Mapping[str, Tensor]) -> Weights:
    """Return the entries of `weights` whose values differ from those in `others`."""
    return {key: value for key, value in weights.items() if not torch.equal(value, others[key])}


@torch.no_grad()
def overwrite(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy a snapshot, or a part of one, into the model in place."""
    own = model.state_dict(keep_vars=True)
    for key, value in weights.items():
        _resize_table(key, own[key], value)
        own[key].copy_(value)


def select(named: Mapping[str, nn.Parameter], patterns: Iterable[str], key: str) -> list[str]:
    """Return the names of the parameters that match module names or globs (`g_a`, `*.bias`)."""
    chosen = {name for pattern in patterns for name in matched(named, pattern, "no parameter", key)}
    return [name for name in named if name in chosen]


def matched(names: Collection[str], pattern: str, nothing: str, key: str) -> list[str]:
    """Return the `matching` names. If there are none, the error starts with `nothing`."""
    if not (found := matching(names, pattern)):
        cure = suggest(pattern, {name.partition(".")[0] for name in names})
        raise InputError(f"{nothing} matches '{pattern}'. {cure}", key)
    return found


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """Return the names that match a glob, or lie in a module that does."""
    return [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]


def grouped(chosen: Collection[str], everything: Collection[str]) -> list[str]:
    """Name the chosen keys, each as the largest module that holds only chosen ones."""
    others = {prefix for name in set(everything) - set(chosen) for prefix in _prefixes(name)}
    return [*dict.fromkeys(next((p for p in _prefixes(n) if p not in others), n) for n in chosen)]


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: n + 1]) for n in range(len(parts))]
