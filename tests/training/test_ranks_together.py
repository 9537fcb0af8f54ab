"""Two ranks go back, fail and use a wrapper together. One start of torchrun serves all tests."""

import os
import textwrap

import pytest
import torch
from helpers import REPO, assert_identical, assert_same_run, blocks, record, rows
from ranks import torchrun

SCRIPT = """
    import contextlib, math, os
    from faults import Flaky
    from helpers import QUIET, Crash, classification, with_callbacks
    from compressai_runner import BaseRunner, CompressionRunner, RunError

    RANK, found = int(os.environ["RANK"]), {{}}

    class Spoil:  # on one rank, and by the batch, so that passing over it is the cure
        def before_step(self, runner):
            place = runner._session.feeds.places()["train"]
            if not RANK and place == dict(passes=5, position=3, samples=0):
                runner.model[0].weight.data.fill_(math.nan)

    class Counting(BaseRunner):
        def valid_end(self, outputs):
            return {{"rank": RANK}}

    def classify(logdir, name="train", batch=0):
        given, runner = with_callbacks(classification(0.3), spoil=Spoil()), Counting()
        for key, loader in list(given["loaders"].items()):
            given["loaders"][key] = Flaky(loader, batch * RANK * (key == name), "of rank 1")
        more = {{"divergence": {{"patience": 4}}, "loggers": {{"tensorboard": None}}}}
        runner.train(**given, steps=48, steps_per_epoch=16, logdir=logdir, **more)
        return runner.model.state_dict()

    found["whole"] = classify("whole")
    for name, batch in [("train", 31), ("valid", 2)]:
        try:
            classify("broken", name, batch)
        except (Crash, RunError) as error:
            found[name] = str(error)
    classify("broken")

    class Counted(DdpEngine):
        def wrap(self, model, name):
            def hook(state, bucket):
                found["buckets"] = found.get("buckets", 0) + 1
                return allreduce_hook(state, bucket)

            wrapper = super().wrap(model, name)
            wrapper.register_comm_hook(None, hook)
            return wrapper

        def average_gradients(self, parameters, finite):
            found["averaged"] = found.get("averaged", 0) + len(parameters)
            return super().average_gradients(parameters, finite)

    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    for name, engine in [("ours", Engine("cpu", fast_layers=False)), ("ddp", Counted("cpu"))]:
        runner = CompressionRunner()
        runner.train(
            model={{"type": "bmshj2018-hyperprior", "N": 4, "M": 6}},
            loaders={{
                "train": {{"path": "{photos}", "crop": 64, "batch_size": 2}},
                "valid": {{"path": "{photos}", "crop": 64, "limit": 1}},
            }},
            optimizer={{"net": {{"type": "sgd", "lr": 1e-2}}, "aux": "adam"}},
            steps=4, steps_per_epoch=2, accumulate=2, engine=engine, callbacks=QUIET,
        )
        found[name] = runner.model.state_dict()

    import torch
    torch.save(found, f"rank{{RANK}}.pt")
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory, photos):
    folder, here = tmp_path_factory.mktemp("ranks"), os.getcwd()
    (engine,) = blocks(REPO / "docs/train/clusters.md", "python")
    (folder / "script.py").write_text(engine + textwrap.dedent(SCRIPT).format(photos=photos))
    os.chdir(folder)
    done = torchrun("script.py")
    os.chdir(here)
    assert done.returncode == 0, done.stderr
    return folder, [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.slow
def test_ranks_go_back_together_though_only_one_was_ruined(ran):
    folder, (first, second) = ran
    (event,) = record(folder / "whole")["rollbacks"]
    assert (event["step"], event["back_to"]) == (36, 16)
    assert_identical(first["whole"], second["whole"])
    assert all(weights.isfinite().all() for weights in second["whole"].values())


def test_a_loader_that_fails_on_one_rank_stops_both_with_no_step_lost(ran):
    folder, ranks = ran
    assert all("of rank 1" in found[name] for found in ranks for name in ("train", "valid"))
    log = (folder / "broken/train.log").read_text()
    assert "and saved at step 30." in log and "and saved at step 32." in log
    assert_same_run(folder / "broken", folder / "whole")


def test_what_valid_end_returns_is_averaged_by_the_ranks_batches(ran):
    assert rows(ran[0] / "whole", loader="valid")[-1]["rank"] == pytest.approx(1 / 3)


def test_the_manuals_engine_trains_a_codec_through_ddp_as_ours_does(ran):
    first, second = ran[1]
    assert first["buckets"] >= 8 and first["averaged"] == 0
    assert_identical(first["ddp"], second["ddp"])
    torch.testing.assert_close(first["ddp"], first["ours"])
