"""From sources and a folder of images or clips to one curve's result."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.model_spec import ModelName
from compressai_runner.codecs.sources import open_source
from compressai_runner.data.workers import cores, progress
from compressai_runner.media.folders import check_data
from compressai_runner.media.medium import tally
from compressai_runner.scoring.jobs import score_files
from compressai_runner.scoring.journal import Journal
from compressai_runner.scoring.metrics import METRICS
from compressai_runner.scoring.scorer import Scorer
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
) -> dict[str, Any]:
    """Score each source's rate points on the images or clips in `data`, as one curve.

    The result is also written to `out`, whose finished rows are not measured again. The last four
    settings are for video; a run's own are the default.
    """
    out = None if out is None else typed_path(out)
    chosen, journal = METRICS.chosen(metrics), Journal(out)
    check_data(str(data))
    codecs = _open(sources, model=model, device=device, pad_multiple=pad_multiple)
    options = {"frames": frames, "intra_period": intra_period}
    scorer = Scorer(codecs, chosen, **options, matrix=matrix, colour_range=colour_range)
    root, names, notes = scorer.medium.find(str(data))
    items = [scorer.medium.open(root / n, n) for n in progress(names, "reading", unit=" files")]
    score_files(scorer, items, journal, workers or cores())
    content = scorer.result(name or _name(codecs, out), root.resolve()).as_json()
    if out:
        write_json(out, content)
    journal.discard()
    converted = tally((item.conversions for item in items), f"{scorer.medium.noun}s")
    for note in (*notes, *converted, *scorer.problems()):
        warn(note)
    return content


def _open(sources: Source | Iterable[Source], **options: Any) -> list[Codec]:
    codecs: list[Codec] = []
    for source in [sources] if isinstance(sources, str | Path | Codec) else sources:
        if not isinstance(source, str | Path | Codec):
            raise InputError(f"a source is text, a path or a Codec, not a {type(source).__name__}.")
        codecs += source.points() if isinstance(source, Codec) else open_source(source, **options)
    if not codecs:
        raise InputError("there is no source to evaluate. Give one.")
    return codecs


def _name(codecs: Sequence[Codec], out: Path | None) -> str:
    labels = list(dict.fromkeys(c.origin.get("label", type(c).__name__) for c in codecs))
    return out.stem if out and len(labels) > 1 else " + ".join(labels)
