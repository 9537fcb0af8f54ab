"""Divides a clip into the groups of frames that are each coded as one packet."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Group(NamedTuple):
    """Consecutive frames. An intra frame is a group of its own."""

    start: int
    length: int
    is_intra: bool = False
    #: Whether the state is made anew afterwards, from the group's last decoded picture.
    resets: bool = False


@dataclass(frozen=True)
class Schedule:
    """Yields a clip's groups. One is short if an intra frame or the clip's end comes first."""

    length: int
    #: The frames in a full group.
    size: int = 1
    intra_period: int = 0
    #: The state is reset once it has passed through this many inter frames. 0 means never.
    reset_period: int = 0

    def __iter__(self) -> Iterator[Group]:
        period = self.intra_period or self.length
        for intra in range(0, self.length, period):
            yield Group(intra, 1, is_intra=True)
            end, fresh = min(intra + period, self.length), intra + 1
            for start in range(intra + 1, end, self.size):
                stop = min(start + self.size, end)
                resets = 0 < self.reset_period <= stop - fresh and stop < end
                yield Group(start, stop - start, resets=resets)
                if resets:
                    fresh = stop
