"""Coding tables are fresh, whatever a model's own `update` does or leaves undone."""

import copy

import pytest
import torch
from compressai.entropy_models import EntropyBottleneck
from compressai.models import ScaleHyperprior
from helpers import assert_identical

from compressai_runner.models.weights.updating import make_codable, update_tables


class Forceless(ScaleHyperprior):
    def update(self):
        return super().update()


class DropsForce(ScaleHyperprior):
    def update(self, scale_table=None, force=False):
        return super().update(scale_table)


class OnlyTheBottleneck(ScaleHyperprior):
    def update(self, force=False):
        return self.entropy_bottleneck.update(force=force)


@pytest.mark.parametrize("cls", [ScaleHyperprior, Forceless, DropsForce, OnlyTheBottleneck])
def test_a_second_update_after_training_gives_the_tables_of_the_new_weights(cls):
    model, fresh = cls(4, 4), ScaleHyperprior(4, 4)
    update_tables(model)
    stale = model.entropy_bottleneck.quantized_cdf.clone()
    model.entropy_bottleneck.matrices[0].data += 1
    for theirs, ours in zip(fresh.parameters(), model.parameters(), strict=True):
        theirs.data.copy_(ours)
    fresh.update()
    update_tables(model)
    assert_identical(model.state_dict(), fresh.state_dict())
    assert not torch.equal(model.entropy_bottleneck.quantized_cdf, stale)


def test_quantiles_are_solved_for_a_bottleneck_that_cannot_do_it_itself():
    class Old(EntropyBottleneck):
        @property
        def _update_quantiles(self):
            raise AttributeError

    old = Old(3)
    before = copy.deepcopy(old).loss()
    make_codable(old)
    assert before > 100 and old.loss() < 0.1
