"""The optional parts, and how to get one that is missing."""

import importlib
from types import ModuleType

from compressai_runner.support.errors import InputError

# Each extra's module, and its requirement as in pyproject.toml.
EXTRAS = {
    "comet": ("comet_ml", "comet-ml>=3.40"),
    "jxl": ("pillow_jxl", "pillow-jxl-plugin>=1.3"),
    "sklearn": ("sklearn", "scikit-learn>=1.6"),
    "slurm": ("submitit", "submitit>=1.5"),
    "video": ("av", "av>=14"),
}


def lacking(what: str, extra: str) -> str:
    """It names the package, since `.[extra]` needs a checkout and our own name is not on PyPI."""
    return f"{what} needs the {extra} extra. Run: pip install '{EXTRAS[extra][1]}'"


def import_extra(extra: str, what: str = "it", key: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(EXTRAS[extra][0])
    except ImportError:
        raise InputError(lacking(what, extra), key) from None
