"""Puts our loggers in the place of Catalyst's for the same trackers. A subclass stays as it is."""

from collections.abc import Mapping
from typing import Any

from compressai_runner.config.schema import as_spec
from compressai_runner.loggers.mlflow_run import MlflowRun
from compressai_runner.loggers.wandb_run import WandbRun

_OURS: dict[str, Any] = {"MLflowLogger": MlflowRun, "WandbLogger": WandbRun}


def in_place_of(logger: Any) -> Any:
    """Return the logger to use for a given one, which is an object or a spec."""
    is_spec = isinstance(logger, str | Mapping)
    kind = type(logger)
    path = str(as_spec(logger).get("type")) if is_spec else f"{kind.__module__}.{kind.__name__}"
    ours = _OURS.get(path.rpartition(".")[2]) if path.startswith("catalyst.") else None
    if ours is None:
        return logger
    return {**as_spec(logger), "type": ours.name} if is_spec else ours.taking_over(logger)
