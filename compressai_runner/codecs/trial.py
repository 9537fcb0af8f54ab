"""Tries a loaded model on a small image, so that a misfit is named before the work starts."""

from collections.abc import Mapping

from compressai_runner.codecs import arithmetic
from compressai_runner.codecs.learned import LearnedCodec
from compressai_runner.support.errors import InputError, describe

_MULTIPLES = (16, 32, 64, 128, 256, 512)


def check_model(codec: LearnedCodec, source: str) -> None:
    if not 1 <= codec.pad_multiple <= 1024:
        raise InputError(f"the pad multiple must be from 1 to 1024, not {codec.pad_multiple}.")
    if (failure := _failure(codec, codec.pad_multiple)) is None:
        return
    model = f"{type(codec.model).__name__} of {source}"
    for multiple in _MULTIPLES:
        if _failure(codec, multiple) is None:
            raise InputError(
                f"{model} needs sides that are multiples of {multiple}, not of "
                f"{codec.pad_multiple}. Add --pad-multiple {multiple}."
            )
    raise InputError(f"{model} does not work as an image model: {failure}")


def _failure(codec: LearnedCodec, multiple: int) -> str | None:
    # An odd multiple: a model that needs twice as much would take an even one.
    side = multiple * (3 if multiple <= 64 else 1)
    x = codec.trial_input(side, side)
    try:
        with arithmetic.exact(codec.device):
            output = codec.forward(x)
    except Exception as error:
        return describe(error)
    if not isinstance(output, Mapping) or not {"x_hat", "likelihoods"} <= output.keys():
        return "forward must return a dict with 'x_hat' and 'likelihoods'"
    if output["x_hat"].shape != x.shape:
        return f"its x_hat has the shape {list(output['x_hat'].shape)}"
    return None
