"""`lint-imports` checks the layers. Only running the imports shows which of them are put off."""

import sys

from helpers import run

IMPORT_ALL = """
import importlib, pkgutil, sys

for name in ("config", "curves"):
    package = importlib.import_module(f"compressai_runner.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
print(*sorted({"torch", "catalyst", "compressai", "aim", "yaml"} & sys.modules.keys()))
"""


def test_configs_are_checked_and_curves_compared_without_the_slow_imports():
    assert run([sys.executable, "-c", IMPORT_ALL]).stdout.split() == ["yaml"]
