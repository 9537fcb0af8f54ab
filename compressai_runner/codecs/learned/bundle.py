"""Checks and writes bundles: files with a codec's weights, tables and description, but no code."""

from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.model_spec import model_option
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.models.architectures import is_registered, stock_models
from compressai_runner.store.checkpoint import read_checkpoint, storable
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError, from_newer_release
from compressai_runner.support.files import atomic_writer

VERSION = 1
_TASKS = {LearnedCodec: "image", VariableRateCodec: "variable_rate"}


class Bundle(BaseModel):
    """The content of a bundle file. docs/bundles.md describes each key."""

    model_config = ConfigDict(arbitrary_types_allowed=True, strict=True)

    bundle_version: int = VERSION
    task: str = "image"
    model: dict[str, Any]
    pad_multiple: Annotated[int, Field(ge=1, le=1024)]
    #: The weights and coding tables, under the key at which CompressAI's own tools look for them.
    state_dict: dict[str, Tensor]
    levels: list[int] | None = None
    label: str | None = None
    step: int | None = None
    config: dict[str, Any] | None = None


def is_bundle(content: dict[str, Any]) -> bool:
    return isinstance(content.get("bundle_version"), int)


def parse(content: dict[str, Any], path: Path) -> Bundle:
    """Validate a bundle file's content, and raise InputError if it is damaged or too new."""
    if content["bundle_version"] > VERSION or content.get("task", "image") not in _TASKS.values():
        raise InputError(from_newer_release(path))
    try:
        bundle = Bundle.model_validate(content)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise InputError(f"{path} has no valid '{key}'. Export it again.") from None
    if not isinstance(bundle.model.get("type"), str):
        raise InputError(f"{path} names no model. Export it again.")
    return bundle


def check_target(path: Path) -> None:
    """Raise InputError if writing to `path` would replace something other than a bundle."""
    try:
        empty = path.is_file() and not path.stat().st_size
        free = empty or not path.exists() or is_bundle(read_checkpoint(path))
    except InputError:
        free = False
    if not free:
        raise InputError(f"{path} exists and is not a bundle. Choose another --out.")


def write_bundle(codec: Codec, path: Path) -> None:
    """Write a learned image codec to `path` as a bundle. Other codecs raise InputError."""
    if isinstance(codec, LearnedCodec) and not codec.codes_in_one_call:
        raise InputError("bundles hold image codecs only. `evaluate` takes the run itself.")
    if not isinstance(codec, LearnedCodec) or type(codec) not in _TASKS:
        raise InputError(f"a bundle holds a learned image model, not a {type(codec).__name__}.")
    cls = type(codec.model)
    if not codec.writes_bytes:
        warn(
            f"{cls.__name__} has no compress() and decompress(), so `evaluate` will estimate this "
            "bundle's rate, and `encode` will refuse it. Export it again when it has them."
        )
    spec = dict(codec.origin["model"])
    if stock_models().get(spec["type"].lower(), cls) is not cls:  # registered over a stock name
        spec["type"] = f"{cls.__module__}.{cls.__qualname__}"
    known: dict[str, Any] = {key: codec.origin.get(key) for key in ("label", "step", "config")}
    bundle = Bundle(
        task=_TASKS[type(codec)],
        levels=getattr(codec, "levels", None),
        model=spec,
        pad_multiple=codec.pad_multiple,
        state_dict=storable(codec.model.state_dict(), "model"),
        **known,
    )
    with atomic_writer(path) as file:
        torch.save(dict(bundle), file)
    if spec["type"].lower() not in stock_models():
        option = "--import FILE" if is_registered(spec["type"]) else model_option(spec)
        say(f"A bundle holds no code. Its reader needs that of {cls.__name__}, and adds {option}")
