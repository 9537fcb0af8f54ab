"""Starts a model from the weights of a similar one, as far as the config's `init` allows."""

import glob
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compressai_runner.config.schema import InitConfig
from compressai_runner.models.weights.moved_layers import moved_layers
from compressai_runner.models.weights.state_dicts import (
    MisfitError,
    Weights,
    as_models_own,
    grouped,
    load_weights,
    matched,
    matching,
    misfits,
    unwrapped,
)
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError


@dataclass(frozen=True)
class Transfer:
    """Says what was loaded. The lists name whole modules where they can."""

    #: How many of the model's parameters came from the file, and how many it has.
    loaded: int
    total: int
    #: The model's keys that stay as initialised.
    new: list[str]
    #: The file's keys that were left out.
    skipped: list[str]
    renamed: dict[str, str]

    def lines(self) -> Iterator[str]:
        yield f"loaded: {self.loaded:,} of {self.total:,} parameters"
        renamed = [f"{old} as {new}" for old, new in self.renamed.items()]
        parts = {"new, as initialised": self.new, "skipped": self.skipped, "renamed": renamed}
        yield from (f"{what}: {listed(names, 20)}" for what, names in parts.items() if names)


def transfer(
    model: nn.Module, saved: Mapping[str, Tensor], init: InitConfig, source: str
) -> Transfer:
    """Load what `init` does not exempt, as strictly as `load_weights` does."""
    own = model.state_dict(keep_vars=True)
    saved = unwrapped(saved)
    nothing = f"nothing in {source}"
    skipped = [key for each in init.skip for key in matched(saved, each, nothing, "init.skip")]
    kept = {key: value for key, value in saved.items() if key not in skipped}
    given = as_models_own(_renamed(kept, init.rename, source), own)
    missing, _, reshaped = misfits(given, own)
    allowed = _exempt(own, init) & {*missing, *reshaped}
    new = [key for key in own if key in allowed]
    try:
        load_weights(model, given | {key: own[key] for key in new}, source)
    except MisfitError as error:
        raise InputError(f"{error}\n{_advice(kept, own, init)}") from None
    sizes = {key: p.numel() for key, p in model.named_parameters() if not is_lazy(p)}
    loaded = sum(size for key, size in sizes.items() if key not in new)
    return Transfer(
        loaded, sum(sizes.values()), grouped(new, own), grouped(skipped, saved), init.rename
    )


def _exempt(own: Weights, init: InitConfig) -> set[str]:
    """Return the model's keys that may stay as initialised."""
    return {key for pattern in (*init.new, *init.skip) for key in matching(own, pattern)}


def _advice(saved: Weights, own: Weights, init: InitConfig) -> str:
    """Say with which `init` the weights would fit."""
    rename = init.rename or moved_layers(saved, own)
    replaced = _replaced(saved, rename)
    names = {_new_name(key, rename): key for key in saved if key not in replaced}
    given = as_models_own({name: saved[key] for name, key in names.items()}, own)
    missing, unexpected, reshaped = misfits(given, own)
    exempt = _exempt(own, init)
    new = grouped([key for key in (*missing, *reshaped) if key not in exempt], own)
    skip = grouped([*replaced, *(names.get(n, n) for n in unexpected)], saved)
    moves = ", ".join(f"{old}: {name}" for old, name in rename.items())
    keys = []
    if rename != init.rename:
        keys.append(f"init.rename={{{moves}}}")
    if new:
        keys.append(f"init.new=[{','.join([*init.new, *new])}]")
    if skip:
        keys.append(f"init.skip=[{','.join([*init.skip, *skip])}]")
    cure = f"add {shlex.join(keys)}" if len(str(keys)) < 600 else "list what differs under `init`"
    # Shapes cannot show where a layer was put among others like it.
    is_numbered = any(name.rpartition(".")[2].isdecimal() for name in new)
    moved = "Layers after one that you put in have moved: check that init.rename says so.\n"
    return f"{moved if is_numbered else ''}If the model is meant to differ, {cure}"


def _replaced(saved: Weights, rename: Mapping[str, str]) -> list[str]:
    """Return the keys that keep their names, while others are renamed to them."""
    targets = {name for key in saved if (name := _new_name(key, rename)) != key}
    return [key for key in saved if key in targets and _new_name(key, rename) == key]


def old_names(keys: Iterable[str], rename: Mapping[str, str]) -> set[str]:
    """Return the names that a model's keys have in the file."""
    back = {new: old for old, new in rename.items()}
    return {_new_name(key, back) for key in keys}


def _new_name(key: str, rename: Mapping[str, str]) -> str:
    old = max((old for old in rename if f"{key}.".startswith(f"{old}.")), key=len, default="")
    return rename.get(old, "") + key[len(old) :]


def _renamed(saved: Weights, rename: Mapping[str, str], source: str) -> Weights:
    """Rename modules or keys, all at once, so that `{g_s.2: g_s.3, g_s.3: g_s.4}` shifts layers."""
    for old in rename:
        matched(saved, glob.escape(old), f"nothing in {source}", "init.rename")
    found: Weights = {}
    for key, value in saved.items():
        if (name := _new_name(key, rename)) in found:
            cure = "Rename or skip the one that has that name already."
            raise InputError(f"two of the weights would be called {name}. {cure}", "init.rename")
        found[name] = value
    return found
