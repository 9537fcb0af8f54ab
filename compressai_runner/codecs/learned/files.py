"""Encodes images or clips to coded files with a bundle, and decodes them again."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from compressai_runner.codecs.codec import UndecodableError
from compressai_runner.codecs.learned import batch
from compressai_runner.codecs.learned.formats import clip_file, container
from compressai_runner.codecs.learned.formats.container import SUFFIX
from compressai_runner.codecs.learned.opening.loading import load_bundle
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.data.workers import progress
from compressai_runner.media.clips.writing import check_clip_name, clip_writer
from compressai_runner.media.folders import (
    Listing,
    is_clip,
    list_files,
    list_images,
)
from compressai_runner.media.images.reading import MAX_PIXELS
from compressai_runner.media.images.writing import check_image_name, endings_for
from compressai_runner.media.samples import RGB8
from compressai_runner.support.console import plural, warn
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.files import typed_path
from compressai_runner.support.outputs import Output

_MAX_BYTES = 4 * MAX_PIXELS


def encode_files(
    bundle: Path,
    inputs: Sequence[Path],
    out: str,
    *,
    force: bool,
    level: float | None,
    max_bytes: int | None,
    video: dict[str, Any],
    **opening: Any,
) -> None:
    """Encode each image or clip among the inputs. `opening` has arguments of `load_bundle`."""
    codec = load_bundle(bundle, **opening)
    codec.medium = codec.medium.changed(**video)
    if max_bytes and isinstance(codec, LearnedVideoCodec):
        raise InputError("--max-bytes is for images. For a clip, choose a --level.")
    needs_levels = level is not None or (max_bytes and not opening.get("search"))
    if needs_levels and not isinstance(codec, VariableRateCodec):
        raise InputError(
            f"{bundle} has one rate. For --level and --max-bytes, train the task variable_rate. "
            "With --search, --max-bytes can also shrink an image's file."
        )
    if isinstance(codec, VariableRateCodec) and level is not None:
        codec = codec.at(level)
    if isinstance(codec, LearnedVideoCodec):
        listing = functools.partial(codec.medium.find, split=".")
        work = functools.partial(_encode_clip, codec)
    else:
        arrays = codec.medium.samples != RGB8
        listing = functools.partial(list_images, kind="train", split=".", arrays=arrays)
        work = functools.partial(_encode_image, codec, max_bytes)
    if inputs[0].is_dir() and out.endswith(SUFFIX) and _is_one_clip(inputs, listing):
        jobs = [batch.Job(inputs[0], typed_path(out))]
    else:
        jobs = batch.plan(inputs, out, listing, lambda _: SUFFIX)
    batch.run(jobs, work, bundle, force)


def _is_one_clip(inputs: Sequence[Path], listing: Callable[[str], Listing]) -> bool:
    """Return whether the inputs are one folder, whose images are the frames of one clip."""
    root, names, _ = listing(str(inputs[0]))
    return len(inputs) == len(names) == 1 and inputs[0].samefile(root / names[0])


def decode_files(
    bundle: Path, inputs: Sequence[Path], out: str, *, force: bool, **opening: Any
) -> None:
    """Decode each coded file among the inputs. `opening` has arguments of `load_bundle`."""
    codec = load_bundle(bundle, **opening)
    decode = _decode_clip if isinstance(codec, LearnedVideoCodec) else _decode_image

    def work(source: Path, out: Output) -> str:
        try:
            if not (os.access(source, os.R_OK) and source.is_file()):
                raise UndecodableError("it cannot be read. Check its path and permissions.")
            return decode(codec, source, out)
        except UndecodableError as error:
            raise UndecodableError(f"cannot decode {source}: {error}") from None

    jobs = batch.plan(inputs, out, _coded_in, functools.partial(_ending, codec.medium))
    batch.run(jobs, work, bundle, force)


def _encode_image(codec: Any, max_bytes: int | None, source: Path, out: Output) -> str:
    if is_clip(source.name):
        raise InputError(f"{source} is video, and this bundle codes images.")
    data = codec.encode_file(source, max_bytes).data
    out.write(data)
    stream = container.unpack(data)
    rate = _rate(len(data), stream.width * stream.height)
    if stream.sidecar:
        rate += f", with {len(stream.sidecar):,} bytes of alpha, profile and tags"
    return rate if stream.level is None else f"{rate}, level {stream.level}"


def _encode_clip(codec: LearnedVideoCodec, source: Path, out: Output) -> str:
    if not (source.is_dir() or is_clip(source.name)):
        raise InputError(f"{source} is no clip or folder of frames, and this bundle codes video.")
    clip = codec.medium.open(source, source.name)
    if "Im" in clip.form.tags:
        raise InputError(
            f"{source} says for each frame whether it is interlaced, which is not kept. "
            "Deinterlace it, or cut it into clips of one kind."
        )
    for note in clip.conversions:
        warn(f"{source}: {note}")
    with blaming(source):
        codec.check_form(clip.form)
    count = codec.medium.frame_count(clip)
    encode = codec.encoder(clip.form)
    frames = iter(progress(codec.medium.planes(clip, stop=count), total=count, unit=" frames"))
    written = codec.medium.settings.written(clip.form)
    with out.writer() as file, codec.file_writer(file, written, count) as write:
        for group in codec.schedule(count):
            write(packet := encode(itertools.islice(frames, group.length), group).data)
            out.check_written(file, packet)
        size = file.tell()
    rate = _rate(size, clip.width * clip.height * count)
    level = "" if codec.level is None else f", level {codec.level}"
    return f"{rate}, {plural(count, 'frame')}{level}"


def _decode_image(codec: Any, source: Path, out: Output) -> str:
    stream = container.unpack(data := _coded_image(source))
    check_image_name(out.path, codec.medium.samples, container.sidecar_of(stream))
    out.write(codec.decode_file(data, out.path.suffix))
    return f"{stream.width}x{stream.height}"


def _decode_clip(codec: Any, source: Path, out: Output) -> str:
    with source.open("rb") as file:
        header, packets = clip_file.read(file)
        form, count = header.form, header.schedule.length
        check_clip_name(out.path, form)
        if header.padding != codec.header(form, count).padding:
            raise UndecodableError("it was padded in another way. Use the bundle that encoded it.")
        codec.check_form(form)
        decode, colour = codec.decoder(form), header.colour
        with clip_writer(out, form) as write:
            frames = itertools.chain.from_iterable(itertools.starmap(decode, packets))
            for rgb in progress(frames, total=count, unit=" frames"):
                write(colour.to_planes(rgb))
    return f"{form}, {plural(count, 'frame')}"


def _coded_image(source: Path) -> bytes:
    if source.stat().st_size > _MAX_BYTES:
        raise UndecodableError("it is larger than any image that `encode` writes.")
    return source.read_bytes()


def _ending(medium: Any, coded: Path) -> str:
    """Return the ending for a folder. Imagery gets PNG's if only that holds its colour space."""
    with contextlib.suppress(InputError, OSError):  # which decoding it will report
        if medium.samples != RGB8:
            sidecar = container.sidecar_of(container.unpack(_coded_image(coded)))
            return endings_for(medium.samples, sidecar)[0]
    return medium.suffix


def _rate(size: int, pixels: int) -> str:
    return f"{size:,} bytes, {8 * size / pixels:.4f} bpp"


def _coded_in(folder: str) -> Listing:
    if not (listing := list_files(Path(folder), {SUFFIX})).names:
        raise InputError(
            f"{folder} holds no {SUFFIX} file. Name files of other endings one by one."
        )
    return listing
