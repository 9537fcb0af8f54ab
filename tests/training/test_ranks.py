"""Two real processes, joined by gloo on loopback."""

import json
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, checkpoint, classification, rows, run
from ranks import torchrun

from compressai_runner import BaseRunner

pytestmark = pytest.mark.slow

WITNESS = """
    import os, signal, torch

    class Witness:
        def input_proc(self, batch, runner):
            if runner.is_train_loader and (runner.step, runner.engine.process_index) == (2, 1):
                return batch * float("nan")

        def after_step(self, runner):
            if (runner.step, runner.engine.process_index) == (5, 1) and os.path.exists("stop"):
                os.remove("stop")
                os.kill(os.getpid(), signal.SIGTERM)

        def after_run(self, runner):
            torch.save(runner.model_module.state_dict(), f"rank{runner.engine.process_index}.pt")
"""


def test_torchrun_keeps_ranks_identical_scores_each_image_once_and_resumes(tiny, photos, train):
    Path("witness.py").write_text(textwrap.dedent(WITNESS))
    settings = [
        *("model={type: bmshj2018-hyperprior-vbr, N: 8, M: 12}", "callbacks.w=witness.Witness"),
        *("steps=9", f"loaders.infer.path={photos}", "callbacks.rd_plot=null"),
    ]
    command = ["-m", "compressai_runner.train", "--config", tiny, *settings]
    whole = torchrun(*command, "name=whole", cold=True)
    assert whole.returncode == 0, whole.stderr
    assert whole.stdout.count("step 9 valid") == 1
    assert_identical(torch.load("rank0.pt"), torch.load("rank1.pt"))
    assert rows("runs/whole", loader="_epoch_")[-1]["skipped_steps"] == 1

    alone = train(*settings, "name=alone", "loaders.train=null", "init_from=runs/whole")
    together = json.loads(Path("runs/whole/eval/infer.json").read_text())
    assert [image["name"] for image in together["images"]] == ["0.png", "1.png", "2.png"]
    assert together["results"]["bpp"] == pytest.approx(
        alone.results["infer"]["results"]["bpp"], rel=1e-2
    )
    assert together["points"][0]["complexity"] == alone.results["infer"]["points"][0]["complexity"]
    valid = rows("runs/whole", loader="valid")[-1]["loss"]
    assert valid == pytest.approx(alone.epoch_metrics["valid"]["loss"], rel=1e-5)

    Path("stop").touch()
    assert torchrun(*command).returncode != 0
    assert checkpoint("runs/tiny")["step"] == 5
    run(["cp", "-r", "runs/tiny", "runs/single"], check=True)
    assert torchrun(*command).returncode == 0
    assert_identical(checkpoint("runs/tiny")["models"], checkpoint("runs/whole")["models"])

    train(*settings, "name=single")
    single, pair = (rows(f"runs/{name}", per="step") for name in ("single", "whole"))
    assert [row["step"] for row in single] == list(range(1, 10))
    for ours, theirs in zip(single[5:], pair[5:], strict=True):  # the same crops, other noise
        assert ours["mse"] == pytest.approx(theirs["mse"], rel=0.02)


PIPELINE = """
    import json, torch
    from catalyst import dl
    from helpers import classification
    from compressai_runner import BaseRunner

    class StopOnOneRank:
        def after_step(self, runner):
            if (runner.step, runner.engine.process_index) == (12, 1):
                runner.stop()

    callbacks = [
        dl.CriterionCallback("logits", "targets", "loss"), dl.BackwardCallback("loss"),
        dl.OptimizerCallback("loss"), dl.AccuracyCallback("logits", "targets"), StopOnOneRank(),
    ]
    runner = BaseRunner()
    runner.train(**classification(shuffle=True) | {"callbacks": callbacks}, num_epochs=5)
    result = runner.model.state_dict(), runner.epoch_metrics["valid"], runner.step
    torch.save(result, f"rank{runner.engine.process_index}.pt")
"""


def test_a_stock_pipeline_on_two_ranks_equals_one_process():
    Path("pipeline.py").write_text(textwrap.dedent(PIPELINE))
    done = torchrun("pipeline.py")
    assert done.returncode == 0, done.stderr
    (weights, valid, step), other = torch.load("rank0.pt"), torch.load("rank1.pt")
    assert_identical((weights, valid, step), other)
    alone = BaseRunner()
    alone.train(**classification(shuffle=True), num_epochs=2)
    torch.testing.assert_close(weights, alone.model.state_dict())
    assert (step, valid["loss"]) == (12, pytest.approx(alone.epoch_metrics["valid"]["loss"]))


LAST_LOOK = """
    import atexit, os
    from pathlib import Path

    def count():
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        with open(f"threads{os.environ['RANK']}", "a") as file:
            print(sum("gloo_runloop" in name for name in names), file=file)

    atexit.register(count)  # the first to be registered is the last to run

    import torch.distributed as dist
    from helpers import classification
    from compressai_runner import BaseRunner

    runners = [BaseRunner(), BaseRunner()]
    for runner in runners:
        runner.train(**classification(), num_epochs=1)
    count()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
@pytest.mark.parametrize("ending", ["", "dist.destroy_process_group()"])
def test_no_gloo_thread_is_left_to_abort_a_finished_run(ending):
    Path("pipeline.py").write_text(textwrap.dedent(LAST_LOOK) + ending)
    done = torchrun("pipeline.py")
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    for rank in range(2):
        during, at_exit = map(int, Path(f"threads{rank}").read_text().split())
        assert during > 0
        assert at_exit == 0


STEERED = """
    import torch
    from compressai_runner import load_config, run_config

    runner = run_config(load_config("{tiny}", {keys}))
    state = runner["_target_bpp"].state_dict(), runner.models["discriminator"].state_dict()
    torch.save(state, f"state{{runner.engine.process_index}}.pt")
"""


def test_ranks_agree_on_lambda_and_the_discriminator_though_one_has_a_bad_batch(tiny):
    keys = ["task={type: adversarial, target_bpp: 0.2}", "steps=4", "loaders.valid=null"]
    keys += ["callbacks.w=witness.Witness"]
    Path("witness.py").write_text(textwrap.dedent(WITNESS))
    Path("steered.py").write_text(textwrap.dedent(STEERED).format(tiny=tiny, keys=keys))
    done = torchrun("steered.py")
    assert done.returncode == 0, done.stderr
    assert_identical(torch.load("state0.pt"), torch.load("state1.pt"))
    means = [row["bpp_noisy"] for row in rows("runs/tiny", per="step") if row["step"] != 2]
    assert torch.load("state0.pt")[0]["rate"].item() == pytest.approx(sum(means) / 3, rel=1e-5)
