"""Runs a study, from reading its config to writing its report."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from compressai_runner.config import dry_runs
from compressai_runner.store.study_record import earlier_record
from compressai_runner.study.launcher import Launcher
from compressai_runner.study.plan import Study, load_study
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.extras import import_extra
from compressai_runner.support.files import claimed

if TYPE_CHECKING:
    from compressai_runner.study.checking import Checker
    from compressai_runner.study.reuse import StoredRuns


def run_sweep(
    config: str | Path, overrides: Iterable[str] = (), dry_run: bool | None = None
) -> dict[str, list[Path]]:
    """Start, finish or extend a study, and report its curves.

    A member that any run under the same `root` has trained is not trained again.

    Args:
        config: The path of a config file with a `sweep` section, or a preset's name.
        overrides: `key=value` texts that change the config, such as `sweep.task.lmbda=[0.01,0.02]`.
        dry_run: Whether only to say what would be trained, and then try a few small steps of each
            member, in a folder of their own. By default, the variable `DRY_RUN` decides.

    Returns:
        The result files, one for each variant, by the name of their inference loader.

    Raises:
        InputError: If the config, a member, an anchor or the study's folder cannot be used, or the
            members' results cannot be joined into curves.
        RunError: If a member has failed, in which case the others are reported first, or if a SLURM
            command fails.
    """
    overrides = list(overrides)
    study = load_study(config, overrides)
    is_dry_run = dry_runs.is_wanted(dry_run)
    to_run = load_study(config, overrides, dry_run=True) if is_dry_run else study
    launcher = launcher_of(to_run)
    # These import torch, so all that can be checked without it has come first.
    from compressai_runner.study.checking import Checker, check_study
    from compressai_runner.study.conclusion import check_anchors, conclude
    from compressai_runner.study.scheduling import Scheduler

    checker = Checker()
    try:
        stored = _place_members(study, checker, is_dry_run)
    except InputError as error:
        if not is_dry_run:
            raise
        warn(f"without --dry-run, this would be refused: {error}")
    study = to_run
    say(f"Checking every member of {study.folder}.")
    loaders = check_study(study, checker)
    check_anchors(study)
    refusal = f"another sweep is working on {study.folder}. Wait for it, or use another name."
    with claimed(study.folder / ".lock", refusal):
        if not is_dry_run:
            for member in study.parents_first:
                stored.copy_in(member)
        study.record().write()
        failures = Scheduler(study.members, launcher).run()
        causes = [f"{member.label}: {cause}" for member, cause in failures.items()]
        try:
            results = conclude(study, loaders, [member.label for member in failures])
        except InputError as error:
            if not failures:
                raise
            causes.append(f"and the others cannot be reported: {error}")
    if failures:
        count = f"{len(failures)} of {len(study.members)}"
        heading = f"{count} members failed. The same command tries them again."
        raise RunError("\n  ".join([heading, *causes]))
    return results


def _place_members(study: Study, checker: "Checker", in_full: bool) -> "StoredRuns":
    """Give each member the run that it has already, and say what is left to train."""
    from compressai_runner.study.reuse import StoredRuns, plan_lines

    earlier = earlier_record(study.folder)
    stored = StoredRuns(study.root, study.folder, checker, study.sweep)
    for member in study.parents_first:
        stored.place(member, earlier.folders.get(member.label) if earlier else None)
    say("\n".join([f"The plan for {study.folder}:", *plan_lines(study.members, in_full)]))
    return stored


def launcher_of(study: Study, most_jobs: int | None = None) -> Launcher:
    """Return the study's launcher. By default it may run all the members at once."""
    if study.settings.launcher == "slurm":
        import_extra("slurm", key="study.launcher")
        from compressai_runner.study.slurm import SlurmLauncher

        return SlurmLauncher(study, most_jobs)
    from compressai_runner.study.local import LocalLauncher

    return LocalLauncher(study, most_jobs)
