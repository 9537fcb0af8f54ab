"""Finds the variants that `study.baseline` and `study.names` mean."""

import re
from typing import Any

from compressai_runner.config import grid
from compressai_runner.config.reading import leaves, read_override
from compressai_runner.config.schema import StudyConfig
from compressai_runner.store.study_record import variants_of
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError, blaming


def names_of(settings: StudyConfig, sweep: dict[str, Any], label: str | None) -> dict[str, str]:
    """Return the names that the user has given to variants, by `grid.label`.

    A name that fits several is followed by the values that tell them apart. The config's own
    `label` is for those that have no other.
    """
    variants = _variants(settings, sweep)
    names: dict[str, str] = {}
    for name, given in settings.names.items():
        key = f"study.names.{name}"
        for variant, full_name in _told_apart(name, _fitting(given, variants, key)).items():
            if variant in names:
                raise InputError(f"{variant} is {names[variant]} already. Keep one name.", key)
            names[variant] = full_name
    return _told_apart(label, variants) | names if label else names


def baseline_of(settings: StudyConfig, sweep: dict[str, Any], names: dict[str, str]) -> grid.Values:
    """Return the baseline's swept values, without the rate and the seed. By default, the first."""
    variants, key = _variants(settings, sweep), "study.baseline"
    if (given := settings.baseline) is None:
        return variants[0]
    if variants == [{}]:
        raise InputError("there is only one variant. Sweep another key, or remove this one.", key)
    fitting = [variant for variant in variants if names.get(grid.label(variant)) == given]
    fitting = fitting or _fitting(given, variants, key)
    if len(fitting) > 1:
        raise _refusal("fits several variants", fitting, key)
    return fitting[0]


def _variants(settings: StudyConfig, sweep: dict[str, Any]) -> list[grid.Values]:
    by_member = variants_of(sweep, settings.rate)
    return list({grid.label(variant): variant for variant in by_member.values()}.values())


def _fitting(given: Any, variants: list[grid.Values], key: str) -> list[grid.Values]:
    """Return the variants that have the values which the user wrote, or refuse if none has."""
    fitting = [v for v in variants if given in (grid.describe(v), grid.label(v))]
    if not fitting and given != {}:
        with blaming(key=key):
            wanted = _wanted(given)
        fitting = [variant for variant in variants if _has(variant, wanted)]
        # `{type: a}` means that variant, even if another is `{type: a, N: 8}`.
        fitting = [v for v in fitting if _flat(v).keys() == wanted.keys()] or fitting
    if variants == [{}]:
        raise InputError("there is only one variant. Name it by the top-level key `label`.", key)
    if not fitting:
        raise _refusal("is not a variant", variants, key)
    return fitting


def _refusal(fault: str, variants: list[grid.Values], key: str) -> InputError:
    names = listed([f"'{grid.describe(variant)}'" for variant in variants])
    # A mapping loses its nulls as the config is merged.
    return InputError(f"it {fault}. Write one of these, as text: {names}.", key)


def _told_apart(name: str, variants: list[grid.Values]) -> dict[str, str]:
    keys = [key for key in variants[0] if len({grid.word(v[key]) for v in variants}) > 1]
    if not keys:
        return {grid.label(variants[0]): name}
    return {grid.label(v): f"{name}, {grid.describe({k: v[k] for k in keys})}" for v in variants}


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
