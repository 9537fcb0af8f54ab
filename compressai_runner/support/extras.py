"""Imports optional dependencies, and says how to install one that is missing."""

import importlib.metadata
import importlib.util
import shlex
import sys
from types import ModuleType

from compressai_runner.support.errors import InputError

# Each extra's module, and its requirements as in pyproject.toml.
EXTRAS = {
    "comet": ("comet_ml", "comet-ml>=3.40"),
    "jxl": ("pillow_jxl", "pillow-jxl-plugin>=1.3"),
    "mlflow": ("mlflow", "mlflow-skinny>=3.1"),
    "perceptual": (
        "lpips",
        "lpips>=0.1.4,<0.2",
        "DISTS-pytorch==0.1",
        "torch-fidelity>=0.4,<0.5",
        "huggingface-hub>=0.34",
    ),
    "sklearn": ("sklearn", "scikit-learn>=1.6"),
    "slurm": ("submitit", "submitit>=1.5"),
    "trainer": ("hydra", "hydra-core>=1.3.2,<1.4"),
    "tune": ("optuna", "optuna>=5.1,<6"),
    "video": ("av", "av>=14"),
    "wandb": ("wandb", "wandb>=0.22"),
}


def install_command(*arguments: str) -> str:
    """Return the shell command that installs packages into this Python environment.

    A bare `pip` may belong to another environment, since this one need not be active. uv also makes
    environments that have no pip.
    """
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    return shlex.join(["uv", "pip", "install", *arguments, "--python", sys.executable])


def lacking(what: str, extra: str) -> str:
    """Return the message that `what` needs an extra, with the command that installs it.

    The command names the dependencies, since `.[extra]` needs a checkout and this package is
    not on PyPI.
    """
    return f"{what} needs the {extra} extra. Run: {install_command(*EXTRAS[extra][1:])}"


def import_extra(
    extra: str, what: str = "it", key: str | None = None, *, module: str | None = None
) -> ModuleType:
    """Import an extra's module, or raise an `InputError` that says how to install it.

    `module` chooses another than the first, for an extra that has several packages.
    """
    try:
        return importlib.import_module(module or EXTRAS[extra][0])
    except ImportError:
        raise InputError(lacking(what, extra), key) from None


def installed_version(package: str) -> str | None:
    """Return a package's version without importing it, or None if it is not installed."""
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
