import csv
import json
import re
import sys
from pathlib import Path

import pytest
from helpers import record, rows, write_tree
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from compressai_runner import InputError, RunError, list_runs, load_config, run_sweep, run_tuning
from compressai_runner.cli import main
from compressai_runner.config import grid
from compressai_runner.study import trials, worker
from compressai_runner.study.pruning import is_hopeless
from compressai_runner.study.space import read_space, suggest
from compressai_runner.study.tuning import Search

CONFIG = """\
name: t
steps: 3
steps_per_epoch: 1
model: {{type: bmshj2018-factorized, N: 4, M: 4}}
loaders:
  train: {{path: {photos}, crop: 64, batch_size: 2, workers: 0}}
  valid: {{path: {photos}, crop: 64, limit: 1}}
optimizers: {{net: {{type: adam, lr: 1e-2}}}}
engine: {{device: cpu, compile: false, fast_layers: false}}
loggers: {{aim: null, tensorboard: null, csv: null}}
callbacks: {{provenance: null, pictures: null, rd_plot: null, model_summary: null}}
study: {{jobs: 1}}
tune:
  trials: 3
  space:
    optimizers.net.lr: {{low: 1e-5, high: 1e-2, log: true}}
"""
LR = "optimizers.net.lr"
FAULT = """\
import pathlib

class Fault:
    def before_step(self, runner):
        lr, file = runner.hparams["optimizers"]["net"]["lr"], pathlib.Path("fault")
        if lr != 1e-2 and runner.step == 2 and file.exists():
            raise {"kill": KeyboardInterrupt, "error": MemoryError}[file.read_text()]
"""


@pytest.fixture(autouse=True)
def config(photos, in_own_folder):
    Path("t.yaml").write_text(CONFIG.format(photos=photos))


@pytest.fixture
def undrawn(monkeypatch):
    Image.new("RGB", (1, 1)).save("dot.png")
    monkeypatch.setattr(trials, "_plot", lambda *_: Path("dot.png").read_bytes())


def table(name="t"):
    with open(f"runs/{name}/trials.csv", newline="") as file:
        return sorted(csv.DictReader(file), key=lambda row: int(row["trial"]))


@pytest.mark.slow
def test_a_search_prunes_survives_divergence_and_ends_with_its_best_config(started, capsys):
    space = f"tune.space.{LR}=[1e-9, 1e-2, 1e4]"
    overrides = [space, "tune.trials=9", "steps=6", "schedulers.net=null"]
    assert main(["tune", "--config", "t.yaml", *overrides]) == 0
    states = {float(row[LR]): row["state"] for row in table()}
    assert states == {1e-2: "finished", 1e-9: "pruned", 1e4: "diverged"}
    assert all(0 < int(row["steps"]) <= 6 for row in table())
    pruned = record(f"runs/t/{LR}=1e-09")
    assert pruned["status"] == "interrupted" and pruned["step"] < 6
    best = load_config("runs/t/best.yaml").data
    wanted = load_config("t.yaml", [*overrides, "name=t-best"]).data
    assert best == wanted and "divergence" not in best
    losses = [row["loss"] for row in rows(f"runs/t/{LR}=0.01", loader="valid")]
    assert float(table()[0]["valid.loss"]) == min(losses)
    assert f"Ranked first: {LR}=0.01." in capsys.readouterr().out
    assert Image.open("runs/t/trials.png").width > 400 and len(list_runs("runs")) == 3
    assert main(["tune", "--config", "t.yaml", *overrides]) == 0 and len(started) == 3


@pytest.mark.slow
def test_a_search_goes_on_after_an_interruption_as_if_there_were_none(started, undrawn, forget):
    write_tree({"mishap.py": FAULT, "fault": "kill"})
    overrides = ["callbacks.fault={type: mishap.Fault}", "tune.prune=false"]
    with pytest.raises(KeyboardInterrupt):
        run_tuning("t.yaml", overrides)
    Path("fault").write_text("error")
    with pytest.raises(RunError, match=r"(?s)1 of 2 trials failed.*MemoryError"):
        run_tuning("t.yaml", [*overrides, "tune.trials=2"])
    assert record("runs/t/summary")["status"] == "failed" and Path("runs/t/best.yaml").exists()
    Path("fault").unlink()
    run_tuning("t.yaml", overrides)
    assert [label for label, _ in started].count(f"{LR}=0.01") == 1
    run_tuning("t.yaml", [*overrides, "root=whole"])
    assert Path("runs/t/trials.csv").read_text() == Path("whole/t/trials.csv").read_text()
    for change in ("steps=4", "tune.metric=valid.psnr", "loaders.valid.limit=2"):
        with pytest.raises(InputError, match="cannot be ranked with them"):
            run_tuning("t.yaml", [*overrides, change])


@pytest.mark.slow
def test_lambda_can_be_tuned_for_a_metric_that_does_not_depend_on_it(started, undrawn):
    overrides = [f"tune.space.{LR}=null", "tune.space.task.lmbda=[1e-6, 1]", "tune.prune=false"]
    best = load_config(run_tuning("t.yaml", [*overrides, "tune.metric=valid.psnr"]))
    highest = max(table(), key=lambda row: float(row["valid.psnr"]))
    assert len(table()) == 2 and best.data["task"]["lmbda"] == float(highest["task.lmbda"])


@pytest.mark.slow
def test_trials_are_slurm_jobs_like_any_members(undrawn, monkeypatch):
    from compressai_runner.study import scheduling, slurm

    def submit(executor, job):
        code, data, origins, file, _ = json.loads(slurm.os.environ[worker.VARIABLE])
        assert worker.work(worker.Config(data, origins, Path(file)), code) == 0
        names.append(executor.parameters["job_name"])
        return type("Job", (), {"job_id": "7"})

    names = []
    write_tree({f"bin/{name}": "#!/bin/sh" for name in ("sbatch", "srun", "squeue", "scancel")})
    for file in Path("bin").iterdir():
        file.chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{slurm.os.environ['PATH']}")
    monkeypatch.setattr(slurm.submitit.SlurmExecutor, "submit", submit)
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0)
    monkeypatch.setattr(scheduling, "_PAUSE_SECONDS", 0)
    run_tuning("t.yaml", ["study.launcher=slurm", "tune.trials=2", "steps=1"])
    assert [name.rpartition("-")[0] for name in names] == [row["folder"] for row in table()]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tune.space.task.lmbda=[0.01, 0.02]", "task.lmbda: it changes what valid.loss measures"),
        ("tune.space.base=[distortion/mse, distortion/ms-ssim]", "changes what valid.loss"),
        ("tune.space.loaders.valid.limit={low: 1, high: 3}", "changes what valid.loss"),
        (f"tune.space.{LR}.low=0", "`low` must be above 0"),
        (f"tune.space.{LR}.high=1e-6", "`low` must be less than `high`"),
        (f"tune.space.{LR}.hgih=1", "lr.hgih: expected a list of values"),
        (f"tune.space.{LR}=0.1", "expected a list of values"),
        ("tune.space.optimizers.net.lrr=[1]", "Did you mean 'lr'?"),
        ("tune.space.loaders.train.crop=[64, 72]", "Use a multiple of 16"),
        ("tune.metric=valid.psrn", "Did you mean 'valid.psnr'?"),
        ("tune=null", "tune.space: expected keys with their ranges"),
        ("sweep.seed=[0, 1]", "Add sweep=null"),
    ],
)
def test_a_wrong_search_is_refused_before_any_trial(override, message, capsys):
    assert main(["tune", "--config", "t.yaml", override]) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_an_override_changes_only_its_own_key_of_the_space():
    kinds = "tune.space.optimizers.net.type"
    overrides = [f"{kinds}=[adam, sgd]", f"tune.space.{LR}.high=0.1", f"{kinds}=null"]
    space = Search("t.yaml", overrides, dry_run=False).space
    assert {key: axis.values for key, axis in space.items()} == {LR: (1e-5, 0.1)}


def test_without_optuna_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(InputError, match="needs the tune extra"):
        run_tuning("t.yaml")


def curve(rate, *values):
    return {str(epoch): (value, rate) for epoch, value in enumerate(values, 1)}


def test_a_high_rate_that_looks_poor_before_its_decay_is_not_pruned():
    """These losses are from tools/tuning_benchmark.py, in which the highest rate ends best."""
    calm = curve(0.001, 2.51, 2.48, 2.42, 2.38, 2.33, 2.31)
    winner = curve(0.016, 4.69, 4.20, 3.96, 2.90, 2.39, 2.17)
    assert not is_hopeless(curve(0.016, 4.69, 4.20, 3.96), [calm])
    assert not is_hopeless(curve(0.016, 5.01, 4.39, 3.49), [calm, winner])
    assert is_hopeless(curve(0.0001, 145, 34, 21), [calm, winner])
    assert not is_hopeless(curve(0.0001, 145, 34), [calm, winner])


@given(st.floats(1e-9, 1e6), st.floats(1.0001, 1e4), st.floats(0, 1), st.booleans())
def test_a_rounded_value_stays_in_its_range_and_close(low, factor, share, log):
    high = low * factor
    (axis,) = read_space({"k": {"low": low, "high": high, "log": log}}, {}).values()
    value = axis.value(drawn := low + share * (high - low))
    assert axis.holds(value) and axis.holds(axis.first) and abs(value - drawn) < (high - low) / 20


def test_each_point_of_a_finite_space_is_suggested_once():
    given = {"a": {"low": 8, "high": 20, "step": 8}, "b": [None, {"type": "x"}]}
    space, tried = read_space(given, {"a": 16}), []
    while values := suggest(space, tried, seed=0):
        tried.append((values, [1.0, None, float("inf")][len(tried) % 3]))
    assert tried[0][0] == {"a": 16, "b": None}
    wanted = grid.points({"a": [8, 16], "b": given["b"]})
    assert sorted(grid.label(v) for v, _ in tried) == sorted(map(grid.label, wanted))
    (decay,) = read_space({"decay": {"low": 0, "high": 1}}, {"decay": 0.5}).values()
    assert decay.value(0.25) == 0.25


@pytest.mark.slow
def test_a_sweep_ranks_its_variants_at_each_rate(started, capsys):
    sweep = ["sweep={task.lmbda: [0.01, 0.1]}", f"sweep.{LR}=[1e-6, 1e-2]", "study.names.Fast=1e-2"]
    run_sweep("t.yaml", sweep)
    said = capsys.readouterr().out.partition("Ranking by valid.loss (lower is better)")[2]
    for lmbda in (0.01, 0.1):
        loss = min(
            row["loss"] for row in rows(f"runs/t/{LR}=0.01,task.lmbda={lmbda}", loader="valid")
        )
        assert re.search(rf"task.lmbda={lmbda} +1 +Fast +{loss:.5g}\n.* 2 +{LR}=1e-06", said)
    assert "Ranked first at 2 of 2: Fast." in said
    assert "Fast" in record("runs/t/summary")["description"]


@pytest.mark.slow
def test_a_dry_run_tries_two_trials_in_a_folder_of_its_own(started, undrawn):
    best = run_tuning("t.yaml", ["steps=1000"], dry_run=True)
    assert best.parents[1] == Path("runs/dry-runs") and not Path("runs/t").exists()
    assert [run.step for run in list_runs(best.parent)] == [3, 3]
