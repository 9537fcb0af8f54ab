"""Passes a clip's groups of frames through a codec: to bytes and back, or to an estimate."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from compressai_runner.curves.result.result import Row
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.reading import Planes
from compressai_runner.media.clips.schedule import Group
from compressai_runner.media.medium import RoundTrip


class Outcome(NamedTuple):
    """What became of a group of frames."""

    decoded: Iterable[Any]
    #: What each frame's row states of it: an even share of the group's bytes and times.
    shares: list[Row]
    #: The bytes without the header, which an estimate has only a number for.
    payload: Any
    data: bytes = b""


Run = Callable[[Iterable[Planes], Group], Outcome]


def coding(codec: Any, form: ClipFormat) -> Run:
    coders = codec.encoder(form), codec.decoder(form)

    def run(frames: Iterable[Planes], group: Group) -> Outcome:
        encode, decode = (functools.partial(coder, group=group) for coder in coders)
        trip = RoundTrip(codec, encode, decode, frames)
        each, rest = divmod(len(trip.data), group.length)
        times = {key: seconds / group.length for key, seconds in trip.times.items()}
        sizes = (each + (number < rest) for number in range(group.length))
        shares = [{"intra": trip.encoded.intra, "bytes": size, **times} for size in sizes]
        return Outcome(trip.decoded, shares, trip.payload_bytes, trip.data)

    return run


def estimating(codec: Any, form: ClipFormat) -> Run:
    estimate = codec.estimator(form)

    def run(frames: Iterable[Planes], group: Group) -> Outcome:
        found = estimate(frames, group)
        share = {"intra": group.is_intra, "bytes": None, "bits": found.bits / group.length}
        return Outcome(found.reconstruction, [share] * group.length, found.bits / 8)

    return run
