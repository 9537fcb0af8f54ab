"""Finds a model's weights among a file's, under whichever key or prefix they were saved."""

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from compressai_runner.models.weights.state_dicts import matching, plain_key, unwrapped
from compressai_runner.store.checkpoint import IN_DICT
from compressai_runner.support.console import listed, say, warn
from compressai_runner.support.errors import InputError

_WRAPPERS = ("module", "_orig_mod")
_STARTS = re.compile(rf"(^|[.{IN_DICT}])(?!({'|'.join(_WRAPPERS)})\.)")
# The keys of CompressAI's script and of Catalyst. They come first, in this order.
_USUAL = ("state_dict", "model_state_dict", "model")
_MAX_GUESSES = 8


class AmbiguousWeights(InputError):
    """A file holds several sets of weights for the model, or none under the key that was given."""


@dataclass(frozen=True)
class Choice:
    """Holds the weights that were chosen, without their prefix."""

    weights: dict[str, Tensor]
    remark: str = ""
    warning: str = ""

    def announce(self) -> None:
        """Say what was chosen and what was left, if the file held more than the usual."""
        if self.warning:
            warn(self.warning)
        elif self.remark:
            say(self.remark)


@dataclass(frozen=True)
class Candidates:
    """Holds the tensors of a file, as `weights_in` gives them, and the user's pick among them."""

    tensors: Mapping[str, Tensor]
    source: str
    key: str | None = None
    #: How the user gives `key`, up to its value.
    option: str = "--weights-key "
    #: Modules or globs to leave out.
    skip: Sequence[str] = ()

    def choose(self, wanted: Collection[str]) -> Choice:
        """Return the weights under the prefix that has the most of the `wanted` keys."""
        counts = self._counts(wanted)
        most = max(counts.values(), default=0)
        fitting = [prefix for prefix, count in counts.items() if 2 * count > most]
        best = self._picked(counts) if self.key else self._best(counts)
        usual = [
            p for key in _USUAL for p in best if p.startswith(key + IN_DICT) and _name(p) == key
        ]
        names = _listed(best)
        if len(best) > 1 and (self.key or not usual):
            raise AmbiguousWeights(
                f"{self.source} has several sets of weights: {names}. Choose one, as in "
                f"{self.option}{_name(best[0])}"
            )
        prefix = [*usual, *best][0]
        weights = self._under(prefix, _within(prefix, fitting))
        others = sorted(self.tensors.keys() - {prefix + key for key in weights})
        left = f", and not those under {_listed(_heads(others, prefix))}" if others else ""
        if counts.get(prefix, 0) < most:  # an EMA copy often has only the parameters that train
            whole = self._best(counts)[0]
            spare = self._under(whole, ())
            if rest := {k: v for k, v in spare.items() if k in wanted and k not in weights}:
                weights |= rest
                left = f", and the {len(rest)} that those lack from {_listed([whole])}"
        remark = f"{self.source}: taking the weights under {_listed([prefix])}{left}"
        warning = f"{remark}. To take others, add {self.option}NAME" if len(best) > 1 else ""
        is_plain = not others and _name(prefix) in (".", *_USUAL)
        return Choice(weights, "" if is_plain else remark, warning)

    def guesses(self, wanted: Collection[str]) -> list[dict[str, Tensor]]:
        """List the possible weights of a model that is not built yet, and may have these keys."""
        counted = self._counts(wanted)
        firsts = collections.Counter(re.sub(rf"\.[^{IN_DICT}]*$", ".", key) for key in self.tensors)
        large = [first for first, count in firsts.items() if 3 * count > len(self.tensors)]
        places: list[tuple[str, tuple[str, ...]]] = [(each, ()) for each in self._dicts()]
        places += [(prefix, _within(prefix, counted)) for prefix in (*counted, *large)]
        picked = [place for place in places if self._has_key(place[0])] or places
        return [unwrapped(self._under(*place)) for place in [*dict.fromkeys(picked)][:_MAX_GUESSES]]

    def _counts(self, wanted: Collection[str]) -> dict[str, int]:
        """Count the wanted keys under each prefix that has any."""
        wanted, counts = set(map(plain_key, wanted)), collections.Counter[str]()
        for key in self.tensors:
            starts = (found.end() for found in _STARTS.finditer(key))
            # The longest match, since `0.weight` may be wanted beside `g_a.0.weight`.
            matches = (n for n in starts if plain_key(key[n:]) in wanted)
            counts.update(key[:n] for n in itertools.islice(matches, 1))
        return counts

    def _best(self, counts: Mapping[str, int]) -> list[str]:
        """Return the prefixes with the highest count or, if there are none, the file's dicts."""
        most = max(counts.values(), default=0)
        return [prefix for prefix in counts if counts[prefix] == most] or self._dicts()

    def _picked(self, counts: Mapping[str, int]) -> list[str]:
        """Return the prefixes that `key` names in full, or else in part."""
        key, known = _name(str(self.key)), list(counts) or self._dicts()
        whole = [prefix for prefix in known if _name(prefix) == key]
        if found := whole or [prefix for prefix in known if self._has_key(prefix)]:
            return self._best({prefix: counts.get(prefix, 0) for prefix in found})
        cure = f"Choose from: {_listed(self._best(counts))}."
        raise AmbiguousWeights(f"{self.source} has no weights for it under '{self.key}'. {cure}")

    def _has_key(self, prefix: str) -> bool:
        """Return whether `key` names this prefix, in full or in part."""
        return self.key is not None and f".{_name(str(self.key))}." in f".{_name(prefix)}."

    def _dicts(self) -> list[str]:
        return list(dict.fromkeys(key[: key.rfind(IN_DICT) + 1] for key in self.tensors)) or [""]

    def _under(self, prefix: str, without: tuple[str, ...]) -> dict[str, Tensor]:
        keys = (k for k in self.tensors if k.startswith(prefix) and not k.startswith(without))
        found = {k[len(prefix) :]: self.tensors[k] for k in keys if IN_DICT not in k[len(prefix) :]}
        skipped = {key for pattern in self.skip for key in matching(found, pattern)}
        return {key: value for key, value in found.items() if key not in skipped}


def _name(prefix: str) -> str:
    """Return a prefix as the user types it, in which `.` stands for none."""
    parts = [part for part in re.split(f"[.{IN_DICT}]", prefix) if part]
    return ".".join(part for part in parts if part not in _WRAPPERS) or "."


def _within(prefix: str, prefixes: Iterable[str]) -> tuple[str, ...]:
    """Return the prefixes that lie inside this one, as that of an EMA copy may."""
    return tuple(each for each in prefixes if each != prefix and each.startswith(prefix))


def _heads(keys: list[str], prefix: str) -> list[str]:
    """Return the shortest start of each key that `prefix` does not share."""
    starts = ([key[: m.end()] for m in re.finditer(f"[.{IN_DICT}]|$", key)] for key in keys)
    return [next((s for s in each if not prefix.startswith(s)), "") for each in starts]


def _listed(prefixes: list[str]) -> str:
    return listed([repr(name) for name in dict.fromkeys(map(_name, prefixes))])
