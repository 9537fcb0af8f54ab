"""A short run of a task, with or without the CPU's stand-in for a CUDA graph."""

from dataclasses import replace
from unittest import mock

from recorder import Recorder

from compressai_runner import CompressionRunner
from compressai_runner.core.levels import choose_levels
from compressai_runner.runners import compression


def fit_replayed(logdir, graph, callbacks=None, **arguments):
    """Returns how many forward and backward passes were replays."""

    def choose(*given):
        return replace(choose_levels(*given), graphs=Recorder() if graph else None)

    runner = CompressionRunner()
    with mock.patch.object(compression, "choose_levels", choose):
        runner.train(
            optimizer={"net": "adam", "aux": "adam"},
            callbacks={"provenance": None, **(callbacks or {})},
            loggers={"tensorboard": None},
            steps_per_epoch=3,
            logdir=logdir,
            cpu=True,
            **arguments,
        )
    return runner._step.gradients.replays
