"""Measures the rows that a journal lacks, within the cores and memory at hand."""

from collections.abc import Iterator

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.standard.pillow import PillowCodec
from compressai_runner.codecs.standard.x26x import BYTES_PER_PIXEL, X26xCodec
from compressai_runner.codecs.video import VideoCodec
from compressai_runner.data.workers import progress
from compressai_runner.media.clips.reading import Clip
from compressai_runner.media.images.reading import read_image
from compressai_runner.scoring import jobs
from compressai_runner.scoring.complexity import complexity_on, complexity_settings, size_label
from compressai_runner.scoring.evaluator import Evaluator, Row
from compressai_runner.scoring.jobs import Subject
from compressai_runner.scoring.journal import Journal
from compressai_runner.scoring.metrics import BUILT_IN, bytes_per_pixel
from compressai_runner.scoring.results import Point
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError
from compressai_runner.support.memory import free_memory, require_memory


class Work:
    def __init__(
        self, codecs: dict[str, Codec], entries: list[Subject], metrics: list[str], journal: Journal
    ) -> None:
        self._codecs = codecs
        self._entries = entries
        self._metrics = metrics
        self._journal = journal
        self._largest = max(entries, key=lambda entry: entry.width * entry.height)
        self._size = size_label(self._largest)
        self._unit = "clip" if isinstance(self._largest, Clip) else "image"

    def run(self, workers: int) -> None:
        distinct = {entry.digest: entry for entry in self._entries}.values()
        pairs = [(key, entry) for key in self._codecs for entry in distinct]
        left = [(key, entry) for key, entry in pairs if not self._journal.get(key, entry.digest)]
        for key, entry in left:
            self._check_size(self._codecs[key], entry)
        self._journal.open()
        if done := len(pairs) - len(left):
            say(f"{done} of {len(pairs)} rows are finished already.")
        with progress(None, total=len(pairs), initial=done, unit=self._unit) as bar:
            for key, row in self._rows(left, workers):
                self._journal.add(key, row["digest"], row)
                bar.update()

    def point(self, key: str, codec: Codec) -> Point:
        settings = {**codec.describe(), **codec.origin, "key": key}
        settings.pop("label", None)
        settings |= complexity_settings(self._journal.get(key, self._size), self._size)
        rows = [
            self._journal.get(key, e.digest) | {"name": e.name, "conversions": list(e.conversions)}
            for e in self._entries
        ]
        return Point(settings, rows)

    def _check_size(self, codec: Codec, entry: Subject) -> None:
        try:
            if isinstance(codec, VideoCodec) and isinstance(entry, Clip):
                codec.check_form(entry.form)
            else:
                codec.check_size(entry.width, entry.height)
            require_memory(entry.width * entry.height * bytes_per_pixel(self._metrics), "scoring")
        except InputError as error:
            raise InputError(f"{entry.path}: {error}") from None

    def _rows(self, left: list[tuple[str, Subject]], workers: int) -> Iterator[tuple[str, Row]]:
        # Users' metrics run in this process, and a whole clip cannot be handed over for them.
        kinds = (PillowCodec, X26xCodec) if set(self._metrics) <= {*BUILT_IN} else (PillowCodec,)
        classical = [pair for pair in left if isinstance(self._codecs[pair[0]], kinds)]
        workers = min(workers, len(classical), self._room_for_workers())
        if workers > 1:
            pairs = [(self._codecs[key], entry) for key, entry in classical]
            rows = jobs.in_workers(pairs, self._metrics, workers)
            yield from zip((key for key, _ in classical), rows, strict=True)
        for key, codec in self._codecs.items():
            evaluator = Evaluator(codec, self._metrics)
            if isinstance(codec, LearnedCodec) and not self._journal.get(key, self._size):
                evaluator.warm = self._profile(key, codec)
            for entry in self._entries:
                if not self._journal.get(key, entry.digest):
                    yield key, jobs.score(evaluator, entry)[0]

    def _room_for_workers(self) -> int:
        coding = [c.format.bytes_per_pixel for c in self._codecs.values() if type(c) is PillowCodec]
        each = max([bytes_per_pixel(self._metrics), *coding])
        each += BYTES_PER_PIXEL * isinstance(self._largest, Clip)  # its references stay
        return free_memory() // (each * self._largest.width * self._largest.height)

    def _profile(self, key: str, codec: LearnedCodec) -> bool:
        entry = self._largest
        subject = entry if isinstance(entry, Clip) else read_image(entry.path)
        if found := complexity_on(subject, codec):
            self._journal.add(key, self._size, found)
        return bool(found)
