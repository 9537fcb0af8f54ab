"""A model without `compress` is scored only on an estimate that a decoder could reach."""

from pathlib import Path

import pytest
import torch
from coding import photo, save
from compressai.layers import MaskedConv2d
from compressai.models import JointAutoregressiveHierarchicalPriors, MeanScaleHyperprior
from compressai.ops import quantize_ste
from compressai.registry import MODELS
from torch import nn

from compressai_runner import ImageTask, InputError, evaluate
from compressai_runner.codecs.learned.trials import causality
from compressai_runner.tasks.checks.plan import Plan

ITSELF, EACH_OTHER = "distribution depends on that latent", "each depend on the other"


class Masked(JointAutoregressiveHierarchicalPriors):
    compress = decompress = None

    def __init__(self, mask="A"):
        super().__init__(6, 6)
        self.context_prediction = MaskedConv2d(6, 12, 5, padding=2, mask_type=mask)


class ByChannels(MeanScaleHyperprior):
    """Two slices. It rounds the hyper-latent by itself, and gives the bottleneck a copy."""

    compress = decompress = None

    def __init__(self, seen=3, pays_for_z=True):
        super().__init__(6, 6)
        self.seen, self.pays_for_z, self.context = seen, pays_for_z, nn.Conv2d(seen, 6, 1)

    def forward(self, x):
        y = self.g_a(x)
        z = self.h_a(y)
        first, second = self.h_s(quantize_ste(z)).chunk(2, 1)
        second = second + self.context(y.round()[:, : self.seen])
        pairs = zip(y.chunk(2, 1), (first, second), strict=True)
        found = [self.gaussian_conditional(part, *p.chunk(2, 1))[1] for part, p in pairs]
        found += [self.z_likelihoods(z)] if self.pays_for_z else []
        return {"x_hat": self.g_s(quantize_ste(y)), "likelihoods": found}

    def z_likelihoods(self, z):
        return self.entropy_bottleneck(1.0 * z)[1]


class FixedLengthZ(ByChannels):
    def z_likelihoods(self, z):
        return torch.full_like(z, 1 / 256)


class TwoPasses(MeanScaleHyperprior):
    """A checkerboard, which computes all likelihoods in each pass and keeps half of them."""

    compress = decompress = None

    def __init__(self, hides=True):
        super().__init__(6, 6)
        self.hides, self.context = hides, nn.Conv2d(6, 12, 3, padding=1)

    def forward(self, x):
        y = self.g_a(x)
        z_hat, of_z = self.entropy_bottleneck(self.h_a(y))
        hyper, side = self.h_s(z_hat), torch.arange(y.shape[-1])
        anchors = (side + side[:, None]) % 2 == 0
        y_hat, first = self.gaussian_conditional(y, *hyper.chunk(2, 1))
        context = self.context(y_hat * anchors if self.hides else y_hat)
        second = self.gaussian_conditional(y, *(hyper + context).chunk(2, 1))[1]
        return {"x_hat": self.g_s(y_hat), "likelihoods": [first.where(anchors, second), of_z]}


def all_neighbours():
    model = Masked()
    model.context_prediction.mask.fill_(1)[..., 2, 2] = 0
    return model


def scored(model):
    return evaluate(ImageTask(model.eval()).codec(), save(photo(), Path("a.png")))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Masked("B"), ITSELF),
        (lambda: ByChannels(seen=6), ITSELF),
        (lambda: ByChannels(pays_for_z=False), ITSELF),
        (lambda: TwoPasses(hides=False), ITSELF),
        (all_neighbours, EACH_OTHER),
    ],
)
def test_an_estimate_that_no_decoder_could_reach_is_refused(build, cause):
    with pytest.raises(InputError, match=cause):
        scored(build())


def test_it_is_refused_before_training_even_without_an_inference_loader():
    with pytest.raises(InputError, match=f"Masked: in gaussian_conditional, a latent's {ITSELF}"):
        ImageTask(Masked("B")).check_model(Plan({}, False, None))


@pytest.mark.parametrize("cls", [Masked, ByChannels, TwoPasses, FixedLengthZ])
def test_an_honest_estimate_is_scored(cls):
    assert scored(cls())["protocol"]["rate"] == "estimate"


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("bmshj2018-hyperprior", {"N": 6, "M": 8}),
        ("cheng2020-anchor-checkerboard", {"N": 6}),
        ("elic2022-official", {"N": 6, "M": 8, "groups": [2, 6]}),
    ],
)
def test_compressais_own_contexts_are_followed_and_found_sound(name, sizes):
    codec = ImageTask(MODELS[name](**sizes).eval()).codec()
    calls = causality._counted_calls(codec)
    assert calls and causality._fault(calls) is None
