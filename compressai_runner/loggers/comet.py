"""Comet, through Catalyst's logger."""

from typing import Any

from compressai_runner.support.extras import import_extra


def comet(**arguments: Any) -> Any:
    """Log to Comet with Catalyst's `CometLogger`. Only its offline mode is tested.

    Args:
        **arguments: The arguments of Catalyst's `CometLogger`, which are passed on unchanged.

    Returns:
        The `CometLogger`.

    Raises:
        InputError: If the `comet` extra is not installed.
    """
    import_extra("comet")
    from catalyst.loggers.comet import CometLogger

    return CometLogger(**arguments)
