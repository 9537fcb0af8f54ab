"""Gives a run's settings the form in which they are stored and logged."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from compressai_runner.config.difference import affecting_the_model
from compressai_runner.config.loading import DIGESTS, Config, to_yaml
from compressai_runner.config.reading import Reference
from compressai_runner.config.references import (
    digests_of,
    is_private,
    references_in,
    with_references,
)
from compressai_runner.support.secrets import REFERENCE, keep_private, redact_tree


def recorded(data: Mapping[str, Any], references: Sequence[Reference]) -> dict[str, Any]:
    """Return settings without secrets, and with `${env:NAME}` in the place of its value.

    A value that affects the trained model leaves a digest, by which a change is noticed.
    """
    stored = redact_tree(with_references(data, references))
    values = {redact_tree(each.text): each.value for each in references}
    affecting = affecting_the_model(stored) if values else {}
    digests = digests_of(affecting, lambda text: values.get(text, text))
    return stored | ({DIGESTS: digests} if digests else {})


def recorded_yaml(data: Mapping[str, Any], references: Sequence[Reference]) -> str:
    """Return the `recorded` settings as the text of a config file."""
    numbers = {each.text for each in references if not isinstance(each.value, str)}
    return to_yaml(recorded(data, references), numbers)


def keep_out_of_messages(config: Config) -> None:
    """Hide the variables of loggers and callbacks in messages, since their errors may quote them.

    The name of a file or a folder stays, or a message about it would not help.
    """
    for path, text in references_in(with_references(config.data, config._references)):
        for name in REFERENCE.findall(text) if is_private(path) else ():
            if not os.path.exists(os.environ.get(name, "")):
                keep_private(name)
