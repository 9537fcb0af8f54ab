"""Checks the estimate of a video model that has no coder, where no decoder would show a fault."""

import torch
from torch import Tensor

from compressai_runner.codecs.learned.trials.sizes import Fault
from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.support import rng
from compressai_runner.support.errors import InputError, RunError

# A picture made of rounded latents either ignores a change this small, or jumps by far more.
_NUDGE = 1e-4


def estimate_fault(codec: LearnedVideoCodec) -> Fault | None:
    """Return a fault if pictures are made of originals, which is fatal, or if the rate is noisy."""
    try:
        with rng.preserved(codec.device):
            first, again, *nudged = (_estimates(codec, place) for place in (None, None, 20, 43))
    except InputError as error:
        return Fault(str(error), True, error)
    except RunError:  # a recursion may diverge on noise
        return None
    for start, (_, picture) in first.items():
        changes = [(each[start][1] - picture).abs().max() for each in nudged]
        if all(_NUDGE / 5 < change < 3 * _NUDGE for change in changes):
            cure = "Make its state of x_hat, not of x" if start else "Name a codec in task.intra"
            text = f"the picture of frame {start} follows an original, with no rounding between"
            return Fault(f"{text}, so no decoder could reach its estimate. {cure}.", True)
    if any(bits != again[start][0] for start, (bits, _) in first.items()):
        return Fault(
            "its estimate changes from call to call, even after eval(). If it or its intra codec "
            "adds noise, let that round unless self.training."
        )
    return None


def _estimates(codec: LearnedVideoCodec, place: int | None) -> dict[int, tuple[float, Tensor]]:
    """Return each group's bits and pictures, with one pixel of each frame nudged."""
    generator, state, found = torch.Generator().manual_seed(0), None, {}
    pixels = torch.randint(100, 156, (3, 64, 64), generator=generator, dtype=torch.uint8)
    for x, group in codec.trial_clip(pixels):
        if place:
            x[..., place, place] += _NUDGE
        bits, pictures, state = codec.estimate_group(x, group, state)
        found[group.start] = bits, pictures
    return found
