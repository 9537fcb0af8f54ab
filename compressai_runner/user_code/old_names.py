"""Supplies the names that CompressAI has moved or renamed since papers' code was written.

The table is the difference between the modules of its releases 1.1.5 to 1.2.4 and those of 1.2.8.
"""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from compressai_runner.support.patching import patched

_ROUNDING = "compressai.ops:quantize_ste"
_BUFFERS = {"update_registered_buffers": "compressai.models.utils:update_registered_buffers"}
_VIDEO = {**_BUFFERS, "get_scale_table": "compressai.models.base:get_scale_table"}
_IMPORTED_BY_GOOGLE = (
    *("EntropyBottleneck", "GaussianConditional", "GDN", "MaskedConv2d", "conv", "deconv"),
    *("BufferedRansEncoder", "RansDecoder", "torch", "nn", "F"),
)
#: By module and old name, where that object is today.
OLD_NAMES = {
    "compressai.ops": {"ste_round": _ROUNDING},
    "compressai.ops.ops": {"ste_round": _ROUNDING},
    "compressai.models.utils": {"quantize_ste": _ROUNDING},
    "compressai.models.google": {**_BUFFERS, "math": "math"},
    "compressai.models.priors": {
        **{name: f"compressai.models.google:{name}" for name in _IMPORTED_BY_GOOGLE},
        **_BUFFERS,
        "math": "math",
    },
    "compressai.models.video": _VIDEO,
    "compressai.models.video.google": _VIDEO,
}

# The old names that each of the user's files has asked for.
_supplied: dict[Path, set[str]] = {}


def supply(undo: contextlib.ExitStack, asker: Callable[[], Path]) -> None:
    """Let CompressAI's loaded modules answer to their old names, until `undo` is closed.

    `asker` returns the file that is being imported at the moment.
    """
    for name in OLD_NAMES.keys() & sys.modules.keys():
        if "__getattr__" not in vars(module := sys.modules[name]):
            lookup = functools.partial(_look_up, name, asker)
            undo.enter_context(patched(module, "__getattr__", lookup))


def _look_up(module: str, asker: Callable[[], Path], name: str) -> Any:
    if name not in OLD_NAMES[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    _supplied.setdefault(asker(), set()).add(f"{module}.{name}")
    return pkgutil.resolve_name(OLD_NAMES[module][name])


def supplied_to(files: Iterable[Path]) -> list[str]:
    """List the old names that these files have been given."""
    return sorted({name for file in files for name in _supplied.get(file, ())})
