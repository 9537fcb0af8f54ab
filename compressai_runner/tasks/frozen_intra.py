"""Opens the codec that `task.intra` names, and keeps it in the run's checkpoints."""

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
from compressai_runner.models.weights.state_dicts import differing
from compressai_runner.support import rng
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError, blaming


def opened(given: Any, device: torch.device) -> Intra | None:
    """Open a source, a mapping of `source` and its options, or a `Codec`."""
    if given is None or isinstance(given, Intra):
        return given
    if isinstance(given, Codec):
        return Intra(given)
    keys = dict(given) if isinstance(given, Mapping) else {"source": given}
    check_names(keys, ["source", *SourceKeys.__annotations__], "it", KEY)
    if not isinstance(source := keys.pop("source", None), str | Path):
        raise InputError("give a run, a bundle or a checkpoint, alone or as `source`.", KEY)
    with blaming(key=KEY), rng.preserved(device):
        return Intra(open_one(source, str(device), cast(SourceKeys, keys)))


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
