"""From sources and a folder of images or clips to one curve's result."""

import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.model_spec import ModelName
from compressai_runner.codecs.sources import open_source
from compressai_runner.codecs.video import VideoCodec
from compressai_runner.curves.result_file import Result
from compressai_runner.data.workers import cores, progress
from compressai_runner.media.clips.reading import Clip, open_clip
from compressai_runner.media.folders import (
    Listing,
    check_data,
    find_clips,
    holds_clips,
    list_images,
)
from compressai_runner.media.medium import tally
from compressai_runner.scoring import jobs
from compressai_runner.scoring.jobs import Subject
from compressai_runner.scoring.journal import Journal, work_key
from compressai_runner.scoring.metrics import METRICS
from compressai_runner.scoring.results import build_result, problems
from compressai_runner.scoring.work import Work
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path, write_json

Source = str | Path | Codec


def evaluate(
    sources: Source | Iterable[Source],
    data: str | Path,
    out: str | Path | None = None,
    name: str | None = None,
    *,
    model: ModelName = None,
    metrics: Iterable[str] | None = None,
    device: str = "auto",
    pad_multiple: int | None = None,
    workers: int | None = None,
    frames: int | None = None,
    intra_period: int | None = None,
    matrix: str | None = None,
    colour_range: str | None = None,
) -> Result:
    """Score each source's rate points on the images or clips in `data`, as one curve.

    The result is also written to `out`, whose finished rows are not measured again. The last four
    settings are for video; a run's own are the default.
    """
    out = None if out is None else typed_path(out)
    chosen, journal = METRICS.chosen(metrics), Journal(out)
    check_data(str(data))
    codecs = _open(sources, model=model, device=device, pad_multiple=pad_multiple)
    video = {"frames": frames, "intra_period": intra_period}
    video |= {"matrix": matrix, "colour_range": colour_range}  # type: ignore[dict-item]
    listing, entries = _survey(str(data), _set_for_video(codecs, video))
    keys = [work_key(codec, chosen) or uuid.uuid4().hex[:16] for codec in codecs]
    work = Work(dict(zip(keys, codecs, strict=True)), entries, chosen, journal)
    work.run(workers or cores())
    points = [work.point(key, codec) for key, codec in zip(keys, codecs, strict=True)]
    result = build_result(name or _name(codecs, out), points, listing.root.resolve())
    if out:
        write_json(out, result)
    journal.discard()
    noun = "clips" if isinstance(entries[0], Clip) else "images"
    notes = [*listing.notes, *tally((entry.conversions for entry in entries), noun)]
    for note in dict.fromkeys([*notes, *problems(points)]):
        warn(note)
    return result


def _open(sources: Source | Iterable[Source], **options: Any) -> list[Codec]:
    codecs: list[Codec] = []
    for source in [sources] if isinstance(sources, str | Path | Codec) else sources:
        if not isinstance(source, str | Path | Codec):
            raise InputError(f"a source is text, a path or a Codec, not a {type(source).__name__}.")
        codecs += source.points() if isinstance(source, Codec) else open_source(source, **options)
    if not codecs:
        raise InputError("there is no source to evaluate. Give one.")
    if len({codec.writes_bytes for codec in codecs}) > 1:
        raise InputError("some sources write bytes and others only estimate. Evaluate them apart.")
    return codecs


def _set_for_video(codecs: list[Codec], given: dict[str, Any]) -> bool:
    """Whether the codecs are for video. If so, they take the given settings."""
    video = [codec for codec in codecs if isinstance(codec, VideoCodec)]
    if video and len(video) < len(codecs):
        raise InputError("some sources code video and others images. Evaluate them apart.")
    if not video and (named := [key for key, value in given.items() if value is not None]):
        raise InputError(f"{named[0]} is a setting for video, and these sources code images.")
    for codec in video:
        codec.settings = codec.settings.changed(**given)
    for key in given:
        if len({getattr(codec.settings, key) for codec in video}) > 1:
            option = f"--{key.replace('_', '-')}"
            raise InputError(f"the sources differ in {key}. Choose one for all with {option}.")
    return bool(video)


def _survey(data: str, video: bool) -> tuple[Listing, list[Subject]]:
    if not video and holds_clips(data):
        raise InputError(f"{data} is video. Its sources are runs of the video task, x264 and x265.")
    listing = Listing(*find_clips(data)) if video else list_images(data, "infer")
    root, names = listing.root, progress(listing.names, "reading", unit=" files")
    return listing, [open_clip(root / n, n) if video else jobs.survey(root, n) for n in names]


def _name(codecs: Sequence[Codec], out: Path | None) -> str:
    labels = list(dict.fromkeys(c.origin.get("label", type(c).__name__) for c in codecs))
    return out.stem if out and len(labels) > 1 else " + ".join(labels)
