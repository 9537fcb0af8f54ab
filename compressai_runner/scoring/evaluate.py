"""Scores sources on a folder of images or clips, as one rate-distortion curve."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.coding.coders import coder_named
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.opening.loading import EDITED
from compressai_runner.codecs.learned.search.settings import searching
from compressai_runner.codecs.source_keys import SourceKeys, opening_arguments, refuse_unknown
from compressai_runner.codecs.sources import files_of, open_source
from compressai_runner.codecs.standard.outside_video import for_clips
from compressai_runner.curves.of_runs.choice import Run
from compressai_runner.curves.result.extending import loss
from compressai_runner.curves.result.remarks import remarks
from compressai_runner.curves.result.result import RatePoint
from compressai_runner.data.file_source import FileSource
from compressai_runner.data.workers import cores, progress
from compressai_runner.media.clips.settings import VideoSettings
from compressai_runner.media.folders import check_data, holds_clips
from compressai_runner.media.medium import tally
from compressai_runner.scoring.jobs import score_files
from compressai_runner.scoring.journal import Journal
from compressai_runner.scoring.keeping import check_folder
from compressai_runner.scoring.metrics import METRICS
from compressai_runner.scoring.run_sources import (
    check_one_curve,
    chosen_sources,
    note_settings,
    note_training_images,
    runs_of,
)
from compressai_runner.scoring.scorer import Scorer
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import json_file, typed_path
from compressai_runner.support.outputs import Loss, planned

Source = str | Path | Codec
_OF_THE_MEDIUM = (*VideoSettings.model_fields, "channels", "peak")


class EvaluateKeys(SourceKeys, total=False):
    """How the sources are opened, and how clips are coded. A run's own values come first.

    Args:
        frames: For video, the most frames to take from the start of each clip. By default, all.
        intra_period: For video, the frames from one intra frame to the next. With 0, the default,
            only the first frame is intra.
        reset_period: For video, the inter frames after which a model's state is made anew from its
            last picture. With 0, the default, it never is.
        matrix: For video, the colour matrix: `bt709`, `bt601`, `bt2020`, or `auto`, the default,
            which is what each clip states, or else `bt709`.
        colour_range: For video, `full`, `limited`, or `auto`, the default, which is what each clip
            states, or else `full`.
        chroma: For video, how chroma is enlarged: `bicubic` (the default) or `nearest`.
    """

    frames: int | None
    intra_period: int | None
    reset_period: int | None
    matrix: str | None
    colour_range: str | None
    chroma: str | None


def evaluate(
    sources: Source | Iterable[Source],
    data: str | Path,
    out: str | Path | None = None,
    *,
    name: str | None = None,
    metrics: Iterable[str] | None = None,
    device: str = "auto",
    workers: int | None = None,
    coder: str | None = None,
    search: int | None = None,
    lmbda: float | Sequence[float] | None = None,
    distortion: str | Mapping[str, Any] | None = None,
    keep: str | Path | None = None,
    force: bool = False,
    **keys: Unpack[EvaluateKeys],
) -> dict[str, Any]:
    """Measure the rate and quality of codecs on images or clips, as one rate-distortion curve.

    Each image or clip is encoded to bytes and decoded again, at each rate point of each source. A
    model that has no `compress` is scored on its estimated rate.

    Args:
        sources: One source, or several. Each is a run's folder, a checkpoint, a bundle, text such
            as `zoo:mbt2018:1,2` or `jpeg:20,50`, or a `Codec`. Runs that would not be on the
            others' curve in a report, such as unfinished ones, are left out and named.
        data: A folder of images or clips, one such file, a list of them, or a set such as
            `sample:test` or `data:kodak`.
        out: The JSON file to write the result to, if any. Rows that it holds already are not
            measured again, unless something that they depend on has changed. The new result must
            have each of its points, images and metrics.
        name: The curve's name in tables and figures. By default, the sources' label, or the stem of
            `out` if they have several.
        metrics: The names of the metrics to compute. By default, MS-SSIM and those that you
            have registered. `lpips`, `dists`, `fid`, `kid` and `vmaf` are computed only if they
            are named, and PSNR always.
        device: Where the models and the perceptual metrics run: `auto`, `cpu`, `cuda` or `cuda:N`.
        workers: The most processes to use for standard codecs, and for others that set
            `worker_memory`. By default, one for each core.
        coder: How learned models code. `fast`, the default, gives CompressAI's numbers in less
            time. `portable` writes the files that `encode` does, which decode on other machines.
            `own` runs the model's code as it is, for times to put in a paper. A `Codec` that
            `load_bundle` returned keeps its coder by default.
        search: The steps of a search for each image's latents, with learned image codecs. The
            curve's name then says so, and the encoding time includes it.
        lmbda: The search's lambda, or a list with one for each rate point. By default, the run's.
        distortion: The search's distortion, as in a task. By default, the run's, or else `mse`.
        keep: A folder in which to save each bitstream and decoded picture, in a subfolder for each
            rate point.
        force: Whether to replace `out`, whatever it holds.
        **keys: How the sources are opened, and how clips are coded.

    Returns:
        The content of the result file. Its `results` has a list for each measure, with one mean for
            each rate point, and its `images` has a row for each image and rate point.

    Raises:
        InputError: If a source, a file or a setting cannot be used, the sources do not belong on
            one curve, an image would not fit into memory, `out` holds something else, or a
            model's `forward`, `update` or `compress` raises an exception.
        RunError: If a codec cannot code an image or decode its own bytes, or a metric fails.
    """
    refuse_unknown(evaluate, keys)
    out = None if out is None else typed_path(out)
    chosen = METRICS.chosen(metrics)
    check_data(str(data))
    coder, keep = coder_named(coder), None if keep is None else typed_path(keep)
    if keep:
        check_folder(keep, typed_path(data))
    codecs, runs, of_runs = _open(sources, device=device, **opening_arguments(keys))
    codecs = [c.using(coder) if isinstance(c, LearnedCodec) else c for c in codecs]
    codecs = searching(codecs, search, lmbda, distortion)
    name = _with_search(name or _name(codecs, out), codecs)
    options: dict[str, Any] = {key: keys.get(key) for key in _OF_THE_MEDIUM}
    if holds_clips(str(data)) or any(
        options[key] is not None for key in VideoSettings.model_fields
    ):
        codecs = for_clips(codecs)
    listed = codecs[0].medium.listed(str(data))
    if options["intra_period"] is None:
        options["intra_period"] = _listed_period(listed, data)
    scorer = Scorer(codecs, chosen, device, **options)
    root, names, notes = scorer.medium.find(str(data))
    reading = progress(names, "reading", unit=" files")
    items = [scorer.medium.open(root / name, name, listed.get(name)) for name in reading]
    if out:
        (output,) = planned([out], force, [*files_of(codecs), *(root / n for n in names)])
        output.check(_foreseen_loss(scorer, items))
    journal = Journal(None if out and out.is_char_device() else out)
    if scorer.medium.noun == "image":
        test = FileSource(root, names, str(root), samples=scorer.medium.samples)
        note_training_images(codecs, runs, test, [item.digest for item in items])
    score_files(scorer, items, journal, workers or cores(), _say_finished, keep)
    result = scorer.result(name, root.resolve())
    result = replace(result, notes=tuple(of_runs))
    content = result.as_json()
    if out:
        output.write(json_file(content), lambda file: loss(file, result.points, result.protocol))
    journal.discard()
    converted = tally((item.conversions for item in items), f"{scorer.medium.noun}s")
    for note in (*notes, *converted, *scorer.problems(), *remarks([result])):
        warn(note)
    return content


def _listed_period(listed: Mapping[str, Any], data: str | Path) -> int | None:
    """Return the intra period that a list of sequences asks for, if any. Its -1 is our 0."""
    periods = {max(0, each["intra_period"]) for each in listed.values() if "intra_period" in each}
    if len(periods) > 1:
        raise InputError(
            f"{data} has the intra periods {sorted(periods)}, and a result has one. Give "
            "--intra-period, or choose a class with FILE.json@CLASS."
        )
    return periods.pop() if periods else None


def _foreseen_loss(scorer: Scorer, items: Sequence[Any]) -> Loss:
    """Return what tells before the work whether the result will extend the one in a file."""
    rows = [{"digest": item.digest} for item in items]
    points = [RatePoint({}, rows, {**codec.describe(), **codec.origin}) for codec in scorer.codecs]
    unasked = {*METRICS} - {*scorer.metrics}
    return lambda file: loss(file, points, scorer.medium.protocol(), unasked)


def _say_finished(done: int, total: int) -> None:
    if done:
        say(f"{done} of {total} rows are finished already.")


def _open(
    sources: Source | Iterable[Source], **options: Any
) -> tuple[list[Codec], list[Run | None], list[str]]:
    """Open the sources as the points of one curve, and return them with their runs and notes."""
    codecs: list[Codec] = []
    given = [sources] if isinstance(sources, str | Path | Codec) else [*sources]
    chosen, notes = chosen_sources(given)
    for source in chosen:
        if not isinstance(source, str | Path | Codec):
            raise InputError(f"a source is text, a path or a Codec, not a {type(source).__name__}.")
        codecs += source.points() if isinstance(source, Codec) else open_source(source, **options)
    if not codecs:
        raise InputError("there is no source to evaluate. Give one.")
    note_settings(codecs, runs := runs_of(codecs))
    return codecs, runs, [*notes, *check_one_curve(codecs, runs)]


def _with_search(name: str, codecs: Sequence[Codec]) -> str:
    """Add the codecs' search to their curve's name. All must have the same."""
    steps = {c.search.steps if isinstance(c, LearnedCodec) and c.search else 0 for c in codecs}
    if len(steps) > 1:
        raise InputError("the sources differ in their search. Evaluate them apart.")
    return f"{name} (search {max(steps)})" if any(steps) else name


def _name(codecs: Sequence[Codec], out: Path | None) -> str:
    labels = list(dict.fromkeys(c.origin.get("label", type(c).__name__) for c in codecs))
    if not (out and len(labels) > 1):
        return " + ".join(labels)
    return out.stem + (EDITED if any(label.endswith(EDITED) for label in labels) else "")
