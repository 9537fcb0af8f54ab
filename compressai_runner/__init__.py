"""The experiment runner for learned image and video compression.

`__init__.pyi` lists the public names. They are imported on first use, because torch, Catalyst and
CompressAI take seconds and `--help` should not.
"""

import lazy_loader

from compressai_runner.support import late_imports as _late_imports
from compressai_runner.support import startup as _startup

_startup.put_unbuilt_fork_last()
_late_imports.install()
__getattr__, _, _PUBLIC = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _PUBLIC if name != "Estimator"]  # `import *` must not need an extra


def __dir__() -> list[str]:
    return __all__
