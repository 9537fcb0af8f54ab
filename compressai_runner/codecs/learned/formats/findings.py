"""What trials found out about a model. A bundle keeps it, so that a reader need not repeat them."""

from typing import Any

import torch
from pydantic import BaseModel, ConfigDict

from compressai_runner.support.extras import installed_version


class Parts(BaseModel):
    """The modules that a coder treats specially, by name. See `CodingPath`."""

    model_config = ConfigDict(strict=True)

    #: For each, whether it is a synthesis.
    transforms: dict[str, bool]
    shared: dict[str, bool]
    loops: list[str]


class Findings(BaseModel):
    """They hold only for the code, the arguments and the `releases` that they were found with."""

    model_config = ConfigDict(strict=True)

    releases: str
    parts: Parts
    #: The `shape` of each of the two trial images, or none if the model took no such image.
    shapes: list[Any]


def releases() -> str:
    """Name the installed libraries on which findings depend."""
    return f"torch {torch.__version__}, compressai {installed_version('compressai')}"


def is_plain(shape: Any) -> bool:
    """Return whether a `shape` would come back from a bundle with the types that it has."""
    if type(shape) is dict:
        return is_plain([*shape, *shape.values()])
    if type(shape) in (list, tuple, torch.Size):
        return all(map(is_plain, shape))
    return type(shape) in (int, float, bool, str, type(None))
