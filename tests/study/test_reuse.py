"""Which stored runs stand for a study's members. test_project.py has the usual changes."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import checkpoint, record, write_tree

from compressai_runner import InputError, load_config, run_config, run_sweep
from compressai_runner.study import conclusion

LIGHT = """\
name: s
steps: 2
model: {type: bmshj2018-factorized, N: 4, M: 4}
loaders: {train: {path: photos, crop: 64, batch_size: 2, workers: 0}}
optimizers: {net: {type: adam, lr: 3e-3}}
schedulers: {net: null}
engine: {device: cpu, compile: false, fast_layers: false}
loggers: {aim: null, tensorboard: null, csv: null, media: null}
callbacks: {provenance: null, pictures: null, rd_plot: null, model_summary: null}
"""
NET = """\
from compressai.models import FactorizedPrior

class Net(FactorizedPrior):
    def __init__(self, N=4, M=4):
        super().__init__(N, M)
"""
RATE = "sweep.task.lmbda=[0.013]"


@pytest.fixture
def sweep(photos, started, monkeypatch):
    """Returns a function that sweeps, and lists the members that were started."""
    monkeypatch.setattr(conclusion, "conclude", lambda *_: {})
    shutil.copytree(photos / "train", "photos")
    Path("s.yaml").write_text(LIGHT)

    def sweep(*overrides, **options):
        started.clear()
        run_sweep("s.yaml", overrides, **options)
        return [label for label, _ in started]

    return sweep


def train(*overrides):
    run_config(load_config("s.yaml", ["name=plain", *overrides]))


def files(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_a_shorter_run_is_extended_as_a_copy_and_stays_as_it_was(sweep):
    train("loggers.csv={}", "steps_per_epoch=2")
    before = files("runs/plain")
    assert sweep(RATE, "steps=4", "loggers.csv={}", "steps_per_epoch=2") == ["task.lmbda=0.013"]
    assert files("runs/plain") == before
    copy = record("runs/s/task.lmbda=0.013")
    assert (copy["copy_of"], copy["attempt"], copy["step"]) == (["plain"], 2, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("of_run", "of_study"),
    [
        ("steps=3", RATE),
        ("callbacks.early_stop={monitor: train.loss}", RATE),
        ("log_every=2", "sweep.log_every=[1]"),
        ("steps=1", "sweep.steps=[2]"),
        ("loaders.train.path=others", RATE),
    ],
)
def test_a_run_that_trained_something_else_is_not_reused(sweep, of_run, of_study):
    shutil.copytree("photos", "others")
    shutil.copy("others/0.png", "others/1.png")
    train(of_run)
    (label,) = sweep(of_study)
    assert "copy_of" not in record(f"runs/s/{label}")


def test_training_images_may_move_but_not_change(sweep):
    assert sweep(RATE)
    Path("photos").rename("moved")
    assert not sweep(RATE, "sweep.seed=[0]", "loaders.train.path=moved")
    Path("moved/0.png").unlink()
    with pytest.raises(InputError, match="was trained on other images"):
        sweep(RATE, "loaders.train.path=moved")


@pytest.mark.slow
def test_an_argument_at_its_default_is_no_change_but_edited_code_is(sweep, forget, capsys):
    write_tree({"net.py": NET})
    train("model={type: net.Net}")
    assert sweep("model={type: net.Net}", "sweep.model.M=[4]", "steps=3") == ["model.M=4"]
    assert record("runs/s/model.M=4")["copy_of"] == ["plain"]
    forget()
    write_tree({"net.py": f"{NET}        self.g_s[0].bias.data += 1\n"})
    assert sweep("model={type: net.Net}", RATE, "name=t")
    assert "copy_of" not in record("runs/t/task.lmbda=0.013")
    assert "but it was trained with other code" in capsys.readouterr().out


@pytest.mark.slow
def test_each_seed_is_found_again_when_it_is_no_longer_swept(sweep):
    assert sweep(RATE) and sweep(RATE, "sweep.seed=[0,1]") == ["seed=1,task.lmbda=0.013"]
    for seed, folders in [(1, ["seed=1,task.lmbda=0.013"]), (0, [])]:
        assert not sweep(RATE, f"seed={seed}")
        assert [*json.loads(Path("runs/s/study.json").read_text())["folders"].values()] == folders


@pytest.mark.slow
def test_a_warm_start_is_reused_only_with_its_own_parent(sweep):
    warm = ["sweep.task.lmbda=[0.01,0.02]", "study.warm_start={parent: 0.02, steps: 1}"]
    assert len(sweep(*warm)) == 2
    assert not sweep(*warm, "sweep.seed=[0]")
    for _ in range(2):
        assert not sweep(*warm, "sweep.model.N=[4]", "name=copy")
    other = "study.warm_start.overrides=[optimizers.net.lr=3e-3]"  # so only the parents differ
    assert len(sweep(*warm, other, "optimizers.net.lr=1e-3", "name=other")) == 2
    assert "copy_of" not in record("runs/other/task.lmbda=0.01")


@pytest.mark.slow
def test_a_dry_run_first_says_what_would_be_trained_and_changes_nothing(sweep, capsys):
    train("task.lmbda=0.01")
    train("name=short", "task.lmbda=0.02", "steps=1")
    capsys.readouterr()
    sweep("sweep.task.lmbda=[0.01,0.02,0.03]", dry_run=True)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[:5]] == [
        "The plan for runs/s:",
        "reused task.lmbda=0.01 finished at step 2, as a copy of runs/plain",
        "extended task.lmbda=0.02 from step 1 to 2, as a copy of runs/short",
        "trained task.lmbda=0.03 for 2 steps",
        "in all: 1 reused, 1 extended, 1 trained",
    ]
    assert not Path("runs/s").exists() and checkpoint("runs/short")["step"] == 1
