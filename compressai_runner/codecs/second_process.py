"""Tries a new bundle as its reader will use it: in another process, with other arithmetic."""

import contextlib
import copy
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from compressai_runner.codecs.apart import apart
from compressai_runner.codecs.codec import UndecodableError, WrongOutputError
from compressai_runner.codecs.learned.coding.margin import MARGIN
from compressai_runner.codecs.learned.formats.bundle import Bundle
from compressai_runner.codecs.learned.formats.findings import Findings
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.opening.loading import load_bundle
from compressai_runner.media.folders import list_images
from compressai_runner.media.images.reading import read_image
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError, RunError, cause_of
from compressai_runner.support.files import atomic_writer
from compressai_runner.user_code.importing import import_object, search_in

#: Keeps torch, oneDNN and MKL from the vector instructions and threads that they would choose.
OTHER_ARITHMETIC = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
_SIDE = 256
# A mean difference above this, in 8-bit levels, is more than the rounding of the synthesis.
_MAX_LEVELS = 0.1
_NOT_KNOWN = "it is not known whether files from this bundle will decode on other machines"


def try_bundle(
    codec: LearnedCodec, bundle: Bundle, imports: list[str], model: str | None
) -> Findings | None:
    """Code a photo here and decode it there, and say whether other machines will decode.

    `imports` and `model` are the options with which a reader finds the model's code. Returns the
    trials' findings, if the other process decoded with them. Raises InputError if `Apart.check`
    refuses the model, or if the bundle holds code and does not work with that alone.
    """
    codec, name = copy.copy(codec).using("portable"), type(codec.model).__name__
    codec.warns_if_unchecked = True
    (pair,) = apart([codec])
    pair.check()
    reader = cast(LearnedCodec, pair.reader)
    files, here = _code_here(codec, reader) if codec.scheme.float64 else ([], {})
    if not (files or bundle.code):
        return None
    bundle = bundle.model_copy(update={"findings": codec.findings()})
    there = _in_second_process(bundle, {"files": files, "imports": imports, "model": model})
    if "failure" in there and bundle.code:
        raise InputError(
            f"with only its code, the bundle would not work: {there['failure']}\n--with-code takes "
            "the Python files that the model's `import` statements name, and no others. Export "
            "it without that flag, and send the repository too."
        )
    if "failure" in there:
        warn(f"{_NOT_KNOWN}, since a new process fails: {there['failure']}")
    elif files and (fault := _fault(here, there)):
        warn(
            f"files from {name} may not decode on other machines. Under other arithmetic, {fault}. "
            "docs/limits.md lists the causes, under 'Coded files'."
        )
    elif files and not reader.warns_if_unchecked:  # it has warned of the model's own coder
        say("One trial decoded under other arithmetic. With that coder, other files may not")
    elif files:
        moved = f"{_largest_difference(here, there):.0e}".replace("0e+00", "0")
        say(
            "Files from this bundle will decode on other machines. In a trial under other "
            f"arithmetic, values moved by {moved}, and the margin is {MARGIN:.0e}"
        )
    return bundle.findings if "pixels" in there else None


def _code_here(codec: LearnedCodec, reader: LearnedCodec) -> tuple[list[bytes], dict[str, Tensor]]:
    root, names, _ = list_images("sample:test", "infer")
    pixels = read_image(root / names[0]).pixels[:, :_SIDE, _SIDE // 2 : _SIDE // 2 + _SIDE]
    try:
        files = codec.encode_trial(codec.medium.samples.from_photo(pixels))
        return files, _decoded(reader, files)
    except WrongOutputError:  # which no other image would get past
        raise
    except (InputError, RunError) as error:
        warn(f"{_NOT_KNOWN}, since a trial fails here: {error}")
        return [], {}


def _decoded(codec: LearnedCodec, files: list[bytes]) -> dict[str, Tensor]:
    """Decode a trial, and return its pixels and all the values that the decoder decided on."""
    codec.prepare_coding()
    codec.decisions = [torch.zeros(1, dtype=torch.float64)]
    pixels = codec.medium.samples.in_8_bit_levels(codec.decode_trial(files))
    return {"pixels": pixels, "values": torch.cat(codec.decisions)}


def _fault(here: dict[str, Tensor], there: dict[str, Any]) -> str | None:
    if "pixels" not in there or here["values"].shape != there["values"].shape:
        return "a trial did not decode"
    if (levels := (here["pixels"] - there["pixels"]).abs().mean()) > _MAX_LEVELS:
        return f"a trial's picture changed by {levels:.1f} levels on average"
    if not (moved := _largest_difference(here, there)) < MARGIN / 10:
        return f"a trial's values moved by {moved:.0e}, and files keep a margin of {MARGIN:.0e}"
    return None


def _largest_difference(here: dict[str, Tensor], there: dict[str, Tensor]) -> float:
    return (here["values"] - there["values"]).abs().max().item()


def _in_second_process(bundle: Bundle, job: dict[str, Any]) -> dict[str, Any]:
    """Run `main`. For a bundle with code it starts in an empty folder, to find nothing else.

    Reading a model's imports does not show the files that it opens, or imports by a computed name.
    """
    with tempfile.TemporaryDirectory() as folder:
        job = job | {"files": list(map(bytearray, job["files"]))}
        for name, content in {"trial.bundle": bundle.content(), "job.pt": job}.items():
            with atomic_writer(Path(folder, name)) as file:
                torch.save(content, file)
        done = subprocess.run(
            [sys.executable, "-c", f"from {__name__} import main; main()", folder],
            cwd=folder if bundle.code else None,
            env=os.environ | OTHER_ARITHMETIC,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if not done.returncode:
            return torch.load(Path(folder, "outcome.pt"), weights_only=True)
    cause = done.stderr.strip().rpartition("\n")[2].replace(f"{folder}/trial.bundle", "the bundle")
    return {"failure": cause or f"it ended with {done.returncode}"}


def main() -> None:
    """Open the bundle in the folder that the command line names, and decode the trial there."""
    folder, outcome = Path(sys.argv[1]), {}
    job = torch.load(folder / "job.pt", weights_only=True)
    try:
        for module in job["imports"]:
            search_in(Path.cwd())
            import_object(module, "--import")
        codec = load_bundle(
            folder / "trial.bundle", model=job["model"], device="cpu", run_code=True
        )
        assert isinstance(codec, LearnedCodec)
        if job["files"]:
            with contextlib.suppress(UndecodableError):
                outcome = _decoded(codec, list(map(bytes, job["files"])))
        samples = codec.medium.samples
        gray = samples.quantize(torch.full((samples.channels, 64, 64), 0.5))
        if not codec.writes_bytes:
            codec.estimate(gray)
        elif outcome:
            codec.encode_trial(gray)
        else:
            codec.decode_trial(codec.encode_trial(gray))
    except Exception as error:
        sys.exit(cause_of(error).replace("\n", " "))
    torch.save(outcome, folder / "outcome.pt")
