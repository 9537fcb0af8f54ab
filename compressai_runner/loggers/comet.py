"""Comet, through Catalyst's logger."""

import importlib.util
from typing import Any

from compressai_runner.support.errors import InputError


def comet(**arguments: Any) -> Any:
    """Takes the arguments of `catalyst.loggers.comet.CometLogger`."""
    if importlib.util.find_spec("comet_ml") is None:
        raise InputError("it needs the extra: pip install '.[comet]' in compressai-runner's folder")
    from catalyst.loggers.comet import CometLogger

    return CometLogger(**arguments)
