"""Scores a finished study on another set, and reports that beside its earlier ones."""

from pathlib import Path
from typing import Any

from compressai_runner.config.schema import LOADER_KINDS
from compressai_runner.curves.of_runs.choice import choose, runs_under
from compressai_runner.curves.of_runs.ruin import ruin_of
from compressai_runner.curves.result.image_sets import ImageSet
from compressai_runner.curves.result.result_file import read_result
from compressai_runner.media.folders import check_data
from compressai_runner.reports.folder import check_folder
from compressai_runner.scoring.evaluate import evaluate
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.study_record import read_study
from compressai_runner.study.conclusion import Conclusion
from compressai_runner.study.summary import earlier_aim
from compressai_runner.support.console import say, warning_once
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.files import claimed, duplicate, slug, typed_path
from compressai_runner.support.outputs import Output, WouldLose

# With these, a result would not be that of the member as it was trained.
_OTHER_CODECS = ("name", "model", "task", "search", "lmbda", "distortion", "pad_", "weights_")


def evaluate_study(
    study: str | Path,
    data: str | Path,
    out: str | Path | None = None,
    *,
    force: bool = False,
    **options: Any,
) -> list[Path]:
    """Score each finished member of a study on a set, and report its variants on that set.

    The curves go into the study's `results/<set>`, and the report into `report/<set>`. Scores that
    the members have already are not measured again.

    Args:
        study: The study's folder.
        data: The images or clips, as for `evaluate`.
        out: A folder that gets this set's report too, with the curves under `results`.
        force: Whether to write into `out`, whatever it holds.
        **options: Those of `evaluate` that leave the codec as it is, such as `metrics` or `device`.

    Returns:
        The result files in the study's folder, one for each variant and seed.

    Raises:
        InputError: If the folder is no study or has no finished member, a sweep is working on it,
            or a member, the data, an option or `out` cannot be used.
        RunError: If a member cannot code an image.
    """
    folder = typed_path(study)
    if not (record := read_study(folder)):
        raise InputError(f"{folder} is not a study's folder. Use `evaluate` with a result file.")
    for key, value in options.items():
        if value is not None and key.startswith(_OTHER_CODECS):
            raise InputError(
                f"a study is scored as it was trained and named, so it takes no {key}. For that, "
                "name the members of one variant, and a result file."
            )
    check_data(str(data))
    if copy := out and Output(typed_path(out), force):
        check_folder(copy, [])
    with claimed(folder / ".lock", f"a sweep is working on {folder}. Wait for it to end."):
        runs, notes = choose([run for run in runs_under([folder]) if run.variant is not None])
        if not (runs := [run for run in runs if not ruin_of(run.folder)]):
            raise InputError(" ".join([f"{folder} has no finished member to score.", *notes]))
        name, images = _name_of(str(data)), set()
        with warning_once():
            for number, run in enumerate(runs, 1):
                say(f"Scoring {run.label} ({number} of {len(runs)}).")
                with blaming(f"member {run.label}"):
                    images.add(_score(run.folder, name, data, options))
        conclusion = Conclusion(record, {name: images})
        files = conclusion.report(name, copy or None)
        conclusion.log(earlier_aim(folder))
    return files


def _name_of(data: str) -> str:
    """Return the name of a set's files, which no loader and no other folder of a study has."""
    path = typed_path(data)
    title = ImageSet(path=str(path.resolve())).title if path.exists() else data
    name = slug(title.removeprefix("data:"))[:80]
    is_taken = name.startswith(LOADER_KINDS) or name in ("", "anchors", "earlier")
    return f"set-{name}" if is_taken else name


def _score(run: RunFolder, name: str, data: str | Path, options: dict[str, Any]) -> str:
    """Give a run its result on a set, keep any that this replaces, and return the fingerprint."""
    file = run.result(name)
    try:
        content = evaluate(run.path, data, file, **options)
    except WouldLose:  # the run has trained on, or the set has other images
        duplicate(file, run.earlier_result(name, str(read_result(file).images.fingerprint)))
        content = evaluate(run.path, data, file, force=True, **options)
    return content["data"]["fingerprint"]
