"""Writes a codec as a bundle, and tells its author what the bundle's reader will need."""

import functools
import os
from pathlib import Path
from typing import Any

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.formats import bundle_file, bundled_code
from compressai_runner.codecs.learned.formats.bundle import Bundle, loss
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.opening.model_spec import option
from compressai_runner.codecs.second_process import try_bundle
from compressai_runner.config.references import references_in
from compressai_runner.models.weights.architectures import is_registered, stock_models
from compressai_runner.store.checkpoint import storable
from compressai_runner.support.console import plural, say, warn
from compressai_runner.support.environment import expanded
from compressai_runner.support.errors import InputError
from compressai_runner.support.outputs import Output
from compressai_runner.user_code.identity import code_of, model_parts
from compressai_runner.user_code.importing import loaded_file
from compressai_runner.user_code.sources import definition_of
from compressai_runner.user_code.statements import file_of


def write_bundle(codec: Codec, out: Output, with_code: bool = False) -> None:
    """Write a learned codec as a bundle. Other codecs raise InputError."""
    if not isinstance(codec, LearnedCodec) or "task_type" not in vars(type(codec)):
        raise InputError(f"a bundle holds a learned model, not a {type(codec).__name__}.")
    cls = type(codec.model)
    if not codec.writes_bytes:
        warn(
            f"{cls.__name__} has no compress() and decompress(), so `evaluate` will estimate this "
            "bundle's rate, and `encode` will refuse it. Export it again when it has them."
        )
    bundle = bundle_of(codec, with_code)
    spec, imports = bundle.model, (codec.origin.get("config") or {}).get("imports", [])
    needs_code = _is_custom(spec) and not with_code
    out.check(lost := functools.partial(loss, new=bundle))
    modules: list[str] = []
    model = None
    if needs_code:
        modules, model = _readers_options(codec.factory, spec["type"], imports)
    bundle.findings = try_bundle(codec, bundle, modules, model)
    with out.writer(lost) as file:
        bundle_file.write(bundle.content(), file, out.path)
    if bundle.code:
        files = plural(len(bundle.code.files), "source file")
        say(f"The bundle holds {files} of {cls.__name__}. Its reader adds --run-code")
    elif needs_code:
        options = [option("--import", module) for module in modules]
        if model:
            options.append(option("--model", model))
        say(
            f"Without --with-code, a bundle holds no code. Its reader needs that of {cls.__name__},"
            f" and adds {' '.join(options)}"
        )
    if bundle.intra and _is_custom(bundle.intra.model) and not with_code:
        say(f"Its reader also needs {bundle.intra.model['type']}, the intra codec, and --run-code")
    for key, text in dict(references_in(spec)).items():
        say(
            f"The bundle holds {text} for model.{key}, and not its value. Its reader sets that and "
            "adds --run-code, or gives the argument in --model"
        )


def bundle_of(codec: LearnedCodec, with_code: bool) -> Bundle:
    """Describe a codec that was opened from a file, and a video model's intra codec."""
    cls, spec = type(codec.model), dict(codec.origin["model"])
    if stock_models().get(spec["type"].lower(), cls) is not cls:  # registered over a stock name
        spec["type"] = f"{cls.__module__}.{cls.__qualname__}"
    imports = (codec.origin.get("config") or {}).get("imports", [])
    needs_code, digest = _is_custom(spec) and not with_code, codec.origin.get("code")
    has_code, intra = _is_custom(spec) and with_code, getattr(codec, "intra", None)
    return Bundle.of_task(
        storable(codec.task(), "task"),
        model=spec,
        state_dict=storable(codec.model.state_dict(), "model"),
        label=codec.origin.get("label"),
        step=codec.origin.get("step"),
        code=bundled_code.collect(codec.factory, codec.model) if has_code else None,
        config={"imports": [*map(_without_folder, imports)]} if needs_code and imports else None,
        objective=codec.objective,
        code_digest=digest,
        trained_code=code_of(model_parts(codec.model, codec.factory)) if digest else None,
        intra=intra and intra_bundle(intra.codec, with_code),
    )


def intra_bundle(codec: LearnedCodec, with_code: bool) -> Bundle:
    """Describe an intra codec. Its class is named by its file, since no `--model` is for it."""
    bundle, definition = bundle_of(codec, with_code), definition_of(codec.factory)
    if _is_custom(bundle.model) and definition and not with_code:
        bundle.model["type"] = f"{_typed(definition[0])}:{definition[1]}"
    return bundle


def _is_custom(spec: dict[str, Any]) -> bool:
    return spec["type"].lower() not in stock_models()


def _without_folder(module: str) -> str:
    """Drop an absolute path's folders, which mean nothing to a reader."""
    return file.name if (file := Path(module)).is_absolute() else str(file)


def _readers_options(factory: Any, name: str, imports: list[str]) -> tuple[list[str], str | None]:
    """Return the `--import` and `--model` with which a command in this folder finds the model."""
    modules = [_located(expanded(each)) for each in imports]
    if is_registered(name) and not modules:
        modules = [_located(factory.__module__)]
    definition = definition_of(factory)
    if definition and definition[0] != file_of(Path.cwd().joinpath(*name.split(".")[:-1])):
        name = f"{_typed(definition[0])}:{definition[1]}"
    return modules, None if is_registered(name) else name


def _located(module: str) -> str:
    """Return the file of a module that the user wrote and that is loaded, or else `module`."""
    file = loaded_file(module)
    return _typed(file) if file else module


def _typed(file: Path) -> str:
    return os.path.relpath(file) if file.is_relative_to(Path.cwd()) else str(file)
