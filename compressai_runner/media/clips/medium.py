"""Video as a medium. The encoder, the decoder and the metrics hold one packet's frames."""

import contextlib
import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compressai_runner.config.schema import validate
from compressai_runner.curves.result import exact
from compressai_runner.curves.result.protocol import effective_period
from compressai_runner.curves.result.result import Row
from compressai_runner.media.clips.colour import Colour
from compressai_runner.media.clips.containers import open_coded
from compressai_runner.media.clips.numbered import list_frame_folders, open_frame_folder
from compressai_runner.media.clips.outcomes import Outcome, coding, estimating
from compressai_runner.media.clips.reading import Clip, Planes, open_clip
from compressai_runner.media.clips.sequence_lists import Entry, read_sequences
from compressai_runner.media.clips.settings import VideoSettings
from compressai_runner.media.clips.writing import clip_writer
from compressai_runner.media.folders import (
    Listing,
    holds_images,
    is_clip,
    is_raw_clip,
    list_clips,
    list_frames_or_clips,
    sequence_list,
)
from compressai_runner.media.images.medium import PROTOCOL
from compressai_runner.media.item import Picture
from compressai_runner.media.medium import (
    ClipMetric,
    Kept,
    Medium,
    MetricFunctions,
    Scored,
    rate_columns,
    subject_of,
)
from compressai_runner.media.quality import blank_psnrs, ms_ssim, psnr
from compressai_runner.media.samples import RGB8
from compressai_runner.support.console import listed
from compressai_runner.support.digests import short_digest
from compressai_runner.support.errors import InputError
from compressai_runner.support.outputs import Output

_VIDEO_PROTOCOL = {
    "bpp": "8 * bytes / (width * height * frames) of the unpadded clip; bitrate is in kbit/s",
    "quality": "of each decoded frame, clamped and rounded to the clip's bit depth",
    "chroma": "enlarged for RGB, bicubically unless video says otherwise, and averaged back",
    "psnr-yuv": "(4 psnr-y + psnr-u + psnr-v) / 6",
    "psnr-yuv-611": "(6 psnr-y + psnr-u + psnr-v) / 8",
    "means": "a clip's is the mean over its frames, in dB for PSNR; each clip counts once",
    "times": "seconds for each frame, from planes on the host to bytes and back",
}
_STATED = {"colour_range": "stated_range", "matrix": "stated_matrix"}
# An inter frame that is quick to reach, for a report's crops.
_SHOWN_FRAME = 4


@dataclass(frozen=True)
class ClipMedium(Medium):
    """Each clip is coded frame by frame, by a `VideoCodec`. Models see the frames as RGB."""

    settings: VideoSettings = field(default_factory=VideoSettings)

    noun, kind = "clip", "video"
    pad_multiple = 128
    references = ("x264",)  # x265 is too slow to hold up training for
    usual_bpp = 0.2
    is_streamed = True
    suffix = ".y4m"

    @property
    def options(self) -> dict[str, Any]:
        return self.settings.model_dump()

    def changed(self, **options: Any) -> "ClipMedium":
        given = {key: value for key, value in options.items() if value is not None}
        for key in given.keys() & RGB8.keys():
            raise InputError(f"{key} is a setting for images. A clip's file tells its own depth.")
        return replace(self, settings=validate(VideoSettings, self.options | given))

    def find(self, path: str, split: str | None = None) -> Listing:
        """List the video files at `path`, or else the folders of its images."""
        if sequence_list(path):
            return read_sequences(path)[0]
        if not holds_images(path, split):
            return list_clips(path, split)
        with contextlib.suppress(InputError):
            clips = list_clips(path, split)
            # Frames may lie beside the .mp4 that they came from, and a thumbnail beside its video.
            mostly = list_frames_or_clips(path, "infer", split).names
            if any(map(is_raw_clip, clips.names)) or is_clip(mostly[0]):
                return clips
        return list_frame_folders(path, split)

    def listed(self, path: str) -> Mapping[str, Row]:
        return read_sequences(path)[1] if sequence_list(path) else {}

    def open(self, path: Path, name: str, listed: Row | None = None) -> Clip:
        entry = Entry.model_validate(listed or {})
        size = (entry.width, entry.height) if entry.width and entry.height else None
        if path.is_dir():
            clip: Clip = open_frame_folder(path, name)
        else:
            clip = open_clip(path, name, size) if is_raw_clip(path.name) else open_coded(path, name)
        return _as_listed(clip, entry) if listed else clip

    def planes(self, item: Clip, start: int = 0, stop: int | None = None) -> Iterator[Planes]:
        """Yield the Y, U and V of a clip's frames, converted by these settings if it is of RGB."""
        colour = self.settings.colour(item.form)
        for frame in item.frames(start, stop):
            is_rgb = item.form.is_from_rgb
            yield colour.to_planes(RGB8.to_float(torch.stack(frame))) if is_rgb else frame

    def pixels(self, item: Clip, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
        """Yield a clip's frames as 8-bit RGB."""
        colour = self.settings.colour(item.form)
        for frame in item.frames(start, stop):
            yield RGB8.quantize(
                torch.stack(frame) if item.form.is_from_rgb else colour.to_rgb(frame)
            )

    def check_size(self, codec: Any, item: Clip) -> None:
        codec.check_form(item.form)

    def subject(self, item: Clip) -> str:
        return subject_of({"digest": item.digest} | _stated(item))

    def score(
        self, codec: Any, item: Clip, metrics: MetricFunctions, warm_up: bool, keep: Kept | None
    ) -> Scored:
        form, count, frames, payload = item.form, self.frame_count(item), [], 0
        colour = self.settings.colour(form)
        if warm_up and not codec.codes_whole_clips:
            list(itertools.islice(self._round_trips(codec, item), 2))
        with contextlib.ExitStack() as stack:
            if keep:
                kept = self.settings.written(form)
                save = stack.enter_context(clip_writer(Output(keep.decoded, force=True), kept))
            if keep and codec.writes_bytes:
                file = stack.enter_context(Output(keep.bitstream, force=True).writer())
                save_data = stack.enter_context(codec.file_writer(file, kept, count))
            whole = {
                name: stack.enter_context(metric.start(form))
                for name, metric in metrics.items()
                if isinstance(metric, ClipMetric)
            }
            metrics = {name: metric for name, metric in metrics.items() if name not in whole}
            for originals, outcome in self._round_trips(codec, item):
                payload += outcome.payload
                if keep and codec.writes_bytes:
                    save_data(outcome.data)
                parts = originals, outcome.decoded, outcome.shares
                for original, decoded, share in zip(*parts, strict=True):
                    planes, rgb = colour.both(decoded)
                    if keep:
                        save(planes)
                    measured = _quality(original, planes, rgb, colour, metrics)
                    blank = blank_psnrs(original, exact.PLANES[: len(original)])
                    frames.append(exact.marked(share | measured, blank))
                    for metric in whole.values():
                        metric.add(original, planes)
            for name, metric in whole.items():
                frames = [f | {name: v} for f, v in zip(frames, metric.finish(), strict=True)]
        pixels = form.width * form.height * count
        if codec.writes_bytes:
            rates = rate_columns(sum(frame["bytes"] for frame in frames), payload, pixels)
        else:
            rates = {"bytes": None} | dict.fromkeys(("bpp", "bpp-estimate"), 8 * payload / pixels)
        total = rates["bytes"] or payload
        row = {
            "name": item.name,
            "width": form.width,
            "height": form.height,
            "chroma": "rgb" if form.is_from_rgb else form.chroma,
            "bit_depth": colour.rgb_peak.bit_length(),
            "colour_range": self.settings.range_of(form),
            "matrix": colour.matrix,
            **_stated(item),
            **({"listed": item.listed} if item.listed else {}),
            "frame_count": count,
            "frame_rate": form.rate and float(form.rate),
            **rates,
            "bitrate": form.rate and float(8 * total * form.rate / count / 1000),
        }
        for key in (*measured, *(key for key in share if key.endswith("_time")), *whole):
            values = [frame[key] for frame in frames if frame[key] is not None]
            row[key] = statistics.fmean(values) if values else None
        row |= exact.psnr_means(frames) | exact.tally(frames)
        row |= {"digest": item.digest, "conversions": [*item.conversions], "frames": frames}
        return Scored(row, RGB8.quantize(rgb))

    def _round_trips(self, codec: Any, item: Clip) -> Iterator[tuple[Iterable[Planes], Outcome]]:
        """Yield each group's frames, and what became of them."""
        run = (coding if codec.writes_bytes else estimating)(codec, item.form)
        frames = self.planes(item)
        for group in codec.schedule(self.frame_count(item)):
            given: Iterable[Planes] = itertools.islice(frames, group.length)
            if codec.codes_whole_clips:
                originals: Iterable[Planes] = self.planes(item, stop=group.length)
            else:  # read once, and not on the encoder's time
                originals = given = list(given)
            yield originals, run(given, group)

    def frame_count(self, item: Clip) -> int:
        """Return how many of a clip's frames are coded."""
        return min(item.length, self.settings.frames or item.length)

    def show(self, item: Clip) -> Picture:
        """Return the last frame that is coded."""
        count = self.frame_count(item)
        (pixels,) = self.pixels(item, count - 1, count)
        return Picture(item.name, pixels)

    def excerpt(self, rows: Sequence[Row]) -> tuple[Medium, str]:
        count = min([_SHOWN_FRAME, *(len(row["frames"]) for row in rows if "frames" in row)])
        return self.changed(frames=count), f", frame {count}"

    def shown_scores(self, row: Row) -> Row:
        return row["frames"][: self.settings.frames][-1]

    def protocol(self, rows: Sequence[Row] = ()) -> dict[str, Any]:
        """Return the rules. The matrix and the range are those used, and `auto` if several were."""
        video = self.settings.recorded()
        for key in _STATED:
            if video[key] == "auto" and len(used := {row[key] for row in rows}) == 1:
                video[key] = used.pop()
        return PROTOCOL | _VIDEO_PROTOCOL | {"video": video}

    def problems(self, rows: Sequence[Row]) -> list[str]:
        found = []
        if name := next((row["name"] for row in rows if not row["frame_rate"]), None):
            found.append(f"there is no bitrate, since {name} gives no frame rate, such as _30fps")
        for key, stated in _STATED.items():
            used = self.options[key]
            overruled = [row["name"] for row in rows if row.get(stated) not in (None, used)]
            if overruled and used != "auto":
                found.append(
                    f"{key} is {used}, against the header of {listed(overruled)}. With auto, a "
                    "header is believed"
                )
        own = self.settings.intra_period
        for row in rows:
            asked, count = row.get("listed", {}).get("intra_period", own), row["frame_count"]
            if effective_period(asked, count) != effective_period(own, count):
                return [
                    *found,
                    f"intra_period is {own}, and the list has {asked} for {row['name']}",
                ]
        return found


CLIPS = ClipMedium()


def _stated(clip: Clip) -> Row:
    return {key: getattr(clip.form, key) for key in _STATED.values()}


def _as_listed(clip: Clip, entry: Entry) -> Clip:
    """Check a clip against its entry in a list, and cut it to that many frames."""
    length, facts = entry.frames or clip.length, entry.model_dump(exclude_none=True)
    size = entry.width or clip.width, entry.height or clip.height
    if size != (clip.width, clip.height) or length > clip.length:
        raise InputError(
            f"{clip.path} has {clip.length} frames of {clip.width}x{clip.height}, and its list "
            f"says {length} of {size[0]}x{size[1]}. Correct the list, or get a whole copy."
        )
    if length == clip.length:
        return replace(clip, listed={key: facts[key] for key in facts if key != "frames"})
    digest = short_digest(f"{clip.digest} {length}", 16)
    return replace(clip, length=length, digest=digest, listed=facts)


def _quality(
    source: Planes, planes: Planes, rgb: Tensor, colour: Colour, metrics: MetricFunctions
) -> Row:
    """Measure PSNR and MS-SSIM at the clip's own depth, and the other metrics on 8-bit RGB."""
    peak, source_rgb = colour.form.peak, colour.to_rgb(source)
    original, decoded = colour.rounded(source_rgb), colour.rounded(rgb)
    found: Row = {"psnr-rgb": psnr(original, decoded, colour.rgb_peak)}
    found |= dict.fromkeys(exact.PLANES)  # a monochrome clip has only the first
    for key, ours, theirs in zip(exact.PLANES, source, planes, strict=False):
        found[key] = psnr(ours, theirs, peak)
    found |= exact.yuv_psnrs(found)
    if "ms-ssim-rgb" in metrics:
        found["ms-ssim-rgb"] = ms_ssim(original, decoded, colour.rgb_peak)
        found["ms-ssim-y"] = ms_ssim(source[0][None], planes[0][None], peak)
    for name in [name for name in metrics if name not in found]:
        found[name] = metrics[name](RGB8.quantize(source_rgb), RGB8.quantize(rgb))
    return found
