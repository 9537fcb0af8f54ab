"""Finds the variant that `study.baseline` names."""

import re
from typing import Any

from compressai_runner.config import grid
from compressai_runner.config.reading import leaves, read_override
from compressai_runner.config.schema import StudyConfig
from compressai_runner.store.study_record import variants_of
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError, blaming

_KEY = "study.baseline"


def baseline_of(settings: StudyConfig, sweep: dict[str, Any]) -> grid.Values:
    """Return the baseline's swept values, without the rate and the seed. By default, the first."""
    by_member = variants_of(sweep, settings.rate)
    variants = list({grid.label(variant): variant for variant in by_member.values()}.values())
    if (given := settings.baseline) is None:
        return variants[0]
    if variants == [{}]:
        raise InputError("there is only one variant. Sweep another key, or remove this one.", _KEY)
    fitting = [
        variant for variant in variants if given in (grid.describe(variant), grid.label(variant))
    ]
    if not fitting and given != {}:
        with blaming(key=_KEY):
            wanted = _wanted(given)
        fitting = [variant for variant in variants if _has(variant, wanted)]
        # `{type: a}` means that variant, even if another is `{type: a, N: 8}`.
        fitting = [v for v in fitting if _flat(v).keys() == wanted.keys()] or fitting
    if len(fitting) != 1:
        names = listed([f"'{grid.describe(variant)}'" for variant in fitting or variants])
        fault = "fits several variants" if fitting else "is not a variant"
        # A mapping loses its nulls as the config is merged.
        raise InputError(f"it {fault}. Write one of these, as text: {names}.", _KEY)
    return fitting[0]


def _wanted(given: Any) -> dict[str, str]:
    """Return the wanted values by dotted key. A bare value has the key "", which fits any."""
    if isinstance(given, str) and "=" in given:
        layers = map(read_override, re.split(r",\s*(?=[\w.-]+=)", given))
        return {key: value for layer in layers for key, value in _flat(layer.data).items()}
    return _flat(given)


def _flat(values: Any) -> dict[str, str]:
    return {key.removesuffix(".type"): grid.word(value) for key, value in leaves(values)}


def _has(variant: grid.Values, wanted: dict[str, str]) -> bool:
    own = _flat(variant)
    return all(
        own.get(key) == word if key else word in own.values() for key, word in wanted.items()
    )
