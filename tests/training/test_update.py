import copy
import math

import pytest
import torch
from catalyst import dl
from helpers import assert_identical, checkpoint, classification, points, record, rows
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from compressai_runner import OPTIMIZERS, BaseRunner, InputError, RunError
from compressai_runner.optim.stepping import (
    capturable,
    skipped_unless,
    stays_on_device,
    undone_unless,
    update_preconditioner,
)
from compressai_runner.training.meters import Meter

STOCK = {"backward": dl.BackwardCallback("loss"), "optimizer": dl.OptimizerCallback("loss")}


class NoReading(TorchDispatchMode):
    """Fails on the operation that makes the host wait for a GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a tensor was read"
        return func(*args, **(kwargs or {}))


def train_on(batches, callbacks=None, **more):
    given = classification() | {"loaders": {"train": batches}} | more
    runner = BaseRunner()
    runner.train(**given | {"callbacks": given["callbacks"] | (callbacks or {})})
    return runner


@pytest.mark.parametrize("callbacks", [{}, STOCK], ids=["ours", "stock"])
def test_a_nan_batch_is_skipped_and_counted_as_if_it_had_not_been(callbacks):
    x, y = points()
    clean = train_on([(x, y)] * 3, callbacks)
    dirty = train_on([(x, y), (x * math.nan, y), (x, y), (x, y)], callbacks)
    assert_identical(dirty.model.state_dict(), clean.model.state_dict())
    assert_identical(dirty.optimizer.state_dict()["state"], clean.optimizer.state_dict()["state"])
    assert dirty.epoch_metrics["_epoch_"]["skipped_steps"] == 1
    assert dirty.epoch_metrics["train"]["loss"] == clean.epoch_metrics["train"]["loss"]


@pytest.mark.parametrize(
    "criterion",
    [lambda out, y: (out - out.detach()).abs().sqrt().sum(), lambda out, y: out.sum() + math.inf],
    ids=["finite loss, NaN gradient", "infinite loss, finite gradient"],
)
def test_either_a_bad_loss_or_a_bad_gradient_skips_the_step(criterion):
    runner = train_on([points()] * 2, criterion=criterion)
    assert_identical(runner.model.state_dict(), classification()["model"].state_dict())


def test_many_skips_in_a_row_stop_a_run_that_may_not_go_back_and_spare_its_checkpoint():
    x, y = points()
    batches = [(x, y)] * 10 + [(x * math.nan, y)] * 99
    with pytest.raises(RunError, match="NaN or infinite in steps 11 to 60"), BaseRunner() as runner:
        runner.train(**classification() | {"loaders": {"train": batches}}, steps=99,
                     steps_per_epoch=10, logdir="run", divergence={"rollback": False})  # fmt: skip
    assert checkpoint("run")["step"] == 10 and record("run")["status"] == "failed"
    assert rows("run", per="step")[-1]["loss"] is None


@pytest.mark.parametrize(
    "spec", ["soap", "adam", "pytorch_optimizer.SOAP", {"type": "sgd", "momentum": 0.9}]
)
def test_a_step_is_kept_or_taken_back_exactly_without_reading_a_tensor(spec):
    """This is the path that a GPU takes at every step."""
    model = nn.Linear(4, 3)
    twin = copy.deepcopy(model)
    guarded, plain = (OPTIMIZERS.build(spec, "k", list(m.parameters())) for m in (model, twin))

    def guarded_step(good):
        good = torch.tensor(good)
        if not stays_on_device(guarded):
            with NoReading(), skipped_unless(good, [guarded]):
                return guarded.step()
        rates = torch.tensor([guarded.defaults["lr"]], dtype=torch.float64)
        with NoReading(), skipped_unless(good, [guarded]), capturable([guarded], rates):
            guarded.step()
        update_preconditioner([guarded], good)

    for step in range(13):
        for each in (model, twin):
            each.zero_grad()
            each(points(step + 5)[0]).square().sum().backward()
        plain.step()
        guarded_step(True)
    assert_identical(model.state_dict(), twin.state_dict())
    for _ in range(10):  # one of them renews SOAP's basis
        model.weight.grad.fill_(math.nan)
        guarded_step(False)
    assert_identical(model.state_dict(), twin.state_dict())
    assert_identical(guarded.state_dict()["state"], plain.state_dict()["state"])


def test_meters_sum_without_reading_a_tensor():
    meter, values = Meter(finite_only=True), torch.tensor([1.0, math.nan, 4.0])
    with NoReading():
        for value, weight in zip(values, (2, 5, 1), strict=True):
            meter.update(value, weight)
    assert meter.mean == 2.0


@pytest.mark.parametrize("callbacks", [{}, STOCK], ids=["ours", "stock"])
def test_clipping_sees_unscaled_gradients_and_fp16_backs_off_on_overflow(callbacks):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    runner = train_on(
        [(torch.full((1, 1), 3.0), torch.zeros(1))] * 5,
        callbacks,
        model=model,
        criterion=lambda out, y: out.float().sum(),
        optimizer=torch.optim.SGD(model.parameters(), 1.0),
        clip=2.0,
        fp16=True,
    )
    # 3 * 2^16 and 3 * 2^15 overflow float16; the three steps after them are clipped from 3 to 2.
    assert runner.epoch_metrics["_epoch_"]["skipped_steps"] == 2
    assert runner.engine.grad_scaler.get_scale() == 2**14
    assert model.weight.item() == pytest.approx(-6.0)


def test_a_skipped_step_leaves_batch_statistics_as_they_were():
    def trained(batches):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
        return train_on(batches, model=model, optimizer="adam").model.state_dict()

    x, y = points()
    assert_identical(trained([(x, y), (x * math.nan, y), (x, y)]), trained([(x, y)] * 2))


def test_a_parameter_that_two_optimisers_hold_is_taken_back_once():
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    optimizers = [torch.optim.SGD([weight], 0.1, weight_decay=1) for _ in range(2)]
    with undone_unless(torch.tensor(False), optimizers):
        optimizers[0].step()
    assert weight.item() == 1


class ByHand(BaseRunner):
    def handle_batch(self, batch):
        self.engine.backward(self.model(batch).float().sum())
        self.norm = self.engine.clip_grad_norm_(self.model.parameters(), 0.25)
        self.optimizer.step()
        self.optimizer.zero_grad()


def test_clipping_by_hand_under_fp16_sees_the_true_gradient():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    runner = ByHand(engine={"device": "cpu", "precision": "fp16"})
    loaders = {"train": [torch.full((1, 1), 0.5)] * 3}  # the first step overflows
    runner.train(model=model, optimizer={"type": "sgd", "lr": 1}, loaders=loaders)
    assert (runner.norm.item(), model.weight.item()) == pytest.approx((0.5, -0.5), rel=1e-4)


def test_accumulate_is_refused_where_the_user_steps_at_every_batch():
    with pytest.raises(InputError, match="accumulate: the optimiser is stepped at every batch"):
        ByHand(engine="cpu").train(
            model=nn.Linear(1, 1),
            optimizer="sgd",
            loaders={"train": torch.ones(4, 1, 1)},
            accumulate=2,
        )
