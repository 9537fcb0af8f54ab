"""The runner's type, for the annotations of its parts and of callbacks.

Those modules may not import `runners/` at run time, so only a type checker follows this import.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compressai_runner.runners.base import BaseRunner

    Runner = BaseRunner
else:
    Runner = Any
