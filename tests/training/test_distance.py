"""The measure of the speed-ups' check, and the noise that both of its sides get."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressai_runner.support.console import percent
from compressai_runner.training.step.distance import Distance, Tolerance, relative_errors
from compressai_runner.training.step.same_noise import SameNoise


@given(st.integers(0, 2**31), st.floats(1e-3, 10), st.sampled_from([1e-8, 1, 1e8]))
def test_a_layers_error_is_that_of_its_tensors_as_one_vector_at_any_scale(seed, size, scale):
    random = np.random.default_rng(seed)
    exact, error = random.normal(size=(2, 10))
    named = (
        [("a.weight", torch.tensor(scale * v[:7])), ("a.bias", torch.tensor(scale * v[7:]))]
        for v in (exact + size * error, exact)
    )
    expected = size * np.linalg.norm(error) / np.linalg.norm(exact)
    assert relative_errors(*named) == {"a": pytest.approx(expected, rel=1e-3)}


def test_a_small_layer_counts_as_much_as_a_large_one_unless_it_is_mere_rounding():
    sizes = {"large": 1e3, "small": 0.1, "rounding": 1e-9}
    expected = [(name, torch.tensor([size])) for name, size in sizes.items()]
    errors = relative_errors([(name, 2 * tensor) for name, tensor in expected], expected)
    assert errors == pytest.approx({"large": 1, "small": 1, "rounding": 1e-6}, rel=1e-3)


def test_a_nan_on_one_side_is_never_within_a_tolerance():
    errors = relative_errors([("a", torch.tensor([math.nan]))], [("a", torch.ones(1))])
    assert "a is not finite" in Tolerance(1e9, 1e9).excess(Distance(0, errors))


@pytest.mark.parametrize(
    ("share", "text"), [(0, "0%"), (0.1, "10%"), (2.184, "218%"), (1.234e-7, "0.000012%")]
)
def test_a_share_is_written_out(share, text):
    assert percent(share) == text


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.empty_like(x).uniform_(-0.5, 0.5),
        torch.randn_like,
        lambda x: torch.rand(x.shape, dtype=x.dtype),
        lambda x: torch.nn.functional.dropout(x, 0.5),
    ],
)
def test_the_noise_is_the_same_in_any_precision_and_layout(draw):
    x = torch.ones(2, 8, 5, 5)
    torch.manual_seed(0)
    expected = draw(x)
    torch.manual_seed(0)
    with SameNoise():
        found = draw(x.to(torch.bfloat16, memory_format=torch.channels_last))
    assert torch.equal(found, expected.bfloat16())
