"""The experiment runner for learned image compression.

The names below are the public API. They are imported on first use, because torch, Catalyst and
CompressAI take about ten seconds and `--help` should not.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compressai_runner.codecs.codec import Codec, Encoded
    from compressai_runner.codecs.loading import load_bundle
    from compressai_runner.config.components import (
        CALLBACKS,
        DATASETS,
        LOGGERS,
        LOSSES,
        MODELS,
        OPTIMIZERS,
        RUNNERS,
        SCHEDULERS,
        TASKS,
    )
    from compressai_runner.config.loading import load_config
    from compressai_runner.estimator import Estimator  # noqa: F401
    from compressai_runner.evaluation.bdrate import BdRate, bd_rate
    from compressai_runner.evaluation.evaluate import evaluate
    from compressai_runner.evaluation.metrics import METRICS
    from compressai_runner.evaluation.sources import export
    from compressai_runner.experiment import run_config
    from compressai_runner.loggers.aim import AimLogger
    from compressai_runner.reports.report import report
    from compressai_runner.runners.base import BaseRunner
    from compressai_runner.runners.compression import CompressionRunner
    from compressai_runner.store.runs import RunSummary, list_runs
    from compressai_runner.study.sweep import run_sweep
    from compressai_runner.support.errors import InputError, RunError
    from compressai_runner.tasks.image import ImageTask
    from compressai_runner.tasks.task import Task

# Estimator is public too, but needs an extra, which `import *` must not.
__all__ = [
    "CALLBACKS",
    "DATASETS",
    "LOGGERS",
    "LOSSES",
    "METRICS",
    "MODELS",
    "OPTIMIZERS",
    "RUNNERS",
    "SCHEDULERS",
    "TASKS",
    "AimLogger",
    "BaseRunner",
    "BdRate",
    "Codec",
    "CompressionRunner",
    "Encoded",
    "ImageTask",
    "InputError",
    "RunError",
    "RunSummary",
    "Task",
    "bd_rate",
    "evaluate",
    "export",
    "list_runs",
    "load_bundle",
    "load_config",
    "report",
    "run_config",
    "run_sweep",
]

_HOMES = {
    **{name: "config.components" for name in __all__ if name.isupper()},
    "AimLogger": "loggers.aim",
    "BaseRunner": "runners.base",
    "CompressionRunner": "runners.compression",
    "Estimator": "estimator",
    "ImageTask": "tasks.image",
    "InputError": "support.errors",
    "RunError": "support.errors",
    "Task": "tasks.task",
    "load_config": "config.loading",
    "run_config": "experiment",
    "Codec": "codecs.codec",
    "Encoded": "codecs.codec",
    "load_bundle": "codecs.loading",
    "BdRate": "evaluation.bdrate",
    "bd_rate": "evaluation.bdrate",
    "evaluate": "evaluation.evaluate",
    "METRICS": "evaluation.metrics",
    "export": "evaluation.sources",
    "report": "reports.report",
    "RunSummary": "store.runs",
    "list_runs": "store.runs",
    "run_sweep": "study.sweep",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
