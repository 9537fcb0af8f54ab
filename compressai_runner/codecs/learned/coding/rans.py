"""Intercepts a model's calls to CompressAI's native rANS coder, to check what passes through.

That coder trusts its input: it reads past the end of a string that it misunderstands, and loops for
ever on a huge symbol. Autoregressive models make their coder inside their own methods, so the
coder's classes are patched. Their methods are replaced for the length of one call of `compress` or
`decompress`, and only the calling thread sees a difference.
"""

import array
import contextlib
import functools
import math
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compressai_runner.codecs.codec import UndecodableError
from compressai_runner.support.errors import RunError
from compressai_runner.support.stopwatch import Stopwatch

_MAX_SYMBOL = 2**26
# For more symbols than this, finding the tables in use takes longer than copying them all.
_FEW_SYMBOLS = 50_000
_LEAST_TABLE = [0, 2**16]
_ONE_AT_A_TIME = threading.RLock()


@dataclass
class _Coded:
    string: bytes = b""
    crc: int = 0
    count: int = 0

    def add(self, symbols: Sequence[int]) -> Any:
        values = _array(symbols)
        self.crc = zlib.crc32(values.astype("<i4", copy=False).data, self.crc)
        self.count += len(values)
        return values


class SymbolChecker:
    """Sums the symbols that are encoded or decoded, and keeps bad input from the native coder.

    Args:
        max_symbols: The most that a string which is decoded piece by piece may hold.
        checks: Gets the time that the checks take, which is not the model's.
        trims_tables: Whether to hand the coder only the tables that a call needs.
    """

    def __init__(self, max_symbols: int, checks: Stopwatch, trims_tables: bool) -> None:
        self._max_symbols, self._checks, self._trims_tables = max_symbols, checks, trims_tables
        self._open: dict[Any, _Coded] = {}
        self._encoded: list[_Coded] = []
        self._decoded: list[_Coded] = []

    def encoded_sum(self, kept: Sequence[bytes]) -> int:
        """Return the checksum of the symbols in the `kept` strings. A model may discard others."""
        return _sum([each for each in self._encoded if each.string in kept] or self._encoded)

    def decoded_sum(self) -> int:
        """Return the checksum of the decoded symbols, to compare with the encoder's."""
        return _sum(self._decoded)

    def decoded_bytes(self) -> int:
        """Return the total length of the strings that CompressAI's decoder was given."""
        return sum(len(each.string) for each in self._decoded)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Route this thread's calls of the native coder through this checker inside the block."""
        from compressai import ans

        replacements: dict[tuple[type, str], Callable[..., Any]] = {
            (ans.RansEncoder, "encode_with_indexes"): self._encode,
            (ans.BufferedRansEncoder, "encode_with_indexes"): self._encode_piece,
            (ans.BufferedRansEncoder, "flush"): self._flush,
            (ans.RansDecoder, "decode_with_indexes"): self._decode,
            (ans.RansDecoder, "set_stream"): self._set_stream,
            (ans.RansDecoder, "decode_stream"): self._decode_piece,
        }
        with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
            stack.callback(self._open.clear)
            for (owner, name), replacement in replacements.items():
                stack.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, _in_this_thread(replacement, getattr(owner, name)))
            yield

    def _encode(self, native: Any, coder: Any, symbols: Any, *tables: Any) -> bytes:
        return self._finish(coder, self._encode_piece(native, coder, symbols, *tables))

    def _encode_piece(self, native: Any, coder: Any, symbols: Any, *tables: Any) -> Any:
        with self._checks.running():
            values = self._open.setdefault(coder, _Coded()).add(symbols)
            if values.size and not -_MAX_SYMBOL < values.min() <= values.max() < _MAX_SYMBOL:
                raise RunError("the model's latents are NaN or huge, so it cannot code.")
        return native(symbols, *self._trimmed(*tables))

    def _flush(self, native: Any, coder: Any) -> bytes:
        return self._finish(coder, native())

    def _finish(self, coder: Any, string: bytes) -> bytes:
        self._encoded.append(self._open.pop(coder, _Coded()))
        self._encoded[-1].string = string
        return string

    def _decode(self, native: Any, coder: Any, string: bytes, indexes: Any, *tables: Any) -> Any:
        with self._checks.running():
            # Only a string of very few bits for each symbol is worth the count.
            sparse = len(indexes) > 500 * len(string) > 0
            if sparse and _fewest_bits(indexes, tables[0]) > 8 * len(string):
                raise UndecodableError(
                    "it holds too few bytes for an image of the size that it claims."
                )
            roomy = _with_room(string, len(indexes))
        symbols = native(roomy, *self._trimmed(indexes, *tables))
        with self._checks.running():
            self._decoded.append(_Coded(bytes(string)))
            self._decoded[-1].add(symbols)
        return symbols

    def _set_stream(self, native: Any, coder: Any, string: bytes) -> None:
        with self._checks.running():  # it only copies the string, which is mostly our zeros
            native(_with_room(string, self._max_symbols))
        self._open[coder] = _Coded(bytes(string))
        self._decoded.append(self._open[coder])

    def _decode_piece(self, native: Any, coder: Any, indexes: Any, *tables: Any) -> Any:
        if self._open[coder].count + len(indexes) > self._max_symbols:
            raise UndecodableError(f"one of its strings holds over {self._max_symbols:,} symbols.")
        symbols = native(*self._trimmed(indexes, *tables))
        with self._checks.running():
            self._open[coder].add(symbols)
        return symbols

    def _trimmed(self, indexes: Any, cdfs: Any, lengths: Any, offsets: Any) -> tuple[Any, ...]:
        """Cut the tables down to what these indexes use.

        The coder copies all of them at each call: 200,000 numbers for CompressAI's Gaussians, which
        takes longer than coding a front or a position does.
        """
        are_lists = all(type(each) is list for each in (indexes, cdfs, lengths))
        if not (self._trims_tables and are_lists and len(indexes) < _FEW_SYMBOLS):
            return indexes, cdfs, lengths, offsets
        kept, kept_lengths = [_LEAST_TABLE] * len(cdfs), [len(_LEAST_TABLE)] * len(cdfs)
        for index in set(indexes):
            kept[index], kept_lengths[index] = cdfs[index][: lengths[index]], lengths[index]
        return indexes, kept, kept_lengths, offsets


def _in_this_thread(replacement: Callable[..., Any], native: Callable[..., Any]) -> Any:
    thread = threading.get_ident()

    def method(coder: Any, *arguments: Any) -> Any:
        if threading.get_ident() != thread:
            return native(coder, *arguments)
        return replacement(functools.partial(native, coder), coder, *arguments)

    return method


def _array(numbers: Sequence[int]) -> Any:
    return np.frombuffer(array.array("i", numbers), np.intc)


def _sum(coded: list[_Coded]) -> int:
    """Add up the strings' checksums, ignoring their order and any repeats."""
    return sum(crc for _, crc in {(each.string, each.crc) for each in coded})


def _with_room(string: bytes, symbols: int) -> bytes:
    """Pad a string with zeros, so that a decoder that goes wrong cannot read past its end.

    The decoder reads at most a word for a symbol. An escape of n bytes can ask for 15 n more.
    """
    if len(string) < 8:
        raise UndecodableError("one of its strings is shorter than the coder's state.")
    return bytes(string).ljust(17 * len(string) + 4 * symbols + 4096, b"\0")


def _fewest_bits(indexes: Sequence[int], cdfs: Sequence[Sequence[int]]) -> float:
    """Return a lower bound on the bits: the likeliest symbols' cost, less what rounding saves."""
    counts = np.bincount(_array(indexes))
    costs = (16 - math.log2(np.diff(cdfs[i]).max()) - 2**-14 for i in counts.nonzero()[0])
    return sum(count * cost for count, cost in zip(counts[counts > 0], costs, strict=True))
