"""Reads a config of CompressAI-Trainer as plain data, as Hydra and OmegaConf would give it.

The file may be anybody's, so it imports nothing, and no resolver such as `oc.env` is run for it.
"""

import contextlib
import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from compressai_runner.config.reading import MAX_BYTES, leaves
from compressai_runner.config.trainer.keys import Keys, Unresolved
from compressai_runner.support.errors import InputError
from compressai_runner.support.extras import import_extra
from compressai_runner.support.time_limit import OutOfTime, time_limit

#: Where a run's folder has its config.
STORED = "configs/config.yaml"
# A real config takes well under a second, but aliases and interpolations can multiply without end.
MAX_SECONDS = 20


def is_config(file: Path) -> bool:
    """Return whether a file has top-level keys that only a config of the Trainer has."""
    if not (os.path.isfile(file) and os.access(file, os.R_OK)) or file.stat().st_size > MAX_BYTES:
        return False
    keys = set(re.findall(r"^(\w+) *:", file.read_text("utf-8-sig", "replace"), re.MULTILINE))
    return "defaults" in keys or {"hp", "criterion", "dataset"} <= keys


def is_run(folder: Path) -> bool:
    """Return whether the Trainer wrote this folder."""
    return is_config(folder / STORED) and not (folder / "run.json").exists()


def read(file: Path, overrides: Sequence[str] | None = None) -> Keys:
    """Read a config, and resolve it. With `overrides`, even none, Hydra composes it first."""
    import_extra("trainer", f"{file} is CompressAI-Trainer's, and", module="omegaconf")
    from omegaconf import OmegaConf

    try:
        with time_limit(MAX_SECONDS), _without_resolvers():
            config: Any = OmegaConf.load(file)
            own = _as_written(config).get("hydra")
            if overrides is not None:
                config = _composed(file, overrides, own or {})
            _count_steps(config)
            written = dict(leaves(_as_written(config)))
            keys = Keys(_resolved(config, written) | {"hydra": own})
    except OutOfTime:
        raise InputError(f"{file} takes over {MAX_SECONDS} s to resolve. Simplify it.") from None
    except InputError:
        raise
    except Exception as error:  # YAML's, OmegaConf's or Hydra's
        cause = f"{error}\n{error.__cause__ or ''}".partition("Config search path")[0]
        raise InputError(f"cannot read {file}: {cause.strip()}") from None
    keys.typed = {text.partition("=")[2].strip("'\"") for text in overrides or ()}
    keys.variables = set(re.findall(r"\$\{([\w.]+)\}", str(written)))
    return keys


@contextlib.contextmanager
def _without_resolvers() -> Iterator[None]:
    """Hide OmegaConf's resolvers. They are global, and the program may have added `eval`."""
    from omegaconf.basecontainer import BaseContainer

    before, BaseContainer._resolvers = BaseContainer._resolvers, {}  # noqa: SLF001
    try:
        yield
    finally:
        BaseContainer._resolvers = before  # noqa: SLF001


def _as_written(config: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.to_container(config, resolve=False)


def _composed(file: Path, overrides: Sequence[str], own: dict[str, Any]) -> Any:
    """Compose the file's `defaults` and the overrides. `own` is its section `hydra`."""
    hydra = import_extra("trainer", f"{file} is CompressAI-Trainer's, and")
    for entry in own.get("searchpath") or ():
        if not re.fullmatch(r"(file://)?[^:$]*", entry):
            cure = "Name the package's folder instead, as file://PATH."
            raise InputError(f"{file}: hydra.searchpath: {entry} might import code. {cure}")
    file = file.absolute()
    # An experiment's file may lie below the folder that has the groups.
    root = next((each for each in file.parents[:2] if (each / "paths").is_dir()), file.parent)
    with hydra.initialize_config_dir(str(root), version_base=None), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*missing `_self_`")
        return hydra.compose(str(file.relative_to(root)), [*overrides, "hydra.job.env_copy=[]"])


def _count_steps(config: Any) -> None:
    """Fill in each data set's `meta.steps_per_epoch` as the Trainer does, for its schedulers."""
    for name in config.get("dataset") or ():
        with contextlib.suppress(Exception):  # one that is needed is then refused as not set
            each = config.dataset[name]
            rounded = math.floor if each.loader.get("drop_last") else math.ceil
            each.meta.steps_per_epoch = rounded(each.meta.num_samples / each.loader.batch_size)


def _resolved(config: Any, written: dict[str, Any]) -> Any:
    """Return plain data. A value that fails is `Unresolved`, since it may never be needed."""
    from omegaconf import DictConfig, ListConfig, errors

    def value_of(key: Any) -> Any:
        try:
            return _resolved(config[key], written)
        except errors.UnsupportedInterpolationType:
            calls = (
                f"{k} is {v!r}" for k, v in written.items() if re.search(r"\${[\w.]+:", str(v))
            )
            return Unresolved(
                f"{', '.join(calls)}, and a config of the Trainer may not read the environment or "
                "run resolvers. Give the value yourself, as ++KEY=VALUE."
            )
        except errors.OmegaConfBaseException as error:
            return Unresolved(f"{str(error).splitlines()[0]}. Give it, as ++KEY=VALUE.")

    if isinstance(config, DictConfig):
        return {key: value_of(key) for key in config}
    if isinstance(config, ListConfig):
        return [value_of(number) for number in range(len(config))]
    return config
