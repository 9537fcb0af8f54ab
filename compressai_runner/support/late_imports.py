"""Shortens the import of our dependencies, and puts off the parts that a codec does not need.

CompressAI imports torch_geometric for point clouds, and Catalyst imports scikit-learn and trackers
to see whether they are installed. That takes twice as long as importing torch.

Only the import statements that are listed here change. Each gives a stand-in that runs the
statement on first use. No stand-in enters `sys.modules`, so any other import gets the real module.
"""

import builtins
import functools
import gc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

from compressai_runner.support.allocator import without_collecting
from compressai_runner.support.patching import patched

#: By module, those of its imports that are put off. It may call what it gets from them, read its
#: attributes, or export it in `__all__`.
PUT_OFF = {
    "compressai": ["compressai.transforms"],
    "compressai.registry": ["compressai.registry.transforms"],
    "compressai.datasets.pointcloud.shapenet": ["pandas"],
    "compressai.datasets.utils": ["requests"],
    "compressai.entropy_models.entropy_models": ["scipy.stats"],
    "catalyst.settings": ["comet_ml", "matplotlib", "mlflow", "pandas", "sklearn", "wandb"],
    "catalyst.callbacks.metrics.confusion_matrix": ["catalyst.contrib.utils.visualization"],
    "catalyst.callbacks.metrics.scikit_learn": ["sklearn"],
    "catalyst.contrib.utils": [
        f"catalyst.contrib.utils.{name}" for name in ("report", "thresholds", "visualization")
    ],
    "catalyst.loggers.comet": ["comet_ml"],
    "catalyst.loggers.mlflow": ["mlflow", "mlflow.tracking.fluent"],
    "catalyst.loggers.wandb": ["wandb"],
    "tensorboardX.comet_utils": ["comet_ml"],
    "tensorboardX.record_writer": ["boto3"],
    "accelerate.commands.config.sagemaker": ["boto3"],
    "aim.ext.utils": ["fastapi.responses"],
}
# CompressAI's table of transforms is complete only once its own have registered themselves.
_FOLLOWED_BY = {"compressai.registry.transforms": "compressai.transforms"}
# These put nothing off, and only gain from a pause of the garbage collector.
_LARGE = ("torch", "torch._dynamo", "catalyst.dl", "aim")


def install() -> None:
    """Apply this to the modules that are imported from now on."""
    sys.meta_path.insert(0, _Finder())
    if "catalyst.settings" in sys.modules:  # too late: it has imported Comet, if that is installed
        _unhook_comet()


def _unhook_comet() -> None:
    """Remove the hooks by which Comet starts an experiment of its own with each run of MLflow."""
    finder = getattr(sys.modules.get("comet_ml"), "MODULE_FINDER", None)
    for module, functions in getattr(finder, "patcher_functions", {}).items():
        if module.startswith("mlflow."):
            for hooks in functions.values():
                hooks["before"].clear()
                hooks["after"].clear()


class _Finder:
    """Lets the other finders find a listed module, and changes how it is run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in (*PUT_OFF, *_FOLLOWED_BY, *_LARGE):
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and type(spec.loader) is SourceFileLoader:
            vars(spec.loader)["exec_module"] = functools.partial(_execute, spec.loader.exec_module)
        return spec


class _StandIn:
    def __init__(self, load: Callable[[], Any]) -> None:
        self.real = functools.cache(load)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # which `inspect` and `copy` ask of whatever they meet
            raise AttributeError(name)
        return getattr(self.real(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.real()(*args, **kwargs)


def _execute(run: Callable[[ModuleType], None], module: ModuleType) -> None:
    name, usual = module.__name__, builtins.__import__
    statement = functools.partial(_statement, usual, module) if name in PUT_OFF else usual
    with patched(builtins, "__import__", statement), without_collecting():
        run(module)
        if name == "torch":  # no tensor exists yet, so this can keep none from being freed
            gc.freeze()
    if name in _FOLLOWED_BY:
        importlib.import_module(_FOLLOWED_BY[name])
    if name in PUT_OFF and hasattr(module, "__path__"):
        _export_real_ones(module)


def _statement(
    usual: Callable[..., Any],
    module: ModuleType,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> Any:
    """Stand in for `__import__` while a module of `PUT_OFF` runs."""
    if globals is not vars(module):
        return usual(name, globals, locals, fromlist, level)
    whole = importlib.util.resolve_name("." * level + name, module.__package__)
    slow = [each for each in PUT_OFF[module.__name__] if not sys.modules.get(each)]
    # A package that is not installed must fail now, since that may be what the module asks.
    is_slow = whole in slow and importlib.util.find_spec(whole.partition(".")[0])
    if is_slow and not fromlist:
        return _StandIn(lambda: usual(whole))
    members = {}
    for member in fromlist or ():
        if is_slow:
            members[member] = _StandIn(functools.partial(_member, whole, member))
        elif (part := f"{whole}.{member}") in slow:
            members[member] = _StandIn(functools.partial(importlib.import_module, part))
    if not members:
        return usual(name, globals, locals, fromlist, level)
    others = {each: _member(whole, each) for each in fromlist if each not in members}
    return SimpleNamespace(**members, **others)


def _member(module: str, name: str) -> Any:
    return getattr(__import__(module, fromlist=[name]), name)


def _export_real_ones(package: ModuleType) -> None:
    """Make a package import its submodules, and the names in its `__all__`, when they are read."""
    names = vars(package)
    exported = [name for name in names.get("__all__", ()) if type(names.get(name)) is _StandIn]
    late = {name: names.pop(name) for name in exported}

    def look_up(name: str) -> Any:
        if name in late:
            return late[name].real()
        if (part := f"{package.__name__}.{name}") in PUT_OFF[package.__name__]:
            return importlib.import_module(part)
        raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")

    names["__getattr__"] = look_up
