"""The plain data that training scripts save beside their weights, such as their arguments.

None of these types is ever built. Each is read as a stand-in that keeps nothing, so a file can pass
nothing to their code, and their packages need not be installed.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from torch import serialization


class _Ignored:
    """Stands in for a value that is not needed."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Dict:
    """Stands in for a subclass of dict, which may hold the weights."""

    def __new__(cls, *arguments: Any) -> Any:
        return collections.OrderedDict()  # the one mapping that torch also gives attributes to


_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_IGNORED = {
    "argparse": ["Namespace"],
    "types": ["SimpleNamespace"],
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,  # from Python 3.13
    "datetime": ["date", "datetime", "timedelta", "timezone"],
    "builtins": ["bool", "dict", "float", "frozenset", "int", "list", "range", "str", "tuple"],
    "typing": ["Any"],
    "numpy": ["dtype", "ndarray"],
    "numpy.core.multiarray": ["scalar", "_reconstruct"],
    "numpy._core.multiarray": ["scalar", "_reconstruct"],
    "torch.torch_version": ["TorchVersion"],
    "omegaconf.base": ["ContainerMetadata", "Metadata"],
    "omegaconf.dictconfig": ["DictConfig"],
    "omegaconf.listconfig": ["ListConfig"],
    "omegaconf.nodes": [f"{k}Node" for k in ("Any", "Boolean", "Float", "Integer", "String")],
}
_DICTS = [
    "collections.defaultdict",
    "easydict.EasyDict",
    "yacs.config.CfgNode",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
]

_STAND_INS: dict[str, Any] = {
    **{f"{module}.{name}": _Ignored for module, names in _IGNORED.items() for name in names},
    **dict.fromkeys(_DICTS, _Dict),
}


@contextlib.contextmanager
def stand_ins() -> Iterator[None]:
    """Let `torch.load(weights_only=True)` read these types as their stand-ins inside the block.

    Other packages allow some of the real types, as torch_geometric does `defaultdict`. Of two
    entries with one name, torch takes either, so theirs are taken off its list meanwhile.
    """
    before = serialization.get_safe_globals()
    others = [each for each in before if _name_of(each) not in _STAND_INS]
    serialization.clear_safe_globals()
    serialization.add_safe_globals([*others, *((cls, name) for name, cls in _STAND_INS.items())])
    try:
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(before)


def _name_of(entry: Any) -> str:
    return entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"
