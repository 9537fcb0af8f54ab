"""Opens the codec that `task.intra` names, and keeps it in the run's checkpoints."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.exporting import intra_bundle
from compressai_runner.codecs.learned.intra import KEY, Intra
from compressai_runner.codecs.source_keys import SourceKeys
from compressai_runner.codecs.sources import open_one
from compressai_runner.config.signatures import check_names
from compressai_runner.models.arguments import Arguments
from compressai_runner.models.weights.architectures import is_stock
from compressai_runner.models.weights.state_dicts import differing
from compressai_runner.support import rng
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError, blaming


def opened(task: Mapping[str, Any], device: torch.device) -> Intra | None:
    """Open a task's `intra`: a source, a mapping of `source` and its options, or a `Codec`."""
    given = task.get("intra")
    if given is None or isinstance(given, Intra):
        return given
    if isinstance(given, Codec):
        return Intra(given)
    keys = dict(given) if isinstance(given, Mapping) else {"source": given}
    check_names(keys, ["source", *SourceKeys.__annotations__], "it", KEY)
    if not isinstance(source := keys.pop("source", None), str | Path):
        raise InputError("give a run, a bundle or a checkpoint, alone or as `source`.", KEY)
    try:
        with rng.preserved(device):
            intra = Intra(open_one(source, str(device), cast(SourceKeys, keys)))
    except InputError as error:
        where = "\nHere such options go without dashes, in a mapping with the file as `source`."
        text = str(error).removeprefix(f"{KEY}: ") + (where if " --" in str(error) else "")
        raise InputError(text, KEY) from error.__cause__
    # A paper's bare weights give a picture in any colours, and most likely share the video model's.
    options = intra.codec.origin.get("options", {})  # a bundle has none
    if "model" in options and "step" not in intra.codec.origin and not is_stock(intra.codec.model):
        stated = options.get("task", {})
        ours = Arguments(None, {key: task.get(key) for key in ("colour", "pixel_range")})
        if unstated := {k: v for k, v in ours.task_keys().items() if k not in stated}:
            cure = f"If it takes the video model's, add {json.dumps(unstated)} to its `task`."
            raise InputError(f"{source} does not say what pixels it takes. {cure}", KEY)
    return intra


def state_of(intra: Intra | None) -> dict[str, Any]:
    """Return the intra codec as a bundle's content."""
    if intra is None or "model" not in intra.codec.origin:  # a model that was built in Python
        return {}
    return {"intra": intra_bundle(intra.codec, with_code=False).content()}


def restored(intra: Intra | None, state: Mapping[str, Any]) -> Intra | None:
    """Return the intra codec with the weights that the run began with, if its source has others."""
    if intra is None or "intra" not in state:
        return intra
    then, now = state["intra"]["state_dict"], state_of(intra)["intra"]["state_dict"]
    if then.keys() == now.keys() and not differing(then, now):
        return intra
    warn(f"{KEY} has other weights by now. The run goes on with those in its checkpoint")
    with blaming(key=KEY):
        return intra.with_weights(then)
