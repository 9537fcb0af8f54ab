"""Zero padding, split evenly between the sides, as CompressAI's `eval_model` does it."""

import torch.nn.functional as F
from torch import Tensor


def padded(side: int, multiple: int) -> int:
    return side + -side % multiple


def pad(x: Tensor, multiple: int) -> Tensor:
    rows, columns = -x.shape[-2] % multiple, -x.shape[-1] % multiple
    if not rows and not columns:
        return x
    return F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))


def unpad(x: Tensor, height: int, width: int) -> Tensor:
    top, left = (x.shape[-2] - height) // 2, (x.shape[-1] - width) // 2
    return x[..., top : top + height, left : left + width]
