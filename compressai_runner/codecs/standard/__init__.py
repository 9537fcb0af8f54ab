"""Standard codecs, from JPEG to VTM. To add one, put a module here that registers it."""

import importlib
import pkgutil

from compressai_runner.codecs.standard.registry import CODECS as CODECS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
CODECS.built_in = {*CODECS.entries, "zoo"}
