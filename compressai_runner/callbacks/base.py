"""The base class of the built-in callbacks, and a way to turn their errors into warnings."""

import contextlib
from collections.abc import Iterator

from catalyst import dl

from compressai_runner.support.console import warn
from compressai_runner.support.errors import describe
from compressai_runner.training.runner_type import Runner


class Callback(dl.Callback):
    """A Catalyst callback that can check its settings before the run starts."""

    order = dl.CallbackOrder.External
    #: If any callback adds metrics, a monitored name cannot be checked before its loader has run.
    adds_metrics = False

    def __init__(self) -> None:
        super().__init__(self.order)

    def check_settings(self, runner: Runner) -> None:
        """Raise `InputError` for settings that cannot work, before the run writes anything."""


@contextlib.contextmanager
def only_warning(what: str) -> Iterator[None]:
    """Turn an exception in the block into a warning, for optional work that must not end a run."""
    try:
        yield
    except Exception as error:
        warn(f"{what} left out: {describe(error)}")
