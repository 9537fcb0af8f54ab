"""Copying, loading and choosing a model's weights."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compressai_runner.support.errors import InputError, suggest

Weights = dict[str, Tensor]

# What CompressAI's `update()` derives from the weights. Their sizes change with each update.
_CDF_TABLES = ("_quantized_cdf", "_offset", "_cdf_length")
_TABLES = (*_CDF_TABLES, "scale_table")
_OLD_SPELLING = re.compile(r"(^|\.)_(matrix|matrices\.|bias|biases\.|factor|factors\.)(\d+)$")
_NEW_SPELLING = {"m": "matrices", "b": "biases", "f": "factors"}


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside any DataParallel, DDP and `torch.compile` wrappers."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def export_weights(model: nn.Module) -> Weights:
    """Return a CPU copy of the state dict with empty CDF tables, so no stale ones are used."""
    return {
        key: (value.new_empty(0) if _leaf(key) in _CDF_TABLES else value).to("cpu", copy=True)
        for key, value in model.state_dict().items()
    }


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Load `weights` into the model strictly, and raise `InputError` if they do not fit.

    Wrapper prefixes, the key names of other CompressAI releases and table sizes may differ.
    """
    own = model.state_dict(keep_vars=True)
    if set(weights) != set(own):
        spelt = {_canonical_key(key): key for key in own}
        weights = {
            k if k in own else spelt.get(_canonical_key(k), k): v for k, v in weights.items()
        }
    tables = [key for key in own if key in weights and _is_table(key, own[key], weights[key])]
    problems = {
        "missing": [key for key in own if key not in weights],
        "unexpected": [key for key in weights if key not in own],
        "of another shape": [
            f"{key} {list(weights[key].shape)} for {list(value.shape)}"
            for key, value in own.items()
            if key in weights
            and key not in tables
            and not is_lazy(value)
            and weights[key].shape != value.shape
        ],
    }
    if lines := [f"  {len(k)} {what}: {', '.join(k[:4])}" for what, k in problems.items() if k]:
        heading = f"the weights in {source} do not fit {type(model).__name__}; check its arguments:"
        raise InputError("\n".join([heading, *lines]))
    for key in tables:
        _resize(own[key], weights[key])
    # A model's own method would only resize and rename again, and less safely.
    nn.Module.load_state_dict(model, weights)


def _is_table(key: str, own: Tensor, given: Tensor) -> bool:
    """Return whether a state dict entry is a coding table, whose size may change.

    A model with its own coder uses other names, so a buffer also counts if it is empty, or if it
    holds integers and has `cdf` or `offset` in its name.
    """
    if isinstance(own, nn.Parameter) or is_lazy(own):
        return False
    whole_numbers = not given.is_floating_point() and re.search("cdf|offset", _leaf(key))
    return _leaf(key) in _TABLES or not own.numel() or not given.numel() or bool(whole_numbers)


def _resize(table: Tensor, like: Tensor) -> None:
    if table.shape != like.shape:
        table.data = torch.empty_like(like, device=table.device)


def _canonical_key(key: str) -> str:
    """Return a key without wrapper prefixes, and in CompressAI's current spelling.

    A paper's own copy of CompressAI's layers may use an old spelling.
    """
    key = re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", ""))
    key = key.replace(".downsample.", ".skip.")
    return _OLD_SPELLING.sub(lambda m: f"{m[1]}{_NEW_SPELLING[m[2][0]]}.{m[3]}", key)


def unwrapped(weights: Mapping[str, Tensor]) -> Weights:
    """Strip the prefixes that DataParallel, DDP and `torch.compile` add to every key."""
    if weights and all(key.startswith(("module.", "_orig_mod.")) for key in weights):
        return unwrapped({key.partition(".")[2]: value for key, value in weights.items()})
    return dict(weights)


def weights_digest(model: nn.Module) -> bytes:
    """Return a hash of the weights and tables that ignores their device and memory layout."""
    content = hashlib.sha256()
    for key, value in sorted(unwrap(model).state_dict().items()):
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
        if _is_table(key, own[key], value):
            _resize(own[key], value)
        own[key].copy_(value)


def select(named: Mapping[str, nn.Parameter], patterns: Iterable[str], key: str) -> list[str]:
    """Return the names of the parameters that match module names or globs (`g_a`, `*.bias`)."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = [n for n in named if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not found:
            cure = suggest(pattern, {name.partition(".")[0] for name in named})
            raise InputError(f"no parameter matches '{pattern}'. {cure}", key)
        chosen.update(found)
    return [name for name in named if name in chosen]
