"""The rule that tells a blow-up from the ups and downs of a healthy loss."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressai_runner.curves.of_runs.ruin import reading_of
from compressai_runner.training.guard.history import History

PATIENCE = 20


def alarm(steps, factor=None):
    """The step at which the rule gives the alarm for these (lambda, mse, bpp), or None."""
    history = History()
    for step, (lmbda, mse, bpp) in enumerate(steps, 1):
        metrics = {"loss": bpp + lmbda * 255**2 * mse, "mse": mse, "bpp_noisy": bpp}
        history.add_step(step, reading_of(metrics), factor)
        if history.excess >= PATIENCE:
            return step
    return None


def steady(count, lmbda=0.01, mse=1e-3, bpp=0.5, seed=0):
    chance = random.Random(seed)
    return [(lmbda, mse * chance.lognormvariate(0, 0.4), bpp) for _ in range(count)]


@given(st.integers(1, 400), st.floats(3, 30), st.integers(0, 99))
def test_a_blow_up_is_found_as_soon_as_it_has_lasted_wherever_it_starts(start, digits, seed):
    steps = steady(start, seed=seed) + steady(200, mse=1e-3 * 10**digits, seed=seed)
    assert alarm(steps) == start + PATIENCE


@given(st.integers(1, 300), st.integers(1, PATIENCE - 1), st.floats(1, 30))
def test_a_spike_that_passes_is_let_pass(start, length, digits):
    assert alarm(steady(start) + steady(length, mse=1e-3 * 10**digits) + steady(200)) is None


@given(st.floats(1e-3, 1e3), st.integers(1, 300))
def test_another_lambda_in_mid_run_is_no_divergence_and_hides_no_later_one(ratio, start):
    steps = steady(start) + steady(300, lmbda=0.01 * ratio)
    assert alarm(steps) is None
    assert alarm(steps + steady(60, lmbda=0.01 * ratio, mse=10)) == len(steps) + PATIENCE


@pytest.mark.parametrize("levels", [2, 8, 64])
def test_levels_whose_lambdas_are_a_hundred_times_apart_are_no_divergence(levels):
    chance = random.Random(levels)
    gains = [100 ** (chance.randrange(levels) / (levels - 1)) for _ in range(20_000)]
    steps = [(0.0018 * gain, 2e-3 / gain**0.6, 0.15 * gain**0.45) for gain in gains]
    assert alarm(steps) is None
    assert alarm(steps + [(lmbda, 0.2, bpp) for lmbda, _, bpp in steps[:100]]) is not None


def test_a_ruined_entropy_model_and_a_slow_rise_are_found_too():
    assert alarm(steady(200) + steady(100, bpp=20)) == 220
    assert alarm(steady(200) + [(0.01, 1e-3 * 1.002**n, 0.5) for n in range(2000)]) is not None


def test_the_factor_sets_what_counts():
    steps = steady(200) + [(0.01, 0.03, 0.5)] * 100
    assert alarm(steps) == 220 and alarm(steps, factor=30) is None


def test_a_loss_that_is_not_positive_is_not_judged_by_ratios():
    history = History()
    for step, loss in enumerate([-1.0] * 100 + [0.001, -0.001] * 50 + [5.0] * 49, 1):
        history.add_step(step, [loss], None)
    assert not history.excess


def test_validation_may_rise_slowly_but_not_jump():
    history = History()
    for epoch in range(1, 20):
        history.add_validation(
            epoch, reading_of({"loss": 1.5**epoch, "psnr": 40 - 2 * epoch}), None
        )
    assert not history.excess
    history.add_validation(20, reading_of({"loss": 190_000, "psnr": -20}), None)
    history.add_validation(21, reading_of({"loss": math.nan, "psnr": math.nan}), None)
    assert history.excess == 2
    assert history.describe("valid", 21) == "valid.loss rose from 2217 to 1.9e+05 in steps 20 to 21"
