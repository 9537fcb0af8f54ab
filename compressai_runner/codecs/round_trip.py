"""Compares a model's `compress` and `decompress` with its `forward`, on images of noise."""

import copy
import functools
import re
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from compressai_runner.codecs import leaks
from compressai_runner.codecs.apart import Apart, apart
from compressai_runner.codecs.codec import Codec, LeakError, OtherSymbolsError, WrongOutputError
from compressai_runner.codecs.learned.coding.wavefront import serial_loops
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.trials.clip_estimate import estimate_fault
from compressai_runner.codecs.learned.trials.sizes import Fault, forward_failure, with_least
from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.media.clips.schedule import Group
from compressai_runner.media.padding import Padding
from compressai_runner.media.samples import SampleFormat
from compressai_runner.models.entropy import likelihood_tensors
from compressai_runner.models.faults import explain
from compressai_runner.models.outputs import lacks
from compressai_runner.models.restoring import rescale_activations, restored
from compressai_runner.models.video.interface import method_name
from compressai_runner.models.video.state import differences
from compressai_runner.models.weights.updating import make_codable, update_tables
from compressai_runner.support import rng
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError, RunError, is_out_of_memory

# Two pictures whose mean difference, in 8-bit levels, is above this differ by more than rounding.
_MAX_LEVELS = 0.5
# And two that one decoder makes of one packet, by more than a GPU's kernels vary.
_MAX_DRIFT = 0.01
# From here up, the coder's 16-bit tables and escape codes no longer follow the likelihood.
_RARE_BITS, _ESCAPE_BITS = 10, 36
_BITS_FOR_A_STRING = 96


def coding_faults(codec: LearnedCodec) -> list[Fault]:
    """Code images of noise, and return the faults found in the model's coding.

    This changes the model's weights and tables, which the caller must restore. An estimate that
    cannot be reached raises InputError.
    """
    model = codec.model.eval()
    if not codec.padding.least:  # a run without held-out images has not looked for it
        found = with_least(codec, codec.padding)
        codec.padding = found if isinstance(found, Padding) else codec.padding
    width = codec.padding.length(128)
    size = width + codec.padding.multiple, width  # not square, like most real images
    if failure := forward_failure(codec, *size):
        method = method_name(model, "forward")
        return [Fault(f"{method}() fails on an image of {size[1]}x{size[0]}: {failure.text}")]
    if codec.writes_bytes:
        try:
            make_codable(model)
            update_tables(model)
        except Exception as error:
            return [Fault(f"update() fails: {explain(error, model)}", True, error)]
    elif isinstance(codec, LearnedVideoCodec):
        return [fault] if (fault := estimate_fault(codec)) else []
    faults = _faults(codec, size)
    if any(fault.fatal for fault in faults):
        again = _faults(codec, (codec.padding.length(256),) * 2)
        if not any(fault.fatal for fault in again):
            return [Fault(f"on an image of {size[1]}x{size[0]}, {faults[0].text}")]
    if faults:
        return faults
    with restored([model]):
        with codec.exact():
            noise = codec.model_input(_noise(codec, size, 0))
            rescale_activations(model, lambda: codec.forward(noise))
        leaked = _leaks(pair := _paired(codec))
        faults = leaked or _differences(pair, size, rescaled=True)
    if leaked is None and (leaked := _leaks(_paired(codec))):  # perhaps only our scaling fails
        return leaked
    # Our rescaling may cause an exception, so only a decoder that goes its own way is fatal.
    astray = OtherSymbolsError | LeakError
    return [replace(each, fatal=isinstance(each.cause, astray)) for each in faults]


def _faults(codec: LearnedCodec, size: tuple[int, int]) -> list[Fault]:
    """Return the faults with the weights as they are. A leak would explain any others."""
    faults = _differences(_paired(codec), size, rescaled=False)
    return faults and (_leaks(_paired(codec)) or faults)


def _paired(codec: LearnedCodec) -> Apart:
    # Of the codec's own trials, only that of a serial loop depends on the weights.
    return apart([copy.copy(codec) if serial_loops(codec.model) else codec])[0]


def _leaks(pair: Apart) -> list[Fault] | None:
    """Return the decoder's use of what is not in the file, or None if no trial decoded."""
    try:
        return [] if pair.check() else None
    except LeakError as error:
        return [Fault(str(error), True, error)]


def _differences(pair: Apart, size: tuple[int, int], rescaled: bool) -> list[Fault]:
    """Return faults only if two images both show some, since one may round badly by chance."""
    attempt = _attempt if pair.codes_in_one_call else _attempt_clip
    first = attempt(pair, _noise(pair.codec, size, 0), rescaled)
    return first and attempt(pair, _noise(pair.codec, size, 1), rescaled)


def _noise(codec: Codec, size: tuple[int, int], seed: int) -> Tensor:
    generator, samples = torch.Generator().manual_seed(seed), codec.medium.samples
    shape = samples.channels, *size
    return torch.randint(samples.peak + 1, shape, generator=generator, dtype=samples.dtype)


def _attempt(codec: Apart, pixels: Tensor, rescaled: bool) -> list[Fault]:
    with codec.exact():
        output = codec.forward(codec.model_input(pixels))
    if (missing := lacks(output)) and not codec.writes_bytes:
        return [
            Fault(f"it has no compress(), and forward() returns no '{missing}' to score.", True)
        ]
    likelihoods = likelihood_tensors(output.get("likelihoods", {}))
    for name, p in likelihoods.items():
        if not ((p > 0) & (p <= 1.001)).all():  # which our own scaling may have brought about
            text = f"its likelihoods '{name}' range from {p.min():.3g} to {p.max():.3g}. "
            return [] if rescaled else [Fault(f"{text}They must be probabilities, above zero.")]
    picture = codec.pixels_of(output, *pixels.shape[1:]) if "x_hat" in output else None
    if not codec.writes_bytes:
        return _randomness(codec, pixels, picture)
    method = "compress"
    try:
        data = codec.encode(pixels).data
        method = "decompress"
        decoded = codec.decode(data)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        diverges = rescaled and isinstance(error, RunError)  # a recursion, by our scaling
        failures = [] if diverges else [_failure(method, error, codec)]
        return _randomness(codec, pixels, picture) or failures
    faults = _rate_faults(container.strings_in(container.unpack(data).strings), likelihoods)
    distance = 0 if picture is None else _distance(codec.medium.samples, picture, decoded)
    if distance <= _MAX_LEVELS:  # which also shows that `forward` repeats itself
        return faults
    if random := _randomness(codec, pixels, picture):
        return random
    if not _codes_as_compressai(codec.model):
        faults.append(_other_picture(distance))
    return faults


def _other_picture(distance: float) -> Fault:
    return Fault(
        f"decompress() does not give back the picture of forward(): they differ by "
        f"{distance:.1f} of 255 levels on average. Either forward() and compress() quantise "
        "differently (about other means, or with another step), or decompress() leaves out "
        "something that forward() does. Real PSNR will differ from validation's."
    )


def _attempt_clip(pair: Apart, pixels: Tensor, rescaled: bool) -> list[Fault]:
    """Return the faults of the first group of frames that shows any, in a video model's words."""
    faults = _clip_faults(pair, pixels, rescaled)
    usual = r"\b(forward|compress|decompress)\(\)"
    return [replace(each, text=re.sub(usual, r"\1_frame()", each.text)) for each in faults]


def _clip_faults(pair: Apart, pixels: Tensor, rescaled: bool) -> list[Fault]:
    """Code a clip. States may differ, so long as the encoder's decodes as the decoder's does."""
    codec, reader = cast(tuple[LearnedVideoCodec, ...], (pair.codec, pair.reader))
    encoders, decoders, found = None, None, list[Fault]()
    for x, group in codec.trial_clip(pixels):
        size, method, lent = (x.shape[2], x.shape[3]), "compress", None
        unlike = differences(encoders, decoders)
        try:
            encoded, after = codec.encode_group(x, size, group, encoders)
            decode = functools.partial(reader.decode_group, encoded.data, size, group)
            method, lent = "decompress", unlike and leaks.attempt(reader, decode, encoders)
            with rng.preserved(reader.device):
                pictures, decoded = decode(decoders)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if lent:
                return [_drift(unlike, group)]
            diverges = rescaled and isinstance(error, RunError)
            return found if diverges else [_failure(method, error, pair)]
        if lent and 255 * (lent[0] - pictures).abs().mean() > _MAX_DRIFT:
            return [_drift(unlike, group)]
        if not (found or (group.is_intra and codec.intra)):
            found = _unlike_forward(codec, x, decoders, encoded.data, pictures)
        encoders, decoders = after, decoded
    return found


def _drift(names: list[str], group: Group) -> Fault:
    text = (
        f"its encoder and its decoder drift apart: after frame {group.start - 1}, they differ in "
        f"{listed(names)}. compress() must return the state that decompress() does, made only of "
        "what has been quantised."
    )
    return Fault(text, True, LeakError(text))


def _unlike_forward(
    codec: LearnedVideoCodec, x: Tensor, state: Any, data: bytes, pictures: Tensor
) -> list[Fault]:
    """Compare a packet with what `forward_frame` makes of the same frames and state."""
    pixel_range = codec.arguments.pixel_range
    with codec.exact():  # its state may have another form than a decoder's
        output = (
            leaks.attempt(codec, codec.forward_group, pixel_range.to_model(x)[None], state) or {}
        )
    strings = container.strings_in(container.unpack(data).strings)
    faults = _rate_faults(strings, likelihood_tensors(output.get("likelihoods", {})))
    if "x_hat" in output:
        distance = 255 * (pixel_range.picture(output["x_hat"][0]) - pictures).abs().mean().item()
        if distance > _MAX_LEVELS:
            faults.append(_other_picture(distance))
    return faults


def _randomness(codec: Apart, pixels: Tensor, picture: Tensor | None) -> list[Fault]:
    """Return a fault if `forward` does not give this picture again."""
    if picture is None:
        return []
    with codec.exact():
        again = codec.pixels_of(codec.forward(codec.model_input(pixels)), *pixels.shape[1:])
    if _distance(codec.medium.samples, picture, again) <= _MAX_LEVELS:
        return []
    text = "forward() gives another picture at each call, even after eval(). If it adds noise, "
    text += "let it round unless self.training."
    if codec.arguments.of("forward"):
        text += " Or, if task.forward asks for noise, undo that in task.eval_forward."
    return [Fault(text)]


def _distance(samples: SampleFormat, first: Tensor, second: Tensor) -> float:
    return samples.in_8_bit_levels(first.int() - second).abs().mean().item()


def _failure(method: str, error: Exception, codec: Apart) -> Fault:
    if isinstance(error, OtherSymbolsError):
        text = error.MODELS_FAULT
    elif isinstance(error, LeakError):
        text = str(error)
    elif isinstance(error, InputError | RunError) and not error.__cause__:
        text = str(error) if isinstance(error, WrongOutputError) else f"{method}() fails: {error}"
    else:
        ran: Any = codec.reader if method == "decompress" else codec
        text = f"{method}() fails: {explain(error.__cause__ or error, ran.model)}"
    return Fault(text, True, error)


def _rate_faults(strings: list[bytes], likelihoods: dict[str, Tensor]) -> list[Fault]:
    """Return a fault if the number of bytes is far from what the likelihoods predict.

    The bounds allow for a scale's rounding to the table, and for the cost of rare symbols.
    """
    if not likelihoods:
        return []
    bits = torch.cat([-p.log2().flatten() for p in likelihoods.values()])
    least = 0.7 * bits.clamp(max=_RARE_BITS).sum()
    most = (1.25 * bits + bits.clamp(max=0.1) + 0.002).where(bits < _RARE_BITS, _ESCAPE_BITS).sum()
    real = sum(map(len, strings))
    if not strings or least <= 8 * real <= most + _BITS_FOR_A_STRING * len(strings):
        return []
    text = (
        f"compress() writes {real:,} bytes, where the likelihoods of forward() "
        f"({', '.join(likelihoods)}) predict {bits.sum() / 8:,.0f}. Either the two quantise or "
        "model the latents differently, or one leaves a latent out. The real rate will differ "
        "from the one that training lowers."
    )
    return [Fault(text)]


def _codes_as_compressai(model: Any) -> bool:
    """Return whether `forward`, `compress` and `decompress` are all CompressAI's own.

    Its raster-scan models round about zero in `forward` but about the means when they code, so
    their two pictures differ.
    """
    methods = (model.forward, model.compress, model.decompress)
    return all(getattr(each, "__module__", "").startswith("compressai.") for each in methods)
