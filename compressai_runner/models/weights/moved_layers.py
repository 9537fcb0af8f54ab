"""Guesses which layers of a Sequential have moved between two state dicts, from their shapes."""

import collections
import re
from collections.abc import Mapping

from torch import Tensor
from torch.nn.parameter import is_lazy

#: The keys and shapes in each numbered layer of one module, in order.
Layers = dict[str, set[tuple]]


def moved_layers(old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> dict[str, str]:
    """Map each layer that seems to have another number now, such as `g_s.6`, to its new name."""
    before, after, moved = _layers(old), _layers(new), dict[str, str]()
    for owner in sorted(before.keys() & after.keys(), key=len):
        if owner.startswith(tuple(f"{name}." for pair in moved.items() for name in pair)):
            continue
        pairs = _matched(before[owner], after[owner])
        pairs = pairs or {old: new for new, old in _matched(after[owner], before[owner]).items()}
        moved |= {name: other for name, other in pairs.items() if name != other}
    return moved


def _matched(fewer: Layers, more: Layers) -> dict[str, str]:
    """Pair each of `fewer` with the next of `more` that is like it, or none if one is left over."""
    rest, pairs = iter(more), {}
    for name, shapes in fewer.items():
        if (other := next((each for each in rest if more[each] == shapes), None)) is None:
            return {}
        pairs[name] = other
    return pairs


def _layers(weights: Mapping[str, Tensor]) -> dict[str, Layers]:
    """Return the numbered layers, by the module that holds them."""
    found: dict[str, Layers] = collections.defaultdict(dict)
    for key, value in weights.items():
        shape = () if is_lazy(value) else tuple(value.shape)
        for number in re.finditer(r"(?<![^.])\d+(?=\.)", key):
            layers = found[key[: number.start()]]
            layers.setdefault(key[: number.end()], set()).add((key[number.end() :], shape))
    return {
        owner: dict(sorted(layers.items(), key=lambda item: int(item[0].rpartition(".")[2])))
        for owner, layers in found.items()
    }
