"""A replay runs no Python. Whatever it would freeze is caught, and training goes on without it."""

import itertools
import random

import numpy as np
import pytest
import torch
from helpers import (
    ADAM,
    Crash,
    CrashAfter,
    assert_alike,
    assert_identical,
    checkpoint,
    record,
    replays,
    rows,
)

from compressai_runner import ImageTask
from compressai_runner.training.step import built_in as step
from compressai_runner.training.step.cuda_graph import CudaGraphs

pytestmark = pytest.mark.usefixtures("gpu")

NO_GRAPH = "no CUDA graph for the forward and backward pass: "
STEPS = 7


def weighted_by(draw):
    """A task whose loss has a weight that Python supplies at each call."""

    class Weighted(ImageTask):
        def loss(self, batch):
            metrics, weight = super().loss(batch), draw()
            scaled = metrics["loss"] * weight
            return metrics | {"loss": scaled, "weight": torch.ones_like(scaled) * weight}

        def check(self, loaders):
            return {}

    return Weighted


def from_numpy():
    generator = np.random.default_rng(0)
    return lambda: int(generator.integers(1, 7))


def from_python():
    generator = random.Random(0)
    return lambda: generator.randint(1, 6)


def from_an_iterator():
    weights = itertools.cycle([6, 5, 3, 3, 1, 1])
    return lambda: next(weights)


def from_a_generator_function():
    weights = (1 + n // 5 for n in itertools.count())  # it changes only after the first checks
    return lambda: next(weights)


def from_a_closure():
    calls = 0

    def draw():
        nonlocal calls
        calls += 1
        return 1 + calls // 5

    return draw


def from_an_array():
    count = np.zeros(1)
    return lambda: float(np.add(count, 1, out=count)[0])


def from_a_tensor_on_the_host():
    count = torch.zeros(())
    return lambda: float(count.add_(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        *(from_numpy, from_python, from_an_iterator, from_a_generator_function),
        *(from_a_closure, from_an_array, from_a_tensor_on_the_host),
    ],
)
def test_what_a_step_changes_in_python_is_neither_frozen_nor_used_up_by_checks(fit, capsys, source):
    runner = fit(task=weighted_by(source()), logdir="run", steps=STEPS, **ADAM)
    draw = source()
    assert [row["weight"] for row in rows("run", per="step")] == [draw() for _ in range(STEPS)]
    assert NO_GRAPH in capsys.readouterr().out and replays(runner) == (0, STEPS - 3)
    used = record("run")["engine"]
    assert (used["fast_layers"], used["graph"], used["update_graph"]) == (True, False, True)


@pytest.mark.slow
@pytest.mark.parametrize("holder", [np.ones(1), torch.ones(1), [1.0]], ids=type)
def test_what_a_callback_changes_unseen_is_caught_at_the_next_check(
    fit, capsys, monkeypatch, holder
):
    class Anneal:
        def before_step(self, runner):
            holder[0] = 1.0 if runner.step < 11 else 2.0

    monkeypatch.setattr(step, "STEPS_BETWEEN_REPLAY_CHECKS", 12)
    task = weighted_by(lambda: float(holder[0]))
    fit(task=task, callbacks={"anneal": Anneal()}, logdir="run", steps=14, **ADAM)
    assert [row["weight"] for row in rows("run", per="step")][10:] == [1, 1, 2, 2]
    said = capsys.readouterr().out
    assert f"{NO_GRAPH}in a replay, a metric differs by 50%" in said
    assert "the steps since the last check may have had the old value" in said


@pytest.mark.slow
@pytest.mark.parametrize("broken", [0, 1], ids=["gradients", "update"])
def test_a_graph_that_computes_something_else_never_makes_a_step(fit, capsys, monkeypatch, broken):
    capture, captures = CudaGraphs.capture, itertools.count()

    def faulty(self, function):
        outputs, replay = capture(self, function)
        return outputs, (lambda: (replay(), replay())) if next(captures) == broken else replay

    monkeypatch.setattr(CudaGraphs, "capture", faulty)
    checked = fit(steps=6, **ADAM)
    assert capsys.readouterr().out.count("in a replay, ") == 1
    assert replays(checked) == [(0, 3), (3, 0)][broken]
    assert_alike(checked, fit(graph=False, steps=6, **ADAM))


@pytest.mark.slow
def test_checking_replays_does_not_change_training(fit, monkeypatch):
    class Normalised(ImageTask):
        def __init__(self, model):
            super().__init__(model)
            model.g_a.append(torch.nn.BatchNorm2d(6).to(self._device))

    more = {"task": Normalised, "steps": 12, "accumulate": 2}
    rarely = fit(**more)
    monkeypatch.setattr(step, "STEPS_BETWEEN_REPLAY_CHECKS", 2)
    often = fit(**more)
    assert replays(rarely) == replays(often) == (21, 9)
    assert_identical(often.model.state_dict(), rarely.model.state_dict())


@pytest.mark.slow
def test_without_the_memory_to_check_a_graph_the_run_goes_on_without_it(fit, capsys, monkeypatch):
    rehearsing, calls = CudaGraphs.rehearsing, itertools.count()

    def full(self):
        if next(calls) == 6:  # three rehearsals of each half have gone before
            raise torch.OutOfMemoryError("CUDA out of memory")
        return rehearsing(self)

    monkeypatch.setattr(CudaGraphs, "rehearsing", full)
    short_of_memory = fit(steps=5, **ADAM)
    assert f"{NO_GRAPH}there is too little memory to check it" in capsys.readouterr().out
    assert_alike(short_of_memory, fit(graph=False, steps=5, **ADAM))


@pytest.mark.slow
def test_a_graph_that_was_dropped_stays_dropped_on_resume(fit):
    more = ADAM | {"logdir": "run", "steps": 10, "steps_per_epoch": 5}
    with pytest.raises(Crash):
        fit(task=weighted_by(from_numpy()), callbacks={"crash": CrashAfter(5)}, **more)
    assert replays(fit(task=weighted_by(lambda: 1.0), **more)) == (0, 2)
    assert "it draws from `generator`" in checkpoint("run")["engine"]["checks"]["graph"]["problem"]
