import re

import pytest
import torch
from compressai.models import ScaleHyperprior
from helpers import assert_identical
from torch import nn

from compressai_runner import InputError
from compressai_runner.models.entropy import float32_entropy_models
from compressai_runner.models.statistics import count_parameters
from compressai_runner.models.weights import export_weights, load_weights

SINGULAR = {"matrices": "matrix", "biases": "bias", "factors": "factor"}
SPELLINGS = {
    "today": lambda key: key,
    "wrapped": lambda key: f"module._orig_mod.{key}",
    "lists": lambda key: re.sub(r"\.(matrices|biases|factors)", r"._\1", key),
    "numbered": lambda key: re.sub(
        r"\.(matrices|biases|factors)\.", lambda m: f"._{SINGULAR[m[1]]}", key
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_weights_load_in_any_spelling_and_into_an_updated_model(spelling):
    source, target = ScaleHyperprior(4, 6), ScaleHyperprior(4, 6)
    target.update()
    weights = {SPELLINGS[spelling](key): value for key, value in source.state_dict().items()}
    load_weights(target, weights, "file")
    assert_identical(target.state_dict(), source.state_dict())


def test_weights_that_do_not_fit_are_listed():
    with pytest.raises(InputError, match=r"of another shape: .*\[4, 1, 3\] for \[5, 1, 3\]"):
        load_weights(ScaleHyperprior(5, 6), ScaleHyperprior(4, 6).state_dict(), "file")
    with pytest.raises(InputError, match="1 missing: bias"):
        load_weights(nn.Linear(1, 1), {"weight": torch.ones(1, 1)}, "file")


def test_exported_weights_cannot_code_with_stale_tables():
    trained, fresh = ScaleHyperprior(4, 6), ScaleHyperprior(4, 6)
    trained.update()
    fresh.load_state_dict(export_weights(trained))
    assert fresh.update()  # without force, it does nothing to a model that has tables


def test_the_parameter_count_is_the_published_one():
    assert count_parameters(ScaleHyperprior(128, 192)) == 5_075_843


def test_entropy_models_stay_in_float32_under_autocast():
    model = ScaleHyperprior(4, 6).eval()
    y, scales = (
        torch.full((1, 6, 2, 2), 256.0).bfloat16(),
        torch.full((1, 6, 2, 2), 256.0).bfloat16(),
    )
    with float32_entropy_models([model], "cpu"), torch.autocast("cpu", torch.bfloat16):
        likelihood = model.gaussian_conditional(y, scales)[1]
    exact = torch.e**-0.5 / (256 * (2 * torch.pi) ** 0.5)
    assert likelihood.mean().item() == pytest.approx(exact, rel=1e-3)
    assert model.gaussian_conditional(y, scales)[1].mean().item() != pytest.approx(exact, rel=1e-2)
