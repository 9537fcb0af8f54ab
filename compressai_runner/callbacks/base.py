"""What our callbacks share."""

import contextlib
from collections.abc import Iterator

from catalyst import dl

from compressai_runner.support.console import warn
from compressai_runner.support.errors import describe
from compressai_runner.training.runner_type import Runner


class Callback(dl.Callback):
    order = dl.CallbackOrder.External
    #: Unless every callback says no, a monitored name cannot be checked before its loader has run.
    adds_metrics = False

    def __init__(self) -> None:
        super().__init__(self.order)

    def check_settings(self, runner: Runner) -> None:
        """Raise InputError for settings that cannot work, before the run leaves any trace."""


@contextlib.contextmanager
def only_warning(what: str) -> Iterator[None]:
    """For work that is nice to have, and never worth a run."""
    try:
        yield
    except Exception as error:
        warn(f"{what} left out: {describe(error)}")
