import pytest
import torch
from compressai.models import ScaleHyperprior

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.support.tf32 import without_tf32


def switches():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision


@pytest.mark.parametrize(
    "allow",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
    ids=["function", "older switch", "newer switch", "everywhere"],
)
def test_coding_has_no_tf32_however_the_user_allowed_it(allow, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "none")
    codec, seen = LearnedCodec(ScaleHyperprior(4, 6).eval()), set()
    codec.model.h_s.register_forward_hook(lambda *_: seen.add(switches()))
    with without_tf32():  # which puts this process's own settings back
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cuda.matmul.fp32_precision = "none"
        allow()
        allowed = switches()
        codec.model.update()
        codec.decode(codec.encode(torch.zeros(3, 64, 64, dtype=torch.uint8)).data)
        assert seen == {("ieee", "ieee")} and switches() == allowed
        assert allowed[0] == "tf32"
