"""The interface between a sweep and the place where its members run."""

from typing import Protocol

from compressai_runner.config.loading import Config
from compressai_runner.study.member import Member


class Launcher(Protocol):
    """Starts, watches and stops a study's members, on this machine or on a cluster."""

    #: How many members run at once.
    jobs: int

    def adopt(self) -> list[Member]:
        """Take over the members that an earlier sweep has left running."""

    def start(self, member: Member, config: Config) -> None: ...

    def poll(self) -> dict[Member, str]:
        """Return the state of each member that has not ended.

        The others' folders say how they did.
        """

    def stop(self) -> None:
        """Tell all members to save and exit."""

    def close(self) -> None:
        """Clean up as the sweep exits, which may be before its members have ended."""

    def ending(self, member: Member) -> str:
        """Describe how a member that did not finish has ended, for when its log does not say."""
