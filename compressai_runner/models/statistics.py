"""Describes a model's size, as one line or as a full listing."""

from torch import Tensor, nn
from torch.nn.parameter import is_lazy


def _state(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict without lazy entries, which have no size before the first batch."""
    return {key: value for key, value in model.state_dict().items() if not is_lazy(value)}


def count_parameters(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters() if not is_lazy(p))


def summary(model: nn.Module) -> str:
    """Return one line with the model's parameter count and size, and its children's counts."""
    size = sum(value.numel() * value.element_size() for value in _state(model).values())
    heading = f"{type(model).__name__}: {count_parameters(model):,} parameters, {size / 1e6:.1f} MB"
    parts = [f"{name} {count_parameters(child):,}" for name, child in model.named_children()]
    shown = [*parts[:10], "..."] if len(parts) > 10 else parts
    return f"{heading} ({', '.join(shown)})" if parts else heading


def listing(model: nn.Module) -> str:
    """Return the summary, the modules, and the shape and dtype of each state dict entry."""
    state = _state(model)
    width = max(map(len, state), default=0)
    rows = [f"{k:{width}}  {list(v.shape)!s:22} {v.dtype}" for k, v in state.items()]
    return "\n".join([summary(model), "", str(model), "", *rows, ""])
