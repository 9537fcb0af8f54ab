"""Gives a run's settings the form in which they are stored and logged."""

from collections.abc import Mapping, Sequence
from typing import Any

from compressai_runner.config.difference import affecting_the_model
from compressai_runner.config.digests import digest
from compressai_runner.config.loading import to_yaml
from compressai_runner.config.references import Reference, references_in, with_references
from compressai_runner.support.environment import expanded
from compressai_runner.support.secrets import redact_tree, refers_to_secret


def recorded(data: Mapping[str, Any], references: Sequence[Reference]) -> dict[str, Any]:
    """Return settings without secrets, and with `${env:NAME}` in the place of its value."""
    return redact_tree(with_references(data, references))


def recorded_yaml(data: Mapping[str, Any], references: Sequence[Reference]) -> str:
    """Return the `recorded` settings as the text of a config file."""
    numbers = {each.text for each in references if not isinstance(each.value, str)}
    return to_yaml(recorded(data, references), numbers)


def digests_of(data: Mapping[str, Any], references: Sequence[Reference]) -> dict[str, str]:
    """Return what tells a resume that a private value has changed the training. A secret may."""
    found = list(references_in(affecting_the_model(recorded(data, references))))
    secret = {text for path, text in found if refers_to_secret(path, text)}
    return {text: digest(expanded(text)) for _, text in found if text not in secret}
