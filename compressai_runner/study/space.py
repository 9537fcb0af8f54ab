"""The values that a search may try, and Optuna's choice of the next ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial
from scipy.stats import qmc

from compressai_runner.config import grid
from compressai_runner.config.schema import RangeConfig, validate
from compressai_runner.support.errors import InputError

_DRAWS = 200


class Choices:
    """A key's list of values. Optuna sees their places, and knows the order of numbers."""

    log = False

    def __init__(self, values: list[Any], own: Any) -> None:
        self.is_numeric = all(type(value) in (int, float) for value in values)
        self.values = sorted(values) if self.is_numeric else values
        self._words = [*map(grid.word, self.values)]
        self.distribution: Any = CategoricalDistribution(range(len(values)))
        if self.is_numeric:
            self.distribution = IntDistribution(0, len(values) - 1)
        self.first = own if self.holds(own) else self.at(0.5 if self.is_numeric else 0)

    def at(self, share: float) -> Any:
        return self.values[int(share * len(self.values))]

    def holds(self, value: Any) -> bool:
        return grid.word(value) in self._words

    def parameter(self, value: Any) -> int:
        return self._words.index(grid.word(value))

    def value(self, parameter: int) -> Any:
        return self.values[parameter]


class Range:
    """A key's range of numbers. They are whole if its ends and the config's own value are."""

    is_numeric = True

    def __init__(self, given: RangeConfig, own: Any) -> None:
        low, high, self.log = given.low, given.high, given.log
        if step := given.step:
            high = round(low + step * math.floor((high - low) / step + 1e-9), 12)
        #: Its ends.
        self.values = low, high
        self._is_whole = not any(isinstance(n, float) for n in (low, high, given.step, own))
        if self._is_whole:
            self.distribution: Any = IntDistribution(int(low), int(high), self.log, int(step or 1))
        else:
            self.distribution = FloatDistribution(low, high, self.log, given.step)
        self.first = own if self.holds(own) else self.at(0.5)

    def at(self, share: float) -> float:
        low, high = self.values
        return self.value(low * (high / low) ** share if self.log else low + share * (high - low))

    def holds(self, value: Any) -> bool:
        if type(value) not in (int, float) or not self.values[0] <= value <= self.values[1]:
            return False
        return not self.distribution.step or math.isclose(self.value(value), value)

    def parameter(self, value: float) -> float:
        return value

    def value(self, parameter: float) -> float:
        """Round to a step or to about three digits, since the value names a folder."""
        low, high = self.values
        digits = 3 + max(0, round(math.log10(max(-low, high) / (high - low))))
        if step := self.distribution.step:
            parameter, digits = low + step * round((parameter - low) / step), 12
        value = min(max(float(f"{parameter:.{digits}g}"), low), high)
        return int(value) if self._is_whole else value


Space = dict[str, Choices | Range]


def read_space(given: Mapping[str, Any], own: Mapping[str, Any]) -> Space:
    """Check `tune.space`. `own` has the config's own values, by dotted key as it does."""
    space: Space = {}
    for key, spec in given.items():
        where = f"tune.space.{key}"
        if isinstance(spec, list) and spec:
            space[key] = Choices(spec, own.get(key))
        elif isinstance(spec, dict):
            space[key] = Range(validate(RangeConfig, spec, where), own.get(key))
        else:
            raise InputError("expected a list of values, or {low: 1e-4, high: 1e-2}.", where)
    if not space:
        example = "{optimizers.net.lr: {low: 1e-4, high: 1e-2, log: true}}"
        raise InputError(f"expected keys with their ranges, such as {example}.", "tune.space")
    return space


def suggest(
    space: Space, trials: Sequence[tuple[grid.Values, float | None]], seed: int
) -> grid.Values | None:
    """Return values that no trial has had, or None if there are none left.

    Each trial comes with its value, of which lower is better: infinity if it has none, and None
    while it runs. The first values are the config's own, and the next few are spread over each key.
    """
    if not trials:
        return {key: axis.first for key, axis in space.items()}
    tried = {grid.label(values) for values, _ in trials}
    spread = qmc.LatinHypercube(len(space), seed=seed).random(max(2, len(space)))
    if len(trials) <= len(spread):
        shares = zip(space, spread[len(trials) - 1].tolist(), strict=True)
        if grid.label(values := {key: space[key].at(share) for key, share in shares}) not in tried:
            return values
    distributions = {key: axis.distribution for key, axis in space.items()}
    seed = (seed * grid.MAX_MEMBERS + len(trials)) % 2**32
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed, n_startup_trials=2))
    scores = iter(_scores([value for _, value in trials if value is not None]))
    for values, value in trials:
        given = {key: axis.parameter(values[key]) for key, axis in space.items()}
        state = TrialState.RUNNING if value is None else TrialState.COMPLETE
        score = None if value is None else next(scores)
        study.add_trial(
            create_trial(state=state, value=score, params=given, distributions=distributions)
        )
    for _ in range(_DRAWS + 20 * len(trials)):
        asked = study.ask(distributions).params
        values = {key: axis.value(asked[key]) for key, axis in space.items()}
        if grid.label(values) not in tried:
            return values
        study.sampler = optuna.samplers.RandomSampler(seed := (seed + 1) % 2**32)
    return None


def _scores(values: list[float]) -> list[float]:
    """Return the logarithms of the gaps to the best, since one bad loss would flatten the others.

    A trial without a value counts as somewhat worse than the worst.
    """
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    best, worst = min(finite), max(finite)
    usual = float(np.median(finite)) - best or 1
    return [math.log(min(value, worst + usual) - best + 0.3 * usual) for value in values]
