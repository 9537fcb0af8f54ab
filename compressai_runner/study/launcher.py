"""What a sweep asks of the place where its members run."""

from typing import Protocol

from compressai_runner.config.loading import Config
from compressai_runner.study.member import Member


class Launcher(Protocol):
    #: How many members run at once.
    jobs: int

    def adopt(self) -> list[Member]:
        """Take over the members that an earlier sweep has left running."""

    def start(self, member: Member, config: Config) -> None: ...

    def poll(self) -> dict[Member, str]:
        """The state of each member that has not ended. Its folder says how the others did."""

    def stop(self) -> None:
        """Tell all members to save and exit."""

    def close(self) -> None:
        """The sweep is leaving, perhaps before its members have ended."""

    def ending(self, member: Member) -> str:
        """What is known of the end of a member that did not finish, beside its log."""
