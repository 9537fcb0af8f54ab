"""The checks of a runner whose components are built, in the order in which they run."""

from typing import Any

import torch
from catalyst.core.callback import IBackwardCallback, IOptimizerCallback

from compressai_runner.config import distortion
from compressai_runner.config.signatures import is_of_this_package
from compressai_runner.data.held_out import HeldOut
from compressai_runner.models.restoring import restored
from compressai_runner.scoring import perceptual
from compressai_runner.scoring.metrics import is_perceptual
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support import rng
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.tasks.image import ImageTask
from compressai_runner.tasks.task import Task, has_codec
from compressai_runner.training.inference import logged_names, metrics_of
from compressai_runner.training.preflight.memory_check import check_memory
from compressai_runner.training.preflight.model_check import check_own_codec, model_faults
from compressai_runner.training.resumable_loader import check_ranks
from compressai_runner.training.runner_type import Runner


def check_run(runner: Runner, task: Task | None) -> list[str]:
    """Raise `InputError` for anything that would stop the run later, and return any warnings.

    It writes nothing, and leaves the models and the random state as they were.
    """
    if task is not None:
        _check_task(runner, task)
    for name, loader in runner.loaders.items():
        if name.startswith("train"):
            check_ranks(name, loader, runner.engine.num_processes)
    for callback in runner.callbacks.values():
        check_callback(runner, callback)
    return _model_warnings(runner, task) if task is not None else []


def check_callback(runner: Runner, callback: Any) -> None:
    """Let one of our own callbacks check its settings against the run."""
    if hasattr(callback, "check_settings"):
        callback.check_settings(runner)


def _check_task(runner: Runner, task: Task) -> None:
    if runner._has_built_in_step:  # refuse what it would ignore, or do a second time
        if runner.criterion not in (None, getattr(task, "criterion", None)):
            raise InputError("the task has a loss of its own. Give one or the other.", "criterion")
        if runner.extensions.include(IBackwardCallback, IOptimizerCallback):
            message = "CompressionRunner steps by itself. Remove the backward and optimizer ones."
            raise InputError(message, "callbacks")
    if (loader := _coding_loader(runner)) and not has_codec(task):
        message = "the task has no codec() to score. Add one, or remove it."
        raise InputError(message, f"loaders.{loader}")
    models = runner.models.values()
    with torch.no_grad(), rng.preserved(runner.engine.device), restored(models, keep_new=True):
        names = task.check(runner.loaders)
        with runner.engine.failing_together():  # ranks have unequal room
            for name, loader in runner.loaders.items():
                is_valid = name.startswith("valid") and isinstance(loader, HeldOut)
                if is_valid and isinstance(task, ImageTask):
                    check_memory(task, name, loader, runner.engine.device)
    scored = {
        name: _scores_of(runner, task, name) for name in runner.loaders if name.startswith("infer")
    }
    # A user's runner or callback may add metrics, and then no name can be ruled out.
    others = [getattr(each, "adds_metrics", True) for each in runner.callbacks.values()]
    if not any(others) and type(runner).__module__.startswith("compressai_runner."):
        runner.expected_metrics = {**names, **scored}


def _scores_of(runner: Runner, task: Task, name: str) -> list[str]:
    """Return the names that an inference loader logs. Missing weights are found here, not then."""
    loader = runner.loaders[name]
    with blaming(key=(key := f"loaders.{name}.metrics")):
        metrics = metrics_of(task, loader)
    if isinstance(loader, HeldOut):
        for metric in filter(is_perceptual, metrics):
            with blaming(key=key if metric in metrics_of(None, loader) else distortion.KEY):
                perceptual.descriptions([metric], loader.medium)
    return list(logged_names(metrics))


def _model_warnings(runner: Runner, task: Task) -> list[str]:
    """Run the model check, on all ranks. It is skipped on resume, since it takes seconds."""
    resumes = runner.engine.from_main(runner._logdir and RunFolder(runner._logdir).last.exists())
    if resumes or not runner._trains:
        return []
    if _coding_loader(runner) and not is_of_this_package(type(task).codec):
        check_own_codec(task, runner.models.values(), runner.engine.device)
    if not isinstance(task, ImageTask):
        return []
    options = runner._has_built_in_step, _coding_loader(runner), runner.engine.config.fast_layers
    return model_faults(task, runner.loaders, *options)


def _coding_loader(runner: Runner) -> str | None:
    """Return the name of the first loader whose images the task's codec will really code."""
    infers = (name for name in runner.loaders if name.startswith("infer"))
    return None if runner._overrides("infer_step") else next(infers, None)
