"""What a learned codec costs, counted on a real image."""

from typing import Any

from torch import Tensor

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.media.clips.reading import Clip
from compressai_runner.media.images.picture import Picture
from compressai_runner.media.padding import padded
from compressai_runner.models.complexity import Cost
from compressai_runner.models.statistics import count_parameters
from compressai_runner.scoring.jobs import Subject
from compressai_runner.support.console import warn
from compressai_runner.support.errors import RunError, describe, is_out_of_memory


def complexity_on(subject: Picture | Clip, codec: Codec) -> dict[str, float]:
    """Empty for a codec that is not learned, or whose work cannot be counted."""
    try:
        if isinstance(codec, LearnedVideoCodec) and isinstance(subject, Clip):
            return video_complexity(codec, subject)
        if isinstance(codec, LearnedCodec) and isinstance(subject, Picture):
            return complexity(codec, subject.pixels)
    except Exception as error:  # if the model itself is at fault, its rows will say so
        if is_out_of_memory(error):
            raise
        if not isinstance(error, RunError):
            warn(f"the complexity is left out: {describe(error)}")
    return {}


def size_label(subject: Subject | Picture) -> str:
    return f"{subject.width}x{subject.height}"


def complexity_settings(found: dict[str, float] | None, size: str) -> dict[str, Any]:
    """As a result's point holds it. The journal reuses a count by its `size_label`."""
    return {"complexity": found, "complexity_size": size} if found else {}


def complexity(codec: LearnedCodec, pixels: Tensor) -> dict[str, float]:
    """Runs `compress` and `decompress` themselves, so context models count as they really work."""
    area = codec.model_input(pixels)[0, 0].numel()
    with Cost() as forward:
        codec.estimate(pixels)
    costs = {"forward": forward}
    if codec.writes_bytes:
        codec.prepare()
        with Cost() as costs["encoder"]:
            data = codec.encode(pixels).data
        with Cost() as costs["decoder"]:
            codec.decode(data)
    return _figures(codec, costs, area)


def video_complexity(codec: LearnedVideoCodec, clip: Clip) -> dict[str, float]:
    """Of the clip's second frame, which is an inter frame unless all are intra."""
    codec.prepare()
    encode, decode = codec.encoder(clip.form), codec.decoder(clip.form)
    costs = {}
    for planes in clip.frames(stop=2):
        with Cost() as costs["encoder"]:
            data = encode(planes).data
        with Cost() as costs["decoder"]:
            decode(data)
    area = padded(clip.width, codec.pad_multiple) * padded(clip.height, codec.pad_multiple)
    return _figures(codec, costs, area)


def _figures(codec: LearnedCodec, costs: dict[str, Cost], area: int) -> dict[str, float]:
    state = [value for value in codec.model.state_dict().values() if isinstance(value, Tensor)]
    work = [cost for name, cost in costs.items() if name != "forward"] or [costs["forward"]]
    return {
        "parameters": count_parameters(codec.model),
        **{f"kmacs_{name}": cost.macs / area / 1000 for name, cost in costs.items()},
        "peak_memory_bytes": sum(t.nbytes for t in state) + max(c.peak_bytes for c in work),
    }
