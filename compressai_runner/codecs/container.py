"""Puts all that a learned decoder needs into one string of bytes, so that all of it is counted.

One version byte, then the MessagePack array [width, height, strings, shape], with a map of further
decoder arguments as a fifth item if there are any. `shape` is opaque: ELIC's is a nested dict.
"""

from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np
from torch import Tensor

from compressai_runner.support.errors import InputError

VERSION = 1


@dataclass(frozen=True)
class Stream:
    width: int
    height: int
    strings: Any
    shape: Any
    extras: dict[str, Any] = field(default_factory=dict)


def pack(stream: Stream) -> bytes:
    items = [stream.width, stream.height, stream.strings, stream.shape]
    items += [stream.extras] if stream.extras else []
    return bytes([VERSION]) + msgpack.packb(items, default=_number)


def unpack(data: bytes) -> Stream:
    if data[:1] != bytes([VERSION]):
        raise InputError(f"this is not a stream of version {VERSION}")
    width, height, strings, *rest = msgpack.unpackb(data[1:], use_list=False, strict_map_key=False)
    return Stream(width, height, _as_lists(strings), *rest)


def payload_bytes(strings: Any) -> int:
    """The entropy coder's own output, which is all that CompressAI's `eval_model` counts."""
    if isinstance(strings, bytes | bytearray):
        return len(strings)
    if isinstance(strings, dict):
        strings = list(strings.values())
    return sum(map(payload_bytes, strings)) if isinstance(strings, list | tuple) else 0


def _as_lists(value: Any) -> Any:
    # CompressAI's decoders assert that `strings` is a list, and add tuples to `shape`.
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value


def _number(value: Any) -> Any:
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and value.ndim == 0):
        return value.item()
    raise InputError(
        f"compress() gives the decoder a {type(value).__name__}, whose bits cannot be counted. "
        "Pass bytes, numbers, and lists or dicts of them."
    )
