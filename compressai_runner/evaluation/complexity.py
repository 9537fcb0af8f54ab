"""What a learned codec costs, counted on a real image."""

from torch import Tensor

from compressai_runner.codecs.learned import LearnedCodec
from compressai_runner.models.complexity import Cost
from compressai_runner.models.statistics import count_parameters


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
    state = [value for value in codec.model.state_dict().values() if isinstance(value, Tensor)]
    work = [cost for name, cost in costs.items() if name != "forward"] or [forward]
    return {
        "parameters": count_parameters(codec.model),
        **{f"kmacs_{name}": cost.macs / area / 1000 for name, cost in costs.items()},
        "peak_memory_bytes": sum(t.nbytes for t in state) + max(c.peak_bytes for c in work),
    }
