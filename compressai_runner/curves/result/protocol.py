"""The protocol by which a curve's clips were coded."""

#: The settings of video that a result leaves out at these defaults.
UNSTATED = {"reset_period": 0, "chroma": "bicubic"}


def effective_period(period: int, frames: int) -> int:
    """Return an intra period, or 0 if only the first of so many frames is intra."""
    return period if 0 < period < frames else 0
