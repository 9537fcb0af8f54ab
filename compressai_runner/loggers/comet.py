"""Comet, through Catalyst's logger."""

from typing import Any

from compressai_runner.support.extras import import_extra


def comet(**arguments: Any) -> Any:
    """Takes the arguments of Catalyst's `CometLogger`. Only its offline mode is tested."""
    import_extra("comet")
    from catalyst.loggers.comet import CometLogger

    return CometLogger(**arguments)
