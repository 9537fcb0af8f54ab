"""The rules by which one mapping of a config is merged over the one below it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from compressai_runner.config.schema import as_spec

Spec = dict[str, Any]


@dataclass(frozen=True)
class Rules:
    """The general rules. A mapping that needs others has a subclass, which `merging.py` lists."""

    #: Setting a key drops the keys listed for it from below, since they conflict.
    conflicts: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def expanded(self, value: Any) -> Any:
        """Return the mapping that a value below stands for, as `model: mbt2018` does."""
        return as_spec(value)

    def overriding(self, value: Any) -> Any:
        """Return what a value above means. By default a plain name replaces all that is below."""
        return value

    def inherited(self, low: Spec, high: Spec) -> Spec:
        """Return what `high` takes over from `low`. A new `type` drops the arguments."""
        if has_other_type(low, high):
            return {}
        given = [key for key in self.conflicts if high.get(key) is not None]
        beaten = {rival for key in given for rival in self.conflicts[key]}
        return {key: value for key, value in low.items() if key not in beaten}

    def finished(self, merged: Spec, low: Spec, high: Spec) -> Spec:
        """Return the merged mapping with anything that follows from the change."""
        return merged


def has_other_type(low: Spec, high: Spec) -> bool:
    """Return whether `high` names another component than `low` does."""
    return (
        "type" in high and "type" in low and str(high["type"]).lower() != str(low["type"]).lower()
    )
