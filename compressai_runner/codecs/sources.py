"""Opens a source, such as a run's folder or `webp:20,50`, as one Codec for each rate point."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.exporting import write_bundle
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.objective import Objective
from compressai_runner.codecs.learned.opening import zoo
from compressai_runner.codecs.learned.opening.loading import load_codec
from compressai_runner.codecs.learned.opening.model_spec import ModelName
from compressai_runner.codecs.learned.rate_control import ZOO_LAMBDAS, rate_control
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.codecs.learned.video import VariableRateVideoCodec
from compressai_runner.codecs.source_keys import SourceKeys, opening_arguments, refuse_unknown
from compressai_runner.codecs.standard import CODECS
from compressai_runner.codecs.standard.registry import numbers_of, standard_codecs
from compressai_runner.config.schema import Names
from compressai_runner.config.signatures import convert
from compressai_runner.models.weights.architectures import is_registered
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.files import typed_path
from compressai_runner.support.outputs import planned

# Other programs would take a file with such an ending for one of theirs.
_OTHER_FORMATS = {".onnx", ".ort", ".pt2", ".pte", ".torchscript", ".engine"}
_OTHER_FORMATS |= {".tflite", ".pb", ".h5", ".keras", ".gguf", ".mlmodel", ".npy", ".npz", ".json"}


def open_source(text: str | Path, model: ModelName = None, **options: Any) -> list[Codec]:
    """Open a run, a checkpoint, a bundle, `ARCHITECTURE:FILE`, `zoo:NAME:1,2` or `webp:20,50`.

    It returns one codec for each rate point. The options are those of `load_codec`.
    """
    return [point for codec in _open(text, model, **options) for point in codec.points()]


def _open(text: str | Path, model: ModelName, **options: Any) -> list[Codec]:
    word, colon, rest = str(text).partition(":")
    kind, path = word.strip().lower(), typed_path(text)
    if is_standard(text):
        return standard_codecs(str(text))
    if os.path.exists(path):
        return [load_codec(path, model, **options)]
    if kind == "zoo":
        return _zoo(rest.lower(), options)
    whole, _, levels = str(text).rpartition(":")
    if whole and re.fullmatch(r"[\d, ]+", levels) and not is_registered(whole):
        return [_at_levels(each, levels, str(text)) for each in _open(whole, model, **options)]
    if colon and is_registered(word):
        return [load_codec(typed_path(rest), word, **options)]
    raise InputError(
        f"there is no run or file {text} (from {Path.cwd()}). Other sources are zoo:NAME:1,2,3 and "
        f"CODEC:20,50,80 with {', '.join(CODECS)}."
    )


def files_of(codecs: Iterable[Codec]) -> Iterator[Path]:
    """Yield the paths of the files that these codecs may have been read from."""
    for codec in codecs:
        source = str(codec.origin.get("source", ""))
        for text in (source, source.partition(":")[2]):  # `ARCHITECTURE:FILE`
            yield from (Path(text), Path(text.rpartition(":")[0]))  # `FILE:LEVEL`


def export(
    source: str | Path,
    out: str | Path,
    *,
    with_code: bool = False,
    force: bool = False,
    **keys: Unpack[SourceKeys],
) -> Path:
    """Write a trained codec to a bundle: one file, which `load_bundle` opens.

    The bundle holds the weights, the coding tables and the architecture's name and arguments. It
    holds code only if you ask for that. A trial is decoded in a second process, with other
    arithmetic, and a line says whether the bundle's files will decode on other machines.

    Args:
        source: One learned model: a run's folder (which means its `last.pt`), a checkpoint, a
            bundle, `ARCHITECTURE:FILE`, or a zoo model at one quality, as in `zoo:mbt2018:3`.
        out: The file to write: safetensors if its name ends so, and otherwise a torch file. It may
            hold a bundle of the same weights and settings already.
        with_code: Whether to add the source files of your own model, so that the bundle can be sent
            alone. They run only if its reader allows that.
        force: Whether to replace `out`, whatever it holds.
        **keys: How the source is opened.

    Returns:
        The path of the bundle.

    Raises:
        InputError: If the source cannot be opened or is not one learned model, if `out` holds
            something else, if the model's code is not the one that trained it, or if the model
            does not work from its source files alone.
    """
    refuse_unknown(export, keys)
    out = typed_path(out)
    if out.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"{out} is the name of a format that `export` does not write. Name it "
            f"{out.with_suffix('.bundle')}, or {out.with_suffix('.safetensors')}."
        )
    codec = open_one(source, "cpu", keys)
    (output,) = planned([out], force, files_of([codec]))
    write_bundle(codec, output, with_code)
    return out


def open_one(source: str | Path, device: str, keys: SourceKeys) -> Codec:
    """Open a source that is one model, with all its levels."""
    codecs = _open(source, device=device, **opening_arguments(keys))
    if len(codecs) > 1:
        raise InputError(f"{source} is {len(codecs)} codecs, and a bundle holds one. Choose one.")
    return codecs[0]


def _at_levels(codec: Codec, levels: str, text: str) -> Codec:
    if isinstance(codec, VariableRateVideoCodec):
        with blaming(text):
            return codec.scored_at(numbers_of(levels, text))
    if not (isinstance(codec, LearnedCodec) and codec.codes_in_one_call):
        raise InputError(f"{text}: only a variable-rate model has levels. Leave out :{levels}.")
    with blaming(text):
        control = getattr(codec, "control", None) or rate_control(codec.model, {}, trained_so=False)
        numbers = numbers_of(levels, text)
        chosen = VariableRateCodec(codec.model, codec.options, levels=numbers, control=control)
    chosen.origin, chosen.factory = codec.origin, codec.factory
    chosen.objective = codec.objective if isinstance(codec, VariableRateCodec) else None
    return chosen


def is_standard(source: str | Path) -> bool:
    """Return whether a source names a registered codec, and no file or run has that name."""
    path = typed_path(source)
    return str(source) in CODECS and not (os.path.isfile(path) or os.path.exists(path / "run.json"))


def _zoo(text: str, options: dict[str, Any]) -> list[Codec]:
    """Open `NAME:NUMBERS:METRIC`. The numbers are qualities, or a variable-rate model's levels."""
    name, _, rest = text.partition(":")
    listed, _, metric = rest.partition(":")
    name, metric = name.replace("_", "-"), metric or "mse"
    numbers, urls = numbers_of(listed, f"zoo:{text}"), zoo.urls_of(name, metric)
    label = name if metric == "mse" else f"{name} ({metric})"

    def opened(url: str, source: str, **changes: Any) -> Codec:
        codec = load_codec(zoo.fetch(url), name, **options | changes)
        codec.origin = {**codec.origin, "source": source, "label": label}
        return codec

    if isinstance(urls, str):
        task = {"type": "variable_rate", **(options.get("task") or {})}
        # CompressAI's own loader drops this weight, which its models no longer have.
        skip = [*convert(options.get("weights_skip") or [], Names, "weights_skip"), "QuantOffset"]
        codec = opened(urls, f"zoo:{name}", task=task, weights_skip=skip)
        return [_at_levels(codec, listed, f"zoo:{text}") if numbers else codec]
    if unknown := [quality for quality in numbers if quality not in urls]:
        raise InputError(f"{name} has the qualities {min(urls)} to {max(urls)}, not {unknown[0]}.")
    qualities = dict.fromkeys(map(int, numbers or urls))
    codecs = [opened(urls[quality], f"zoo:{name}:{quality}:{metric}") for quality in qualities]
    for quality, each in zip(qualities, codecs, strict=True):
        if isinstance(each, LearnedCodec) and each.codes_in_one_call and not each.objective:
            each.objective = Objective(lmbdas=[ZOO_LAMBDAS[metric][quality - 1]], distortion=metric)
    return codecs
