"""Standard codecs, from JPEG to VTM. To add one, put a module here that registers it."""

import importlib
import pkgutil

from compressai_runner.codecs.standard.registry import CODECS as CODECS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
# A user's codec may take the names that were free in earlier releases, and replaces ours.
CODECS._built_in = {*CODECS._entries, "zoo"} - {"command", "hevc", "vtm"}
