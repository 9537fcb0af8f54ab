"""Scores sources on a folder of images or clips, as one rate-distortion curve."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.coding.coders import coder_named
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.opening.flags import TaskKeys, opening_options
from compressai_runner.codecs.learned.opening.loading import EDITED
from compressai_runner.codecs.learned.opening.model_spec import ModelName
from compressai_runner.codecs.sources import files_of, open_source
from compressai_runner.curves.of_runs.choice import Run
from compressai_runner.curves.result.extending import loss
from compressai_runner.curves.result.remarks import remarks
from compressai_runner.curves.result.result import RatePoint
from compressai_runner.data.file_source import FileSource
from compressai_runner.data.workers import cores, progress
from compressai_runner.media.folders import check_data
from compressai_runner.media.medium import tally
from compressai_runner.media.samples import checked_keys
from compressai_runner.scoring.jobs import score_files
from compressai_runner.scoring.journal import Journal
from compressai_runner.scoring.keeping import check_folder
from compressai_runner.scoring.metrics import METRICS, is_perceptual, known_metrics
from compressai_runner.scoring.run_sources import (
    check_one_curve,
    chosen_sources,
    note_settings,
    note_training_images,
    runs_of,
)
from compressai_runner.scoring.scorer import Scorer
from compressai_runner.support.console import say, warn
from compressai_runner.support.devices import choose_device
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import json_file, typed_path
from compressai_runner.support.outputs import Loss, planned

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
    pad_min: int | None = None,
    pad_side: str | None = None,
    pad_mode: str | None = None,
    task: TaskKeys = None,
    weights_key: str | None = None,
    weights_skip: Sequence[str] | None = None,
    run_code: bool = False,
    coder: str | None = None,
    keep: str | Path | None = None,
    channels: int | None = None,
    peak: float | Sequence[float] | str | None = None,
    edited_code: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """Measure the rate and quality of codecs on images or clips, as one rate-distortion curve.

    Each image or clip is encoded to bytes and decoded again, at each rate point of each source. A
    model that has no `compress` is scored on its estimated rate. For the video settings
    `intra_period`, `matrix` and `colour_range`, a run's own values come before the defaults below.

    Args:
        sources: One source, or several. Each is a run's folder, a checkpoint, a bundle, text such
            as `zoo:mbt2018:1,2` or `jpeg:20,50`, or a `Codec`. Runs that would not be on the
            others' curve in a report, such as unfinished ones, are left out and named.
        data: A folder of images or clips, one such file, or a set such as `sample:test` or
            `data:kodak`.
        out: The JSON file to write the result to, if any. Rows that it holds already are not
            measured again, unless something that they depend on has changed. The new result must
            have each of its points, images and metrics.
        name: The curve's name in tables and figures. By default, the sources' label, or the stem of
            `out` if they have several.
        model: The architecture, for a checkpoint that does not record it or a file that needs your
            own code. It is a registered name, `module.Class`, `file.py:Class`, or a mapping of
            `type` and arguments.
        metrics: The names of the metrics to compute. By default, all in `METRICS`. `lpips`,
            `dists`, `fid`, `kid` and `vmaf` are computed only if they are named, and PSNR always.
        device: Where the models and the perceptual metrics run: `auto`, `cpu`, `cuda` or `cuda:N`.
        pad_multiple: The multiple to which sides are padded for a model. By default, the run's own,
            or else 64 for images and 128 for video. A bundle or a custom task keeps its own.
        workers: The most processes to use for standard codecs, and for others that set
            `worker_memory`. By default, one for each core.
        frames: For video, the most frames to take from the start of each clip. By default, all.
        intra_period: For video, the frames from one intra frame to the next. With 0, the default,
            only the first frame is intra.
        matrix: For video, the colour matrix: `bt709` (the default), `bt601` or `bt2020`.
        colour_range: For video, `full`, `limited`, or `auto`, the default, which is what each clip
            states, or else `full`.
        pad_min: The least length of a padded side. By default, the run's own, or else the least
            that the model takes.
        pad_side: `centre` or `bottom-right`. By default, the run's own, or else `centre`.
        pad_mode: `zeros`, `edge` or `reflect`. By default, the run's own, or else `zeros`.
        task: Keys to merge over the source's task, such as `{"compress": {"fast": True}}` or
            `{"type": "variable_rate", "rate_values": 4}`. A bundle keeps its own.
        weights_key: The key or prefix of the weights to take, if a checkpoint has several sets.
        weights_skip: Modules or globs to leave out of a checkpoint, if the model lacks them.
        run_code: Whether to run the source files in a bundle that was exported with its code.
        coder: How learned models code. `fast`, the default, gives CompressAI's numbers in less
            time. `portable` writes the files that `encode` does, which decode on other machines.
            `own` runs the model's code as it is, for times to put in a paper. A `Codec` that
            `load_bundle` returned keeps its coder by default.
        keep: A folder in which to save each bitstream and decoded picture, in a subfolder for each
            rate point.
        channels: The number of bands, for images that are not RGB. By default, the run's own.
        peak: The largest sample, such as 4095, or the range of signed or float samples, such as
            `[-2000, 3000]` or `[0.0, 1.0]`. By default, the run's own, or else 255.
        edited_code: Whether to score weights with their code as it is now, although it was edited
            after they were trained. Such a point says so, in its settings and its label.
        force: Whether to replace `out`, whatever it holds.

    Returns:
        The content of the result file. Its `results` has a list for each measure, with one mean for
            each rate point, and its `images` has a row for each image and rate point.

    Raises:
        InputError: If a source, a file or a setting cannot be used, the sources do not belong on
            one curve, an image would not fit into memory, `out` holds something else, or a
            model's `forward`, `update` or `compress` raises an exception.
        RunError: If a codec cannot code an image or decode its own bytes, or a metric fails.
    """
    out = None if out is None else typed_path(out)
    chosen = METRICS.chosen(metrics)
    check_data(str(data))
    coder, keep = coder_named(coder), None if keep is None else typed_path(keep)
    if keep:
        check_folder(keep, typed_path(data))
    samples = checked_keys(channels=channels, peak=peak)
    opening = opening_options(
        task,
        weights_key,
        weights_skip,
        run_code,
        pad_multiple=pad_multiple,
        pad_min=pad_min,
        pad_side=pad_side,
        pad_mode=pad_mode,
        **samples,
    )
    codecs, runs, of_runs = _open(
        sources, model=model, device=device, edited_code=edited_code, **opening
    )
    codecs = [c.using(coder) if isinstance(c, LearnedCodec) else c for c in codecs]
    options = {"frames": frames, "intra_period": intra_period, **samples}
    target = choose_device(device) if any(map(is_perceptual, chosen)) else None
    scorer = Scorer(codecs, chosen, target, **options, matrix=matrix, colour_range=colour_range)
    root, names, notes = scorer.medium.find(str(data))
    items = [scorer.medium.open(root / n, n) for n in progress(names, "reading", unit=" files")]
    if out:
        (output,) = planned([out], force, [*files_of(codecs), *(root / n for n in names)])
        output.check(_foreseen_loss(scorer, items))
    journal = Journal(None if out and out.is_char_device() else out)
    if scorer.medium.noun == "image":
        test = FileSource(root, names, str(root), samples=scorer.medium.samples)
        note_training_images(codecs, runs, test, [item.digest for item in items])
    score_files(scorer, items, journal, workers or cores(), _say_finished, keep)
    result = scorer.result(name or _name(codecs, out), root.resolve())
    content = (result := replace(result, notes=tuple(of_runs))).as_json()
    if out:
        output.write(json_file(content), lambda file: loss(file, result.points, result.protocol))
    journal.discard()
    converted = tally((item.conversions for item in items), f"{scorer.medium.noun}s")
    for note in (*notes, *converted, *scorer.problems(), *remarks([result])):
        warn(note)
    return content


def _foreseen_loss(scorer: Scorer, items: Sequence[Any]) -> Loss:
    """Return what tells before the work whether the result will extend the one in a file."""
    rows = [{"digest": item.digest} for item in items]
    points = [RatePoint({}, rows, {**codec.describe(), **codec.origin}) for codec in scorer.codecs]
    unasked = {*known_metrics()} - {*scorer.metrics}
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


def _name(codecs: Sequence[Codec], out: Path | None) -> str:
    labels = list(dict.fromkeys(c.origin.get("label", type(c).__name__) for c in codecs))
    if not (out and len(labels) > 1):
        return " + ".join(labels)
    return out.stem + (EDITED if any(label.endswith(EDITED) for label in labels) else "")
