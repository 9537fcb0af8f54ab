"""Spells out what a stored config of version 1 or 2 meant, where it would now be read otherwise.

Only stages are merged after a config is stored. In those versions, a stage with another type of
task lost most of the run's keys, and its distortion did not keep the scale of lambda.
"""

from typing import Any

from compressai_runner.config.distortion import SCALE, lambda_scale, weights_of
from compressai_runner.config.schema import as_spec

_BUILT_IN = {"image", "variable_rate", "video", "adversarial"}


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with each stage's task as it was trained."""
    task, stages = config.get("task"), config.get("stages")
    if not (isinstance(task, dict) and "type" in task and isinstance(stages, dict)):
        return config
    found = dict(stages)
    for name, stage in stages.items():
        if isinstance(stage, dict) and isinstance(stage.get("task"), str | dict):
            spelt_out = _stage_task(task, stage["task"])
            if spelt_out != as_spec(stage["task"]):
                found[name] = stage | {"task": spelt_out}
    return config | {"stages": found}


def _stage_task(of_run: dict[str, Any], given: str | dict[str, Any]) -> dict[str, Any]:
    own = as_spec(given)
    types = {str(task.get("type", of_run["type"])).lower() for task in (of_run, own)}
    kept: Any = ()
    if types == {"image", "adversarial"} or (len(types) == 1 and own is given):
        kept = of_run
    elif len(types) == 2 and types <= _BUILT_IN:
        kept = ("channels", "peak")
    own = {key: None for key in of_run if key not in kept} | own
    below, terms = of_run.get("distortion"), own.get("distortion")
    if isinstance(below, dict) and isinstance(terms, dict):
        if "distortion" not in kept:
            terms = dict.fromkeys(below) | terms
        scale = lambda_scale(weights_of(below) | weights_of(terms))
        own["distortion"] = terms if scale == lambda_scale(below) else terms | {SCALE: scale}
    return own
