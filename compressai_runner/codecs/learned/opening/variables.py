"""Gives a stored model's or task's `${env:NAME}` arguments their values again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compressai_runner.codecs.learned.opening.model_spec import ModelName, as_named
from compressai_runner.config.digests import DIGESTS, digest
from compressai_runner.config.references import is_reference, map_values, references_in
from compressai_runner.models.weights.architectures import Spec
from compressai_runner.support.console import warn
from compressai_runner.support.environment import REFERENCE, expanded
from compressai_runner.support.errors import InputError
from compressai_runner.support.secrets import HIDDEN, refers_to_secret


class Variables:
    """The environment, as far as a checkpoint or a bundle may read it.

    Somebody else's file must not pass just any variable to a model. So unless the file is
    `trusted`, it gets only one that the user's own `model` names. Files of an earlier release
    have digests, and also get a value that agrees with its digest.
    """

    def __init__(self, path: Path, config: Spec, trusted: bool, model: ModelName) -> None:
        digests = config.get(DIGESTS)
        self._digests = digests if isinstance(digests, Mapping) else {}
        self._path, self._trusted = path, trusted
        self._named = {text for _, text in references_in(as_named(model))}

    def filled(self, spec: Spec, key: str) -> Spec:
        """Return the spec under this config key, with values in the place of its references."""
        return map_values(self._value, spec, key)

    def _value(self, key: str, text: Any) -> Any:
        if not is_reference(text):
            return text
        value = expanded(text)
        unset = REFERENCE.search(value)
        is_same = not unset and text in self._digests and self._digests[text] == digest(value)
        if not unset and (is_same or self._trusted or text in self._named):
            if not is_same and text in self._digests:
                warn(f"{self._path}: {key} is {text!r}, which had another value in training")
            return value
        if refers_to_secret(key, text):
            return HIDDEN  # as for a secret that was written out, which coding seldom needs
        cure = f"Export {unset[1]}" if unset else "If you trust the file, add --run-code"
        part, _, name = key.partition(".")
        if part in ("model", "task"):
            typed = "type: NAME, " if part == "model" else ""
            cure += f", or add --{part} '{{{typed}{name.partition('.')[0]}: VALUE}}'"
        raise InputError(f"{self._path} takes {key} from the environment, as {text!r}. {cure}.")
