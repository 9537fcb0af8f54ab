"""A base for classes that see each of torch's operations, which does not import its compiler."""

import sys
from types import MethodType

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    """Hides its `__torch_dispatch__` from the compiler only if that is loaded.

    torch's own base always does, and for that imports the compiler, which takes as long as torch.
    """

    def __init__(self) -> None:
        super().__init__()
        if "torch._dynamo" in sys.modules:
            hidden = torch.compiler.disable(type(self).__torch_dispatch__)
            vars(self)["__torch_dispatch__"] = MethodType(hidden, self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
