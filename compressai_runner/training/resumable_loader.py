"""Draws this rank's batches from a loader, and remembers its place there."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.data._utils import signal_handling

from compressai_runner.data.held_out import HeldOut
from compressai_runner.data.spawning import script_not_run_again
from compressai_runner.data.streams.stream import Stream
from compressai_runner.support import rng
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.patching import patched
from compressai_runner.training.batches import batch_size, take

_END = object()


def length(loader: Any) -> int | None:
    """Return `len(loader)`, or None if it has no length."""
    try:
        return len(loader)
    except TypeError:  # a DataLoader has `__len__` even if its Dataset does not
        return None


def iterate_loader(loader: Any) -> Iterator[Any]:
    """Start one pass over a loader, which is an iterable or a function that returns one."""
    if isinstance(loader, DataLoader) and loader.num_workers and not loader.multiprocessing_context:
        with script_not_run_again():
            return iter(loader)
    return iter(loader if hasattr(loader, "__iter__") or not callable(loader) else loader())


def deaths_noticed_between_steps() -> contextlib.AbstractContextManager[None]:
    """Keep torch's SIGCHLD handler from raising in mid-step when a DataLoader's worker dies.

    The DataLoader still finds the death by itself, once it has waited five seconds for a batch.
    """
    return patched(signal_handling, "_error_if_any_worker_fails", lambda: None)


def _empty(name: str) -> InputError:
    return InputError(
        "it gave no batches. If it is a generator, which runs out after one pass, give the "
        "function that makes it.",
        f"loaders.{name}",
    )


class ResumableLoader:
    """Reads any iterable pass after pass, and can resume in the middle of a pass.

    It reads under seeds of its own, so every rank and every attempt sees the same order. Resuming
    reads the current pass again up to the saved place.
    """

    def __init__(self, name: str, loader: Any, seed: int, rank: int, ranks: int) -> None:
        self.name = name
        self.loader = loader
        self.seed, self.rank, self.ranks = rng.derive(seed, name), rank, ranks
        self.passes = 0
        self.position = 0  # batches into this pass
        self.samples = 0  # since the run began
        #: The batches that rollbacks have passed over, each as a pass and a range in it.
        self._left_out: list[list[int]] = []
        self._batches: Generator[Any, None, None] | None = None

    def one_pass(self) -> Iterator[Any]:
        """Yield the remaining batches of the current pass."""
        while (batch := self._next()) is not _END:
            yield batch
        if not self.position:
            raise _empty(self.name)

    def endless(self) -> Iterator[Any]:
        """Yield batches for ever, starting a new pass whenever one ends."""
        while True:
            yield from self.one_pass()
            self.end_pass()

    def end_pass(self) -> None:
        """Move to the start of the next pass."""
        self.close()
        self.passes += 1
        self.position = 0

    def pass_over(self, place: dict[str, Any], suspects: list[int] | None) -> int | None:
        """After a rollback, go on from a later `place`, or leave out only the `suspects`.

        The second is for a run whose epochs are passes, which would otherwise lose most of one.
        It returns the number of those batches.
        """
        if suspects is None:
            self.load_state_dict(place)
            return None
        number, first, end = suspects
        first, end = max(first, 1), min(end, length(self.loader) or end)  # no epoch may be empty
        self._left_out = [*place.get("left_out", []), [number, first, end]]
        return max(0, end - first)

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def _next(self) -> Any:
        """Return the next batch. If a DataLoader's worker has died, read the pass again, once."""
        for is_second_try in (False, True):
            self._batches = self._batches or self._read()
            try:
                return next(self._batches, _END)
            except RuntimeError as error:
                # torch gives this error no class of its own.
                if not str(error).startswith("DataLoader worker (pid"):
                    raise
                if is_second_try:
                    cure = "If memory ran out, lower its num_workers or prefetch_factor."
                    raise RunError(f"loaders.{self.name}: {error}, again. {cure}") from None
                warn(f"{self.name}: {error}. The pass is read again up to this batch")
            self.close()
            if getattr(self.loader, "persistent_workers", False):
                self.loader._iterator = None  # noqa: SLF001

    def _read(self) -> Generator[Any, None, None]:
        sampler: Any = getattr(self.loader, "sampler", None)
        if sharded := isinstance(sampler, DistributedSampler):
            sampler.set_epoch(self.passes + 1)
        if (generator := getattr(self.loader, "generator", None)) is not None:
            generator.manual_seed(rng.derive(self.seed, self.passes))
        keys = (self.seed, self.passes, self.rank if sharded else 0)
        with rng.seeded(*keys):
            batches = iterate_loader(self.loader)
        for index in itertools.count():
            with rng.seeded(*keys, index):
                batch = next(batches, _END)
            if batch is _END:
                return
            if index < self.position:
                continue
            self.position += 1
            if any(n == self.passes and first <= index < end for n, first, end in self._left_out):
                continue
            if self.ranks == 1 or sharded:
                yield batch
            elif batch_size(batch) >= self.ranks:
                yield take(batch, slice(self.rank, None, self.ranks))
            elif index == 0:
                raise InputError(
                    "each rank needs a sample. Raise the batch size.", f"loaders.{self.name}"
                )

    def state_dict(self) -> dict[str, Any]:
        place = {"passes": self.passes, "position": self.position, "samples": self.samples}
        return place | ({"left_out": self._left_out} if self._left_out else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.passes, self.position = state["passes"], state["position"]
        self.samples, self._left_out = state["samples"], state.get("left_out", [])


class ResumableStream(ResumableLoader):
    """Reads a `Stream`, which can resume at any sample without reading the earlier ones."""

    def end_pass(self) -> None:
        self.passes += 1
        self.position = 0

    def pass_over(self, place: dict[str, Any], suspects: list[int] | None) -> None:
        """Go on from a later sample. A pass may start at any, so epochs keep their length."""
        self.load_state_dict(self.state_dict() | {"samples": place["samples"]})

    def _next(self) -> Any:
        if self.position >= (length(self.loader) or math.inf):
            return _END
        if self._batches is None:
            self._batches = self.loader.batches(self.seed, self.samples, self.rank, self.ranks)
        batch = next(self._batches)
        self.position += 1
        self.samples += self.loader.batch_size
        return batch


def make_resumable(name: str, loader: Any, seed: int, rank: int, ranks: int) -> ResumableLoader:
    """Wrap a training loader in the resumable reader that suits its type."""
    check_ranks(name, loader, ranks)
    kind = ResumableStream if isinstance(loader, Stream) else ResumableLoader
    return kind(name, loader, seed, rank, ranks)


def check_ranks(name: str, loader: Any, ranks: int) -> None:
    """Refuse a stream whose batches the ranks cannot share equally."""
    if isinstance(loader, Stream) and loader.batch_size % ranks:
        raise InputError(
            f"{loader.batch_size} is for all ranks together, so make it a multiple of {ranks}.",
            f"loaders.{name}.batch_size",
        )


def held_out_batches(name: str, loader: Any, rank: int, ranks: int) -> Generator[Any, None, None]:
    """Yield this rank's batches of a validation or inference loader.

    No sample goes to two ranks.
    """
    if isinstance(loader, HeldOut):
        with contextlib.closing(loader.batches(rank, ranks)) as batches:
            yield from batches
        return
    if isinstance(getattr(loader, "sampler", None), DistributedSampler):  # it pads with duplicates
        share = DataLoader(
            loader.dataset,
            loader.batch_size,
            sampler=range(rank, len(loader.dataset), ranks),
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
        )
        yield from iterate_loader(share)
        return
    index = None
    for index, batch in enumerate(iterate_loader(loader)):
        if index % ranks == rank:
            yield batch
    if index is None:
        raise _empty(name)
