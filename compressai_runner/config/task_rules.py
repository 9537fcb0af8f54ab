"""How a task and its distortion are merged, so that no override changes the objective unasked."""

from collections.abc import Iterable
from typing import Any

from compressai_runner.config import objective
from compressai_runner.config.components import TASKS
from compressai_runner.config.distortion import SCALE, is_respelt, is_term, lambda_scale, weights_of
from compressai_runner.config.rules import Rules, Spec, has_other_type
from compressai_runner.config.schema import as_spec


class TaskRules(Rules):
    """A task of another type keeps the objective, and the keys that both built-in tasks share."""

    def overriding(self, value: Any) -> Any:
        return as_spec(value)

    def inherited(self, low: Spec, high: Spec) -> Spec:
        kept, offered = dict(low), low.get(objective.INHERITED, ())
        if has_other_type(low, high):
            old, new = TASKS.defaults(low["type"]) or {}, TASKS.defaults(high["type"]) or {}
            shared = [key for key in old.keys() & new.keys() if old[key] == new[key]]
            kept = {key: value for key, value in low.items() if key in (*objective.KEYS, *shared)}
            offered = [key for key in kept if key not in new]
        kept.pop(objective.INHERITED, None)
        if offered := [key for key in offered if key not in high]:
            kept[objective.INHERITED] = offered
        return kept


class DistortionRules(Rules):
    """A term replaces its other spellings, and lambda stays on its scale as terms come and go."""

    def expanded(self, value: Any) -> Any:
        return None if is_term(value) else as_spec(value)  # a term's name is no type

    def inherited(self, low: Spec, high: Spec) -> Spec:
        kept = super().inherited(low, high)
        return {term: weight for term, weight in kept.items() if not is_respelt(term, high)}

    def finished(self, merged: Spec, low: Spec, high: Spec) -> Spec:
        if low and SCALE not in high and lambda_scale(merged) != lambda_scale(low):
            return merged | {SCALE: lambda_scale(low)}
        return merged


def as_weights(data: Spec, key: str, of_run: Any) -> Spec:
    """If `key` sets one term of a distortion that is a plain name, return that name as a weight.

    With this merged first, `task.distortion.lpips=0.5` adds a term to `mse` instead of taking its
    place. A stage without a distortion of its own starts from `of_run`, the run's final one.
    """
    *path, term = key.split(".")
    is_of_stage = path[:1] == ["stages"]
    if path[2 if is_of_stage else 0 :] != ["task", "distortion"] or not is_term(term):
        return {}
    found = distortion_in(data, path[:-1]) or (is_of_stage and of_run) or "mse"
    if not isinstance(found, str) or not is_term(found):
        return {}
    weights: Any = weights_of(found)
    for name in reversed(path):
        weights = {name: weights}
    return weights


def distortion_in(data: Any, task: Iterable[str] = ("task",)) -> Any:
    """Return the distortion of the task at this path, or None if it sets none."""
    for name in (*task, "distortion"):
        data = data.get(name) if isinstance(data, dict) else None
    return data
