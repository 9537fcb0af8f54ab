"""Checks the options of a search, and gives them to the codecs that can do one."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.model_codec import ModelCodec
from compressai_runner.codecs.learned.objective import Objective, SearchSettings
from compressai_runner.config.distortion import checked, lambda_scale, scale_of
from compressai_runner.config.reading import read_override
from compressai_runner.config.schema import Count, Positive
from compressai_runner.config.signatures import convert
from compressai_runner.support.console import plural
from compressai_runner.support.errors import InputError, blaming


def searching(
    codecs: Sequence[Codec],
    steps: int | None,
    lmbda: float | Sequence[float] | None = None,
    distortion: str | Mapping[str, Any] | None = None,
) -> list[Codec]:
    """Return copies of the codecs that search for this many steps. None leaves them as they are.

    `lmbda`, with a value for each codec, and `distortion` stand in for those of their runs.
    """
    if steps is None:
        if (lmbda, distortion) != (None, None):
            raise InputError("--lmbda and --distortion are the loss of a search. Add --search.")
        return list(codecs)
    steps, lmbdas = convert(steps, Count, "search"), [None] * len(codecs)
    if lmbda is not None:
        given = lmbda if isinstance(lmbda, list | tuple) else [lmbda]
        lmbdas = [convert(each, Positive, "lmbda") for each in given]
    if len(lmbdas) != len(codecs):
        found = f"{plural(len(lmbdas), 'value')} for {plural(len(codecs), 'rate point')}"
        raise InputError(f"--lmbda has {found}. Give one for each, in the sources' order.")
    if isinstance(distortion, str):
        distortion = read_override(f"distortion={distortion}").data["distortion"]
    with blaming(key="distortion"):
        distortion = None if distortion is None else checked(distortion)
    pairs = zip(codecs, lmbdas, strict=True)
    return [_searching(codec, steps, each, distortion) for codec, each in pairs]


def _searching(codec: Codec, steps: int, lmbda: float | None, distortion: Any) -> Codec:
    source = codec.origin.get("source", type(codec).__name__)
    if not (isinstance(codec, ModelCodec) and codec.codes_in_one_call and codec.writes_bytes):
        raise InputError(
            f"--search is for learned image codecs that write files, and {source} is none. "
            "Leave it out."
        )
    own = codec.objective
    if not (lmbdas := [lmbda] if lmbda else own and own.lmbdas):
        raise InputError(
            f"--search needs the loss that {source} was trained for, which it does not record or "
            "is not the built-in one. Give --lmbda, and --distortion unless that is mse."
        )
    usual = own.distortion if own else "mse"
    objective = Objective(lmbdas=lmbdas, distortion=distortion or usual)
    scale, is_mixed = lambda_scale(objective.distortion), bool(lmbda) != bool(distortion)
    if is_mixed and scale_of(lmbdas[0]) != scale:
        found = f"a lambda of {lmbdas[0]:g} is not on the usual scale for {scale}"
        raise InputError(f"{found}. Give both --lmbda and --distortion.")
    codec = copy.copy(codec)
    codec.search = SearchSettings(steps, objective)
    return codec
