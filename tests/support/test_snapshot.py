import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from compressai_runner.support.snapshot import Snapshot

CALLS = 0


class Restless(nn.Module):
    """Each method changes one kind of state, and returns a number that depends on it."""

    made = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("buffer", torch.zeros(1))
        self.array, self.history, self.count = np.zeros(1), {"seen": []}, 0
        self.generators = np.random.default_rng(0), random.Random(0), torch.Generator()
        self.iterator = itertools.count()
        total = 0

        def closure():
            nonlocal total
            total += 1
            return total

        self.closure = closure

    def change(self, kind):
        global CALLS
        CALLS += kind == 0
        Restless.made += kind == 1
        self.count += kind == 2
        return [
            lambda: CALLS,
            lambda: Restless.made,
            lambda: self.count,
            lambda: float(self.buffer.add_(1)),
            lambda: float(np.add(self.array, 1, out=self.array)[0]),
            lambda: self.history["seen"].append(0) or len(self.history["seen"]),
            lambda: self.generators[0].random(),
            lambda: self.generators[1].random(),
            lambda: float(torch.rand((), generator=self.generators[2])),
            lambda: next(self.iterator),
            self.closure,
        ][kind]()


@given(st.lists(st.integers(0, 10), max_size=8), st.lists(st.integers(0, 10), min_size=1))
def test_after_a_restore_the_same_changes_give_the_same_results(before, trial):
    model = Restless()
    for kind in before:
        model.change(kind)
    snapshot = Snapshot([model])
    first = [model.change(kind) for kind in trial]
    snapshot.restore()
    assert [model.change(kind) for kind in trial] == first


@pytest.mark.parametrize(("kind", "names"), [(2, []), (6, ["generators"]), (9, ["iterator"])])
def test_it_names_what_was_drawn_from(kind, names):
    snapshot = Snapshot([model := Restless()])
    model.change(kind)
    snapshot.restore()
    assert snapshot.drawn_from == names
