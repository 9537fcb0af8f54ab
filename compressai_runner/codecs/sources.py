"""Opens a source, such as a run's folder or `webp:20,50`, as one Codec for each rate point."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.exporting import write_bundle
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.opening.flags import TaskKeys, opening_options
from compressai_runner.codecs.learned.opening.loading import load_codec
from compressai_runner.codecs.learned.opening.model_spec import ModelName
from compressai_runner.codecs.learned.opening.zoo import variable_rate_file, zoo_files
from compressai_runner.codecs.learned.rate_control import rate_control
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.codecs.standard import CODECS
from compressai_runner.codecs.standard.registry import numbers_of, standard_codecs
from compressai_runner.config.schema import Names
from compressai_runner.config.signatures import convert
from compressai_runner.media.samples import checked_keys
from compressai_runner.models.weights.architectures import is_registered
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.files import typed_path
from compressai_runner.support.outputs import planned

# Other programs would take a file with such an ending for one of theirs.
_OTHER_FORMATS = {".onnx", ".ort", ".safetensors", ".pt2", ".pte", ".torchscript", ".engine"}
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
    model: ModelName = None,
    pad_multiple: int | None = None,
    pad_min: int | None = None,
    pad_side: str | None = None,
    pad_mode: str | None = None,
    task: TaskKeys = None,
    weights_key: str | None = None,
    weights_skip: Sequence[str] | None = None,
    run_code: bool = False,
    with_code: bool = False,
    channels: int | None = None,
    peak: float | Sequence[float] | str | None = None,
    edited_code: bool = False,
    force: bool = False,
) -> Path:
    """Write a trained codec to a bundle: one file, which `load_bundle` opens.

    The bundle holds the weights, the coding tables and the architecture's name and arguments. It
    holds code only if you ask for that. A trial is decoded in a second process, with other
    arithmetic, and a line says whether the bundle's files will decode on other machines.

    Args:
        source: One learned model: a run's folder (which means its `last.pt`), a checkpoint, a
            bundle, `ARCHITECTURE:FILE`, or a zoo model at one quality, as in `zoo:mbt2018:3`.
        out: The file to write. It may hold a bundle of the same weights and settings already.
        model: The architecture, for a checkpoint that does not record it or that needs your own
            code. It is a registered name, `module.Class`, `file.py:Class`, or a mapping of `type`
            and arguments.
        pad_multiple: The multiple to which an image's sides are padded. By default, the run's own,
            or 64 for a checkpoint from other code. A bundle or a custom task keeps its own.
        pad_min: The least length of a padded side. By default, the run's own, or else the least
            that the model takes.
        pad_side: `centre` or `bottom-right`. By default, the run's own, or else `centre`.
        pad_mode: `zeros`, `edge` or `reflect`. By default, the run's own, or else `zeros`.
        task: Keys to merge over the source's task, such as `{"compress": {"fast": True}}` or
            `{"type": "variable_rate", "rate_values": 4}`. A bundle keeps its own.
        weights_key: The key or prefix of the weights to take, if a checkpoint has several sets.
        weights_skip: Modules or globs to leave out of a checkpoint, if the model lacks them.
        run_code: Whether to run the source files in a bundle that was exported with its code.
        with_code: Whether to add the source files of your own model, so that the bundle can be sent
            alone. They run only if its reader allows that.
        channels: The number of bands, for images that are not RGB. By default, the run's own.
        peak: The largest sample, such as 4095, or the range of signed or float samples, such as
            `[-2000, 3000]` or `[0.0, 1.0]`. By default, the run's own, or else 255.
        edited_code: Whether to take the model's code as it is now, although it was edited after
            the weights were trained. The bundle's label then says so.
        force: Whether to replace `out`, whatever it holds.

    Returns:
        The path of the bundle.

    Raises:
        InputError: If the source cannot be opened or is not one learned model, if `out` holds
            something else, if the model's code is not the one that trained it, or if the model
            does not work from its source files alone.
    """
    out = typed_path(out)
    if out.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"a bundle is a torch file, and {out} is the name of another format, which `export` "
            f"does not write. Name it {out.with_suffix('.bundle')}."
        )
    opening = opening_options(
        task,
        weights_key,
        weights_skip,
        run_code,
        pad_multiple=pad_multiple,
        pad_min=pad_min,
        pad_side=pad_side,
        pad_mode=pad_mode,
        **checked_keys(channels=channels, peak=peak),
    )
    codecs = _open(source, model, device="cpu", edited_code=edited_code, **opening)
    if len(codecs) > 1:
        raise InputError(f"{source} is {len(codecs)} codecs, and a bundle holds one. Choose one.")
    (output,) = planned([out], force, files_of(codecs))
    write_bundle(codecs[0], output, with_code)
    return out


def _at_levels(codec: Codec, levels: str, text: str) -> Codec:
    if not isinstance(codec, LearnedCodec):
        raise InputError(f"{text}: only a variable-rate model has levels. Leave out :{levels}.")
    with blaming(text):
        control = getattr(codec, "control", None) or rate_control(codec.model, {}, trained_so=False)
        numbers = numbers_of(levels, text)
        chosen = VariableRateCodec(codec.model, codec.options, levels=numbers, control=control)
    chosen.origin, chosen.factory = codec.origin, codec.factory
    return chosen


def is_standard(source: str | Path) -> bool:
    """Return whether a source names a registered codec, and no file or run has that name."""
    path = typed_path(source)
    return str(source) in CODECS and not (os.path.isfile(path) or os.path.exists(path / "run.json"))


def _zoo(text: str, options: dict[str, Any]) -> list[Codec]:
    """Open `NAME:NUMBERS:METRIC`. The numbers are qualities, or a variable-rate model's levels."""
    name, _, rest = text.partition(":")
    listed, _, metric = rest.partition(":")
    name, metric, codecs = name.replace("_", "-"), metric or "mse", []
    numbers = numbers_of(listed, f"zoo:{text}")
    label = name if metric == "mse" else f"{name} ({metric})"
    if file := variable_rate_file(name, metric):
        task = {"type": "variable_rate", **(options.get("task") or {})}
        # CompressAI's own loader drops this weight, which its models no longer have.
        skip = [*convert(options.get("weights_skip") or [], Names, "weights_skip"), "QuantOffset"]
        options = options | {"task": task, "weights_skip": skip}
        codec = load_codec(file, name, **options)
        codec.origin = {**codec.origin, "source": f"zoo:{name}", "label": label}
        return [_at_levels(codec, listed, f"zoo:{text}") if numbers else codec]
    for quality, file in zoo_files(name, numbers, metric).items():
        codec = load_codec(file, name, **options)
        codec.origin = {**codec.origin, "source": f"zoo:{name}:{quality}:{metric}", "label": label}
        codecs.append(codec)
    return codecs
