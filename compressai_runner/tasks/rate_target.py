"""Steers lambda, so that a codec comes to a wanted rate."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

#: How many times higher or lower than at the start lambda may become.
LIMIT = 100
#: The ratio between the rate and its target that still counts as having reached it.
TOLERANCE = 1.1
# The share of each new reading in the running means: of the rate, and of what rounding does to it.
_RATE_SHARE, _ROUNDING_SHARE = 0.05, 0.25
# The gains from the logarithm of the rate's error to that of lambda. A model follows lambda with a
# lag, so the integral alone would swing about the target.
_PROPORTIONAL, _INTEGRAL = 2.0, 0.02


class RateTarget:
    """A proportional-integral controller of lambda, whose state stays on the device.

    The loss only reads it, and `SteerLambda` changes it in place between steps. So trials and
    validation leave it alone, and compiled code and graphs see each new value.
    """

    def __init__(self, bpp: float, device: torch.device) -> None:
        self.bpp = bpp
        self._state = {name: torch.zeros((), device=device) for name in self._at_start()}
        self.reset()

    def _at_start(self) -> dict[str, float]:
        return {"gain": 1, "integral": 0, "rate": self.bpp, "readings": 0, "rounding": 1}

    def reset(self) -> None:
        for name, value in self._at_start().items():
            self._state[name].fill_(value)

    @property
    def gain(self) -> Tensor:
        """The present lambda, divided by the first."""
        return self._state["gain"]

    @property
    def rate(self) -> Tensor:
        """The running mean of the training batches' rate, as it is with rounding."""
        return self._state["rate"]

    def steered(self, loss: Tensor, rate: Tensor) -> Tensor:
        """Turn a loss of `rate + lmbda * distortion` into the one for the present lambda."""
        return rate + self.gain * (loss - rate)

    def penalty(self) -> Tensor:
        """Return the factor on a validation loss, which is 1 while the rate is near its target.

        At a fixed lambda, the loss alone would prefer that lambda's own rate. It changes at most
        about in proportion to the rate, so the fourth power of the miss outweighs it.
        """
        miss = torch.maximum(self.rate / self.bpp, self.bpp / self.rate)
        return (miss / TOLERANCE).clamp(min=1) ** 4

    def note_rounding(self, ratio: Tensor) -> None:
        """Take in the ratio of a batch's rate with rounding to its rate with noise."""
        rounding = self._state["rounding"]
        rounding.lerp_(torch.where(ratio.isfinite(), ratio, rounding), _ROUNDING_SHARE)

    def update(self, noisy_rate: Tensor) -> None:
        """Move lambda after a step that had this rate. One that is not finite changes nothing."""
        state, good, bound = self._state, noisy_rate.isfinite(), math.log(LIMIT)
        reading = torch.where(good, noisy_rate * state["rounding"], self.rate)
        state["readings"].add_(good)
        self.rate.lerp_(reading, state["readings"].reciprocal().clamp(_RATE_SHARE, 1))
        error = (self.bpp / self.rate).log().clamp(-1, 1)
        state["integral"].add_(error * good, alpha=_INTEGRAL).clamp_(-bound, bound)
        self.gain.copy_((state["integral"] + _PROPORTIONAL * error).clamp(-bound, bound).exp())

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, value in self._state.items():
            value.copy_(state[name])
