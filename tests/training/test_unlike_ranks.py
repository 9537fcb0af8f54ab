"""Two ranks that round differently, as on unlike machines. One start of torchrun serves all."""

import os
import textwrap

import pytest
import torch
from helpers import assert_identical, assert_same_run, checkpoint, record
from ranks import torchrun

SCRIPT = """
    import os, signal, torch

    RANK, found = int(os.environ["RANK"]), {{}}
    if RANK:
        os.environ["MKL_CBWR"] = "COMPATIBLE"

    from helpers import QUIET, classification, with_callbacks
    from compressai_runner import BaseRunner, CompressionRunner, RunError

    a, b = torch.rand(2, 64, 64, generator=torch.Generator().manual_seed(0))
    found["arithmetic"] = a @ b

    class Witness:
        def __init__(self, stop):
            self.stop, self.seen = stop, []

        def before_step(self, runner):  # as other vector instructions would, which MKL leaves alone
            averages = runner["ema"].state_dict()["average"].values()
            for each in [*averages, runner["_target_bpp"].state_dict()["integral"]]:
                each *= 1 + 1e-6 * RANK

        def input_proc(self, batch, runner):
            if runner.is_train_loader and RANK and runner.step == 3:
                return batch * torch.nan

        def after_step(self, runner):
            self.seen.append([p.clone() for p in runner.named_parameters().values()])
            if runner.step == self.stop:
                os.kill(os.getpid(), signal.SIGTERM)

        def after_run(self, runner):
            states = [runner[name].state_dict() for name in ("ema", "_target_bpp")]
            self.seen.append([*states, runner.updater.skipped])

    def codec(logdir, stop=None):
        witness = Witness(stop)
        images = dict(path="{photos}", crop=64, workers=0)
        CompressionRunner().train(
            model=dict(type="bmshj2018-factorized", N=8, M=8),
            task=dict(type="image", target_bpp=0.2),
            loaders=dict(train=images | dict(batch_size=2), valid=images | dict(limit=2)),
            callbacks=QUIET | dict(ema={{}}, witness=witness), loggers=dict(tensorboard=None),
            engine=dict(device="cpu", fast_layers=False), steps=8, steps_per_epoch=4, logdir=logdir,
        )
        return witness.seen

    found["codec"] = codec("whole")
    try:
        codec("resumed", stop=6)
    except SystemExit:
        codec("resumed")

    class Wayward(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.1 * parameter.grad * torch.rand_like(parameter)

    given, runner = classification(), BaseRunner()
    runner.train(**given | dict(optimizer=Wayward(given["model"].parameters())), num_epochs=1)
    found["own"] = runner.model.state_dict()

    class Meddling:
        def __init__(self, cured):
            self.cured = cured

        def after_step(self, runner):
            runner.model[3].bias.data += 1e-6 * RANK
            if self.cured:
                runner.engine.copy_from_main([runner.model[3].bias])

    for logdir in ("meddled", "cured"):
        given = with_callbacks(classification(), meddling=Meddling(logdir == "cured"))
        try:
            BaseRunner().train(**given, num_epochs=2, logdir=logdir, loggers=dict(tensorboard=None))
        except RunError as error:
            found[logdir] = str(error)
    torch.save(found, f"rank{{RANK}}.pt")
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory, photos):
    folder, here = tmp_path_factory.mktemp("unlike"), os.getcwd()
    (folder / "script.py").write_text(textwrap.dedent(SCRIPT).format(photos=photos))
    os.chdir(folder)
    done = torchrun("script.py")
    os.chdir(here)
    assert done.returncode == 0, done.stderr
    return folder, *(torch.load(folder / f"rank{rank}.pt") for rank in range(2))


@pytest.fixture
def unlike(ran):
    if torch.equal(ran[1]["arithmetic"], ran[2]["arithmetic"]):
        pytest.skip("this CPU has only one way to round")
    return ran


@pytest.mark.slow
def test_unlike_ranks_hold_one_model_after_every_step_of_soap(unlike):
    _, first, second = unlike
    assert_identical(first["codec"], second["codec"])
    assert first["codec"][-1][-1] == 1  # the step that one rank spoilt


def test_unlike_ranks_resume_exactly_from_the_main_ranks_state(unlike):
    assert record(unlike[0] / "resumed")["attempt"] == 2
    assert_same_run(unlike[0] / "resumed", unlike[0] / "whole")


def test_ranks_hold_one_model_whatever_a_users_optimiser_does(ran):
    assert_identical(ran[1]["own"], ran[2]["own"])


def test_a_weight_that_other_code_moves_apart_stops_the_run_with_its_name_and_a_cure(ran):
    folder, *ranks = ran
    for found in ranks:
        assert "3.bias on rank 1 differs" in found["meddled"] and "cured" not in found
    assert checkpoint(folder / "meddled")["step"] == 6
    assert record(folder / "meddled")["status"] == "failed"
