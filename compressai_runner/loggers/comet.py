"""Comet, through Catalyst's logger."""

from typing import Any

from compressai_runner.support.extras import import_extra


def comet(**arguments: Any) -> Any:
    """Log to Comet with Catalyst's `CometLogger`, by optimiser step. Only offline mode is tested.

    A resumed run goes on in its experiment.

    Args:
        **arguments: The arguments of Catalyst's `CometLogger`, which are passed on unchanged.

    Returns:
        The `CometLogger`, which opens its experiment when the run starts.

    Raises:
        InputError: If the `comet` extra is not installed.
    """
    import_extra("comet")
    from compressai_runner.loggers.comet_run import CometRun

    return CometRun(**arguments)
