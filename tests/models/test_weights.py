import re

import pytest
import torch
from compressai.models import ScaleHyperprior
from helpers import assert_identical
from torch import nn

from compressai_runner import InputError
from compressai_runner.models.entropy import float32_entropy_models
from compressai_runner.models.statistics import count_parameters
from compressai_runner.models.weights.state_dicts import export_weights, load_weights, overwrite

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


def test_a_model_with_old_key_names_or_a_compiled_part_takes_todays_weights():
    def layer():
        made = nn.Module()
        made._matrix0, made._bias0 = (nn.Parameter(torch.zeros(2)) for _ in range(2))
        return made

    model = nn.ModuleDict({"prior": layer(), "g_a": nn.Linear(1, 1, bias=False)})
    keys = {"prior.matrices.0": [2], "prior.biases.0": [2], "g_a._orig_mod.weight": [1, 1]}
    load_weights(model, {key: torch.ones(shape) for key, shape in keys.items()}, "file")
    assert all((p == 1).all() for p in model.parameters())


def test_tables_of_any_name_change_size_and_other_buffers_do_not():
    def model(**buffers):
        made = nn.Module()
        for name, value in buffers.items():
            made.register_buffer(name, value)
        return made

    target, table = model(cdf_y=torch.Tensor()), torch.arange(6, dtype=torch.int32)
    for size in (4, 6, 0):
        load_weights(target, {"cdf_y": table[:size]}, "file")
        assert_identical(target.cdf_y, table[:size])
    overwrite(target, {"cdf_y": table})  # as early stopping does, after an update
    assert_identical(target.cdf_y, table)
    with pytest.raises(InputError, match=r"index \[6\] for \[4\]"):
        load_weights(model(index=table[:4]), {"index": table}, "file")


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
