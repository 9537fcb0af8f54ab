"""Runs a study, from reading its config to writing its report."""

from collections.abc import Iterable
from pathlib import Path

from compressai_runner.config import dry_runs
from compressai_runner.store.study_record import StudyRecord, check_study_folder, length_of
from compressai_runner.study.launcher import Launcher
from compressai_runner.study.plan import Study, load_study
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.extras import import_extra
from compressai_runner.support.files import claimed


def run_sweep(
    config: str | Path, overrides: Iterable[str] = (), dry_run: bool | None = None
) -> dict[str, list[Path]]:
    """Start, finish or extend a study, and report its curves.

    Members that are complete are not run again.

    Args:
        config: The path of a config file with a `sweep` section, or a preset's name.
        overrides: `key=value` texts that change the config, such as `sweep.task.lmbda=[0.01,0.02]`.
        dry_run: Whether to try only a few small steps of each member, in a folder of their own. By
            default, the variable `DRY_RUN` decides.

    Returns:
        The result files, one for each variant, by the name of their inference loader.

    Raises:
        InputError: If the config, a member, an anchor or the study's folder cannot be used, or the
            members' results cannot be joined into curves.
        RunError: If a member has failed, in which case the others are reported first, or if a SLURM
            command fails.
    """
    study = load_study(config, overrides, dry_runs.is_wanted(dry_run))
    check_study_folder(study.folder)
    launcher = _launcher(study)
    # These import torch, so all that can be checked without it has come first.
    from compressai_runner.study.checking import check_study
    from compressai_runner.study.conclusion import conclude, named_anchors
    from compressai_runner.study.scheduling import Scheduler

    count = len(study.members)
    say(f"Checking every member of {study.folder}.")
    loaders = check_study(study)
    anchors = named_anchors(study)
    refusal = f"another sweep is working on {study.folder}. Wait for it, or use another name."
    with claimed(study.folder / ".lock", refusal):
        lengths = {member.label: length_of(member.config.data) for member in study.members}
        StudyRecord(study.folder, study.sweep, study.settings.rate, study.baseline, lengths).write()
        failures = Scheduler(study.members, launcher).run()
        causes = [f"{member.label}: {cause}" for member, cause in failures.items()]
        try:
            results = conclude(study, anchors, loaders)
        except InputError as error:
            if not failures:
                raise
            causes.append(f"and the others cannot be reported: {error}")
    if failures:
        heading = f"{len(failures)} of {count} members failed. The same command tries them again."
        raise RunError("\n  ".join([heading, *causes]))
    return results


def _launcher(study: Study) -> Launcher:
    if study.settings.launcher == "slurm":
        import_extra("slurm", key="study.launcher")
        from compressai_runner.study.slurm import SlurmLauncher

        return SlurmLauncher(study)
    from compressai_runner.study.local import LocalLauncher

    return LocalLauncher(study)
