"""Checks a run whose components are built, before it writes anything.

Every run passes through `check_run`: `train`, a dry run and the doctor's trials. Later stages and
the members of a sweep go through it beforehand too, by `experiment.check_config`.
"""

from typing import Any

import torch
from catalyst.core.callback import IBackwardCallback, IOptimizerCallback

from compressai_runner.codecs.apart import apart
from compressai_runner.codecs.codec import LeakError
from compressai_runner.config import distortion
from compressai_runner.config.signatures import is_of_this_package
from compressai_runner.data.held_out import HeldOut
from compressai_runner.models.restoring import restored
from compressai_runner.models.weights.updating import update_tables
from compressai_runner.scoring.metrics import METRICS
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support import rng
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.tasks.checks.plan import Plan
from compressai_runner.tasks.task import Task, has_codec
from compressai_runner.training.components import Components
from compressai_runner.training.hooks import Extensions
from compressai_runner.training.inference import logged_names, metrics_of
from compressai_runner.training.resumable_loader import check_ranks
from compressai_runner.training.state import RunState


def check_run(state: RunState, components: Components, extensions: Extensions) -> list[str]:
    """Raise `InputError` for anything that would stop the run later, and return any warnings.

    It writes nothing, and leaves the models and the random state as they were.
    """
    if (task := components.task) is not None:
        if state.settings.accumulate > 1 and not task.steps_once:
            cure = "Remove it, or set task.gradient=sequence."
            raise InputError(f"the task takes a step for each frame. {cure}", "accumulate")
        names = _check_task(task, components, extensions)
        # A user's runner or callback may add metrics, and then no name can be ruled out.
        adding = (getattr(each, "adds_metrics", True) for each in extensions.named.values())
        if not components.has_own_runner and not any(adding):
            state.expected_metrics = names
    for name, loader in components.training_loaders.items():
        check_ranks(name, loader, components.engine.num_processes)
    for callback in extensions.named.values():
        extensions.check(callback)
    if task is None or not components.trains:
        return []
    # The model's check takes seconds, so a resume skips it.
    resumes = components.engine.from_main(state.logdir and RunFolder(state.logdir).last.exists())
    return [] if resumes else _check_model(task, components)


def _check_task(task: Task, components: Components, extensions: Extensions) -> dict[str, Any]:
    """Try the task, and return the names of the metrics that it knows each loader to give."""
    engine, loaders = components.engine, components.loaders
    if components.has_built_in_step:  # refuse what it would ignore, or do a second time
        if components.criterion not in (None, getattr(task, "criterion", None)):
            raise InputError("the task has a loss of its own. Give one or the other.", "criterion")
        if extensions.include(IBackwardCallback, IOptimizerCallback):
            message = "CompressionRunner steps by itself. Remove the backward and optimizer ones."
            raise InputError(message, "callbacks")
    if (loader := _coding_loader(components)) and not has_codec(task):
        message = "the task has no codec() to score. Add one, or remove it."
        raise InputError(message, f"loaders.{loader}")
    with (
        engine.failing_together(),  # ranks have unequal room
        torch.no_grad(),
        rng.preserved(engine.device),
        restored(components.models.values(), keep_new=True),
    ):
        names = task.check(loaders)
    scored = {n: _scores_of(task, n, each) for n, each in loaders.items() if n.startswith("infer")}
    return {**names, **scored}


def _scores_of(task: Task, name: str, loader: Any) -> list[str]:
    """Return the names that an inference loader logs. Missing weights are found here, not then."""
    with blaming(key=(key := f"loaders.{name}.metrics")):
        metrics = metrics_of(task, loader)
    if isinstance(loader, HeldOut):
        for metric in metrics:
            with blaming(key=key if metric in metrics_of(None, loader) else distortion.KEY):
                METRICS[metric].check(loader.medium)
    return list(logged_names(metrics))


def _check_model(task: Task, components: Components) -> list[str]:
    coding_loader, fast_layers = _coding_loader(components), components.engine.config.fast_layers
    if coding_loader and not is_of_this_package(type(task).codec):
        _check_own_codec(task, components)
    plan = Plan(components.loaders, components.has_built_in_step, coding_loader, fast_layers)
    return task.check_model(plan)


def _check_own_codec(task: Task, components: Components) -> None:
    """Refuse the codec of a user's own task if its decoder uses what is not in the file."""
    models = components.models.values()
    try:
        with rng.preserved(components.engine.device), restored([task, *models]):
            for model in models:
                update_tables(model.eval())
            apart(task.codec().points()[:1])[0].check()
    except LeakError as error:
        raise InputError(str(error), "task") from None
    except Exception:  # its codec may need what the run has yet to make. Scoring checks it again
        return


def _coding_loader(components: Components) -> str | None:
    """Return the name of the first loader whose images the task's codec will really code."""
    infers = (name for name in components.loaders if name.startswith("infer"))
    return None if "infer_step" in components.overridden else next(infers, None)
