"""Callbacks that do to a run what long runs meet. Configs name them as `faults.Ruin`."""

import math

import torch
from helpers import Crash


class Ruin:
    """Multiplies the decoder's weights when the run meets one of these batches of its stream.

    A factor of 0 stands for NaN, which a config cannot hold.
    """

    def __init__(self, batches, by=4.0):
        self.batches, self.by = batches, by or math.nan

    def before_step(self, runner):
        stream = runner._session.feeds.reader("train")
        if stream.samples // stream.loader.batch_size in self.batches:
            with torch.no_grad():
                for parameter in runner.model_module.g_s.parameters():
                    parameter.mul_(self.by)


class After:
    """Calls `action(runner)` after this step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, runner):
        if runner.step == self.step:
            self.action(runner)


class Flaky:
    """A loader that fails once, at its nth batch in all. With 0 it never does."""

    def __init__(self, loader, batch, *message):
        self.loader, self.left, self.message = loader, batch, message

    def __iter__(self):
        for batch in self.loader:
            self.left -= 1
            if not self.left:
                raise Crash(*self.message)
            yield batch
